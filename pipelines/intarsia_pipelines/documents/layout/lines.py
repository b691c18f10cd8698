"""Words in runs along a line, and the measures that all of the layout shares. An em is a font's size."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Protocol

from intarsia_media.words import Box, Word
from intarsia_pipelines.documents.blocks import Block

ASCENT, DESCENT = 0.75, 0.2  # ems; fonts' own boxes differ too much to compare
SPACE = 0.12  # ems: a narrower gap is kerning
BULLETS = "。•◦▪▫■●○‣⁃∙·►▸▶➢➤❖◆◇✓✔–—*-"
BOXES = "☐☑☒□"
NUMBERING = re.compile(
    r"\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,5}|[IVX]{2,5})\)|(?:\d{1,3}|[a-z]|[ivx]{2,5})\.|\[\d{1,3}\]"
)
CURRENCY = re.compile(r"(?:[A-Z]{1,2})?[$€£¥₹₩₽₪]")
_NUMBER = re.compile(r"[^\w]*(?:[A-Z]{1,3}\W*)?\d[\d\W]*(?:[^\W\d]{1,3}\W*)?")
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff\uff00-\uffef]")  # scripts with no spaces between words


class Extent(Protocol):
    left: float
    top: float
    right: float
    bottom: float


@dataclass(slots=True, eq=False)
class Token:
    """A word, with what the rest of the page says of it."""

    word: Word
    order: float  # as it was written
    text: str
    left: float
    top: float
    right: float
    bottom: float
    baseline: float
    size: float
    link: str = ""
    struck: bool = False
    latex: str = ""  # of a fraction
    role: str = ""  # of its paragraph in the structure tree
    element: int = -1  # that paragraph's place in the tree

    @classmethod
    def of(cls, word: Word, order: float) -> "Token":
        left, top, right, bottom = word.box
        size, baseline = max(word.size, 1), word.baseline
        if word.angle:
            baseline = bottom - DESCENT * size
        else:
            top, bottom = baseline - ASCENT * size, baseline + DESCENT * size
        return cls(word, order, word.text, left, top, right, bottom, baseline, size)


class Run:
    """Tokens on one line, from left to right."""

    __slots__ = ("baseline", "bottom", "left", "right", "size", "tokens", "top")

    def __init__(self, tokens: Iterable[Token]) -> None:
        self.tokens = sorted(tokens, key=lambda token: token.left)
        self.left, self.right = self.tokens[0].left, max(token.right for token in self.tokens)
        main = max(self.tokens, key=lambda token: len(token.text))
        if any(token.size != main.size for token in self.tokens):
            main = _main_token(self.tokens, main)
        self.top, self.bottom, self.baseline, self.size = main.top, main.bottom, main.baseline, main.size

    @property
    def text(self) -> str:
        pairs = pairwise(self.tokens)
        return self.tokens[0].text + "".join(" " * are_spaced(a, b) + b.text for a, b in pairs)

    @property
    def is_bold(self) -> bool:
        return share(self.tokens, "bold") > 0.9

    @property
    def is_rtl(self) -> bool:
        return is_rtl(self.tokens)

    @property
    def num_words(self) -> float:
        """Of letters. In Chinese and the like, two characters count as one."""
        return sum(
            len(token.text) / 2 if _UNSPACED.match(token.text) else any(map(str.isalpha, token.text))
            for token in self.tokens
        )

    def split(self, ems: float) -> list["Run"]:
        """At each gap that is so wide, beyond what a typewriter's space adds."""
        groups = [[self.tokens[0]]]
        for before, token in pairwise(self.tokens):
            if gap_between(before, token) > ems * self.size:
                groups.append([])
            groups[-1].append(token)
        return [self] if len(groups) == 1 else list(map(Run, groups))


def _main_token(tokens: list[Token], longest: Token) -> Token:
    """The longest in the line's usual size. Exponents are smaller, and bullets and brackets are short."""
    largest, letters = max(token.size for token in tokens), Counter[float]()
    for token in tokens:
        letters[token.size] += len(token.text) * (token.size > 0.8 * largest)
    main = max(tokens, key=lambda token: (letters[token.size], len(token.text)))
    return longest if len(main.text) == 1 and len(longest.text) > 3 else main


