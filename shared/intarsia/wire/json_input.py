"""JSON from clients, parsed within limits."""

import codecs
from typing import Any

from pydantic_core import from_json

from intarsia.errors import InvalidRequest

# A parsed value takes dozens of times the bytes of its text, so the size limit alone does not bound memory.
MAX_VALUES = 1_000_000

# What the parser's words mean for the sender.
_HINTS = {
    "hex escape": "a string holds half of a surrogate pair, as when text is cut inside an emoji",
    "unicode code point": "it must be encoded as UTF-8",
}


def parse_object(data: bytes, max_depth: int) -> dict[str, Any]:
    if len(data) > MAX_VALUES and (count := sum(_count(data, mark) for mark in b",[{")) > MAX_VALUES:
        raise InvalidRequest(f"the JSON has {count} commas and brackets, and the limit is {MAX_VALUES}")
    try:
        value = from_json(data.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(max_depth) from None
        hint = next((f"; {hint}" for words, hint in _HINTS.items() if words in str(error)), "")
        raise InvalidRequest(f"not valid JSON: {error}{hint}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("the JSON must be an object")
    level: list[Any] = [value]
    for _ in range(max_depth):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return value
    raise _too_deep(max_depth)


def _count(data: bytes, mark: int) -> int:
    """`find` crosses an inline image many times faster than `count`, so it goes first."""
    found = start = 0
    while found < 1000:
        start = data.find(mark, start) + 1
        if not start:
            return found
        found += 1
    return found + data.count(mark, start)


def _too_deep(max_depth: int) -> InvalidRequest:
    return InvalidRequest(f"the JSON is nested more than {max_depth} levels deep (--max-json-depth)")
