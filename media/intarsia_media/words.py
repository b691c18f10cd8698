"""A page's words, and all else on it that bears on their sense. `page_reader.PageReader` finds them.

Places are in points (1/72 inch) from the top left of the upright page: cropped, turned so that most of its
text reads across, and straightened. A picture file's page is as large as its pixels would be at 200 DPI.
"""

from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import Literal, NamedTuple

# A word read by OCR is in doubt below this confidence.
SURE = 0.9
_PROSE_WORDS = 5  # in a run, at least

Verdict = Literal[
    "sound",  # the words are the text layer's
    "blank",  # the page shows nothing
    "absent",  # a scan, a photo, or text drawn as curves
    "unmapped",  # the layer's fonts do not say which letters they draw
    "hidden",  # the layer is all invisible, as another program's OCR is
]


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def holds_middle_of(self, other: "Box") -> bool:
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x <= self.right and self.top <= y <= self.bottom


class Word(NamedTuple):
    """Letters between spaces, on one baseline and in one style: "10⁶," is three, of which two are `glued`."""

    text: str  # in logical order; ligatures are spelt out, and a line's last hyphen is kept
    box: Box  # about as high as the font, whatever the letters
    baseline: float  # its y, or its x where `angle` is 90 or 270
    size: float  # of the font as drawn; OCR estimates it
    line: int = 0  # words that were written, or read by OCR, in one run along a line share this number
    glued: bool = False  # no space parts it from the word before it in the list
    bold: bool = False
    italic: bool = False
    monospace: bool = False
    math: bool = False  # in a font for formulas
    rtl: bool = False  # in a script that runs from right to left
    angle: int = 0  # degrees clockwise from upright: 270 reads upwards
    source: Literal["layer", "ocr", "field", "annotation"] = "layer"
    confidence: float = 1.0  # 0 for a word of the layer with a letter that is not known, given as U+FFFD
    mark: int = -1  # its marked-content id, which `Element.marks` refers to
    artifact: bool = False  # the PDF says that it is no part of the content, as of a running head
    font: str = ""
    colour: int = 0  # 0xRRGGBB


class Fill(NamedTuple):
    box: Box
    colour: int  # 0xRRGGBB


class Link(NamedTuple):
    box: Box
    url: str  # as the file has it, with any scheme; or "#page=N" within the file


class Field(NamedTuple):
    """Of a form. The text that it shows is among the page's words too."""

    box: Box
    kind: Literal["text", "choice", "checkbox", "radio", "signature"]
    name: str
    label: str  # its tooltip
    value: str
    ticked: bool


class Annotation(NamedTuple):
    """The text that a "text" or a "stamp" shows is among the page's words too."""

    box: Box
    kind: Literal["text", "stamp", "note", "highlight", "underline", "strikeout"]
    text: str  # its comment


class Element(NamedTuple):
    """Of a tagged PDF's structure tree, as far as it lies on this page."""

    role: str  # such as H1, P, L, LI, Lbl, Table, TR, TH, TD, Figure or Formula
    marks: tuple[int, ...]  # of its own words, without its children's
    children: tuple["Element", ...] = ()
    alt: str = ""
    row_span: int = 1
    column_span: int = 1


@dataclass
class PageWords:
    number: int  # from 1
    width: float
    height: float
    verdict: Verdict  # on the text layer; where that is not sound, the words are from OCR
    words: list[Word] = field(default_factory=list)  # the visible ones, in the order they were written
    rules: list[Box] = field(default_factory=list)  # level or upright lines, with the sides of drawn boxes
    fills: list[Fill] = field(default_factory=list)  # filled rectangles
    pictures: list[Box] = field(default_factory=list)  # but not a scan itself
    drawings: list[Box] = field(default_factory=list)  # each cluster of curves or slanted lines, even a tick
    links: list[Link] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    structure: list[Element] = field(default_factory=list)
    num_hidden: int = 0  # words of the layer that were left out, since no reader sees them
    turn: float = 0  # degrees clockwise by which the page, as a viewer shows it, was turned to be upright

    @property
    def text(self) -> str:
        """A line for each run of words, in the order they were written.

        Prose keeps its columns. A short run joins the nearest on its baseline, as a value does its label.
        """
        rows: list[list[list[Word]]] = []
        by_baseline: dict[int, list[list[list[Word]]]] = {}
        runs = [list(run) for _, run in groupby(self.words, lambda word: word.line)]
        for before, run in zip([[], *runs], runs, strict=False):
            first, level = run[0], round(run[0].baseline)
            is_prose = len(run) >= _PROSE_WORDS or (
                len(before) >= _PROSE_WORDS and 0 < first.baseline - before[0].baseline < 2 * first.size
            )
            is_plain = not any(word.rtl or word.angle for word in run)
            near = (row for at in range(level - 3, level + 4) for row in by_baseline.get(at, ()))
            if is_plain and not is_prose and (row := min(near, key=partial(_gap, first), default=None)):
                row.append(run)
            else:
                rows.append([run])
                by_baseline.setdefault(level, []).extend(rows[-1:] if is_plain else ())
        return "\n".join(map(_row_text, rows))


def _gap(word: Word, row: list[list[Word]]) -> float:
    return max(word.box.left - row[-1][-1].box.right, row[0][0].box.left - word.box.right)


def _row_text(row: list[list[Word]]) -> str:
    words = row[0] if len(row) == 1 else sorted(chain(*row), key=lambda word: word.box.left)
    return "".join(word.text if word.glued else f" {word.text}" for word in words).lstrip()
