"""Building and validating jobs."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs import videos
from intarsia.jobs.data_url import file_limit, parse_data_url
from intarsia.jobs.formats import FORMAT_VERSION
from intarsia.jobs.keys import new_job_id
from intarsia.jobs.pairing import paired
from intarsia.jobs.request_validation import MAX_MESSAGES
from intarsia.jobs.template_options import validate_template_options
from intarsia.jobs.tools import validate_tools
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, PRIORITY_LIVE, ImageSource, Priority
from intarsia.v1.jobs_pb2 import Chat, EmbeddedInput, Job, Message, RawPrompt, Sampling, TokenInput

UPLOAD_SCHEME = "upload:"
DETAILS = {"auto": DETAIL_AUTO, "low": DETAIL_LOW, "high": DETAIL_HIGH, "original": DETAIL_HIGH}
ROLES = ("system", "user", "assistant", "tool")

MAX_URL_LENGTH = 16384
MAX_TEXT_BYTES = 4 * 2**20
MAX_PARTS = 65536
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGIT_BIASES = 4096
MAX_NGRAM_SIZE = 256
MAX_SCHEMA_LENGTH = 2**18
MAX_FPS = 1000
MAX_GIVEN_BYTES = 1024  # of an answer that is given, to measure its likelihood

_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+):", re.IGNORECASE)


@dataclass(frozen=True)
class Submission:
    job: Job
    uploads: dict[str, bytes]  # by handle

    def fingerprint(self) -> str:
        """Equal for two submissions of the same request. Handles stand for their files."""
        request = Job()
        request.CopyFrom(self.job)
        request.ClearField("id")
        request.ClearField("trace_context")
        request.ClearField("leaves_no_prefix")  # stored fingerprints lack it
        if request.sampling.from_checkpoint or request.sampling.shows_schema:  # stored fingerprints lack them
            request.sampling.ClearField("from_checkpoint")
            request.sampling.ClearField("shows_schema")
        return hashlib.sha256(request.SerializeToString(deterministic=True)).hexdigest()


class JobBuilder:
    """Collects one job's images, then makes the job."""

    def __init__(self, settings: Settings, model: str) -> None:
        self._settings = settings
        self._model = model
        self._num_images = 0
        self.uploads: dict[str, bytes] = {}

    def image(
        self,
        image: str | bytes | Path,
        detail: str = "auto",
        max_pixels: int = 0,
        pages: str = "",
        dpi: int = 0,
        min_pixels: int = 0,
        fps: float = 0,
        num_frames: int = 0,
        is_video: bool | None = False,
    ) -> ImageSource:
        """A string is a URL, never a path. Data URLs, bytes and files are stored beside the job.

        With None for `is_video`, the file decides.
        """
        source = _image_options(detail, max_pixels, pages, dpi, min_pixels, fps, num_frames)
        source.is_video = videos.is_video(image, bool(fps or num_frames)) if is_video is None else is_video
        self._num_images += 1
        if self._num_images > self._settings.max_images:
            raise ImageError(f"the request has more than {self._settings.max_images} images (--max-images)")
        try:
            source.url = self._url_of(image, *file_limit(self._settings, source.is_video))
        except ImageError as error:
            raise ImageError(f"{noun_of(source)} {self._num_images}: {error.message}", error.param) from None
        return source

    def span_options(
        self, detail: str, max_pixels: int, pages: str, dpi: int, min_pixels: int, fps: float, num_frames: int
    ) -> list[ImageSource]:
        """The same options for as many spans as a job may have."""
        options = _image_options(detail, max_pixels, pages, dpi, min_pixels, fps, num_frames)
        return [options] * self._settings.max_images

    def chat(
        self,
        messages: Iterable[Message],
        sampling: Sampling,
        priority: Priority.ValueType = PRIORITY_LIVE,
        options: Chat | None = None,
    ) -> Submission:
        """`options` holds the chat's other fields, such as its tools."""
        job = Job(chat=options or Chat(), sampling=sampling, priority=priority)
        job.chat.messages.extend(paired(messages))
        return self._submission(job)

    def tokens(
        self, tokens: TokenInput, sampling: Sampling, priority: Priority.ValueType = PRIORITY_LIVE
    ) -> Submission:
        return self._submission(Job(tokens=tokens, sampling=sampling, priority=priority))

    def embedding(self, embedded: EmbeddedInput, priority: Priority.ValueType) -> Submission:
        return self._submission(Job(embedded=embedded, priority=priority))

    def raw(self, prompt: RawPrompt, sampling: Sampling) -> Submission:
        return self._submission(Job(raw=prompt, sampling=sampling, priority=PRIORITY_LIVE))

    def _submission(self, job: Job) -> Submission:
        job.format_version, job.id, job.model = FORMAT_VERSION, new_job_id(self._model), self._model
        validate_job(job)
        return Submission(job, self.uploads)

    def _url_of(self, image: str | bytes | Path, max_bytes: int, flag: str) -> str:
        if isinstance(image, Path):
            return self._upload(_read_file(image, max_bytes, flag))
        if isinstance(image, bytes):
            _check_size("the file", len(image), max_bytes, flag)
            return self._upload(image)
        scheme = url_scheme(image)
        if scheme == "data":
            return self._upload(parse_data_url(image.strip(), max_bytes, flag))
        if scheme not in ("http", "https"):
            raise ImageError("its URL must start with http://, https:// or data:")
        _check_size("its URL", len(image), MAX_URL_LENGTH, "a fixed limit")
        return image.strip()

    def _upload(self, data: bytes) -> str:
        handle = UPLOAD_SCHEME + hashlib.sha256(data).hexdigest()
        self.uploads[handle] = data
        total, limit = sum(map(len, self.uploads.values())), int(self._settings.max_request_mb * 2**20)
        _check_size("the request", total, limit, "--max-request-mb")
        return handle


