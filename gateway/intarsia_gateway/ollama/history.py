"""The `context` of /api/generate: the conversation's own text as numbers, so that nothing is stored for it.

Each number is 2**24 plus three bytes, which keeps it above any token id. A turn is a byte that UTF-8 never
uses, and then its text.
"""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

_BASE = 2**24
_PADDING = b"\xf8"


class Turn(NamedTuple):
    role: Literal["system", "user", "assistant"]
    text: str
    had_images: bool = False


_MARKS = {
    Turn("system", ""): b"\xfc",
    Turn("user", ""): b"\xfd",
    Turn("user", "", had_images=True): b"\xfe",
    Turn("assistant", ""): b"\xff",
}
_BLANK_TURNS = {mark: turn for turn, mark in _MARKS.items()}
_TURN = re.compile(rb"([\xfc-\xff])([^\xf8\xfc-\xff]*)")


def context_of(turns: Iterable[Turn]) -> list[int]:
    data = b"".join(_MARKS[turn._replace(text="")] + turn.text.encode() for turn in turns)
    data += _PADDING * (-len(data) % 3)
    return [_BASE + int.from_bytes(data[at : at + 3]) for at in range(0, len(data), 3)]


def turns_of(context: Any) -> list[Turn]:
    """Some clients keep only the last numbers. Those then count from their first whole question."""
    if not isinstance(context, list) or not all(
        isinstance(number, int | float) and _BASE <= number < 2 * _BASE for number in context
    ):
        raise ValueError("it is not one that this server gave; leave it out to start afresh")
    data = b"".join((int(number) - _BASE).to_bytes(3) for number in context)
    turns = [
        _BLANK_TURNS[mark]._replace(text=text.decode(errors="replace")) for mark, text in _TURN.findall(data)
    ]
    return turns[1:] if turns and turns[0].role == "assistant" else turns
