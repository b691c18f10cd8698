"""Fills a list from the table whose columns fit its items' fields best."""

import asyncio
import math
import operator
from collections.abc import Mapping, Sequence

from intarsia.jobs.scoring import shares
from intarsia_pipelines.catalogues.copying.asking import Asker
from intarsia_pipelines.catalogues.copying.document import Document
from intarsia_pipelines.catalogues.copying.evidence import chances_of, shared_letters
from intarsia_pipelines.catalogues.copying.finder import LEAST_PROBABILITY
from intarsia_pipelines.catalogues.copying.grid import Grid, grids_of
from intarsia_pipelines.catalogues.copying.interpreter import Glossary
from intarsia_pipelines.catalogues.copying.phrases import place_of
from intarsia_pipelines.catalogues.fields import Field
from intarsia_pipelines.catalogues.found import Found
from intarsia_pipelines.documents.layout.lines import around

MAX_TABLES = 6  # that are weighed
_CLEAR_FIT = 0.7
# That a table's items were all found: if their sum is printed, if it is not, and if they have no amounts.
_ADDS_UP, _DOES_NOT_ADD_UP, _UNCHECKED = 0.98, 0.5, 0.8


async def find_list(document: Document, field: Field, asker: Asker, glossary: Glossary) -> Found:
    grids = await asyncio.to_thread(_likeliest_grids, document)
    wanted = [column for column in field.columns if column.kind]
    labels = [
        {label for grid in grids for each in _labels(grid, own).values() for label in each} for own in wanted
    ]
    meanings = await glossary.meanings(asker, [*zip([own.title for own in wanted], labels, strict=True)])
    scored = [(grid, [*map(_scores, [grid] * len(wanted), wanted, meanings)]) for grid in grids]
    fitting = [(grid, matches) for grid, scores in scored if (matches := _matches(wanted, scores))]
    if not fitting:
        return Found(None, note="no table in the document has such columns")

    chances = shares([_merit(*each) for each in fitting])
    return _filled(document, field, *fitting[chances.index(max(chances))], max(chances))


def _likeliest_grids(document: Document) -> list[Grid]:
    return sorted(grids_of(document), key=lambda grid: -len(grid.items) * len(grid.headings) ** 2)[
        :MAX_TABLES
    ]


def _merit(grid: Grid, matches: dict[str, tuple[int, float]]) -> float:
    """A summary of taxes adds up too, but it is small, and multiplies nothing."""
    has_product, size = len(grid.implied_headings) > 2, math.log(len(grid.items) * len(grid.headings))
    num_matched = sum(chance for _, chance in matches.values())
    return 2 * (num_matched + has_product + size) + grid.adds_up + any(grid.headings)


def _labels(grid: Grid, field: Field) -> dict[int, tuple[str, ...]]:
    """Of each column that could hold the field: its heading, and then those that are implied."""
    return {
        column: (heading, *grid.implied_headings.get(column, ()))
        for column, heading in enumerate(grid.headings)
        if grid.holds(column, field.kind or "text")
    }


def _scores(grid: Grid, field: Field, meanings: Mapping[str, float]) -> dict[int, float]:
    """In log odds against "no column holds it"."""

    def likeness(label: str) -> float:
        return 0.3 * min(max(meanings[label] - 2, 0), 10) + 2.5 * sum(shared_letters(label, field))

    scores = {}
    for column, (heading, *implied) in _labels(grid, field).items():
        is_unlike = field.kind == "text" and any(grid.holds(column, kind) for kind in ("number", "date"))
        scores[column] = likeness(heading) + max(map(likeness, implied), default=0) + bool(implied)
        scores[column] -= 2 + 1.5 * is_unlike
    return scores


def _matches(fields: Sequence[Field], scores: list[dict[int, float]]) -> dict[str, tuple[int, float]]:
    """The column of each field that has one, and the probability of that."""
    return {
        field.name: (column, chances[column])
        for field, chances in zip(fields, chances_of(scores, operator.eq), strict=True)
        if chances and chances[column := max(chances, key=chances.__getitem__)] > LEAST_PROBABILITY
    }


def _filled(
    document: Document, field: Field, grid: Grid, matches: dict[str, tuple[int, float]], share: float
) -> Found:
    """`share` is the probability that it is the right table."""

    def cell(texts: list[str], own: Field) -> str | None:
        return grid.printed(texts[matches[own.name][0]], own.kind or "text") if own.name in matches else None

    items = [{own.path[-1]: cell(line.texts, own) for own in field.columns} for line in grid.items]
    is_doubtful = not grid.adds_up and grid.last_amounts is not None
    notes = ["its amounts add up to no number in the document, so check it"] * is_doubtful
    notes += ["not all pages were read, so check it"] * (not document.is_whole and not grid.adds_up)
    notes += [f"no column fits {own.path[-1]}" for own in field.columns if own.name not in matches]
    probability = _ADDS_UP if grid.adds_up else _DOES_NOT_ADD_UP if is_doubtful else _UNCHECKED
    fit = share * math.prod(chance for _, chance in matches.values())
    notes += ["another table or column may be meant, so check it"] * (fit < _CLEAR_FIT)
    page = grid.items[0].page
    box = place_of(around([line.box for line in grid.items if line.page is page]), page)
    value = items if field.has_objects else [item[field.path[-1]] for item in items]
    return Found(value, round(probability * fit, 4), None, page.number, box, ", and ".join(notes) or None)
