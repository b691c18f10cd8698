"""JSON from clients, parsed within limits."""

import codecs
from typing import Any

from pydantic_core import from_json

from intarsia.errors import InvalidRequest
from intarsia.jobs.surrogates import mended_json

# A parsed value takes dozens of times the bytes of its text, so the size limit alone does not bound memory.
MAX_VALUES = 1_000_000


def parse_object(data: bytes, max_depth: int) -> dict[str, Any]:
    if len(data) > MAX_VALUES and (count := sum(_count(data, mark) for mark in b",[{")) > MAX_VALUES:
        raise InvalidRequest(f"the JSON has {count} commas and brackets, and the limit is {MAX_VALUES}")
    try:
        value = _parse(data.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep(max_depth) from None
        hint = "; it must be encoded as UTF-8" if "unicode code point" in str(error) else ""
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


def _parse(data: bytes) -> Any:
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    # Latin-1 keeps every byte, and escapes are ASCII.
    return from_json(mended_json(data.decode("latin-1")).encode("latin-1"), allow_inf_nan=False)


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
