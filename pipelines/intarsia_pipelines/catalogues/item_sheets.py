"""Each list of objects as a table of its own: a sheet in a workbook, and a second file beside a CSV."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.fields import Field
from intarsia_pipelines.catalogues.outputs import Sheet
from intarsia_pipelines.catalogues.questions import Questions
from intarsia_pipelines.runs.journal import Entry

_MAX_NAME = 50
_RESERVED = ("History",)  # Excel allows no such sheet


def item_sheets(questions: Questions, entries: Callable[[], Iterable[Entry]]) -> list[Sheet]:
    """Their records are made only as they are read."""
    if not isinstance(questions, FieldQuestions):
        return []

    def records(field: Field, columns: list[str]) -> Iterator[dict[str, Any]]:
        for entry in entries():
            for item in questions.items(field, entry):
                values = (item.get(column.path[-1]) for column in field.columns)
                yield dict(zip(columns, [entry.position, questions.label(entry.row), *values], strict=True))

    sheets: list[Sheet] = []
    for field in (field for field in questions.fields if field.has_objects):
        own = [column.path[-1] for column in field.columns]
        columns = [_unused("row", own), _unused("image", own), *own]
        name = _unused(
            re.sub(r"[^\w.-]+", "_", field.name)[:_MAX_NAME], [*_RESERVED, *(sheet.name for sheet in sheets)]
        )
        sheets.append(Sheet(name, columns, records(field, columns)))
    return sheets


def path_beside(out: Path, sheet: Sheet) -> Path:
    return out.with_name(f"{out.stem}.{sheet.name}{out.suffix}")


def _unused(name: str, taken: list[str]) -> str:
    while not name or name.casefold() in map(str.casefold, taken):
        name += "_"
    return name
