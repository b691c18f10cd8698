"""From a request for a response, and the stored responses that it names, to a job."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Self

from intarsia.errors import InvalidRequest, NotFound
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.openai_messages import ChatMessage, job_messages
from intarsia.jobs.request_validation import validate
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Message, Part, Sampling
from intarsia.wire.openai.response_format import described
from intarsia.wire.statuses import HttpError
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body
from intarsia_gateway.openai.responses.ids import place_of
from intarsia_gateway.openai.responses.items import (
    AdditionalTools,
    Attachment,
    ItemReference,
    WholeItem,
    as_input,
    is_text_file,
)
from intarsia_gateway.openai.responses.output import Json
from intarsia_gateway.openai.responses.request import ResponseRequest
from intarsia_gateway.openai.responses.stored import StoredResponse, find_response, note_of

MAX_REFERENCES = 1024

_PREVIOUS = "previous_response_id"


@dataclass(frozen=True)
class Conversation:
    """A request, with all that it refers to read from Redis."""

    request: ResponseRequest
    items: list[WholeItem]
    previous: StoredResponse | None = None
    previous_uploads: Mapping[str, bytes] = field(default_factory=dict)
    text_file_ids: frozenset[str] = frozenset()

    @classmethod
    async def gather(cls, gateway: Gateway, request: ResponseRequest, body: Body) -> Self:
        found = cls(request, await _whole_items(gateway, request))
        text_file_ids = set()
        for file_id in found.file_ids:
            with suppress(NotFound):  # which is reported when the files are read
                if is_text_file((await gateway.files.get(file_id)).filename):
                    text_file_ids.add(file_id)
        found = replace(found, text_file_ids=frozenset(text_file_ids))
        if not request.previous_response_id:
            return found
        previous = await _previous_response(gateway, request.previous_response_id)
        uploads = await gateway.kept_uploads.read(previous.handles, body.reserve)
        if len(uploads) < len(previous.handles):
            message = "a file of the previous response is no longer kept; send the whole conversation again"
            raise HttpError(400, "previous_response_not_found", message, _PREVIOUS)
        return replace(found, previous=previous, previous_uploads=uploads)

    @property
    def model_name(self) -> str:
        return self.request.model or (self.previous.job.model if self.previous else "")

    @property
    def file_ids(self) -> set[str]:
        parts = (part for item in self.items for part in item.parts)
        return {part.file_id for part in parts if isinstance(part, Attachment) and part.file_id}

    def submission(self, settings: Settings, model: str, files: Mapping[str, bytes]) -> Submission:
        """Slow for large files."""
        request, builder = self.request, JobBuilder(settings, model)
        messages = []
        if request.instructions:
            messages.append(Message(role="system", parts=[Part(text=request.instructions)]))
        if previous := self.previous:
            messages += self._history(builder, previous)
            messages += self._messages(builder, map(as_input, previous.view.output.items), files)
        messages += self._messages(builder, self.items, files)
        submission = builder.chat(messages, self._sampling(), options=request.chat_options())
        if request.is_stored:
            submission.job.note = note_of(request.echo(), request.tool_places)
        return submission

    def _history(self, builder: JobBuilder, previous: StoredResponse) -> list[Message]:
        images, hashes = previous.images, previous.view.output.content_hashes
        for image in images:
            builder.image(self.previous_uploads.get(image.url, image.url), is_video=image.is_video)
        if len(hashes) == len(images):  # a link may show another picture by now
            for image, content_hash in zip(images, hashes, strict=True):
                image.content_hash = content_hash
        return previous.messages

    def _messages(
        self, builder: JobBuilder, items: Iterable[WholeItem], files: Mapping[str, bytes]
    ) -> list[Message]:
        text_files = {file_id: files[file_id] for file_id in self.text_file_ids}
        messages: list[Message] = []
        for index, item in enumerate(items):
            try:
                content = [part.as_chat_part(text_files) for part in item.parts]
                given = validate(ChatMessage, {**item.chat_fields(), "content": content})
                [message] = job_messages(builder, [given], files)
            except InvalidRequest as error:
                raise type(error)(error.message, f"input[{index}]") from None
            messages.append(message)
        turns = []
        for role, run in groupby(messages, lambda message: message.role):
            same_role = list(run)
            turns += [_one_turn(same_role)] if role == "assistant" else same_role
        return turns

    def _sampling(self) -> Sampling:
        wanted = self.request.text.format
        sampling = self.request.sampling(
            None if wanted.type == "text" else described(wanted.schema_, wanted.description)
        )
        sampling.MergeFrom(Sampling(logprobs=self.request.num_logprobs))
        return sampling


def _one_turn(items: list[Message]) -> Message:
    """An assistant's reasoning, text and calls are separate items, and one turn of a chat."""
    blank = Part(text="")
    return Message(
        role="assistant",
        reasoning="".join(item.reasoning for item in items),
        parts=[part for item in items for part in item.parts if part != blank] or [blank],
        tool_calls=[call for item in items for call in item.tool_calls],
    )


async def _previous_response(gateway: Gateway, response_id: str) -> StoredResponse:
    try:
        previous = await find_response(gateway.queue, response_id)
    except NotFound as error:
        raise HttpError(400, "previous_response_not_found", error.message, _PREVIOUS) from None
    result = previous.view.output.result
    if result.status == "unfinished":
        raise InvalidRequest("the previous response has not finished; wait for it, or cancel it", _PREVIOUS)
    if result.error and result.status == "failed":
        raise InvalidRequest(f"the previous response failed: {result.error.message}", _PREVIOUS)
    return previous


async def _whole_items(gateway: Gateway, request: ResponseRequest) -> list[WholeItem]:
    if (count := sum(isinstance(item, ItemReference) for item in request.input)) > MAX_REFERENCES:
        raise InvalidRequest(f"`input` has {count} references, and the limit is {MAX_REFERENCES}", "input")
    items: list[WholeItem] = []
    outputs: dict[str, list[Json]] = {}
    for index, item in enumerate(request.input):
        if isinstance(item, ItemReference):
            items.append(await _referred_item(gateway, item.id, f"input[{index}]", outputs))
        elif not isinstance(item, AdditionalTools):
            items.append(item)
    return items


async def _referred_item(
    gateway: Gateway, item_id: str, param: str, outputs: dict[str, list[Json]]
) -> WholeItem:
    """`outputs` keeps the items of each response that was read, so that it is read once."""
    if place := place_of(item_id):
        response_id, index = place
        with suppress(NotFound, IndexError):
            if response_id not in outputs:
                outputs[response_id] = (await find_response(gateway.queue, response_id)).view.output.items
            return as_input(outputs[response_id][index])
    raise InvalidRequest(f"no stored response has the item {item_id[:80]!r}; send the item itself", param)
