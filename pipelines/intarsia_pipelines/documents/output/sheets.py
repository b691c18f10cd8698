"""A page as the formats take it, and what only its neighbours can tell about it."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from math import inf

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import Block, Span, marked
from intarsia_pipelines.documents.layout.headers import columns_of
from intarsia_pipelines.documents.layout.margins import PAGE_NUMBER
from intarsia_pipelines.documents.layout.spans import PUNCTUATION, Speller, merged
from intarsia_pipelines.documents.reading import SECOND_TRY, TEXT_LAYER, Reading

NEIGHBOURS = 2  # pages on each side, since a book's left and right pages have heads of their own
MAX_LEVEL = 6
MAX_COMPOUNDS = 20_000
WATERMARK = 24  # points: no running head is so large
NOWHERE = Box(0, 0, 0, 0)
_SOURCE_NOTES = {
    SECOND_TRY: "What follows is from a second try.",
    TEXT_LAYER: "What follows is the text layer.",
}
_COUNTER = re.compile(
    r"(?i)\b(?:page|pagina|página|seite|p\.) ?\d+|(?:^|[|·•–—-] )\d+(?: ?/ ?\d+)?(?: [|·•–—-]|$)"
)


@dataclass
class Sheet:
    number: int
    reading: Reading
    blocks: list[Block]
    size: tuple[float, float]  # in the units of its blocks' boxes
    margin_texts: list[tuple[str, float]] = field(default_factory=list)  # and their heights on the page
    first_text: tuple[str, float] = ("", -inf)  # which a title close below may have kept out of the margin


def sheet_of(number: int, reading: Reading) -> Sheet:
    """Raises ValueError or LookupError if a model's tags are so malformed that text would be lost."""
    size = reading.size if reading.parts else reading.points or reading.size
    notes = [
        Block("note", NOWHERE, [Span(mark(number, each))])
        for each in (reading.fault, *reading.page_doubts)
        if each
    ]
    blocks = list(reading.blocks)
    for source, text in reading.parts:
        if source in _SOURCE_NOTES:
            blocks.append(Block("note", NOWHERE, [Span(f"[{_SOURCE_NOTES[source]}]")]))
        if reading.is_tagged(source):
            from intarsia_pipelines.documents.docling_blocks import blocks_of
            from intarsia_pipelines.documents.model.parsing import parse

            blocks += blocks_of(parse(text, reading.size), size)
        else:
            blocks.append(Block("markdown", NOWHERE, [Span(text)]))
    for block in blocks if reading.odd_numbers else ():
        if block.kind not in ("formula", "code", "note"):
            block.spans = marked(block.spans, reading.odd_numbers)
            block.cells = [
                cell._replace(spans=marked(cell.spans, reading.odd_numbers)) for cell in block.cells
            ]
    margins = [
        (_without_number(block), block.box.top)
        for block in blocks
        if block.marginal or block.kind in ("head", "foot")
    ]
    sheet = Sheet(number, reading, notes + blocks, size, margins)
    if blocks and blocks[0].spans:
        sheet.first_text = _without_number(blocks[0]), blocks[0].box.top
    return sheet


def mark(number: int, doubt: str) -> str:
    return f"[Intarsia, page {number}: {doubt}.]"


class Outline:
    """What the whole document says: how its headings rank, how it spells, and which pages to check."""

    def __init__(self) -> None:
        self.doubtful: dict[int, str] = {}
        self.compounds: set[str] = set()  # words that it spells with a hyphen
        self._sizes: Counter[int] = Counter()

    def add(self, number: int, reading: Reading) -> None:
        if found := reading.fault or next(iter(reading.doubts), ""):
            self.doubtful[number] = found
        if len(self.compounds) < MAX_COMPOUNDS:
            texts = (span.text for block in reading.blocks for span in block.all_spans() if "-" in span.text)
            words = (word for text in texts for word in text.casefold().split() if "-" in word)
            self.compounds.update(word.strip(PUNCTUATION) for word in words if len(word) < 40)
        self._sizes.update(
            _rank(block) for block in reading.blocks if block.kind == "heading" and not block.marginal
        )

    def level_of(self, heading: Block) -> int:
        if heading.level:
            return min(heading.level, MAX_LEVEL)
        level, last = 1, _rank(heading)
        for size in sorted(self._sizes):
            if size > 1.08 * last:  # OCR's sizes waver
                level, last = level + 1, size
        numbered = re.match(r"\d+((?:\.\d+)+)", heading.text)
        return min(max(level, numbered[1].count(".") + 1 if numbered else 0), MAX_LEVEL)


