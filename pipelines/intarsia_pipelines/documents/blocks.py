"""What a page holds, in reading order. Every way of reading makes these, and every format writes them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from intarsia_media.words import Box

BOLD, ITALIC, CODE, RAISED, LOWERED, STRUCK, UNSURE = "bic^_-?"
TICKED, UNTICKED = "☒", "☐"

Kind = Literal[
    "text", "heading", "item", "caption", "footnote", "table", "picture", "code", "formula",
    "head", "foot",  # running ones, and page numbers
    "markdown",  # a model's own
    "note",  # ours, about what follows
]  # fmt: skip


class Span(NamedTuple):
    text: str
    style: str = ""  # any of BOLD to UNSURE
    link: str = ""


class Cell(NamedTuple):
    row: int
    column: int
    spans: list[Span]
    height: int = 1  # in rows
    width: int = 1  # in columns
    box: Box | None = None  # of its words

    @property
    def text(self) -> str:
        return text_of(self.spans)


@dataclass
class Block:
    kind: Kind
    box: Box
    spans: list[Span] = field(default_factory=list)  # a formula's is LaTeX, and a picture's describes it
    level: int = 0  # a heading's from 1, or 0 where its size decides; a list item's depth, from 0
    marker: str = ""  # a list item's number or letter; a formula's number; code's language
    size: float = 0  # of its type, in points
    cells: list[Cell] = field(default_factory=list)
    header_rows: int = 0
    doubt: str = ""
    hard: bool = False  # the words' places do not settle it, so a model should look
    marginal: bool = False  # it stands where a running head would, and is one if it repeats
    continues: bool = False  # a table that began on the page before
    picture: str = ""  # a PNG in Base64, where there is no page to cut it from

    @property
    def text(self) -> str:
        return text_of(self.spans)

    @property
    def shape(self) -> tuple[int, int]:
        """A table's numbers of rows and columns."""
        return (
            max((cell.row + cell.height for cell in self.cells), default=0),
            max((cell.column + cell.width for cell in self.cells), default=0),
        )

    def rows(self) -> list[list[str]]:
        """A table's texts. A cell that spans several places is in the first."""
        height, width = self.shape
        rows = [[""] * width for _ in range(height)]
        for cell in self.cells:
            rows[cell.row][cell.column] = cell.text
        return rows

    def all_spans(self) -> Iterator[Span]:
        yield from self.spans
        for cell in self.cells:
            yield from cell.spans

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value}

    @classmethod
    def from_json(cls, kept: dict[str, Any]) -> Self:
        block = cls(**kept)
        block.box, block.spans = Box(*block.box), [Span(*span) for span in block.spans]
        block.cells = [
            Cell(row, column, [Span(*span) for span in spans], height, width, box and Box(*box))
            for row, column, spans, height, width, box in block.cells
        ]
        return block


def text_of(spans: Iterable[Span]) -> str:
    return "".join(span.text for span in spans)


def marked(spans: list[Span], numbers: list[str]) -> list[Span]:
    """With those numbers in doubt, wherever they stand whole."""
    if not numbers:
        return spans
    pattern = re.compile(rf"(?<![\d.,])({'|'.join(map(re.escape, numbers))})(?![.,]?\d)")
    return [
        span._replace(text=text, style=span.style + UNSURE * (index % 2))
        for span in spans
        for index, text in enumerate(pattern.split(span.text))
        if text
    ]
