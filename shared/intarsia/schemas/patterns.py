"""A schema's regular expression without look-arounds, which llguidance cannot follow."""

import re
from collections.abc import Iterator

MAX_PATTERN_LENGTH = 4096

# A token of a regular expression: a look-around's opening, an escape, a whole class, or one character.
_TOKEN = re.compile(r"\(\?<?[=!]|\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_WORD_EDGES = (r"\b", r"\B")

# Negative look-aheads that open the patterns of Pydantic's decimals and Zod's addresses, each with a pattern
# that says the same.
_NEGATIONS = {
    r"(?!^[-+.]*$)": r"[^-+.]",
    r"(?!\.)": r"^[^.]|^$",
    r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$",
}


def enforceable_patterns(pattern: str) -> tuple[list[str], bool]:
    """Patterns that must all match, and whether they mean just the same. If not, they allow more."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise ValueError(f"it has a pattern of more than {MAX_PATTERN_LENGTH} characters")
    pieces = list(_pieces(pattern))
    # Only at the very start is a look-ahead a second pattern for the whole string.
    is_at_start = pieces[:1] == ["^"] and not _has_alternatives(pieces)
    kept, others, is_exact = [], [], True
    for index, piece in enumerate(pieces):
        if not (piece in _WORD_EDGES or _opens_look_around(piece)):
            kept.append(piece)
            is_at_start &= index == 0
        elif is_at_start and piece in _NEGATIONS:
            others.append(_NEGATIONS[piece])
        elif is_at_start and piece.startswith("(?="):
            ahead, is_ahead_exact = enforceable_patterns(f"^(?:{piece[3:-1]})")
            others += ahead
            is_exact &= is_ahead_exact
        else:
            is_exact = False
    return ["".join(kept), *others], is_exact


def for_whole_text(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it has anchors. This must match all of the text."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    spelt = []
    for tokens in branches:
        starts, ends = tokens[:1] == ["^"], tokens[-1:] == ["$"]
        inner = "".join(tokens[starts : len(tokens) - ends])
        spelt.append(f"{'' if starts else '(?s:.*)'}(?:{inner}){'' if ends else '(?s:.*)'}")
    return "|".join(spelt)


def _opens_look_around(text: str) -> bool:
    return text.startswith(("(?=", "(?!", "(?<=", "(?<!"))


def _pieces(pattern: str) -> Iterator[str]:
    """Its tokens, with each look-around as one."""
    held, depth = "", 0
    for token in _TOKEN.findall(pattern):
        if depth or _opens_look_around(token):
            held += token
            depth += token.startswith("(") - (token == ")")
            if not depth:
                yield held
                held = ""
        else:
            yield token
    yield from held  # never closed, which llguidance will say


def _has_alternatives(pieces: list[str]) -> bool:
    """Outside any group."""
    depth = 0
    for piece in pieces:
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            return True
    return False
