"""A job's result as a whole chat completion."""

from collections.abc import Sequence
from typing import Any

from intarsia.jobs.results import Choice, Result
from intarsia.jobs.tools import call_json
from intarsia.v1.jobs_pb2 import Logprobs, Usage
from intarsia.wire.logprobs import logprob_entries


def completion_json(result: Result, model: str, created: int) -> dict[str, Any]:
    return {
        "id": result.id,
        "object": "chat.completion",
        "created": created,
        "model": model,
        "choices": [choice_json(choice) for choice in result.choices],
        "usage": usage_json(result.usage),
    }


def choice_json(choice: Choice) -> dict[str, Any]:
    return {
        "index": choice.index,
        "message": _message_json(choice),
        "logprobs": logprobs_json(choice.logprobs),
        "finish_reason": choice.finish_reason,
    }


def usage_json(usage: Usage) -> dict[str, Any]:
    counts: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens, "image_tokens": usage.image_tokens},
    }
    details = {"reasoning_tokens": usage.reasoning_tokens} if usage.reasoning_tokens else {}
    if usage.accepted_prediction_tokens or usage.rejected_prediction_tokens:
        details["accepted_prediction_tokens"] = usage.accepted_prediction_tokens
        details["rejected_prediction_tokens"] = usage.rejected_prediction_tokens
    if details:
        counts["completion_tokens_details"] = details
    return counts


def logprobs_json(tokens: Sequence[Logprobs]) -> dict[str, Any] | None:
    return {"content": logprob_entries(tokens), "refusal": None} if tokens else None


def _message_json(choice: Choice) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": choice.text, "refusal": None}
    if choice.reasoning:
        message["reasoning_content"] = choice.reasoning
    if choice.tool_calls:
        message |= {"content": choice.text or None, "tool_calls": [*map(call_json, choice.tool_calls)]}
    return message