class Binder:
    """Takes pages in order, and hands each back once it has seen its neighbours."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._done: deque[Sheet] = deque(maxlen=NEIGHBOURS)
        self._waiting: deque[Sheet] = deque()

    def add(self, sheet: Sheet) -> list[Sheet]:
        self._waiting.append(sheet)
        return [self._next()] if len(self._waiting) > NEIGHBOURS else []

    def finish(self) -> list[Sheet]:
        return [self._next() for _ in range(len(self._waiting))]

    def _next(self) -> Sheet:
        sheet = self._waiting.popleft()
        for block in sheet.blocks:
            # A watermark such as VOID bears on the sense, so it is given where it first appears.
            near = self._done if block.size > WATERMARK else (*self._done, *self._waiting)
            others = (each for other in near for each in (*other.margin_texts, other.first_text))
            text = _without_number(block) if block.marginal else None
            if any(
                text == other and abs(top - block.box.top) < 0.02 * sheet.size[1] for other, top in others
            ):
                block.kind = "head" if block.box.top < sheet.size[1] / 2 else "foot"
            elif block.kind in ("head", "foot") and self._is_alone(block, sheet):
                block.kind = "text"
            elif block.kind == "heading":
                block.level = self._outline.level_of(block)
        for word in sheet.reading.joined:
            if word.casefold() in self._outline.compounds:
                _restore_hyphen(sheet, word)
        if self._done and self._done[-1].number == sheet.number - 1:
            _continue_table(self._done[-1], sheet)
        if self._waiting and self._waiting[0].number == sheet.number + 1:
            _finish_word(sheet, self._waiting[0], self._outline.compounds)
            _finish_row(sheet, self._waiting[0])
        self._done.append(sheet)
        return sheet

    def _is_alone(self, block: Block, sheet: Sheet) -> bool:
        """Whether it says more than a number, where no page nearby has anything."""
        others = [other for other in (*self._done, *self._waiting) if other.reading.blocks]
        if len(others) < NEIGHBOURS or not sheet.reading.blocks or not _without_number(block).strip():
            return False
        tops = (top for other in others for _, top in other.margin_texts)
        return all(abs(top - block.box.top) > 0.03 * sheet.size[1] for top in tops)


def is_aside(block: Block) -> bool:
    """Whether a table may run on past it."""
    return block.kind in ("head", "foot", "footnote", "note") or block.marginal


def _restore_hyphen(sheet: Sheet, word: str) -> None:
    pattern = re.compile(rf"\b{re.escape(word.replace('-', ''))}\b")
    for block in sheet.blocks:
        for spans in (block.spans, *(cell.spans for cell in block.cells)):
            spans[:] = [span._replace(text=pattern.sub(lambda _: word, span.text)) for span in spans]


def _finish_word(sheet: Sheet, following: Sheet, compounds: set[str]) -> None:
    """One that a hyphen breaks at the page's end is given whole, on the page where it begins."""
    last = next((block for block in reversed(sheet.blocks) if not is_aside(block)), None)
    first = next((block for block in following.blocks if not is_aside(block)), None)
    if not (last and first and last.kind in ("text", "item") and first.kind == "text" and first.spans):
        return
    rest, _, others = first.spans[0].text.partition(" ")
    if re.search(r"[^\W\d][-\u2010]$", last.text) and rest[:1].islower() and others:
        last.spans = merged(
            Speller(compounds, False).joined(last.spans, [first.spans[0]._replace(text=rest)])
        )
        first.spans[0] = first.spans[0]._replace(text=others)