def noun_of(source: ImageSource) -> str:
    """What an error calls it."""
    return "video" if source.is_video else "image"


def url_scheme(text: str) -> str:
    """In lower case; empty for a path, a Windows one too."""
    match = _SCHEME.match(text)
    return match[1].lower() if match else ""


def validate_job(job: Job) -> None:
    """What can be checked without the model. Workers check again, since any Redis client can enqueue."""
    if job.HasField("chat"):
        _validate_chat(job.chat.messages)
        validate_tools(job.chat)
        validate_template_options(job.chat)
    elif job.HasField("embedded"):
        if (size := len(job.embedded.text.encode())) > MAX_TEXT_BYTES:
            raise InvalidRequest(f"the text has {size} bytes, and the limit is {MAX_TEXT_BYTES}", "input")
        if job.sampling.ByteSize():
            raise InvalidRequest("a job that asks for a vector takes no sampling settings")
    elif job.HasField("raw"):
        if (size := job.raw.ByteSize()) > MAX_TEXT_BYTES:
            raise InvalidRequest(f"the prompt has {size} bytes, and the limit is {MAX_TEXT_BYTES}", "prompt")
    elif not job.tokens.ids:
        raise InvalidRequest("the job has neither messages nor token ids")
    validate_sampling(job.sampling)
    _validate_given_answers(job)


