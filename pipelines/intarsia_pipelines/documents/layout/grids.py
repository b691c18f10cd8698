"""Tables whose cells are drawn."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from intarsia_media.words import Box, Fill
from intarsia_pipelines.documents.blocks import Block
from intarsia_pipelines.documents.layout.chunks import chunks_of
from intarsia_pipelines.documents.layout.lines import (
    Run,
    Token,
    around,
    is_number,
    lines_of,
    pieces_of,
    tokens_of,
)
from intarsia_pipelines.documents.layout.paragraphs import Style
from intarsia_pipelines.documents.layout.tables import Place, table_block, unruled_table

TOUCH = 2.5  # points: rules that come this near meet
MAX_RULES = 1500  # once joined; more are a drawing
MAX_PLACES = 20_000


def joined_rules(rules: Sequence[Box]) -> list[Box]:
    """With the pieces of one line made one, and no thickness."""
    joined: list[Box] = []
    for is_level in (True, False):
        own = [rule for rule in rules if (rule.width >= rule.height) == is_level]
        spans = [
            ((r.top + r.bottom) / 2, r.left, r.right)
            if is_level
            else ((r.left + r.right) / 2, r.top, r.bottom)
            for r in own
        ]
        places = _places([at for at, _, _ in spans], 1)
        lines: list[list[float]] = []
        for at, start, end in sorted(
            (places[bisect(places, at) - 1], start, end) for at, start, end in spans
        ):
            if lines and lines[-1][0] == at and start <= lines[-1][2] + TOUCH:
                lines[-1][2] = max(lines[-1][2], end)
            else:
                lines.append([at, start, end])
        joined += [Box(a, at, b, at) if is_level else Box(at, a, at, b) for at, a, b in lines if b - a > 3]
    return joined if len(joined) <= MAX_RULES else []


def edges_of(fills: Sequence[Fill]) -> list[Box]:
    """Shading parts rows as rules do."""
    boxes = [fill.box for fill in fills if fill.colour != 0xFFFFFF and fill.box.width > fill.box.height]
    return joined_rules([Box(box.left, y, box.right, y) for box in boxes for y in (box.top, box.bottom)])


def lattices(rules: Sequence[Box]) -> Iterator[list[Box]]:
    """Each set of rules that meet, the smallest first."""
    level, upright = [r for r in rules if r.width], [r for r in rules if not r.width]
    groups = {rule: [rule] for rule in rules}
    for across in level:
        for down in upright:
            meet = (
                across.left - TOUCH <= down.left <= across.right + TOUCH
                and down.top - TOUCH <= across.top <= down.bottom + TOUCH
            )
            if meet and groups[across] is not groups[down]:
                fewer, more = sorted((groups[across], groups[down]), key=len)
                more += fewer
                groups.update(dict.fromkeys(fewer, more))
    found = {id(group): group for group in groups.values() if len(group) > 2}.values()
    yield from sorted(found, key=lambda group: around(group).width * around(group).height)


def ruled_table(lattice: list[Box], tokens: list[Token], rules: Sequence[Box], style: Style) -> Block | None:
    """Of the tokens within the lattice. None, if it is a mere frame, or a chart's grid."""
    box = around(lattice)
    xs = _places([box.left, box.right, *(rule.left for rule in lattice if not rule.width)], 2 * TOUCH)
    ys = _places([box.top, box.bottom, *(rule.top for rule in lattice if rule.width)], 1.6 * TOUCH)
    if len(xs) < 3 or len(ys) < 2 or len(tokens) < 2 or len(xs) * len(ys) > MAX_PLACES:
        return None
    owners = _owners(lattice, xs, ys)
    held: dict[tuple[int, int], list[Token]] = defaultdict(list)
    for token in tokens:
        row = min(max(bisect(ys, (token.top + token.bottom) / 2) - 1, 0), len(ys) - 2)
        column = min(max(bisect(xs, (token.left + token.right) / 2) - 1, 0), len(xs) - 2)
        held[owners[row, column]].append(token)
    places: dict[tuple[int, int], Place] = {}
    for (row, column), owner in owners.items():
        place = places.setdefault(owner, Place(*owner, _lines(held.get(owner, []))))
        place.height, place.width = row - place.row + 1, column - place.column + 1
    filled = [place for place in places.values() if place.lines]
    if len({place.column for place in filled}) < 2 or len(filled) < 0.2 * len(places):
        return None
    if len(ys) == 2 and sum(line.num_words > 5 for place in filled for line in place.lines) > 5:
        return None  # columns of prose, with a line between them
    filled = [part for place in filled for part in _across(place, xs)]
    filled = [part for place in filled for part in _down(place, filled, ys)]
    lines = [line for place in filled for line in place.lines]
    if sum(sum(is_number(part.text) for part in chunks_of(line, ())) > 1 for line in lines) > 0.25 * len(
        lines
    ):
        return unruled_table(lines_of(pieces_of(tokens)), rules, style)  # only groups of columns are ruled
    cells = compacted(_split_rows(filled, len(ys) - 1))
    table = table_block(cells, _count_header_rows(cells), style)
    table.box = box
    return table


