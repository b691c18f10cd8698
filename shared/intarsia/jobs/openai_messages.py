"""OpenAI's chat messages as a job's messages. The gateway and the Python client both read them here."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs import videos
from intarsia.jobs.builder import MAX_FPS, JobBuilder
from intarsia.jobs.data_url import is_data_url
from intarsia.jobs.openai_tools import EarlierCall
from intarsia.jobs.request_validation import Schema
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Message, ToolCall

MAX_MATCHED_CALLS = 512  # of one message, among which a result with no id looks for its own
UINT32_MAX = 2**32 - 1
Count = Annotated[int, Field(ge=1, le=UINT32_MAX)]
DetailName = Literal["auto", "low", "high", "original"]
_THOUGHT_TYPES = ("thinking", "reasoning", "redacted_thinking")


class PixelLimits(Schema):
    max_pixels: Count | None = None
    min_pixels: Annotated[int, Field(ge=0, le=UINT32_MAX)] = 0


class FrameChoice(Schema):
    fps: Annotated[float, Field(gt=0, le=MAX_FPS)] | None = None
    num_frames: Count | None = Field(default=None, validation_alias=AliasChoices("num_frames", "nframes"))

    @field_validator("fps", "num_frames", mode="before")
    @classmethod
    def _unset_by_minus_one(cls, value: Any) -> Any:
        # Qwen's tools give a list, with a rate for each video.
        if isinstance(value, list) and all(each == value[0] for each in value):
            value = value[0] if value else None
        return None if value == -1 else value  # as vLLM takes it


class ImageOptions(PixelLimits, FrameChoice):
    detail: DetailName | None = None
    pages: str = Field(default="", max_length=256)
    dpi: Count | None = None


class ImageUrl(ImageOptions):
    url: str = Field(min_length=1)


class File(ImageOptions):
    file_data: str | None = Field(default=None, min_length=1)
    file_id: str | None = Field(default=None, max_length=256)
    filename: str = ""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.file_data is None) == (self.file_id is None):
            raise ValueError("give either `file_data` or `file_id`")
        return self


class _Part(Schema):
    is_video: ClassVar[bool | None] = False  # None: its file decides

    # Hints for a provider's prompt cache. The prefix cache here needs none.
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None


class TextPart(_Part):
    type: Literal["text"]
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str


class _Thought(Schema):
    type: str = ""
    text: str = ""


class ThoughtPart(_Part):
    """An earlier answer's reasoning. Each provider's clients keep its text under a name of their own."""

    type: str
    text: str | list[_Thought] = Field(
        default="", validation_alias=AliasChoices("thinking", "reasoning", "text", "content", "summary")
    )

    @property
    def thought(self) -> str:
        return self.text if isinstance(self.text, str) else "\n".join(piece.text for piece in self.text)


_Url = Annotated[ImageUrl, BeforeValidator(lambda url: {"url": url} if isinstance(url, str) else url)]


class ImagePart(_Part, PixelLimits):
    """Qwen's examples put the limits on the part itself."""

    type: Literal["image_url"]
    image_url: _Url
    detail: DetailName | None = None

    def image_and_options(self, files: Mapping[str, bytes]) -> tuple[str, ImageOptions]:
        return _filled_in(self.image_url, self, [*PixelLimits.model_fields, "detail"])


class VideoPart(_Part, PixelLimits, FrameChoice):
    is_video = True

    type: Literal["video_url"]
    video_url: _Url

    def image_and_options(self, files: Mapping[str, bytes]) -> tuple[str, ImageOptions]:
        return _filled_in(self.video_url, self, [*PixelLimits.model_fields, *FrameChoice.model_fields])


def _filled_in(given: ImageUrl, part: _Part, names: Iterable[str]) -> tuple[str, ImageOptions]:
    options = {name: getattr(given, name) or getattr(part, name) for name in names}
    return given.url, given.model_copy(update=options)


class FilePart(_Part):
    is_video = None

    type: Literal["file"]
    file: File

    def image_and_options(self, files: Mapping[str, bytes]) -> tuple[str | bytes, ImageOptions]:
        file = self.file
        if (data := file.file_data) is not None:
            return data if is_data_url(data) else f"data:;base64,{data}", file
        if file.file_id is None or file.file_id not in files:
            raise InvalidRequest(f"no file has the id {file.file_id!r}", "messages")
        return files[file.file_id], file


class LocalImagePart(ImageOptions):
    """The Python client's own part, which can name a local file. `ChatMessage` must never accept it."""

    is_video: ClassVar[bool | None] = None

    type: Literal["image"]
    image: Any  # a URL, bytes or a Path

    def image_and_options(self, files: Mapping[str, bytes]) -> tuple[str | bytes | Path, ImageOptions]:
        return self.image, self


