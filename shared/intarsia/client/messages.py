"""Checks the Python client's messages with the parser that the gateway uses.

That parser expects JSON's types, so the other values that Python programs pass are converted first.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from intarsia.client.images import locate
from intarsia.errors import InvalidRequest
from intarsia.jobs.openai_messages import LocalMessage
from intarsia.jobs.request_validation import Schema, validate
from intarsia.jobs.surrogates import mended
from intarsia.jobs.tools import call_json
from intarsia.v1.jobs_pb2 import ToolCall


class _Chat(Schema):
    messages: list[LocalMessage]


def parse_messages(messages: Iterable[Mapping[str, Any]]) -> list[LocalMessage]:
    """Unknown keys are ignored, since programs often keep notes of their own in a chat's history."""
    try:
        return validate(_Chat, {"messages": [*map(_plain_message, messages)]}).messages
    except InvalidRequest as error:
        raise InvalidRequest(f"the prompt is malformed: {error.message}", error.param) from None


def _plain_message(message: Mapping[str, Any]) -> dict[str, Any]:
    is_assistants = message.get("role") == "assistant"
    content = message.get("content") or "" if is_assistants else message["content"]
    calls = message.get("tool_calls") or () if is_assistants else ()
    return {
        **{name: mended(value) if isinstance(value, str) else value for name, value in message.items()},
        "content": mended(content) if isinstance(content, str) else [*map(_plain_part, content)],
        "tool_calls": [call_json(call) if isinstance(call, ToolCall) else mended(call) for call in calls],
        "reasoning": mended(reasoning) if isinstance(reasoning := message.get("reasoning"), str) else None,
    }


def _plain_part(part: Mapping[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": None}:
            return {**part, "text": ""}
        case {"type": "image", "image": image}:
            return {**_plain_options(part), "image": locate(image)}
        case {"type": "image_url" as kind, "image_url": {"url": url} as options} | {
            "type": "video_url" as kind,
            "video_url": {"url": url} as options,
        }:
            # Never a path, since such messages often come from someone else.
            return {**_plain_options(part), kind: {**_plain_options(options), "url": mended(str(url))}}
    return {**mended(part)}


def _plain_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """As in `submit`, 0 means that an option is not set. One page may be given as a number."""
    return {
        **options,
        "max_pixels": options.get("max_pixels") or None,
        "dpi": options.get("dpi") or None,
        "fps": options.get("fps") or None,
        "num_frames": options.get("num_frames") or None,
        "pages": str(options["pages"]) if type(options.get("pages")) is int else options.get("pages"),
    }