def _lines(tokens: list[Token]) -> list[Run]:
    """Of a cell. Lines that rise follow each other from the left."""
    if tokens and all(token.word.angle for token in tokens):
        return [Run([token]) for token in sorted(tokens, key=lambda token: token.word.box.left)]
    return lines_of(pieces_of(tokens))


def _across(place: Place, xs: list[float]) -> list[Place]:
    """A row with no upright rules still has cells, if its numbers stand apart in the others' columns."""
    if place.width == 1 or len(place.lines) > 1:
        return [place]
    parts: list[Place] = []
    for chunk in chunks_of(place.lines[0], ()):
        first = max(bisect(xs, chunk.left + TOUCH) - 1, place.column)
        end = min(max(bisect(xs, chunk.right - TOUCH), first + 1), place.column + place.width)
        if end <= first or (parts and first < parts[-1].column + parts[-1].width):
            return [place]
        parts.append(Place(place.row, first, [chunk], place.height, end - first))
    return parts if sum(is_number(part.lines[0].text) for part in parts) > 1 else [place]


def _down(place: Place, places: list[Place], ys: list[float]) -> list[Place]:
    """A column with no level rules still has cells, if each of its lines is level with one row's words."""
    if place.height < 3 or len(place.lines) < max(3, 0.8 * place.height):
        return [place]
    parts: dict[int, list[Run]] = defaultdict(list)
    for line in place.lines:
        parts[bisect(ys, (line.top + line.bottom) / 2) - 1].append(line)
    beside = [(p.row, x) for p in places if p.height == 1 and p.row in parts for x in p.lines]
    level = {row for row, x in beside for own in parts[row] if abs(x.baseline - own.baseline) < 0.25 * x.size}
    num_begun = sum(not lines[0].text[0].islower() for lines in parts.values())
    if min(len(level), num_begun) < 0.8 * place.height:
        return [place]
    return [Place(row, place.column, lines, 1, place.width) for row, lines in parts.items()]


def _places(values: Sequence[float], apart: float) -> list[float]:
    places: list[float] = []
    for value in sorted(values):
        if not places or value - places[-1] > apart:
            places.append(value)
    return places


