"""A stored response is a job with a note, which holds the request's settings. It lasts as long as its job."""

from dataclasses import dataclass

from pydantic_core import from_json, to_json

from intarsia.errors import NotFound
from intarsia.jobs.builder import UPLOAD_SCHEME
from intarsia.queue import JobQueue
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Job, Message
from intarsia_gateway.http.submitting import Accepted
from intarsia_gateway.openai.responses.ids import job_id_of
from intarsia_gateway.openai.responses.output import Json
from intarsia_gateway.openai.responses.view import ResponseView
from intarsia_gateway.storage.base import FORMAT_VERSION, check_version

_OPENING = b'{"response":'  # any producer may leave a note, and this tells ours from the others


def note_of(echo: Json, tool_places: list[int]) -> bytes:
    return to_json({"response": echo, "tool_places": tool_places, "version": FORMAT_VERSION})


@dataclass(frozen=True)
class StoredResponse:
    job: Job
    view: ResponseView
    is_queued: bool
    tool_places: list[int]  # of the job's tools, in the request's

    @property
    def messages(self) -> list[Message]:
        """Less its instructions, which hold for one response only."""
        return self.job.chat.messages[1 if self.view.echo["instructions"] else 0 :]

    @property
    def images(self) -> list[ImageSource]:
        parts = (part for message in self.job.chat.messages for part in message.parts)
        return [part.image for part in parts if part.HasField("image")]

    @property
    def handles(self) -> set[str]:
        """Of the files that came with its conversation."""
        return {image.url for image in self.images if image.url.startswith(UPLOAD_SCHEME)}


async def find_response(queue: JobQueue, response_id: str, with_output: bool = True) -> StoredResponse:
    job_id = job_id_of(response_id)
    missing = NotFound(
        f"there is no response {response_id[:64]!r}; it was not stored, was deleted, "
        "or has expired (--result-ttl-seconds)"
    )
    try:
        status, job = await queue.status(job_id), await queue.job(job_id)
        events = await queue.read_log(job_id) if with_output else []
    except NotFound:
        raise missing from None
    if not job.note.startswith(_OPENING):
        raise missing
    note = from_json(job.note)
    check_version(f"response {response_id}", note)
    view = ResponseView(Accepted(job_id, job.model, int(status.created), resumable=True), note["response"])
    for event in events:
        view.output.add(event)
    is_queued = status.state == "queued" and not events
    return StoredResponse(job, view, is_queued, note.get("tool_places", []))
