"""A job's events as the chunks of a streamed chat completion."""

from typing import Any

from pydantic_core import to_json

from intarsia.errors import IntarsiaError
from intarsia.jobs.results import count_tokens, error_of, settle_usage
from intarsia.jobs.tools import call_json
from intarsia.v1.jobs_pb2 import Event, Tokens, ToolCall, Usage
from intarsia.wire.openai.completions import logprobs_json, usage_json
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.http.stream_formats import SseEncoder, sse_event
from intarsia_gateway.http.submitting import Accepted

_ROLE = b'{"index":%d,"delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null}'


class ChunkEncoder(SseEncoder):
    """Makes at most one chunk of each event, and sends those whose number is above `after`."""

    def __init__(self, job: Accepted, num_choices: int, include_usage: bool, after: int) -> None:
        fixed = {"id": job.id, "object": "chat.completion.chunk", "created": job.created, "model": job.model}
        # Most of a chunk never changes, so it is serialised once.
        self._head = to_json(fixed)[:-1] + b',"choices":['
        self._tail = b'],"usage":null}' if include_usage else b"]}"
        self._num_choices = num_choices
        self._include_usage = include_usage
        self._usage = Usage()
        self._after = after

    def encode(self, number: int, event: Event) -> bytes | None:
        chunk = self._chunk(event)  # even if the client already has it, since it counts towards usage
        return sse_event(chunk, number) if chunk and number > self._after else None

    def ending(self) -> bytes:
        return sse_event(b"[DONE]")

    def failure(self, error: IntarsiaError) -> bytes:
        return sse_event(to_json(error_body(error)))

    def _chunk(self, event: Event) -> bytes | None:
        """Raises the error of a job that failed."""
        match event.WhichOneof("event"):
            case "tokens":
                return self._tokens(event.tokens)
            case "started":
                self._usage.prompt_tokens = event.started.prompt_tokens
                self._usage.image_tokens = event.started.image_tokens
                return (
                    self._head + b",".join(_ROLE % index for index in range(self._num_choices)) + self._tail
                )
            case "final":
                if error := error_of(event.final):
                    raise error
                if self._include_usage:
                    settle_usage(self._usage, event.final)
                    return b'%b],"usage":%b}' % (self._head, to_json(usage_json(self._usage)))
        return None

    def _tokens(self, tokens: Tokens) -> bytes | None:
        count_tokens(self._usage, tokens)
        delta, logprobs, reason = _delta(tokens), tokens.logprobs, tokens.finish_reason
        if not (delta or logprobs or reason):
            return None
        return b'%b{"index":%d,"delta":%b,"logprobs":%b,"finish_reason":%b}%b' % (
            self._head,
            tokens.choice,
            to_json(delta),
            to_json(logprobs_json(logprobs)) if logprobs else b"null",
            to_json(reason) if reason else b"null",
            self._tail,
        )


def _delta(tokens: Tokens) -> dict[str, Any]:
    delta: dict[str, Any] = {}
    if reasoning := tokens.reasoning:
        delta["reasoning_content"] = reasoning
    if text := tokens.text:
        delta["content"] = text
    if tokens.tool_calls:
        delta["tool_calls"] = [*map(_call_piece, tokens.tool_calls)]
    return delta


def _call_piece(piece: ToolCall) -> dict[str, Any]:
    rest = call_json(piece) if piece.id else {"function": {"arguments": piece.arguments}}
    return {"index": piece.index, **rest}