def validate_sampling(sampling: Sampling) -> None:
    ranges = {
        "max_tokens": (1, math.inf),
        "temperature": (0, 100),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "presence_penalty": (-2, 2),
        "frequency_penalty": (-2, 2),
        "repetition_penalty": (0.01, 100),
        "n": (1, MAX_CHOICES),
        "logprobs": (0, MAX_LOGPROBS),
        "no_repeat_ngram_size": (0, MAX_NGRAM_SIZE),
    }
    for descriptor, value in sampling.ListFields():
        if descriptor.name in ranges:
            _check_range(descriptor.name, value, *ranges[descriptor.name])
    if sampling.HasField("repetition_detection"):
        loop = sampling.repetition_detection
        _check_range("repetition_detection.min_pattern_size", loop.min_pattern_size, 0, loop.max_pattern_size)
        if loop.max_pattern_size:
            _check_range("repetition_detection.min_count", loop.min_count, 2, math.inf)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)
    for name, count, limit in (
        ("logit_bias", len(sampling.logit_bias), MAX_LOGIT_BIASES),
        ("stop", len(sampling.stop), MAX_STOPS),
        ("stop_token_ids", len(sampling.stop_token_ids), MAX_STOPS),
    ):
        if count > limit:
            raise InvalidRequest(f"{name} has {count} entries, and the limit is {limit}", name)
    if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in sampling.stop):
        raise InvalidRequest(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters", "stop")
    if (size := len(sampling.prediction.encode())) > MAX_TEXT_BYTES:
        raise InvalidRequest(f"prediction has {size} bytes, and the limit is {MAX_TEXT_BYTES}", "prediction")
    if len(sampling.json_schema) > MAX_SCHEMA_LENGTH:
        raise InvalidRequest(
            f"the JSON schema has {len(sampling.json_schema)} characters, "
            f"and the limit is {MAX_SCHEMA_LENGTH}",
            "response_format",
        )


def _validate_given_answers(job: Job) -> None:
    sampling = job.sampling
    name = "options" if sampling.options else "forced_text"
    texts = [*sampling.options, *filter(None, [sampling.forced_text])]
    if texts and (sampling.json_schema or job.chat.tools):
        raise InvalidRequest(f"{name} leaves no room for a JSON schema or tools", name)
    if sampling.options and (sampling.forced_text or len(texts) != (sampling.n or 1)):
        raise InvalidRequest("options needs one text for each of the n choices, and no forced_text", name)
    if (size := max((len(text.encode()) for text in texts), default=0)) > MAX_GIVEN_BYTES:
        raise InvalidRequest(f"a text of {name} has {size} bytes, and the limit is {MAX_GIVEN_BYTES}", name)


def _image_options(
    detail: str, max_pixels: int, pages: str, dpi: int, min_pixels: int, fps: float, num_frames: int
) -> ImageSource:
    if detail not in DETAILS:
        raise InvalidRequest(f"detail is {detail!r}; use one of {', '.join(DETAILS)}", "detail")
    _check_range("max_pixels", max_pixels, 0, 2**32 - 1)
    _check_range("min_pixels", min_pixels, 0, max_pixels or 2**32 - 1)
    _check_range("dpi", dpi, 0, 2**32 - 1)
    _check_range("fps", fps, 0, MAX_FPS)
    _check_range("num_frames", num_frames, 0, 2**32 - 1)
    return ImageSource(
        detail=DETAILS[detail],
        max_pixels=max_pixels,
        pages=pages,
        dpi=dpi,
        min_pixels=min_pixels,
        fps=fps,
        num_frames=num_frames,
    )


def _validate_chat(messages: Sequence[Message]) -> None:
    if not messages:
        raise InvalidRequest("the chat has no messages", "messages")
    # The template's work grows with these, however little text they hold.
    num_parts = sum(len(message.parts) for message in messages)
    for name, count, limit in (("messages", len(messages), MAX_MESSAGES), ("parts", num_parts, MAX_PARTS)):
        if count > limit:
            raise InvalidRequest(f"the chat has {count} {name}, and the limit is {limit}", "messages")
    for number, message in enumerate(messages, 1):
        if message.role not in ROLES:
            raise InvalidRequest(
                f"message {number} has the role {message.role[:40]!r}; use one of {', '.join(ROLES)}",
                "messages",
            )
    size = sum(message.ByteSize() for message in messages)
    if size > MAX_TEXT_BYTES:
        raise InvalidRequest(
            f"the messages have {size} bytes of text, and the limit is {MAX_TEXT_BYTES}", "messages"
        )


def _check_range(name: str, value: float, least: float, most: float) -> None:
    if not least <= value <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InvalidRequest(f"{name} is {value}, and must be {bounds}", name)


def _check_size(what: str, size: int, limit: int, source: str) -> None:
    if size > limit:
        raise ImageError(f"{what} has {size} bytes, and the limit is {limit} ({source})")


def _read_file(path: Path, max_bytes: int, flag: str) -> bytes:
    try:
        _check_size(str(path), path.stat().st_size, max_bytes, flag)
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)  # a pipe or a device has no size
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    _check_size(str(path), len(data), max_bytes, flag)
    return data
