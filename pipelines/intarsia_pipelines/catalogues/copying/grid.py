"""A document's tables as items: without their headings, sums and remarks, and with what arithmetic says."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

from intarsia_media.words import Box, PageWords
from intarsia_pipelines.catalogues.copying.document import Document
from intarsia_pipelines.catalogues.copying.phrases import as_label
from intarsia_pipelines.catalogues.copying.spans import dates_in, numbers_in
from intarsia_pipelines.catalogues.fields import Kind
from intarsia_pipelines.catalogues.printed import Unclear
from intarsia_pipelines.documents.layout.lines import around
from intarsia_pipelines.documents.layout.page import lay_out

_CENT = 0.011
_MAX_FACTORS = 8  # columns that are tried in a product


class Line(NamedTuple):
    texts: list[str]
    page: PageWords
    box: Box


class Grid:
    def __init__(self, document: Document, headings: list[str], lines: list[Line]) -> None:
        self._document, self.headings, self.lines = document, headings, lines

    def printed(self, text: str, kind: Kind) -> str | None:
        """The part of a cell that is a value of that kind."""
        if kind == "text":
            return text or None
        dates = [match[0] for match in dates_in(text)]
        if kind != "number":
            return next(iter(dates), None) if kind == "date" else text if re.search(r"\d", text) else None
        numbers = [*numbers_in(text)]
        # A currency may come first, and a unit last.
        is_plain = len(numbers) == 1 and sum(map(str.isalpha, text[: numbers[0][0].start()])) < 4
        return numbers[0][1] if is_plain and not dates and len(text.split()) < 5 else None

    def holds(self, column: int, kind: Kind) -> bool:
        texts = [line.texts[column] for line in self.items if line.texts[column]]
        return 2 * sum(self.printed(text, kind) is not None for text in texts) > len(texts)

    @cached_property
    def last_amounts(self) -> int | None:
        """The column that a table would add up."""
        counts = Counter(column for line in self.lines for column in self._numbers(line))
        full = [column for column, count in counts.items() if 2 * count >= max(counts.values())]
        with_cents = [each for each in full if any(_has_cents(line.texts[each]) for line in self.lines)]
        return max(with_cents, default=None)

    @cached_property
    def items(self) -> list[Line]:
        if (column := self.last_amounts) is None:
            return [line for line in self.lines if _num_filled(line) > 1]
        priced = self._priced(column)
        is_narrow = max(len(self._numbers(line)) for line, _ in priced) == 1
        items, amounts, group, has_ended = list[Line](), list[float](), list[float](), False
        for at, (line, amount) in enumerate(priced):
            is_sparse = bool(items) and _num_filled(line) < _num_filled(items[-1])
            is_sum = any(some and abs(sum(some) - amount) < _CENT for some in (amounts, group))
            # Two items of one price, and not one item and its sum.
            is_twin = at == 1 and len(priced) > 2 and abs(priced[2][1] - 2 * amount) < _CENT
            if is_sum and (is_sparse or (is_narrow and not is_twin)):
                has_ended, group = True, []
            elif _num_filled(line) > 1 and not (has_ended and (is_sparse or is_narrow)):
                has_ended = False
                items.append(line)
                amounts.append(amount)
                group.append(amount)
        return items

    @cached_property
    def adds_up(self) -> bool:
        """Whether the sum of its items is printed somewhere else."""
        if (column := self.last_amounts) is None:
            return False
        total = sum(self._numbers(line)[column] for line in self.items)
        return any(
            abs(amount - total) < _CENT
            and not any(
                line.page is span.phrase.page and line.box.holds_middle_of(span.tokens[0].word.box)
                for line in self.items
            )
            for span, amount in self._document.amounts.items()
        )

    @cached_property
    def implied_headings(self) -> dict[int, tuple[str, ...]]:
        """What its content says of a column, whatever the language of its heading."""
        columns = range(len(self.headings))
        letters = [sum(c.isalpha() for line in self.items for c in line.texts[column]) for column in columns]
        implied: dict[int, tuple[str, ...]] = {letters.index(max(letters)): ("Description", "Name")}
        if (product := self.last_amounts) is None:
            return implied
        rows = [self._numbers(line) for line in self.items]
        factors = [column for column in columns if column != product and self.holds(column, "number")]

        def fit(pair: tuple[int, ...]) -> tuple[int, int, int]:
            count, rate = pair
            full = [row for row in rows if count in row and rate in row]
            num_right = sum(
                abs(row[count] * row[rate] - row[product]) < _CENT * max(1, row[count]) for row in full
            )
            num_priced = sum(
                _has_cents(line.texts[rate]) - _has_cents(line.texts[count]) for line in self.items
            )
            return num_right, num_priced, sum(not row[count] % 1 for row in full)

        best = max(permutations(factors[-_MAX_FACTORS:], 2), key=fit, default=None)
        if best and 2 * fit(best)[0] >= len(rows):
            implied |= {best[0]: ("Quantity",), best[1]: ("Unit price",)}
        return implied | {product: ("Amount", "Total")}

    def _priced(self, column: int) -> list[tuple[Line, float]]:
        """The lines that have an amount, each with the texts that run on close below it."""
        priced: list[tuple[Line, float]] = []
        for line in self.lines:
            if (amount := self._numbers(line).get(column)) is not None:
                priced.append((line, amount))
            elif priced and not line.texts[column] and _runs_on(last := priced[-1][0], line):
                pairs = zip(last.texts, line.texts, strict=True)
                texts = [
                    one if self.printed(one, "number") else f"{one} {more}".strip() for one, more in pairs
                ]
                priced[-1] = Line(texts, last.page, around([last.box, line.box])), priced[-1][1]
        return priced

    def _numbers(self, line: Line) -> dict[int, float]:
        found = {}
        for column, text in enumerate(line.texts):
            with suppress(Unclear):
                if "%" not in text and (printed := self.printed(text, "number")):
                    found[column] = float(self._document.conventions.number(printed))
        return found


def grids_of(document: Document) -> list[Grid]:
    """A table goes on where the next has its headings, or has none and as many columns."""
    joined: list[tuple[list[str], list[Line]]] = []
    for headings, lines in _tables(document):
        for earlier, held in joined[::-1] if any(headings) else joined[-1:]:
            is_headless = not any(headings) and len(headings) == len(earlier) > 2
            if (any(headings) and headings == earlier) or is_headless:
                held += lines
                break
        else:
            joined.append((headings, lines))
    return [grid for each in joined if (grid := Grid(document, *each)).items]


def _tables(document: Document) -> Iterator[tuple[list[str], list[Line]]]:
    for page in document.pages:
        for table in (block for block in lay_out(page) if block.kind == "table"):
            rows, start = table.rows(), table.header_rows
            headings = [as_label(" ".join(row[at] for row in rows[:start])) for at in range(table.shape[1])]
            lines = [
                Line(rows[number], page, around(boxes))
                for number in range(start, len(rows))
                if (boxes := [cell.box for cell in table.cells if cell.row == number and cell.box])
            ]
            yield headings, lines


def _runs_on(last: Line, line: Line) -> bool:
    is_under_texts = all(one for one, more in zip(last.texts, line.texts, strict=True) if more)
    is_close = line.box.top - last.box.bottom < 0.4 * min(line.box.height, last.box.height)
    return line.page is last.page and is_under_texts and is_close


def _num_filled(line: Line) -> int:
    return sum(map(bool, line.texts))


def _has_cents(text: str) -> bool:
    return bool(re.search(r"\d[.,]\d\d(?![\d.,])", text))
