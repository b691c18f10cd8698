"""Cuts a page into the parts that are read one after another."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from math import inf

from intarsia_pipelines.documents.layout.lines import (
    CURRENCY,
    Item,
    Run,
    Settled,
    around,
    is_marker,
    is_number,
    is_rtl,
    is_scanned,
    lines_of,
    tokens_of,
)

LEAST_GUTTER, TIGHT_GUTTER = 0.7, 0.1  # ems
MAX_TRIES = 40  # gutters of one part, tallest first


@dataclass
class _Slab:
    """Items that no level line passes between."""

    items: list[Item]
    top: float
    bottom: float
    gaps: list[tuple[float, float]]  # from -inf to inf


Judge = Callable[[list[Item], list[Item]], bool]


def prose_columns(items: Sequence[Item], em: float) -> list[list[Item]]:
    return tight_columns(items, em) or cut(items, em, _are_columns_of_prose)


def tight_columns(items: Sequence[Item], em: float) -> list[list[Item]]:
    return cut(items, em, _are_tight_columns, TIGHT_GUTTER)


def cut(items: Sequence[Item], em: float, judge: Judge, least: float = LEAST_GUTTER) -> list[list[Item]]:
    """At the tallest gutter whose sides `judge` takes for columns. Nothing, if there is none."""
    slabs = _slabs(items, least * em)
    for x, start, end in sorted(_gutters(slabs, least * em), key=lambda g: -_height(slabs, *g))[:MAX_TRIES]:
        start, end = _trimmed(slabs, x, start, end)
        inside = _items(slabs[start:end])
        left, right = _sides(inside, x)
        if left and right and judge(left, right):
            parts, way = [_items(slabs[:start])], -1 if is_rtl(tokens_of(_runs(inside))) else 1
            first = start
            while first < end:
                last = _new_section(slabs, x, first, end, em) or end
                sides = _sides(_items(slabs[first:last]), x)
                # A section that was written to and fro may be a table, and is judged anew.
                is_columns = last - first == end - start or _turns(*sides) in (0, 1)
                parts += sides[::way] if is_columns else [sides[0] + sides[1]]
                first = last
            return [part for part in (*parts, _items(slabs[end:])) if part]
    return []


def _sides(items: list[Item], x: float) -> tuple[list[Item], list[Item]]:
    return [item for item in items if item.left < x], [item for item in items if item.left >= x]


def _are_tight_columns(left: list[Item], right: list[Item]) -> bool:
    """With a gutter no wider than a space, only the order of writing shows them."""
    runs = _runs(left)
    if not runs or around(right).left - around(left).right > LEAST_GUTTER * runs[0].size:
        return False
    prose = (_prose(lines_of(_runs(side))) for side in (left, right))
    return _turns(left, right) == 1 and all(side and _flows(side) for side in prose)


def _are_columns_of_prose(left: list[Item], right: list[Item]) -> bool:
    lines = lines_of(_runs(left)), lines_of(_runs(right))
    near = [line.split(1.5)[-1] for line in lines[0]], [line.split(1.5)[0] for line in lines[1]]
    prose = [_prose(side) for side in near]
    is_wordy = all(sum(line.num_words > 2 for line in side) > max(8, len(side) / 2) for side in lines)
    if is_wordy and _turns(left, right) == 1 and _aligned_share(*lines) < 0.8:  # such as a list of contents
        return True
    if not any(prose) or _are_markers(lines[0]) or _are_markers(lines[1]):
        return False
    if not all(lines):  # a figure or a table beside the text
        return True
    turns = _turns(left, right)
    if turns is not None and turns <= 2:
        return all(prose) or not _are_values(*lines)
    fewer = min(map(len, lines))
    if all(prose):
        if turns is not None and turns < 0.7 * fewer:  # they were written cell by cell, or section by section
            return turns < 0.15 * fewer or _aligned_share(*lines) < 0.6
        short = sum(len(chunk.tokens) < 3 for side in lines for line in side for chunk in line.split(1.5))
        return short < 0.8 * fewer and all(map(_flows, prose))
    return (
        fewer > 2 and _aligned_share(*lines) < 0.5 and any(len(side) > 4 and _flows(side) for side in prose)
    )


def stand_apart(left: list[Item], right: list[Item]) -> bool:
    """Whether they are blocks side by side, as addresses are, and not the two ends of the same lines."""
    lines = lines_of(_runs(left)), lines_of(_runs(right))
    if not all(lines):
        return True
    if max(map(len, lines)) < 2 or _are_markers(lines[0]) or _are_markers(lines[1]):
        return False
    em = max(line.size for side in lines for line in side[:1])
    if around(right).left - around(left).right < 1.5 * em or _are_values(*lines):
        return False
    if _is_justified(*lines):
        return False
    turns = _turns(left, right)
    return _aligned_share(*lines) < 0.7 or turns is None or turns <= 1


def are_unrelated(left: list[Item], right: list[Item]) -> bool:
    """Whether they are far apart, were written one after the other, and keep lines of their own."""
    runs = _runs(left), _runs(right)
    if min(len(lines_of(side)) for side in runs) < 2:
        return False
    if around(right).left - around(left).right < 2 * runs[0][0].size or _are_markers(runs[0]):
        return False
    turns, aligned = _turns(left, right), _aligned_share(*runs)
    if turns is None:
        return aligned < 0.4 and not _are_numbers(runs[0]) and not _are_numbers(runs[1])
    return aligned < 0.5 and turns <= 2 and not _are_numbers(runs[1])


def _is_justified(left: list[Run], right: list[Run]) -> bool:
    """Whether the right side is only the last words of narrow lines, whose spaces were stretched."""
    ends = {token.order: token for token in tokens_of(left)}
    return all(
        line.num_words < 3
        and (before := ends.get(line.tokens[0].order - 1)) is not None
        and before.word.line == line.tokens[0].word.line
        and (before.text[-1] == "," or (line.text[0].islower() and before.text[-1] != ":"))
        for line in right
    )


def _are_numbers(runs: list[Run]) -> bool:
    return sum(is_number(run.text) for run in runs) > 0.6 * len(runs)


def _runs(items: Sequence[Item]) -> list[Run]:
    return [item for item in items if not isinstance(item, Settled)]


def _items(slabs: Sequence[_Slab]) -> list[Item]:
    return [item for slab in slabs for item in slab.items]


def _slabs(items: Sequence[Item], least: float) -> list[_Slab]:
    slabs: list[_Slab] = []
    for item in sorted(items, key=lambda item: item.top):
        if not slabs or item.top > slabs[-1].bottom - 1:
            slabs.append(_Slab([], item.top, item.bottom, []))
        slabs[-1].items.append(item)
        slabs[-1].bottom = max(slabs[-1].bottom, item.bottom)
    for slab in slabs:
        edge = -inf
        for item in sorted(slab.items, key=lambda item: item.left):
            if item.left - edge >= least:
                slab.gaps.append((edge, item.left))
            edge = max(edge, item.right)
        slab.gaps.append((edge, inf))
    return slabs


def _gutters(slabs: list[_Slab], least: float) -> Iterator[tuple[float, int, int]]:
    """Each strip of white between items: its x, and the slabs that it runs through."""
    found: list[tuple[float, int]] = []
    for index, slab in enumerate(slabs):
        found = [(x, end) for x, end in found if end > index]
        for left, right in slab.gaps[1:-1]:
            if any(left < x < right for x, _ in found):
                continue
            reach = []
            for step in (1, -1):
                at = index + step
                while 0 <= at < len(slabs):
                    shared = [(max(left, a), min(right, b)) for a, b in slabs[at].gaps]
                    if not (shared := [(a, b) for a, b in shared if b - a >= least]):
                        break
                    (left, right), at = shared[-1], at + step  # the next column's edge is the straighter
                reach.append(at)
            found.append((right - least / 2, reach[0]))
            yield right - least / 2, reach[1] + 1, reach[0]


def _is_two_sided(slab: _Slab, x: float) -> bool:
    return slab.gaps[0][1] < x < slab.gaps[-1][0]


def _height(slabs: list[_Slab], x: float, start: int, end: int) -> float:
    return slabs[end - 1].bottom - slabs[start].top


def _trimmed(slabs: list[_Slab], x: float, start: int, end: int) -> tuple[int, int]:
    """Without short lines at the ends that belong to what lies beyond, as its heading does."""
    both = [index for index in range(start, end) if _is_two_sided(slabs[index], x)]

    def gap_above(index: int) -> float:
        return round(slabs[index].top - slabs[index - 1].bottom)

    if both and end < len(slabs):
        end = max(range(end, both[-1], -1), key=gap_above)
    if both and start:
        start = max(range(start, both[0] + 1), key=gap_above)
    return start, end


def _new_section(slabs: list[_Slab], x: float, start: int, end: int, em: float) -> int:
    """The slab at which both columns begin again, as the order of writing shows; 0 if they do not."""
    for at in range(start + 1, end):
        if slabs[at].top - slabs[at - 1].bottom > 1.2 * em:
            above, below = (tokens_of(_runs(_items(part))) for part in (slabs[start:at], slabs[at:end]))
            if above and below and any(_is_two_sided(slab, x) for slab in slabs[start:at]):
                is_wide = slabs[at].top - slabs[at - 1].bottom > 2.5 * em
                # But for a stray word or two, such as a stamp that was written first.
                last, written = max(token.order for token in above), {token.order for token in above}
                early = [token.order for token in below if token.order < last]
                is_later = len(early) <= len(below) / 20 and not any(each - 1 in written for each in early)
                if is_later and (is_wide or not is_scanned(above)):
                    return at
    return 0


def _prose(lines: list[Run]) -> list[Run]:
    """Those that fill a column, if many do."""
    wordy = [line for line in lines if line.num_words >= 3 and line.right - line.left > 8 * line.size]
    if len(wordy) < 3:
        return []
    width = sorted(line.right - line.left for line in wordy)[len(wordy) * 2 // 3]
    full = [line for line in wordy if line.right - line.left > 0.75 * width]
    return full if len(full) >= max(3, 0.3 * len(lines)) else []


def _flows(lines: list[Run]) -> bool:
    """Whether sentences run on from line to line."""
    return sum(not line.text[0].isupper() and not line.text[0].isdigit() for line in lines) > 0.35 * len(
        lines
    )


def _turns(left: list[Item], right: list[Item]) -> int | None:
    """How often the writing went from one side to the other and back. A scan does not say."""
    pieces = [(run.tokens[0], side) for side, items in enumerate((left, right)) for run in _runs(items)]
    if is_scanned([token for token, _ in pieces]):
        return None
    pieces.sort(key=lambda piece: piece[0].order)
    return len(list(groupby(side for token, side in pieces if token.word.source == "layer"))) // 2


def _aligned_share(left: list[Run], right: list[Run]) -> float:
    fewer, more = sorted((left, right), key=len)
    return sum(any(abs(a.baseline - b.baseline) < 0.2 * a.size for b in more) for a in fewer) / len(fewer)


def _are_markers(lines: list[Run]) -> bool:
    return sum(is_marker(line.text) or bool(CURRENCY.fullmatch(line.text)) for line in lines) > 0.6 * len(
        lines
    )


def _are_values(left: list[Run], right: list[Run]) -> bool:
    """Whether one side holds the amounts, or the labels, of the other's lines."""
    if _aligned_share(left, right) < 0.7:
        return False
    ends, starts = [line.split(1)[-1].text for line in left], [line.split(1)[0].text for line in right]
    are_labels = sum(text.endswith(":") for text in ends) > 0.6 * len(ends) and len(ends) > 1
    return are_labels or any(sum(map(is_number, side)) >= 0.5 * len(side) for side in (ends, starts))


def sections_of(lines: list[Run], ems: float) -> list[list[Run]]:
    """Parted where the gap between lines is wider than that."""
    sections = [lines[:1]]
    for above, line in pairwise(lines):
        is_headed = len(sections[-1]) == 1 and above.is_bold and not line.is_bold
        if line.top - above.bottom > (ems + is_headed) * min(line.size, above.size):
            sections.append([])
        sections[-1].append(line)
    return sections
