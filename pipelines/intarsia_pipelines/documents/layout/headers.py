"""Gives a table the header that a gap or a frame has parted from it."""

import re
from collections.abc import Sequence

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import BOLD, CODE, Block, Cell
from intarsia_pipelines.documents.layout.chunks import chunks_of
from intarsia_pipelines.documents.layout.lines import (
    Run,
    Token,
    around,
    is_number,
    is_within,
    lines_of,
    overlap,
    pieces_of,
    tokens_of,
)
from intarsia_pipelines.documents.layout.paragraphs import CAPTION, Style
from intarsia_pipelines.documents.layout.rows import is_period

HEADER_DOUBT = "which columns this table's headings belong to is in doubt"
MAX_LINES = 8
MAX_GAP = 3  # ems

Columns = dict[int, tuple[float, float]]


def with_headers(blocks: list[Block], tokens: Sequence[Token], style: Style) -> list[Block]:
    done: list[Block] = []
    for block in blocks:
        if block.kind == "table" and block.shape[1] > 2 and not block.hard:
            if done and _runs_on(done[-1], block):
                above = done[-1]
                above.cells += _lowered(block.cells, above.shape[0])
                above.box = around([above.box, block.box])
                continue
            _take_header(block, done, tokens, style)
            block.doubt = block.doubt or HEADER_DOUBT * _has_fused_headings(block)
        done.append(block)
    return done


def columns_of(table: Block) -> Columns:
    """From where to where the words of each reach."""
    found: Columns = {}
    for cell in table.cells:
        if cell.box and cell.width == 1:
            left, right = found.get(cell.column, (cell.box.left, cell.box.right))
            found[cell.column] = min(left, cell.box.left), max(right, cell.box.right)
    return found


def _runs_on(above: Block, table: Block) -> bool:
    """Whether it is only more rows, after a blank line."""
    if above.kind != "table" or _is_headed(table) or above.shape[1] != table.shape[1]:
        return False
    one, other = columns_of(above), columns_of(table)
    return 0 < table.box.top - above.box.bottom < MAX_GAP * min(above.size, table.size) and all(
        one[at][0] < other[at][1] and other[at][0] < one[at][1] for at in one.keys() & other.keys()
    )


def _is_headed(table: Block) -> bool:
    """A bold row of amounts is a total."""
    first = table.rows()[0]
    return bool(table.header_rows) and sum(map(_is_amount, first)) <= len(first) / 2


def _is_amount(text: str) -> bool:
    return is_number(text) and not is_period(text)


def _has_fused_headings(table: Block) -> bool:
    """Whether columns of amounts have only a heading in common, which is then several run together."""
    header = [cell for cell in table.cells if cell.row < table.header_rows]
    if not any(cell.width > 1 and cell.column for cell in header):
        return False
    if any(cell.width > 1 and re.search(r"\b(\w+) \1\b", cell.text) for cell in header):
        return True
    rows = table.rows()
    # Markdown knows only one row of header, and so more of them may stand in the body.
    end = next((at for at, row in enumerate(rows) if at and 2 * sum(map(_is_amount, row)) > len(row)), 0)
    named = {cell.column for cell in table.cells if cell.row < end and cell.width == 1}
    amounts = {at for at, text in enumerate(rows[end]) if _is_amount(text)} if end else set()
    return any(len(amounts.intersection(range(c.column, c.column + c.width)) - named) > 1 for c in header)


