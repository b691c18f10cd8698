"""Follows an answer through a text that it probably copies: a prediction, or a PDF's text layer.

The two are compared without their white space. Between two words the answer may write anything, such as a
table's markup, and what it wrote in one gap of the source is the guess for the next gap of that kind.
"""

import re
from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate

from intarsia_runtime.tokenizers.base import Tokenizer

MAX_SOURCE_BYTES = 2**17
# A jump to another place in the source needs this much evidence, which a coordinate's digits lack.
JUMP_BYTES = 4
JUMP_TOKENS = 4

_WORD = re.compile(rb"(\s*)(\S+)")
_BYTES_PER_TOKEN = 8  # enough text for the tokens wanted, nearly always


class SourceText:
    """Never changes, so a job's choices share it."""

    def __init__(self, text: str) -> None:
        found = _WORD.findall(text[:MAX_SOURCE_BYTES].encode(errors="ignore")[:MAX_SOURCE_BYTES])
        self.gaps: list[bytes] = [gap for gap, _ in found]  # before each word
        self.letters = b"".join(word for _, word in found)
        self.starts = list(accumulate((len(word) for _, word in found), initial=0))

    def word_at(self, place: int) -> int:
        return bisect_right(self.starts, place) - 1

    def kinds_of_gap(self, word: int) -> tuple[bytes, bytes]:
        """The gap before a word, with the kinds of character around it and without."""
        start, gap = self.starts[word], self.gaps[word]
        return _kind(self.letters[start - 1 : start]) + gap + _kind(self.letters[start : start + 1]), gap


@dataclass(frozen=True)
class _Filling:
    """What the answer wrote in a gap."""

    markup: list[int]
    space: bytes


class Follower:
    def __init__(self, source: SourceText, tokenizer: Tokenizer) -> None:
        self.run = 0  # tokens since the answer last left the source's order
        self._source = source
        self._tokenizer = tokenizer
        self._place = 0  # among the source's letters
        self._strays: list[tuple[int, bytes]] = []  # tokens since the last one that was found
        self._trailing_space = b""  # of that one
        self._fillings: dict[bytes, _Filling] = {}

    @property
    def is_in_markup(self) -> bool:
        return not all(text.isspace() for _, text in self._strays)

    def follow(self, token_id: int, text: bytes) -> int:
        """Takes the answer's next token. Returns how many of its last tokens were just found."""
        letters = _letters(text)
        if letters and self._source.letters.startswith(letters, self._place):
            self._learn(text)
            self.run += 1
            self._move(self._place + len(letters), text)
            return 1
        self._strays.append((token_id, text))
        return self._jump() if letters else 0

    def continuation(self, limit: int, space: bytes | None = None) -> list[int]:
        """The next tokens, if the answer goes on copying. `space` is all that is left of the first gap."""
        source, place = self._source, self._place
        token_ids: list[int] = []
        text = b""
        for word in range(source.word_at(place), len(source.gaps)):
            filling = self._filling(word) if place == source.starts[word] else _Filling([], b"")
            if place == self._place and space is not None:
                filling = _Filling([], space)
            elif place == self._place and (written := self._written_space()):
                filling = _Filling([], filling.space.removeprefix(written))
            if filling.markup:
                token_ids, text = token_ids + self._encode(text) + filling.markup, b""
            room = _BYTES_PER_TOKEN * (limit - len(token_ids)) - len(text)
            if room <= 0:
                break
            end = source.starts[word + 1]
            text += filling.space[:room] + source.letters[place : min(end, place + room)]
            place = end
        return (token_ids + self._encode(text))[:limit]

    def _jump(self) -> int:
        """To where the last tokens stand in the source: the next such place, or else the one before."""
        everything, last = self._source.letters, self._strays[-JUMP_TOKENS:]
        for count in range(len(last), 0, -1):
            letters = b"".join(_letters(text) for _, text in last[-count:])
            if len(letters) < JUMP_BYTES:
                break
            at = everything.find(letters, self._place)
            if _letters(last[-count][1]) and (at >= 0 or (at := everything.rfind(letters)) >= 0):
                self.run = count
                self._move(at + len(letters), last[-1][1])
                return count
        return 0

    def _move(self, place: int, text: bytes) -> None:
        self._place, self._strays, self._trailing_space = place, [], text[len(text.rstrip()) :]

    def _learn(self, text: bytes) -> None:
        word = self._source.word_at(self._place)
        if word and self._source.starts[word] == self._place:
            exact, rough = self._source.kinds_of_gap(word)
            space = leading_space(text)
            if self.is_in_markup:
                self._fillings[exact] = _Filling([token_id for token_id, _ in self._strays], space)
            else:
                self._fillings[exact] = self._fillings[rough] = _Filling([], self._written_space() + space)

    def _filling(self, word: int) -> _Filling:
        exact, rough = self._source.kinds_of_gap(word)
        return self._fillings.get(exact) or self._fillings.get(rough) or _Filling([], rough)

    def _written_space(self) -> bytes:
        return self._trailing_space + b"".join(text for _, text in self._strays)

    def _encode(self, text: bytes) -> list[int]:
        if self._tokenizer.strips_first_space:  # it adds that space again
            text = text.removeprefix(b" ")
        return self._tokenizer.encode_text(text.decode(errors="ignore")) if text else []


def leading_space(text: bytes) -> bytes:
    return text[: len(text) - len(text.lstrip())]


def _letters(text: bytes) -> bytes:
    return b"".join(text.split())


def _kind(character: bytes) -> bytes:
    if character.isdigit():
        return b"0"
    return b"a" if character.islower() else b"A" if character.isupper() else character
