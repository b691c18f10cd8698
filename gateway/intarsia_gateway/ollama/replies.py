"""A job's answer in Ollama's shapes: one object, or a line for each part of it (NDJSON)."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from intarsia.errors import IntarsiaError
from intarsia.jobs.results import Choice, Delta, Result
from intarsia.jobs.tools import json_object
from intarsia.v1.jobs_pb2 import Event, ToolCall
from intarsia.wire.logprobs import logprob_entries
from intarsia_gateway.http.stream_formats import StreamEncoder
from intarsia_gateway.ollama.errors import error_body
from intarsia_gateway.ollama.history import Turn, context_of

Json = dict[str, Any]


@dataclass(frozen=True)
class Replies:
    """/api/chat puts the answer in `message`, and /api/generate in `response`."""

    model: str
    is_chat: bool
    turns: list[Turn] | None = None  # before the answer, where the reply has a `context`
    began: float = field(default_factory=time.monotonic)

    def part(self, answer: Choice | None = None) -> Json:
        answer = answer or Choice(0)
        said: Json = (
            {"role": "assistant", "content": answer.text} if self.is_chat else {"response": answer.text}
        )
        if answer.reasoning:
            said["thinking"] = answer.reasoning
        if answer.tool_calls:
            said["tool_calls"] = [_call_json(call) for call in answer.tool_calls]
        return {
            "model": self.model,
            "created_at": datetime.now(UTC),
            **({"message": said} if self.is_chat else said),
            "done": False,
            **({"logprobs": logprob_entries(answer.logprobs)} if answer.logprobs else {}),
        }

    def empty(self, reason: str) -> Json:
        return {**self.part(), "done": True, "done_reason": reason}

    def whole(self, result: Result) -> Json:
        return self.part(result.choices[0]) | self.totals(result)

    def totals(self, result: Result) -> Json:
        usage, times = result.usage, result.timeline
        seconds = {
            "total_duration": time.monotonic() - self.began,
            "load_duration": times.queue_seconds,
            "prompt_eval_duration": times.fetch_seconds + times.encode_seconds + times.prefill_seconds,
            "eval_duration": times.decode_seconds,
        }
        return {
            "done": True,
            "done_reason": "stop" if result.choices[0].finish_reason in ("stop", "tool_calls") else "length",
            **({"context": context_of([*self.turns, Turn("assistant", result.text)])} if self.turns else {}),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "eval_count": usage.completion_tokens,
            # In nanoseconds, and never 0, since clients divide by them.
            **{name: max(1, round(value * 1e9)) for name, value in seconds.items()},
        }


class LineEncoder(StreamEncoder):
    content_type = b"application/x-ndjson"

    def __init__(self, job_id: str, replies: Replies) -> None:
        self.keep_alive = _line(replies.part())  # clients parse every line, even a blank one
        self._replies = replies
        self._result = Result(job_id)

    def encode(self, number: int, event: Event) -> bytes | None:
        result = self._result
        num_calls = len(result.tool_calls)
        result.add(event)
        if result.error:
            raise result.error
        if event.HasField("final"):
            return _line(self._replies.part() | self._replies.totals(result))
        delta = Delta.from_tokens(event.tokens, number)
        delta.tool_calls = result.tool_calls[num_calls:]  # a call is sent whole
        has_news = delta.text or delta.reasoning or delta.tool_calls or delta.logprobs
        return _line(self._replies.part(delta)) if has_news else None

    def failure(self, error: IntarsiaError) -> bytes:
        return _line(error_body(error))


def _call_json(call: ToolCall) -> Json:
    arguments = json_object(call.arguments, "arguments")
    return {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}


def _line(value: Json) -> bytes:
    return to_json(value) + b"\n"
