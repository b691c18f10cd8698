"""A job as a response object, whole or streamed."""

from collections.abc import Iterable, Iterator

from intarsia.errors import ImageError, IntarsiaError, InvalidRequest
from intarsia.jobs.results import error_of
from intarsia.v1.jobs_pb2 import Event, Usage
from intarsia.wire.openai.errors import error_json
from intarsia_gateway.http.stream_formats import SseEncoder, named_sse_event
from intarsia_gateway.http.submitting import Accepted
from intarsia_gateway.openai.responses.ids import response_id_of
from intarsia_gateway.openai.responses.output import CUT_SHORT, Json, Output


class ResponseView:
    """`echo` holds the request's settings, which a response repeats."""

    def __init__(self, job: Accepted, echo: Json) -> None:
        self.job = job
        self.echo = echo
        self.output = Output(job.id, echo.get("tools", ()))

    def as_json(self, status_if_unfinished: str = "in_progress") -> Json:
        result = self.output.result
        status: str = result.status
        if status == "unfinished":
            status = status_if_unfinished
        elif status == "completed" and any(choice.finish_reason in CUT_SHORT for choice in result.choices):
            status = "incomplete"
        return {
            "id": response_id_of(self.job.id),
            "object": "response",
            "created_at": self.job.created,
            "model": self.job.model,
            "status": status,
            "error": _failure_json(result.error) if result.error and status == "failed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self.output.items,
            "usage": None if result.status == "unfinished" else _usage_json(result.usage),
            **self.echo,
        }


class ResponseEncoder(SseEncoder):
    """Numbers the events from 0, the same way on every gateway, and sends those above `after`."""

    def __init__(self, view: ResponseView, after: int = -1) -> None:
        self._view = view
        self._after = after
        self._next_number = 0

    def opening(self) -> bytes:
        return self._creation() or self.keep_alive

    def encode(self, number: int, event: Event) -> bytes:
        if not self._next_number and (error := error_of(event.final)):
            raise error  # nothing was sent, so it can still have its HTTP status
        return self._creation() + self._frames(self._changes(event))

    def failure(self, error: IntarsiaError) -> bytes:
        return self._creation() + self._frames([_error_event(error)], always=True)

    def _creation(self) -> bytes:
        """The events that need no worker, unless they have been made."""
        if self._next_number:
            return b""
        if not self._view.echo["background"]:
            return self._frames([self._lifecycle("created")])
        return self._frames([self._lifecycle("created", "queued"), self._lifecycle("queued", "queued")])

    def _changes(self, event: Event) -> Iterator[Json]:
        yield from self._view.output.changes(event)
        if event.HasField("started"):
            yield self._lifecycle("in_progress")
        elif event.HasField("final"):
            response = self._view.as_json()
            if error := self._view.output.result.error:
                yield _error_event(error)
            yield {"type": f"response.{'failed' if error else response['status']}", "response": response}

    def _lifecycle(self, name: str, status: str = "in_progress") -> Json:
        return {"type": f"response.{name}", "response": self._view.as_json(status)}

    def _frames(self, changes: Iterable[Json], always: bool = False) -> bytes:
        frames = []
        for change in changes:
            number, self._next_number = self._next_number, self._next_number + 1
            if always or number > self._after:
                frames.append(named_sse_event({**change, "sequence_number": number}))
        return b"".join(frames)


def _error_event(error: IntarsiaError) -> Json:
    """The event's schema has the fields at the top, and OpenAI's clients raise only if there is `error`."""
    fields = error_json(error)
    return {**fields, "type": "error", "error": fields}


def _failure_json(error: IntarsiaError) -> Json:
    """A response's error codes are a closed list."""
    if isinstance(error, InvalidRequest):
        code = "invalid_image" if isinstance(error, ImageError) else "invalid_prompt"
    else:
        code = "server_error"
    return {"code": code, "message": error.message}


def _usage_json(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,  # those that a provider bills for
            "image_tokens": usage.image_tokens,
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