def _part_tag(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return "<thought>" if kind in _THOUGHT_TYPES else f"<{kind}>"


_OpenAIPart = (
    Annotated[TextPart, Tag("<text>")]
    | Annotated[ImagePart, Tag("<image_url>")]
    | Annotated[VideoPart, Tag("<video_url>")]
    | Annotated[FilePart, Tag("<file>")]
    | Annotated[RefusalPart, Tag("<refusal>")]
    | Annotated[ThoughtPart, Tag("<thought>")]
)
Part = Annotated[_OpenAIPart, Discriminator(_part_tag)]
PartOrLocalImage = Annotated[
    _OpenAIPart | Annotated[LocalImagePart, Tag("<image>")], Discriminator(_part_tag)
]


def _with_chat_type(part: Any) -> Any:
    """Programs that also speak the Responses API keep its names for text in their history."""
    is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
    return {**part, "type": "text"} if is_text else part


class _Message(Schema):
    part_types: ClassVar[tuple[str, ...]] = ("text", "image_url", "video_url", "file")

    role: str
    refusal: str = ""
    tool_calls: list[EarlierCall] = Field(default_factory=list)
    tool_call_id: str = ""
    name: Any = None  # of a result's function, where a client sends no ids
    # Servers differ in what they call it, and clients send back what they were given.
    reasoning_content: str = ""
    reasoning: str = ""

    @field_validator("content", mode="before", check_fields=False)
    @classmethod
    def _as_parts(cls, content: Any, info: ValidationInfo) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        if not isinstance(content, list):
            raise ValueError("must be a string or a list of parts")
        content = [*map(_with_chat_type, content)]
        thought_types = _THOUGHT_TYPES if info.data.get("role") == "assistant" else ()
        for index, part in enumerate(content):
            kind = part.get("type") if isinstance(part, dict) else None
            if kind not in (*cls.part_types, *thought_types, "refusal"):
                found = f"the type `{kind[:64]}`" if isinstance(kind, str) else "no `type`"
                raise ValueError(f"part {index} has {found}; use one of {', '.join(cls.part_types)}")
        return content


class ChatMessage(_Message):
    """A message from anyone. It can name no local file."""

    content: list[Part] = Field(default_factory=list)


class LocalMessage(_Message):
    """A message from the program that runs the Python client."""

    part_types = (*_Message.part_types, "image")

    content: list[PartOrLocalImage] = Field(default_factory=list)


def job_messages(
    builder: JobBuilder,
    given_messages: Sequence[ChatMessage | LocalMessage],
    files: Mapping[str, bytes],
    detail: str = "auto",
    max_pixels: int = 0,
    pages: str = "",
    dpi: int = 0,
    min_pixels: int = 0,
    fps: float = 0,
    num_frames: int = 0,
    for_videos: Mapping[str, Any] | None = None,
) -> list[Message]:
    """`files` holds uploaded files by id. The options after it apply to each image that lacks its own.

    `for_videos` holds those that videos get in their place.
    """
    general = ImageOptions.model_construct(
        max_pixels=max_pixels, min_pixels=min_pixels, fps=fps, num_frames=num_frames
    ).model_copy(update={"detail": detail})
    of_videos = general if for_videos is None else ImageOptions.model_construct(**for_videos)

    def source(image: str | bytes | Path, own: ImageOptions, is_video: bool | None) -> ImageSource:
        # The two mean something else together, so they are never mixed.
        timed = own if own.fps or own.num_frames or is_video is False else of_videos
        frames = timed.fps or 0, timed.num_frames or 0
        if is_video is None and for_videos is not None:
            is_video = videos.is_video(image, any(frames))
        shared = of_videos if is_video else general
        # Where an image's own limit and the request's other one cross, its own wins.
        most = own.max_pixels or (max(shared.max_pixels, own.min_pixels) if shared.max_pixels else 0)
        least = own.min_pixels or min(shared.min_pixels, own.max_pixels or shared.min_pixels)
        options = own.detail or shared.detail or "auto", most, own.pages or pages, own.dpi or dpi, least
        return builder.image(image, *options, *frames, is_video)

    messages = []
    waiting: dict[str, ToolCall] = {}  # the last answer's calls that have no result yet, by id
    for message_index, given in enumerate(given_messages):
        thoughts = "\n".join(
            filter(None, (part.thought for part in given.content if isinstance(part, ThoughtPart)))
        )
        message = Message(
            role="system" if given.role == "developer" else given.role,
            tool_calls=[call.for_job() for call in given.tool_calls],
            reasoning=given.reasoning_content or given.reasoning or thoughts,
        )
        if message.tool_calls:
            for number, call in enumerate(message.tool_calls):
                call.id = call.id or f"call_{message_index}_{number}"
            waiting = {call.id: call for call in message.tool_calls[:MAX_MATCHED_CALLS]}
        if given.role == "tool":
            fitting = (call.id for call in waiting.values() if given.name in (None, "", call.name))
            message.tool_call_id = given.tool_call_id or next(fitting, f"message_{message_index}")
            waiting.pop(message.tool_call_id, None)
        for part_index, part in enumerate(given.content):
            if isinstance(part, TextPart):
                message.parts.add(text=part.text)
            elif isinstance(part, RefusalPart):
                message.parts.add(text=part.refusal)
            elif not isinstance(part, ThoughtPart):
                try:
                    message.parts.add(image=source(*part.image_and_options(files), part.is_video))
                except ImageError as error:
                    raise ImageError(
                        error.message, f"messages[{message_index}].content[{part_index}]"
                    ) from None
        if given.refusal or not message.parts:
            message.parts.add(text=given.refusal)
        messages.append(message)
    return messages
