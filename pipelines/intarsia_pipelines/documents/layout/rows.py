"""Which of a table's lines make one row, and which rows are its header."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from intarsia_media.words import Box
from intarsia_pipelines.documents.layout.lines import Run, around, is_number

MAX_HEADER_ROWS = 4
_YEARS = re.compile(r"\(?(?:19|20)\d\d(?:[-–/](?:19|20)?\d\d)?\)?(?: ?FY)?")


@dataclass
class Line:
    run: Run
    parts: list[tuple[int, int, Run]]  # each with its first and its last column

    @property
    def columns(self) -> set[int]:
        return {first for first, _, _ in self.parts}

    @property
    def amounts(self) -> set[int]:
        """The columns in which it has a number."""
        return {first for first, _, run in self.parts if is_number(run.text)}


def rows_of(lines: Sequence[Line], rules: Sequence[Box]) -> list[list[Line]]:
    """`rules` are the level ones."""
    gaps = [below.run.top - above.run.bottom for above, below in pairwise(lines)]
    ruled = [is_ruled(above.run, below.run, rules) for above, below in pairwise(lines)]
    most = max(len(line.parts) for line in lines)
    are_full = [len(line.parts) > max(1, 0.6 * most) and min(line.columns) == 0 for line in lines]
    for at, (above, line) in enumerate(pairwise(lines), 1):  # a wrapped cell is written before its neighbour
        are_full[at] &= bool(line.amounts) or not _was_begun_before(line.run, above.run)
    before_full = [gap for gap, is_full in zip(gaps, are_full[1:], strict=True) if is_full]
    before_full = [gap for gap in before_full if gap > 0]  # or else it stands beside a cell of two lines
    row_gap = median(before_full[1:] or before_full or gaps or [0])
    if len(gaps) > 2 and not any(line.amounts for line in lines):  # every line of wrapped text may be full
        row_gap = max(row_gap, sorted(gaps)[-2])
    # Where most rows have a rule above them, so have all.
    is_banded = (
        sum(ruled) > 1
        and sum(ruled) >= 0.6 * sum(bool(line.amounts) for line in lines[1:])
        and (sum(ruled) > 2 or sum(are_full) < 5)
    )
    rows = [[lines[0]]]
    for line, gap, has_rule in zip(lines[1:], gaps, ruled, strict=True):
        is_close = gap < row_gap - 0.2 * line.run.size
        is_note = (
            line.run.size < 0.93 * rows[-1][0].run.size and len(line.parts) == 1 and gap < 0.3 * line.run.size
        )
        if (has_rule and not is_note) or not _continues(rows[-1], line, is_close, is_banded, len(rows) == 1):
            rows.append([])
        rows[-1].append(line)
    return rows


def _was_begun_before(line: Run, above: Run) -> bool:
    return min(token.order for token in line.tokens) < max(token.order for token in above.tokens)


def is_ruled(above: Run | Box, below: Run | Box, rules: Sequence[Box]) -> bool:
    top, bottom = (above.top + 3 * above.bottom) / 4, (3 * below.top + below.bottom) / 4
    left, right = min(above.left, below.left), max(above.right, below.right)
    return any(top < rule.top < bottom and rule.left < right and rule.right > left for rule in rules)


def _continues(row: list[Line], line: Line, is_close: bool, is_banded: bool, is_first: bool) -> bool:
    last = row[-1]
    filled = set().union(*(each.columns for each in row))
    amounts = set().union(*(each.amounts for each in row))
    gap = (line.run.top - last.run.bottom) / line.run.size
    if line.amounts & amounts or (line.amounts & filled and len(line.parts) > 1):
        return False
    is_labelled = all(len(each.parts) > 1 and each.parts[0][2].text.endswith(":") for each in (last, line))
    if is_labelled or line.run.tokens[0].word.angle:
        return False
    has_spans = any(end > first for each in row for first, end, _ in each.parts)
    if is_first and (has_spans or (len(line.parts) > len(filled) > 0 and 0 not in filled)):
        return False  # headings over groups of columns
    if gap < -0.15:  # beside a cell of two lines
        return True
    is_heading = len(line.parts) == 1 and line.run.is_bold and not last.run.is_bold
    if is_heading or (is_first and last.run.is_bold and not line.run.is_bold and len(line.parts) > 1):
        return False
    runs_on = all(
        run.text[0].islower() or run.text[0] in "(&" for first, _, run in line.parts if first in filled
    )
    if len(filled) == 1 and len(line.parts) > 1:  # a label whose amounts stand on its last line
        return bool(line.columns & filled) and (
            (runs_on and gap < 0.6) or (is_close and not last.run.is_bold)
        )
    if is_close or (is_banded and gap < 1):
        return True
    if gap > 0.8 or line.amounts or not line.columns <= filled:
        return False
    is_smaller = line.run.size < 0.93 * row[0].run.size
    return 0 not in line.columns or (runs_on and line.columns < filled) or is_smaller


def count_header_rows(rows: Sequence[Sequence[Line]], rules: Sequence[Box]) -> int:
    def has_amounts(row: Sequence[Line]) -> bool:
        texts = (run.text for line in row for _, _, run in line.parts)
        return any(is_number(text) and not is_period(text) for text in texts)

    def is_bold(row: Sequence[Line]) -> bool:
        return all(line.run.is_bold for line in row)

    width = max(last for row in rows for line in row for _, last, _ in line.parts) + 1
    if len(rows) < 2 or (
        has_amounts(rows[0]) and not (is_bold(rows[0]) and not is_bold(rows[1]) and width > 2)
    ):
        return 0
    if rows[0][0].parts[0][2].text.endswith(":") and not rows[0][0].parts[-1][2].text.endswith(":"):
        return 0  # labels and their values
    if width == 2 and not is_bold(rows[0]) and not any(map(has_amounts, rows[1:])):
        boxes = [around([line.run for line in row]) for row in rows[:2]]
        return int(is_ruled(boxes[0], boxes[1], rules))
    count = 1
    # A row that lacks headings for some columns has another below it.
    while count < min(MAX_HEADER_ROWS, len(rows) - 1) and not has_amounts(rows[count]):
        named = {first for line in rows[count - 1] for first, last, _ in line.parts if first == last}
        below = {first for line in rows[count] for first in line.columns}
        if len(below - named) < 2:
            break
        count += 1
    return count


def is_period(text: str) -> bool:
    """Years and quarters head columns."""
    return bool(_YEARS.fullmatch(text)) or text[0].isalpha()
