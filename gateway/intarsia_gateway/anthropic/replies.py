"""A job's answer as a message, whole or streamed."""

from collections.abc import Iterator
from dataclasses import dataclass

from intarsia.errors import IntarsiaError
from intarsia.jobs.results import Result
from intarsia.jobs.tools import json_object
from intarsia.v1.jobs_pb2 import Event, Tokens, ToolCall, Usage
from intarsia_gateway.anthropic.blocks import Json
from intarsia_gateway.anthropic.errors import error_body
from intarsia_gateway.http.stream_formats import SseEncoder, named_sse_event
from intarsia_gateway.http.submitting import Accepted

_SIGNATURE = "unsigned"  # some clients drop a thought whose signature is empty


@dataclass(frozen=True)
class Replies:
    job: Accepted
    max_tokens: int | None

    def begun(self, usage: Usage) -> Json:
        return {
            "id": f"msg_{self.job.id.removeprefix('job_')}",
            "type": "message",
            "role": "assistant",
            "model": self.job.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage_json(usage),
        }

    def whole(self, result: Result) -> Json:
        content: list[Json] = []
        if result.reasoning:
            content.append({"type": "thinking", "thinking": result.reasoning, "signature": _SIGNATURE})
        if result.text:
            content.append({"type": "text", "text": result.text})
        content += (_tool_use(call, json_object(call.arguments, "input")) for call in result.tool_calls)
        return self.begun(result.usage) | {"content": content} | self.ending(result)

    def ending(self, result: Result) -> Json:
        choice = result.choices[0]
        if choice.finish_reason == "stop":
            reason = "stop_sequence" if choice.stop_string else "end_turn"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        elif choice.finish_reason == "length" and result.usage.completion_tokens != self.max_tokens:
            reason = "model_context_window_exceeded"
        else:
            reason = "max_tokens"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string or None}


class MessageEncoder(SseEncoder):
    keep_alive = named_sse_event({"type": "ping"})

    def __init__(self, replies: Replies) -> None:
        self._replies = replies
        self._result = Result(replies.job.id)
        self._index = -1  # of the last block
        self._open_type = ""

    def encode(self, number: int, event: Event) -> bytes:
        return b"".join(map(named_sse_event, self._changes(event)))

    def failure(self, error: IntarsiaError) -> bytes:
        return named_sse_event(error_body(error))

    def _changes(self, event: Event) -> Iterator[Json]:
        (result := self._result).add(event)
        if result.error:
            raise result.error
        if event.HasField("started"):
            yield {"type": "message_start", "message": self._replies.begun(result.usage)}
        elif event.HasField("tokens"):
            yield from self._add(event.tokens)
        else:
            yield from self._close()
            ending = self._replies.ending(result)
            yield {"type": "message_delta", "delta": ending, "usage": _usage_json(result.usage)}
            yield {"type": "message_stop"}

    def _add(self, tokens: Tokens) -> Iterator[Json]:
        if tokens.reasoning:
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta(type="thinking_delta", thinking=tokens.reasoning)
        if tokens.text:
            yield from self._open({"type": "text", "text": ""})
            yield self._delta(type="text_delta", text=tokens.text)
        for piece in tokens.tool_calls:
            yield from self._open(_tool_use(piece, {}))
            if piece.arguments:
                yield self._delta(type="input_json_delta", partial_json=piece.arguments)
            if piece.is_complete:
                yield from self._close()

    def _open(self, block: Json) -> Iterator[Json]:
        """Unless a block of its type is open."""
        if block["type"] != self._open_type:
            yield from self._close()
            self._index, self._open_type = self._index + 1, block["type"]
            yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Json]:
        if self._open_type == "thinking":
            yield self._delta(type="signature_delta", signature=_SIGNATURE)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_type = ""

    def _delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": delta}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage_json(usage: Usage) -> Json:
    """Here the cached tokens are no part of `input_tokens`."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
