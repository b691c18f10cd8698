"""The conversation that a stored response answered, as items."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import UPLOAD_SCHEME
from intarsia.jobs.request_validation import Schema
from intarsia.v1.common_pb2 import DETAIL_HIGH, DETAIL_LOW
from intarsia.v1.jobs_pb2 import Message, Part
from intarsia_gateway.openai.responses.ids import input_id_of
from intarsia_gateway.openai.responses.stored import StoredResponse
from intarsia_gateway.openai.responses.tools import Json, call_fields, custom_input

_DETAILS = {DETAIL_LOW: "low", DETAIL_HIGH: "high"}


class PageQuery(Schema):
    after: str = ""
    limit: int = Field(default=20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def page_of_input(stored: StoredResponse, query: PageQuery) -> Json:
    items = [
        {"id": input_id_of(stored.job.id, index), "status": "completed", **item}
        for index, item in enumerate(_items(stored))
    ][:: 1 if query.order == "asc" else -1]
    ids = ["", *(item["id"] for item in items)]
    if query.after not in ids:
        raise InvalidRequest(f"the response's input has no item {query.after[:80]!r}", "after")
    rest = items[ids.index(query.after) :]
    page = rest[: query.limit]
    return {
        "object": "list",
        "data": page,
        "first_id": page[0]["id"] if page else None,
        "last_id": page[-1]["id"] if page else None,
        "has_more": len(rest) > len(page),
    }


def _items(stored: StoredResponse) -> Iterator[Json]:
    fields = call_fields(stored.view.echo.get("tools", ()))
    call_types: dict[str, str] = {}
    for message in stored.messages:
        if message.role == "assistant":
            yield from _said(message)
        elif message.role == "tool":
            kind, parts = call_types.get(message.tool_call_id, "function_call"), [*map(_part, message.parts)]
            output = parts[0].get("text", parts) if len(parts) == 1 else parts
            yield {"type": f"{kind}_output", "call_id": message.tool_call_id, "output": output}
        else:
            yield {"type": "message", "role": message.role, "content": [*map(_part, message.parts)]}
        for call in message.tool_calls:
            own = fields.get(call.name, {"type": "function_call", "name": call.name})
            call_types[call.id] = own["type"]
            if own["type"] == "function_call":
                yield {**own, "call_id": call.id, "arguments": call.arguments}
            else:
                yield {**own, "call_id": call.id, "input": custom_input(call.arguments)}


def _said(message: Message) -> Iterator[Json]:
    if thought := message.reasoning:
        yield {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]}
    texts = [part.text for part in message.parts if part.text]
    if content := [{"type": "output_text", "text": text, "annotations": []} for text in texts]:
        yield {"type": "message", "role": "assistant", "content": content}


def _part(part: Part) -> Json:
    """A file that came inline or by its id is listed without its data."""
    if not part.HasField("image"):
        return {"type": "input_text", "text": part.text}
    url = None if part.image.url.startswith(UPLOAD_SCHEME) else part.image.url
    if part.image.is_video:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_image", "image_url": url, "detail": _DETAILS.get(part.image.detail, "auto")}