@dataclass(slots=True, eq=False)
class Settled:
    """A table or a figure, around which the text flows."""

    left: float
    top: float
    right: float
    bottom: float
    blocks: list[Block]


Item = Run | Settled


def gap_between(before: Token, after: Token) -> float:
    is_typed = before.word.monospace and after.word.monospace
    return after.left - before.right - 0.35 * before.size * is_typed


def are_spaced(before: Token, after: Token) -> bool:
    """Of neighbours on a line."""
    gap = max(after.left - before.right, before.left - after.right) / max(before.size, after.size)
    if abs(after.order - before.order) <= 1 and gap < 0.5 and before.word.line == after.word.line:
        return not max(before, after, key=lambda token: token.order).word.glued
    return gap > SPACE


def is_unspaced(character: str) -> bool:
    return bool(_UNSPACED.match(character))


def pieces_of(tokens: Iterable[Token]) -> list[Run]:
    """Runs that were written in one go, and have no gap that could part columns."""
    groups: list[list[Token]] = []
    for token in tokens:
        if groups:
            last = groups[-1][-1]
            gap = max(gap_between(last, token), gap_between(token, last))
            if gap < 0.7 * max(last.size, token.size) and are_level(last, token):
                groups[-1].append(token)
                continue
        groups.append([token])
    return list(map(Run, groups))


def are_level(one: Extent, other: Extent | Box) -> bool:
    shared = min(one.bottom, other.bottom) - max(one.top, other.top)
    return shared > 0.55 * min(one.bottom - one.top, other.bottom - other.top)


def lines_of(pieces: Iterable[Run]) -> list[Run]:
    """From the top down."""
    groups: list[list[Run]] = []
    main: Run | None = None
    for piece in sorted(pieces, key=lambda piece: piece.top + piece.bottom):
        if main and are_level(main, piece):
            groups[-1].append(piece)
            main = max(main, piece, key=lambda each: each.right - each.left)
        else:
            groups.append([main := piece])
    return [group[0] if len(group) == 1 else Run(tokens_of(group)) for group in groups]


def tokens_of(runs: Iterable[Run]) -> list[Token]:
    return [token for run in runs for token in run.tokens]


def around(things: Sequence[Extent] | Sequence[Box]) -> Box:
    return Box(
        round(min(each.left for each in things), 1),
        round(min(each.top for each in things), 1),
        round(max(each.right for each in things), 1),
        round(max(each.bottom for each in things), 1),
    )


def is_within(thing: Extent | Box, box: Extent | Box, margin: float = 0) -> bool:
    """Whether its middle is."""
    x, y = (thing.left + thing.right) / 2, (thing.top + thing.bottom) / 2
    return box.left - margin <= x <= box.right + margin and box.top - margin <= y <= box.bottom + margin


def overlap(one: Extent | Box, other: Extent | Box) -> float:
    """Across the page. It is negative if they are apart."""
    return min(one.right, other.right) - max(one.left, other.left)


def share(tokens: Sequence[Token], trait: str) -> float:
    """Of their letters, those whose word has the trait."""
    total = sum(len(token.text) for token in tokens)
    return sum(len(token.text) for token in tokens if getattr(token.word, trait)) / max(total, 1)


def is_rtl(tokens: Sequence[Token]) -> bool:
    return share(tokens, "rtl") > 0 and share([t for t in tokens if t.text[0].isalpha()], "rtl") > 0.4


def is_scanned(tokens: Sequence[Token]) -> bool:
    return 2 * sum(token.word.source == "ocr" for token in tokens) > len(tokens)


def usual_size(tokens: Sequence[Token]) -> float:
    if not tokens:
        return 10
    if is_scanned(tokens):
        return median(token.size for token in tokens)
    sizes: Counter[float] = Counter()
    for token in tokens:
        sizes[round(token.size, 1)] += len(token.text)
    return sizes.most_common(1)[0][0]


def is_number(text: str) -> bool:
    """An amount, a date or the like, with any sign or unit."""
    return len(text) < 40 and bool(_NUMBER.fullmatch(text))


def is_marker(text: str) -> bool:
    return (len(text) == 1 and text in BULLETS + BOXES) or bool(NUMBERING.fullmatch(text))
