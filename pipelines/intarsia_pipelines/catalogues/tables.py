"""CSV, TSV and XLSX: finding the header, and naming each row's cells by it."""

import csv
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from intarsia.errors import InvalidRequest
from intarsia_pipelines.catalogues.text_files import MAX_LINE_LENGTH, read_lines
from intarsia_pipelines.runs.rows import FILE_SUFFIXES, Row, Source, cell_text, is_url, plain_name, suffix_of

if TYPE_CHECKING:
    from intarsia_pipelines.catalogues.sheets import Sheet

HEADER_ROWS = 50  # how far down the header may be
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a list under a heading, whose commas separate nothing

Record = tuple[int, list[Any]]  # a line's number and its cells


def find_delimiter(path: Path, encoding: str, image_column: str) -> str | None:
    """The one that gives the widest header; None if there is no header."""
    widths = {}
    for delimiter in _NO_DELIMITER + DELIMITERS:
        start: list[Record] = []
        with suppress(InvalidRequest):  # quotes make sense only with the right delimiter
            for record in islice(_csv_records(path, encoding, delimiter), HEADER_ROWS):
                start.append(record)
        if (index := _find_header(start, image_column)) is not None:
            widths[delimiter] = len(start[index][1])
    return max(widths, key=widths.__getitem__, default=None)


def csv_rows(path: Path, encoding: str, delimiter: str, image_column: str) -> Iterator[Row]:
    return _rows(_csv_records(path, encoding, delimiter), path, image_column, delimiter)


def csv_without_header(path: Path, encoding: str, image_column: str) -> InvalidRequest:
    lines = [line[:4096] for line in islice(read_lines(path, encoding), HEADER_ROWS) if line.strip()]
    delimiter = max(DELIMITERS, key=lambda each: sum(each in line for line in lines))
    return _no_header(path, image_column, [next(csv.reader([line], delimiter=delimiter)) for line in lines])


def xlsx_rows(path: Path, sheet_name: str | None, image_column: str) -> Iterator[Row]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it skips
    try:
        # From a file object, since openpyxl would judge a path by its extension.
        with (
            path.open("rb") as file,
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book,
        ):
            sheet = _choose_sheet(book.worksheets, path, sheet_name, image_column)
            yield from _rows(_sheet_records(sheet, path, image_column), path, image_column, "")
    except (InvalidRequest, PermissionError):
        raise
    except Exception as error:  # the ZIP and XML readers raise many types
        raise InvalidRequest(f"{path} is damaged, or is not an XLSX workbook: {error}") from None


def _choose_sheet(sheets: list[Any], path: Path, name: str | None, image_column: str) -> "Sheet":
    from intarsia_pipelines.catalogues.sheets import Sheet

    if name is not None:
        for sheet in sheets:
            if sheet.title.strip().casefold() == name.strip().casefold():
                return Sheet(sheet)
        raise InvalidRequest(f"{path} has no sheet {name!r}; it has {_listed(s.title for s in sheets)}")
    visible = [Sheet(sheet) for sheet in sheets if sheet.sheet_state == "visible"]
    starts = {sheet: list(islice(_tidy_records(sheet.rows()), HEADER_ROWS)) for sheet in visible}
    tables = [sheet for sheet in visible if _find_header(starts[sheet], image_column) is not None]
    if len(tables) > 1:
        titles = _listed(sheet.title for sheet in tables)
        raise InvalidRequest(f"{path} has a column {image_column!r} in the sheets {titles}; pass --sheet")
    if not tables:
        raise _no_header(path, image_column, [cells for start in starts.values() for _, cells in start])
    return tables[0]


def _sheet_records(sheet: "Sheet", path: Path, image_column: str) -> Iterator[Record]:
    start = list(islice(_tidy_records(sheet.rows()), HEADER_ROWS))
    if (index := _find_header(start, image_column)) is None:
        return iter(start)
    number, header = start[index]
    column = [plain_name(cell_text(name)) for name in header].index(plain_name(image_column)) + 1

    def is_image(text: str) -> bool:
        place = Source((), path.parent).locate(text.strip())
        return isinstance(place, str) or os.path.isfile(place)  # noqa: PTH113 (a name may be too long)

    return _tidy_records(sheet.rows_with_images(number, column, is_image))