def _owners(lattice: list[Box], xs: list[float], ys: list[float]) -> dict[tuple[int, int], tuple[int, int]]:
    """For each place of the grid, the top left place of its cell."""
    walls, floors = defaultdict(list), defaultdict(list)
    for rule in lattice:
        if rule.width:
            floors[bisect(ys, rule.top + 0.1) - 1].append((rule.left, rule.right))
        else:
            walls[bisect(xs, rule.left + 0.1) - 1].append((rule.top, rule.bottom))
    owners: dict[tuple[int, int], tuple[int, int]] = {}
    for row, (top, bottom) in enumerate(pairwise(ys)):
        y = (top + bottom) / 2
        starts = [at for at in range(len(xs) - 1) if not at or any(a < y < b for a, b in walls[at])]
        for first, end in pairwise([*starts, len(xs) - 1]):
            above = owners.get((row - 1, first), (0, -1))
            x = (xs[first] + xs[end]) / 2
            is_as_wide = above[1] == first and owners[row - 1, end - 1] == above != owners.get((row - 1, end))
            is_open = is_as_wide and not any(a < x < b for a, b in floors[row])
            owners.update({(row, at): above if is_open else (row, first) for at in range(first, end)})
    return owners


def _split_rows(places: list[Place], num_rows: int) -> list[Place]:
    """Where no rule parts the lines that hold amounts, each of those starts a row all the same."""
    by_row: dict[int, list[Place]] = defaultdict(list)
    for place in places:
        if place.height == 1:
            by_row[place.row].append(place)
    tops: list[list[float]] = []
    for row in range(num_rows):
        lists = [p.lines for p in by_row[row] if len(p.lines) > 1 and all(is_number(x.text) for x in p.lines)]
        longest = max(lists, key=len, default=[])
        num_abreast = sum(len(place.lines) >= len(longest) for place in by_row[row])
        tops.append([line.top for line in longest[1:]] if num_abreast > 1 else [])
    firsts = [0]
    for each in tops:
        firsts.append(firsts[-1] + len(each) + 1)
    split = []
    for place in places:
        row, cuts = firsts[place.row], tops[place.row]
        if place.height > 1 or not cuts or (len(place.lines) == 1 and _is_between(place.lines[0], cuts)):
            split.append(
                Place(row, place.column, place.lines, firsts[place.row + place.height] - row, place.width)
            )
            continue
        parts: dict[int, list[Run]] = defaultdict(list)
        for line in place.lines:
            parts[bisect(cuts, (line.top + 2 * line.bottom) / 3 - 0.3 * line.size)].append(line)
        split += [Place(row + at, place.column, lines, 1, place.width) for at, lines in parts.items()]
    return split


def _is_between(line: Run, tops: list[float]) -> bool:
    """Whether it is level with none of the rows, and so is meant for all."""
    return any(0.25 * line.size < top - line.top < 0.85 * line.size for top in tops)


def compacted(places: list[Place]) -> list[Place]:
    """Without the rows and columns in which no cell begins."""
    rows, columns = sorted({place.row for place in places}), sorted({place.column for place in places})
    for place in places:
        bottom, right = (
            bisect(rows, place.row + place.height - 1),
            bisect(columns, place.column + place.width - 1),
        )
        place.row, place.column = bisect(rows, place.row) - 1, bisect(columns, place.column) - 1
        place.height, place.width = bottom - place.row, right - place.column
    return places


def _count_header_rows(places: list[Place]) -> int:
    first = [place for place in places if not place.row]
    rest = [place for place in places if place.row]
    if not rest:
        return 0
    is_bold = all(line.is_bold for place in first for line in place.lines)
    texts = [" ".join(line.text for line in place.lines) for place in first]
    has_amounts = any(
        is_number(text) and not ((text.isdigit() and len(text) == 4) or text[0].isalpha()) for text in texts
    )
    if not is_bold and (
        has_amounts or texts[0].endswith(":") or (len(first) == 2 and first[0].lines[0].is_bold)
    ):
        return 0
    count = max(place.height for place in first)
    if count == 1 and len(first) > 1 and any(place.width > 1 for place in first):
        second = tokens_of(line for place in rest if place.row == 1 for line in place.lines)
        count += not any(is_number(token.text) and len(token.text) != 4 for token in second)
    return count if count <= max(place.row for place in rest) else 1
