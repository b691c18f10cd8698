"""Writes the table. No text in it can run as a formula."""

import csv
import json
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from intarsia_pipelines.runs.rows import cell_text

log = logging.getLogger(__name__)

MAX_XLSX_ROWS = 2**20 - 1
MAX_XLSX_CELL = 32_767
_MAX_SHEET_NAME = 28  # Excel takes 31 characters, and a name that is taken gets a number

Records = Iterable[dict[str, Any]]

_FORMULA = re.compile(r"[\t\r]|[\s\0-\x1f\u200b\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
# Where lists are separated by semicolons, Excel splits a line at them whatever the quotes say.
_INNER_FORMULA = re.compile(r'(?<=[;\t])(?=[=+\-@]|"=)|(?<=[\r\n])(?="?=)')
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
# JSON leaves these bare, and some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Sheet(NamedTuple):
    name: str
    columns: list[str]
    records: Records


def open_text(path: Path, encoding: str = "utf-8") -> IO[str]:
    return path.open("w", encoding=encoding, errors="backslashreplace", newline="")


def write_jsonl(path: Path, columns: list[str], records: Records) -> None:
    with open_text(path) as file:
        for record in records:
            file.write(json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n")


def write_csv(path: Path, columns: list[str], records: Records) -> None:
    with open_text(path, "utf-8-sig") as file:  # without the mark, Excel reads it in the system's code page
        writer = csv.writer(file)
        writer.writerow(map(_csv_cell, columns))
        writer.writerows([_csv_cell(record[column]) for column in columns] for record in records)


def write_xlsx(path: Path, columns: list[str], records: Records, others: Sequence[Sheet] = ()) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.styles import Font
    from openpyxl.utils import get_column_letter

    book, num_cut = Workbook(write_only=True), 0

    def text_cell(value: Any) -> Any:
        nonlocal num_cut
        text = _NOT_XML.sub("\ufffd", cell_text(value))
        num_cut += len(text) > MAX_XLSX_CELL
        cell: Any = WriteOnlyCell(sheet, text[:MAX_XLSX_CELL])
        cell.data_type = "s"
        if _FORMULA.match(text):
            cell.quotePrefix = True  # so that it stays text when someone edits it
        return cell

    for title, names, rows in (Sheet("Results", columns, records), *others):
        rest = iter(rows)
        some: Records = islice(rest, MAX_XLSX_ROWS)
        while True:  # items that pass a sheet's end go on in another
            sheet = book.create_sheet(title[:_MAX_SHEET_NAME])
            sheet.freeze_panes = "A2"
            for number, name in enumerate(names, 1):
                sheet.column_dimensions[get_column_letter(number)].width = 70 if "answer" in name else 22
            header = [text_cell(name) for name in names]
            for cell in header:
                cell.font = Font(bold=True)
            sheet.append(header)
            for record in some:
                values = (record[column] for column in names)
                sheet.append([value if _fits_a_number_cell(value) else text_cell(value) for value in values])
            if (first := next(rest, None)) is None:
                break
            some = chain([first], islice(rest, MAX_XLSX_ROWS - 1))
    book.save(path)
    if num_cut:
        log.warning("%d cells were cut to Excel's %d characters; JSONL keeps all", num_cut, MAX_XLSX_CELL)


WRITERS: dict[str, Callable[[Path, list[str], Records], None]] = {
    ".jsonl": write_jsonl,
    ".csv": write_csv,
    ".xlsx": write_xlsx,
}


def _csv_cell(value: Any) -> str:
    text = cell_text(value)
    guard = "'" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else ""
    return guard + _INNER_FORMULA.sub("'", text).replace("\0", "\ufffd")


def _fits_a_number_cell(value: Any) -> bool:
    """Excel keeps 15 digits, which would spoil a long code."""
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15)