def _tidy_records(rows: Iterable[Record]) -> Iterator[Record]:
    for number, values in rows:
        if cells := _trimmed([_tidy(value) if isinstance(value, str) else value for value in values]):
            yield number, cells


def _csv_records(path: Path, encoding: str, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_LINE_LENGTH)
    lines = _without_padding(read_lines(path, encoding), delimiter)
    # Strict, or a stray quote would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in reader:
            if cells := _trimmed([_tidy(cell) for cell in row]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise InvalidRequest(
            f'{path}, line {number}: a quote (") does not close at the end of its cell; '
            "put the whole cell in quotes, and double those inside it"
        ) from None


def _without_padding(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Drops the spaces after a cell's closing quote, which a strict reader refuses."""
    edge = re.escape(delimiter)
    quoted_cell = re.compile(rf'((?:^|(?<={edge})) *"(?:[^"]|"")*+") *(?=[{edge}\r\n]|$)')
    for line in lines:
        yield quoted_cell.sub(r"\1", line) if '" ' in line else line


def _tidy(text: str) -> str:
    return text.strip().strip("\u200b").replace("\r\n", "\n").replace("\r", "\n")


def _trimmed(cells: list[Any]) -> list[Any]:
    while cells and cells[-1] == "":
        cells.pop()
    return cells


def _find_header(records: Sequence[Record], image_column: str) -> int | None:
    wanted = plain_name(image_column)
    found = [
        index
        for index, (_, cells) in enumerate(records)
        if any(isinstance(cell, str) and len(cell) < 256 and plain_name(cell) == wanted for cell in cells)
        and not (index and _names_a_file(cells))  # data, in which another cell happens to say "image"
    ]
    # A title may be the column's name alone.
    wide = (index for index in found if sum(cell != "" for cell in records[index][1]) > 1)
    return next(wide, found[0] if found else None)


def _names_a_file(cells: list[Any]) -> bool:
    return any(is_url(text) or suffix_of(text) in FILE_SUFFIXES for text in map(cell_text, cells))


def _rows(records: Iterator[Record], path: Path, image_column: str, delimiter: str) -> Iterator[Row]:
    start = list(islice(records, HEADER_ROWS))
    index = _find_header(start, image_column)
    if index is None:
        raise _no_header(path, image_column, [cells for _, cells in start])
    header_line, header = start[index]
    names = _unique_names(header)
    places = [n for n, name in enumerate(header) if plain_name(cell_text(name)) == plain_name(image_column)]
    if len(places) > 1:
        raise InvalidRequest(f"{path}, line {header_line}: {len(places)} columns are named {image_column!r}")
    for number, cells in chain(start[index + 1 :], records):
        if cells == header:  # files that were joined
            continue
        names += [f"column_{n}" for n in range(len(names) + 1, len(cells) + 1)]
        padded = cells + [""] * (len(header) - len(cells))
        row = Row(
            {
                names[n]: value
                for n, value in enumerate(padded)
                if value != "" or (n < len(header) and header[n] != "")
            },
            image=cell_text(padded[places[0]]),
        )
        if delimiter and len(cells) > len(header):
            row.error = (
                f"line {number} has {len(cells)} cells and the header has {len(header)}; "
                f"a cell with {delimiter!r} in it needs quotes, and every column a name"
            )
        yield row


def _unique_names(header: list[Any]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(header, 1):
        name = cell_text(cell) or f"column_{number}"
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


def _no_header(path: Path, image_column: str, rows: list[list[Any]]) -> InvalidRequest:
    if not rows:
        return InvalidRequest(f"{path} is empty")
    widest = max(rows, key=lambda cells: sum(cell != "" for cell in cells))
    return InvalidRequest(
        f"{path} has no column {image_column!r}; its header seems to be {_listed(widest)}. "
        "Name the column with --image-column"
    )


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(repr(cell_text(name)[:40]) for name in islice(names, 20))