def _take_header(table: Block, before: list[Block], tokens: Sequence[Token], style: Style) -> None:
    """Out of the blocks before it."""
    columns = columns_of(table)
    if len(columns) < 3 or not before:
        return
    is_headed, above, em = _is_headed(table), before[-1], table.size or 10
    lines = _lines_above(table, tokens, 1 if is_headed else MAX_GAP)
    is_stub = above.kind == "table" and above.shape[0] < 4 and above.shape[1] > 0.7 * table.shape[1]
    is_stub = is_stub and not is_headed and not any(map(_is_amount, above.rows()[0]))
    if is_stub := is_stub and 0 < table.box.top - above.box.bottom < (MAX_GAP + 1) * em:
        lines = lines_of(pieces_of(token for token in tokens if is_within(token, above.box)))
    if not lines:
        if not is_headed and _has_stray_headings(table, before, tokens):
            table.doubt = table.doubt or HEADER_DOUBT
        return
    box, own = around(lines), set(tokens_of(lines))
    held = [
        b for b in before if overlap(b.box, box) > 0 and b.box.top < box.bottom and b.box.bottom > box.top
    ]
    inside = {token for token in tokens if any(is_within(token, block.box) for block in held)}
    if inside != own or any(block.kind in ("picture", "formula", "code") for block in held):
        table.doubt = table.doubt or HEADER_DOUBT * (not is_headed)
        return
    rows: list[dict[tuple[int, int], list[Run]]] = []  # by first and last column
    for line in lines:
        placed = [(_span(part, columns), part) for part in _parts(line, columns)]
        if not rows or any(a != b and a[0] <= b[1] and b[0] <= a[1] for a, _ in placed for b in rows[-1]):
            rows.append({})
        for span, part in placed:
            met = next((each for each in rows[-1] if each[0] <= span[1] and span[0] <= each[1]), span)
            rows[-1].setdefault(met, []).append(part)
    cells = [
        Cell(number, first, style.speller.spans(runs, plain=BOLD + CODE), 1, last - first + 1, around(runs))
        for number, row in enumerate(rows)
        for (first, last), runs in sorted(row.items())
    ]
    is_plain = (
        not is_stub and len(rows) == 1 and all(c.width == 1 for c in cells) and len(cells) >= len(columns) - 1
    )
    table.cells = cells + _lowered(table.cells, len(rows))
    table.header_rows = len(rows) + table.header_rows * is_headed
    table.box, table.doubt = around([box, table.box]), table.doubt or HEADER_DOUBT * (not is_plain)
    before[:] = [block for block in before if all(block is not each for each in held)]


def _has_stray_headings(table: Block, before: list[Block], tokens: Sequence[Token]) -> bool:
    """Whether text a little above it stands in about as many columns."""
    area = table.box._replace(top=table.box.top - MAX_LINES * (table.size or 10), bottom=table.box.top)
    tables = [block.box for block in before if block.kind == "table" and block.shape[0] > 3]
    near = (t for t in tokens if is_within(t, area) and not any(is_within(t, box) for box in tables))
    columns, short = columns_of(table), (piece for piece in pieces_of(near) if piece.num_words < 4)
    return len({_span(piece, columns)[0] for piece in short}) >= max(5, 0.6 * table.shape[1])


def _lines_above(table: Block, tokens: Sequence[Token], max_gap: float) -> list[Run]:
    """Those with short texts side by side and no amounts, if they name many of its columns."""
    em, top = table.size or 10, table.box.top
    area = Box(table.box.left - 4 * em, top - 2 * MAX_LINES * em, table.box.right + 4 * em, top)
    found: list[Run] = []
    most = 0
    for line in lines_of(pieces_of(token for token in tokens if is_within(token, area)))[::-1][:MAX_LINES]:
        parts = chunks_of(line, (), 0.6)
        is_far = top - line.bottom > (1 if found else max_gap) * em
        is_inset = bool(found) and line.left > table.box.left + 0.2 * table.box.width and line.num_words < 4
        is_text = any(part.num_words > 6 or part.text.endswith(":") for part in parts)
        has_amounts = any(_is_amount(part.text) for part in parts)
        if is_far or is_text or CAPTION.match(line.text) or (has_amounts and not line.is_bold):
            break
        if len(parts) < 2 and not (is_inset and top - line.bottom < 0.4 * em):
            break
        found.append(line)
        top, most = line.top, max(most, len(parts))
    return found[::-1] if most >= max(3, 0.35 * table.shape[1]) else []


def _parts(line: Run, columns: Columns) -> list[Run]:
    """Headings a mere space apart are told by each word's standing over a column of its own."""
    parts = []
    for part in chunks_of(line, (), 0.6):
        words = [Run([token]) for token in part.tokens]
        spans = [_span(word, columns) for word in words]
        is_each_alone = len(set(spans)) == len(words) > 2 and all(first == last for first, last in spans)
        parts += words if is_each_alone else [part]
    return parts


def _span(part: Run, columns: Columns) -> tuple[int, int]:
    shared = {at: min(right, part.right) - max(left, part.left) for at, (left, right) in columns.items()}
    met = [at for at, length in shared.items() if length > 0.5 * part.size]
    met = met or [max(shared, key=shared.__getitem__)]
    return min(met), max(met)


def _lowered(cells: list[Cell], rows: int) -> list[Cell]:
    return [cell._replace(row=cell.row + rows) for cell in cells]