def _finish_row(sheet: Sheet, following: Sheet) -> None:
    """The rest of a cell that the page's end cut goes back to its row, so that the table can go on."""
    last = next((block for block in reversed(sheet.blocks) if not is_aside(block)), None)
    body = [block for block in following.blocks if block.marginal or not is_aside(block)]
    at = next((at for at, block in enumerate(body) if block.kind == "table"), 0)
    if not (last and last.kind == "table" and at and last.box.bottom > 0.7 * sheet.size[1]):
        return
    rest, table = body[at - 1], body[at]
    if rest.kind != "text" or not all(map(is_aside, body[: at - 1])) or table.shape[1] != last.shape[1]:
        return
    if table.box.top - rest.box.bottom > 2 * rest.size or abs(rest.size - table.size) > 0.1 * table.size:
        return
    met = [at for at, (a, b) in columns_of(last).items() if a < rest.box.right and rest.box.left < b]
    for cell in last.cells:
        is_cut = [cell.column] == met and cell.row + cell.height == last.shape[0] and " " in cell.text
        if is_cut and (cell.column or rest.text[0].islower()):
            lines = [span._replace(text=span.text.replace("\n", " ")) for span in rest.spans]
            cell.spans[:] = merged(Speller((), False).joined(cell.spans, lines))
            following.blocks.remove(rest)


def _continue_table(before: Sheet, sheet: Sheet) -> None:
    last = next((block for block in reversed(before.blocks) if not is_aside(block)), None)
    body = [block for block in sheet.blocks if not is_aside(block)]
    if body and body[0].kind == "caption" and re.search(r"(?i)\bcont(?:inued|'d|\.)", body[0].text):
        body.pop(0).marginal = True
    if not (last and body and last.kind == body[0].kind == "table") or last.shape[1] != body[0].shape[1]:
        return
    table = body[0]
    if any(block.kind == "heading" for block in sheet.blocks[: sheet.blocks.index(table)]):
        return
    header = last.rows()[: last.header_rows]
    is_repeated = bool(header) and table.rows()[: len(header)] == header
    is_cut = last.box.bottom > 0.7 * before.size[1] and table.box.top < 0.3 * sheet.size[1]
    if not _columns_match(last, table) or not (is_cut and (is_repeated or not _has_own_header(table))):
        return
    # It takes the header along, for formats that show each page apart.
    shift = 0 if is_repeated else len(header)
    carried = [cell for cell in last.cells if cell.row < shift]
    table.cells = carried + [cell._replace(row=cell.row + shift) for cell in table.cells]
    table.header_rows, table.continues = len(header), True


def _has_own_header(table: Block) -> bool:
    """Whether its first row has words where the others have numbers."""
    first, *rest = table.rows()

    def has_digit(text: str) -> bool:
        return any(map(str.isdigit, text))

    return bool(table.header_rows and rest) and any(
        text and not has_digit(text) and all(has_digit(row[at]) for row in rest)
        for at, text in enumerate(first)
    )


def _columns_match(one: Block, other: Block) -> bool:
    """Whether each column lies under its like, give or take the margins of left and right pages."""
    above, below = columns_of(one), columns_of(other)
    return any(
        all(
            above[at][0] < below[at][1] + shift and below[at][0] + shift < above[at][1]
            for at in above.keys() & below.keys()
        )
        for shift in (0, one.box.left - other.box.left)
    )


def _without_number(block: Block) -> str:
    """Its text without the page's number, which stands apart. "Article 14" keeps its own."""
    parts = (part for part in block.text.split("\n") if not PAGE_NUMBER.fullmatch(part))
    return " ".join(_COUNTER.sub("", part) for part in parts)


def _rank(heading: Block) -> int:
    return round(2 * heading.size)
