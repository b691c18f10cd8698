"""Shows the model the schema of its answer. A grammar holds it to the shape, but cannot say what is meant."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from intarsia.schemas.nodes import subschemas
from intarsia.v1.jobs_pb2 import Chat, Message, Part
from intarsia_worker.text.calls.prompting import must_call

_WORD = re.compile(r"\w+")
_FIELD = "_field"  # pairs with a word of a field's name, whose neighbours depend on the order
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[nrt])+")


def with_schema(given: Chat, schema_text: str, max_length: int) -> Chat:
    """The schema ends the last user message. Past `max_length` characters, only its descriptions do."""
    schema = json.loads(schema_text)
    if must_call(given) or schema in ({}, {"type": "object"}) or _is_shown(schema, given):
        return given
    if len(text := json.dumps(schema, ensure_ascii=False)) <= max_length:
        request = f"Answer in JSON that follows this schema:\n{text}"
    else:
        request = "\n".join(["Answer in JSON.", *_descriptions(schema)])
    chat = Chat()
    chat.CopyFrom(given)
    if users := [message for message in chat.messages if message.role == "user"]:
        if users[-1].parts and users[-1].parts[-1].HasField("text"):
            users[-1].parts[-1].text += "\n\n" + request
        else:
            users[-1].parts.add(text=request)
    else:
        place = len(chat.messages) - chat.continue_final_message
        chat.messages.insert(place, Message(role="user", parts=[Part(text=request)]))
    return chat


def _descriptions(schema: Any) -> Iterator[str]:
    for path, node in subschemas(schema):
        if isinstance(description := node.get("description"), str):
            name = path.replace("properties.", "").rstrip(".")
            yield f"{name}: {description}" if name else description


def _is_shown(schema: Any, chat: Chat) -> bool:
    """By pairs of words, so that layout, quotes and the order of keys do not count."""
    missing = {pair for phrase in _phrases(schema) for pair in pairwise(_words(phrase))}
    if not missing:
        return False
    for text in (part.text for message in chat.messages for part in message.parts):
        if "{" in text:
            missing.difference_update(pairwise(_words(text)), ((_FIELD, word) for word in _words(text)))
    return not missing


def _phrases(value: Any, key: str = "") -> Iterator[str]:
    """Each keyword with its text, but for those that clients add and drop on the way."""
    if isinstance(value, dict):
        for name, item in value.items():
            if name == "properties" and isinstance(item, dict):
                for own, part in item.items():
                    yield from (f"{_FIELD} {word}" for word in _words(own))
                    yield from _phrases(part)
            elif name not in ("title", "required", "$schema"):
                yield from _phrases(item, name)
    elif isinstance(value, list) and not any(isinstance(item, dict | list) for item in value):
        yield " ".join([key, *(item for item in value if isinstance(item, str))])
    elif isinstance(value, list):
        yield from (phrase for item in value for phrase in _phrases(item))
    elif isinstance(value, str):
        yield f"{key} {value}"


def _words(text: str) -> Iterator[str]:
    unescaped = _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)
    return (word[0] for word in _WORD.finditer(unescaped))
