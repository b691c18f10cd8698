"""The model gives a structure, and the page's own words are put into it by where they stand."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median

from intarsia_media.words import Box, PageWords
from intarsia_pipelines.documents.blocks import Block
from intarsia_pipelines.documents.copying import has_the_words, noting_doubts
from intarsia_pipelines.documents.layout.grids import compacted
from intarsia_pipelines.documents.layout.lines import (
    CURRENCY,
    Token,
    are_level,
    is_number,
    is_within,
    lines_of,
    pieces_of,
)
from intarsia_pipelines.documents.layout.page import Layout
from intarsia_pipelines.documents.layout.paragraphs import Style
from intarsia_pipelines.documents.layout.tables import Place, table_block
from intarsia_pipelines.documents.model import doctags

AGREEMENT = 0.9  # of the words: so many must stand where the model says
DISAGREEMENT = "the model put some of this table's words in other cells than the page does"
_STYLE = re.compile("</?(?:[biu]|su[bp]|br)>")
_CELL = re.compile(r"<([felux]cel|ched|rhed|srow)>([^<]*)")

Spot = tuple[int, int]  # a row and a column


def placed_table(answer: str, tokens: Sequence[Token], style: Style) -> Block | None:
    """None, if the model's table is not the one on the page."""
    texts, owners, num_header = _grid(answer)
    widths = Counter(owner for spot, owner in owners.items() if spot[0] == owner[0])
    heights = Counter(owner for spot, owner in owners.items() if spot[1] == owner[1])
    # A word that the table and the answer each have once shows where its row and its column are.
    on_page = Counter(token.text for token in tokens)
    spots: dict[str, list[Spot]] = defaultdict(list)
    for spot, text in texts.items():
        for word in text.split():
            spots[word].append(spot)
    anchors = {t: spots[t.text][0] for t in tokens if on_page[t.text] == 1 and len(spots[t.text]) == 1}
    ys: dict[int, list[tuple[float, float]]] = defaultdict(list)
    xs: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for token, spot in anchors.items():
        ys[spot[0]] += [(token.top, token.bottom)] * (heights[spot] == 1)
        xs[spot[1]] += [(token.left, token.right)] * (widths[spot] == 1)
    rows, columns = ({at: spans for at, spans in each.items() if spans} for each in (ys, xs))
    if len(rows) < 2 or len(columns) < 2:
        return None
    held: dict[Spot, list[Token]] = defaultdict(list)
    num_agreed = 0
    for token, following in zip(tokens, [*tokens[1:], tokens[-1]], strict=True):
        is_sign = CURRENCY.fullmatch(token.text) and are_level(token, following) and is_number(following.text)
        beside = following if is_sign else token
        spot = _nearest(rows, token.top, token.bottom), _nearest(columns, beside.left, beside.right)
        owner = owners.get(spot, spot)
        held[owner].append(token)
        is_written = token.text in texts.get(owner, "")
        if not is_written and not any(top < token.bottom and token.top < end for top, end in rows[spot[0]]):
            return None  # the model skipped a row, whose words would join the nearest
        num_agreed += is_written or not spots[token.text]  # which it misread
    is_ordered = sorted(rows) == sorted(rows, key=lambda row: median(top for top, _ in rows[row]))
    if (
        not is_ordered
        or num_agreed < AGREEMENT * len(tokens)
        or len(anchors) < 0.5 * sum(n == 1 for n in on_page.values())
    ):
        return None
    places = [
        Place(*spot, lines_of(pieces_of(own)), heights[spot] or 1, widths[spot] or 1)
        for spot, own in held.items()
    ]
    table = table_block(compacted(places), num_header, style)
    table.doubt = DISAGREEMENT * (num_agreed < len(tokens))
    return table


def placed_page(answer: str, page: PageWords, layout: Layout) -> list[Block]:
    """In the order of the model's boxes. Nothing, if they miss many words or leave the order in doubt."""
    boxes = [
        Box(left * page.width, top * page.height, right * page.width, bottom * page.height)
        for left, top, right, bottom in (element.box for element in doctags.elements(answer))
    ]
    inside = sum(any(is_within(token, box, 3) for box in boxes) for token in layout.tokens)
    if not boxes or inside < AGREEMENT * len(layout.tokens):
        return []
    blocks = layout.blocks(boxes)
    if layout.is_in_doubt or not has_the_words(blocks, layout.tokens):
        return []
    return [*noting_doubts(blocks), *layout.comments()]


def _nearest(spans: dict[int, list[tuple[float, float]]], start: float, end: float) -> int:
    """The row or the column whose words overlap it most, or else come nearest."""

    def closeness(at: int) -> float:
        shared = [min(end, b) - max(start, a) for a, b in spans[at]]
        return max(shared) + median(shared) / 10

    return max(spans, key=closeness)


def _grid(answer: str) -> tuple[dict[Spot, str], dict[Spot, Spot], int]:
    """From OTSL or Markdown: each cell's text, the cell that covers each spot, and the header's rows."""
    rows = [_CELL.findall(row) for row in _STYLE.sub("", answer).split(doctags.ROW_END)]
    if not any(rows):
        lines = (line.strip() for line in answer.splitlines() if line.strip().startswith("|"))
        texts = [line.strip("|").split("|") for line in lines if line.strip("|:- ")]
        rows = [[("fcel" if at else "ched", text) for text in row] for at, row in enumerate(texts)]
    cells: dict[Spot, str] = {}
    owners: dict[Spot, Spot] = {}
    num_header = 0
    for row, found in enumerate(filter(None, rows)):
        num_header += row == num_header and any(tag == "ched" for tag, _ in found)
        for column, (tag, text) in enumerate(found):
            before = {"lcel": (row, column - 1), "xcel": (row, column - 1), "ucel": (row - 1, column)}.get(
                tag
            )
            owners[row, column] = owners.get(before or (-1, -1), (row, column))
            cells[row, column] = text
    return cells, owners, num_header
