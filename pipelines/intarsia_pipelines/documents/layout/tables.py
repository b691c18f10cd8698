"""Tables whose columns show only in how their words line up."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import BOLD, CODE, Block, Cell
from intarsia_pipelines.documents.layout.chunks import SECTION_NUMBER, chunks_in
from intarsia_pipelines.documents.layout.lines import (
    Run,
    Token,
    around,
    is_marker,
    is_number,
    is_rtl,
    is_scanned,
    overlap,
    tokens_of,
)
from intarsia_pipelines.documents.layout.paragraphs import CAPTION, Style
from intarsia_pipelines.documents.layout.rows import Line, count_header_rows, rows_of


@dataclass
class _Strip:
    """A column."""

    left: float
    right: float
    lines: set[int]  # that have a cell in it


@dataclass
class Place:
    """A cell, before it has its text."""

    row: int
    column: int
    lines: list[Run]
    height: int = 1
    width: int = 1


def table_at(lines: Sequence[Run], chunks: Sequence[list[Run]], start: int) -> int:
    """Where the lines end that could be a table with the one at `start`."""
    if len(chunks[start]) < 2 or CAPTION.match(lines[start].text):
        return start
    fullest, end, num_full = chunks[start], start + 1, 1
    wrap_gap = 0.0  # above the latest line that only adds to a cell
    for at in range(start + 1, len(lines)):
        line, above, parts = lines[at], lines[at - 1], chunks[at]
        gap = (_top(line) - above.bottom) / min(line.size, above.size)
        met = [[each for each in fullest if overlap(each, part) > 0] for part in parts]
        if gap > 4 or CAPTION.match(line.text):
            break
        if len(parts) == 1:
            is_wide = len(met[0]) == len(fullest) or (len(met[0]) > 1 and line.num_words > 12)
            is_larger = line.size > 1.2 * max(each.size for each in fullest)
            if is_wide or is_larger or gap > 2.2 or at - end > 8:
                break
            is_under = len(met[0]) == 1 and (
                line.left > fullest[0].left + 1 or line.is_bold <= fullest[-1].is_bold
            )
            if at == end and gap < max(0.55, min(wrap_gap + 0.1, 1)) and is_under:
                end = at + 1
            wrap_gap = gap if is_under and num_full > 1 else wrap_gap
            continue
        num_flush = sum(any(_are_flush(part, each) for each in fullest) for part in parts)
        if num_full > 1 and len(parts) < len(fullest) / 2 and gap < 1.5 and _resumes(chunks, at + 1, fullest):
            continue  # it heads a group of rows
        if sum(len(each) > 1 for each in met) > len(parts) / 2:
            break
        if num_full > 1 and gap > 1.1 and num_flush < 0.7 * min(len(parts), len(fullest)):
            break
        widest = (
            max(b.top - a.bottom for a, b in pairwise(lines[start:at])) if at - start > 1 else 1.3 * line.size
        )
        if gap > 1.1 and _top(line) - above.bottom > 1.6 * widest:
            is_header = not any(is_number(part.text) for part in parts) and line.is_bold
            if is_header or num_flush < len(parts) or (gap > 2.5 and len(parts) < len(fullest)):
                break
        if len(parts) >= len(fullest):
            fullest = parts
        end, num_full = at + 1, num_full + 1
    return end if num_full > 1 else start


def _top(line: Run) -> float:
    """Turned headings rise above their line."""
    return min([line.top, *(token.word.box.top for token in line.tokens if token.word.angle)])


def _resumes(chunks: Sequence[list[Run]], at: int, fullest: list[Run]) -> bool:
    parts = chunks[at] if at < len(chunks) else []
    return sum(any(_are_flush(part, each) for each in fullest) for part in parts) > 0.8 * len(fullest)


def unruled_table(lines: Sequence[Run], rules: Sequence[Box], style: Style) -> Block | None:
    """None, if they have no columns."""
    chunks = chunks_in(lines, rules)
    strips = _strips(chunks)
    if len(strips) < 2 or _is_loose_prose(chunks):
        return None
    box = around(lines)
    level = [rule for rule in rules if rule.width > rule.height and overlap(rule, box) > 0]
    placed = [Line(line, _placed(parts, strips)) for line, parts in zip(lines, chunks, strict=True)]
    rows = rows_of(placed, level)
    num_header = count_header_rows(rows, level)
    places: list[Place] = []
    for number, row in enumerate(rows):
        cells = _cells(number, row)
        if number < num_header - 1:
            _widen(cells, strips, level)
        places += cells
    block = table_block(places, num_header, style)
    if len(block.cells) < 3 or len(rows) < 2:
        return None
    body = [line for row in rows[num_header:] for line in row if len(line.parts) > 1]
    num_astray = sum(
        any(last > first and is_number(run.text) for first, last, run in line.parts) for line in body
    )
    num_crowded = sum(len({first for first, _, _ in line.parts}) < len(line.parts) for line in body)
    ends = [line.parts[-1][2].text for line in body]
    is_contents = all(map(str.isdecimal, ends)) and ends == sorted(ends, key=lambda end: (len(end), end))
    block.hard = len(body) > 2 and num_astray + num_crowded > 0.3 * len(body) and not is_contents
    return block


def table_block(places: Sequence[Place], num_header: int, style: Style) -> Block:
    tokens = [token for place in places for token in tokens_of(place.lines)]
    width, is_mirrored = max(place.column + place.width for place in places), is_rtl(tokens)
    cells = [
        Cell(
            place.row,
            width - place.column - place.width if is_mirrored else place.column,
            style.speller.spans(place.lines, plain=BOLD + CODE),
            place.height,
            place.width,
            around(place.lines),
        )
        for place in places
        if place.lines
    ]
    cells.sort(key=lambda cell: cell[:2])
    return Block("table", around(tokens), cells=cells, header_rows=num_header, size=tokens[0].size)


def is_convincing(table: Block, tokens: Sequence[Token]) -> bool:
    """Whether it is surely a table, and not blocks that happen to stand side by side."""
    rows = table.rows()
    full = [row for row in rows if sum(map(bool, row)) > 1]
    if all(len(row[0]) == 1 and is_marker(row[0]) and len(row) == 2 for row in rows):
        return False
    if len(full) < 2 or (
        all(SECTION_NUMBER.fullmatch(row[0]) and len(row) == 2 for row in rows) and len(rows) < 3
    ):
        return False
    has_amounts = any(
        sum(map(is_number, column)) >= max(2, 0.6 * len(full)) for column in zip(*full, strict=True)
    )
    is_dense = sum(bool(text) for row in full for text in row) > 0.7 * len(full) * len(rows[0])
    is_headed = table.header_rows and len(rows) == 2 and len(rows[0]) > 2 and all(map(all, rows))
    if is_headed and any(map(is_number, rows[1])):
        return True
    if is_scanned(tokens):
        return has_amounts or (is_dense and len(rows[0]) > 2)
    # A table is nearly always written row by row.
    tops = sorted(
        min(cell.box.top for cell in table.cells if cell.row == row and cell.box) for row in range(len(rows))
    )
    order = [
        bisect(tops, (t.top + t.bottom) / 2)
        for t in sorted(tokens, key=lambda t: t.order)
        if t.word.source == "layer"
    ]
    num_back = sum(after < before for before, after in pairwise(order))
    return num_back <= (len(rows) - 1) // 6 or (has_amounts and is_dense and len(full) > 0.6 * len(rows))


def _is_loose_prose(chunks: Sequence[list[Run]]) -> bool:
    """Whether the gaps are only wide spaces: they are short, and what follows them does not line up."""
    pairs = [pair for parts in chunks for pair in pairwise(parts)]
    if len(pairs) > 200 or sum(is_number(part.text) for _, part in pairs) > len(pairs) / 3:
        return False
    slack = 3 if is_scanned(pairs[0][1].tokens) else 0.7  # points

    def lines_up(part: Run) -> bool:
        others = (other for _, other in pairs if other is not part)
        return any(
            min(abs(part.left - each.left), abs(part.left + part.right - each.left - each.right) / 2) < slack
            for each in others
        )

    num_loose = sum(part.left - before.right < 3 * part.size and not lines_up(part) for before, part in pairs)
    return num_loose > 0.6 * len(pairs)


def _are_flush(one: Run, other: Run) -> bool:
    lefts, rights = one.left - other.left, one.right - other.right
    return min(abs(lefts), abs(rights), abs(lefts + rights) / 2) < 0.5 * one.size


def _strips(chunks: Sequence[list[Run]]) -> list[_Strip]:
    """The fullest lines make the columns, which the others widen or span."""
    strips: list[_Strip] = []
    for index in sorted(range(len(chunks)), key=lambda index: (-len(chunks[index]), -index)):
        for part in chunks[index]:
            met = [strip for strip in strips if _shared(strip, part) > 0]
            if len(chunks[index]) == 1:
                continue
            if not met:
                strips.append(_Strip(part.left, part.right, {index}))
            elif len(met) == 1:
                met[0].left, met[0].right = min(met[0].left, part.left), max(met[0].right, part.right)
                met[0].lines.add(index)
    strips.sort(key=lambda strip: strip.left)
    joined = strips[:1]
    for strip in strips[1:]:
        last = joined[-1]
        both = len(last.lines & strip.lines)
        across = sum(
            len(parts) > 1 and any(part.left < last.right and part.right > strip.left for part in parts)
            for parts in chunks
        )
        # A heading may stand beside its numbers, and a wide space may split one cell.
        is_lone = not both and min(len(last.lines), len(strip.lines)) == 1
        if (is_lone and _is_nearest(joined, strip, strips)) or across > 2 * both + 1:
            last.right, last.lines = strip.right, last.lines | strip.lines
        else:
            joined.append(strip)
    return joined


def _is_nearest(joined: list[_Strip], strip: _Strip, strips: list[_Strip]) -> bool:
    """Whether a lone cell would not rather join the column after it."""
    following = next((each for each in strips if each.left > strip.left), None)
    if len(strip.lines) > 1 or not following or following.lines & strip.lines:
        return True
    return strip.left - joined[-1].right < following.left - strip.right


def _shared(strip: _Strip, run: Run | Token) -> float:
    return min(strip.right, run.right) - max(strip.left, run.left)


def _placed(parts: list[Run], strips: list[_Strip]) -> list[tuple[int, int, Run]]:
    """Each with its first and its last column."""
    placed = []
    waiting = parts[::-1]
    while waiting:
        part = waiting.pop()
        met = [index for index, strip in enumerate(strips) if _shared(strip, part) > 0]
        met = met or [max(range(len(strips)), key=lambda index: _shared(strips[index], part))]
        seams = (_seam(part, strips[one], strips[other]) for one, other in pairwise(met))
        if len(parts) > max(1, len(strips) / 4) and (at := next(filter(None, seams), 0)):
            waiting += [Run(part.tokens[at:]), Run(part.tokens[:at])]
        else:
            placed.append((met[0], met[-1], part))
    return placed


def _seam(part: Run, first: _Strip, second: _Strip) -> int:
    """The token that begins the second of two cells that stand a mere space apart; 0 if it is one cell."""
    for at, (before, token) in enumerate(pairwise(part.tokens), 1):
        is_between = before.right < second.left + 1 and token.left > first.right - 1
        slack = 0.25 * part.size
        is_flush = abs(before.right - first.right) < slack or abs(token.left - second.left) < slack
        if is_between and token.left - before.right > (0.15 if is_flush else 0.45) * part.size:
            return at
    return 0


def _cells(number: int, row: list[Line]) -> list[Place]:
    cells: list[Place] = []
    for first, last, run in sorted((part for line in row for part in line.parts), key=lambda part: part[0]):
        if not cells or first > cells[-1].column:
            if cells:
                cells[-1].width = min(cells[-1].width, first - cells[-1].column)
            cells.append(Place(number, first, []))
        cells[-1].width = max(cells[-1].width, last - first + 1)
        cells[-1].lines.append(run)
    return cells


def _widen(cells: list[Place], strips: list[_Strip], rules: Sequence[Box]) -> None:
    """A heading over several columns is underlined across them, or centred on them."""
    for index, cell in enumerate(cells):
        box, em = around(cell.lines), cell.lines[0].size
        least = cells[index - 1].column + cells[index - 1].width if index else min(1, cell.column)
        most = cells[index + 1].column if index + 1 < len(cells) else len(strips)
        under = [
            rule for rule in rules if 0 < rule.top - box.bottom + 0.3 * em < em and overlap(rule, box) > 0
        ]
        centred = [
            (first, last)
            for first in range(least, cell.column + 1)
            for last in range(cell.column + cell.width - 1, most)
            if abs(strips[first].left + strips[last].right - box.left - box.right) < 1.5 * em
        ]
        spans = []
        if under and under[0].left > strips[0].right:
            met = [
                at
                for at in range(least, most)
                if _shared(strips[at], Run(tokens_of(cell.lines))) > 0
                or (under[0].left < (strips[at].left + strips[at].right) / 2 < under[0].right)
            ]
            spans = [(met[0], met[-1])] if met else []
        if not spans or not (spans[0] in centred or abs(box.left - under[0].left) < em or not centred):
            spans = centred
        if spans:
            first, last = max(spans, key=lambda span: span[1] - span[0])
            cell.column, cell.width = first, last - first + 1
