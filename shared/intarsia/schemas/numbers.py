"""Numbers that llguidance would round, since it reads each of a schema's as a double."""

import json
import math
from collections.abc import Iterator
from typing import Any

from intarsia.schemas.nodes import Node

LARGEST_EXACT = 2**53
_LARGEST_BOUND = 9 * 10**18  # llguidance counts in 64 bits
_MAX_DIGITS = 40  # of a bound that is spelt out; 128 bits have 39
# Each bound's side, and how far inside it the first whole number lies.
_BOUNDS = {"minimum": (-1, 0), "exclusiveMinimum": (-1, 1), "maximum": (1, 0), "exclusiveMaximum": (1, 1)}
BOUNDS = frozenset(_BOUNDS)


def is_big(value: Any) -> bool:
    """Whether it is, or holds, a number that llguidance may write as another."""
    if isinstance(value, dict | list):
        return any(map(is_big, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) > LARGEST_EXACT


def has_big_bound(node: Node) -> bool:
    return any(isinstance(bound := node.get(name), int | float) and is_big(bound) for name in BOUNDS)


def for_llguidance(schema: Any, keeps_fixed_values: bool = True) -> Any:
    """With big bounds drawn in to doubles. Raises ValueError for a fixed value that would be changed."""

    def drawn_in(node: Node) -> Node:
        if keeps_fixed_values and is_big([node.get("const"), node.get("enum")]):
            raise ValueError("a fixed number above 2^53 cannot be kept exact beside these other rules")
        for name, (side, _) in _BOUNDS.items():
            if isinstance(bound := node.get(name), int | float) and is_big(bound):
                near = float(max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND)))
                if side * near > side * bound + _LARGEST_BOUND // 2**52 or math.isinf(bound * -side):
                    raise ValueError(f"its `{name}` is too large for any number but an integer")
                node[name] = math.nextafter(near, -side * math.inf) if side * near >= side * bound else near
        return node

    return json.loads(json.dumps(schema), object_hook=drawn_in)


def whole_bounds(node: Node) -> tuple[int, int]:
    """The least and the greatest integer that the node allows, of those that can be spelt out."""
    ends = dict.fromkeys((-1, 1), 10**_MAX_DIGITS - 1)
    for name, (side, step) in _BOUNDS.items():
        if isinstance(bound := node.get(name), int | float) and side * bound <= ends[side]:
            ends[side] = math.ceil(side * bound) - 1 if step else math.floor(side * bound)
    return -ends[-1], ends[1]


def integers_pattern(least: int, most: int) -> str:
    """A regular expression for the integers in this range, with both ends."""
    if least > most:
        raise ValueError("no integer lies within its bounds")
    negative = (f"-{pattern}" for pattern in _naturals(max(1, -most), -least))
    return "|".join([*negative, *_naturals(max(0, least), most)])


def _naturals(least: int, most: int) -> Iterator[str]:
    """Each pattern is some fixed digits, a range for the next, and then any digits."""
    while least <= most:
        free = 0
        while least and least % 10 ** (free + 1) == 0 and least + 10 ** (free + 1) - 1 <= most:
            free += 1
        head, first = divmod(least // 10**free, 10)
        last = min(9, first + (most - least + 1) // 10**free - 1)
        yield f"{head or ''}[{first}-{last}][0-9]{{{free}}}"
        least += (last - first + 1) * 10**free
