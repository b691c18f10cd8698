"""Ticks, crosses and icons that a table's cells hold as drawings, and not as text."""

from collections.abc import Sequence

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import UNSURE, Block, Cell, Span
from intarsia_pipelines.documents.layout.lines import is_within, overlap

SIGN = Span("●", UNSURE)


def add_signs(table: Block, signs: Sequence[Box]) -> None:
    """A cell with only such a sign would pass for empty, which is often the opposite of what it says."""
    plain = [(cell, cell.box) for cell in table.cells if cell.box and cell.width == cell.height == 1]
    for sign in signs if plain else ():
        if not is_within(sign, table.box):
            continue
        row = min(plain, key=lambda each: abs(each[1].top + each[1].bottom - sign.top - sign.bottom))[0].row
        column = max(plain, key=lambda each: overlap(each[1], sign))[0].column
        if not any(
            0 <= row - cell.row < cell.height and 0 <= column - cell.column < cell.width
            for cell in table.cells
        ):
            table.cells = sorted([*table.cells, Cell(row, column, [SIGN], box=sign)], key=lambda c: c[:2])
