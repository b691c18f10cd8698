"""Tells what kind of input was given, and reads it as rows."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from intarsia.errors import InvalidRequest
from intarsia.settings import Settings
from intarsia_pipelines.catalogues import tables
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.text_files import detect_encoding, read_lines
from intarsia_pipelines.runs import folders
from intarsia_pipelines.runs.rows import FILE_SUFFIXES, Row, Source, is_url, plain_name, suffix_of

MAX_COLUMNS = 4096
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"  # also the wrapper of a workbook with a password
_TRAILING_COMMAS = re.compile(r"(?:,\s*)?(\}),?$")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def open_source(options: Options, settings: Settings) -> Source:
    source = _open(options, settings)
    if options.per_page and not source.is_openai:
        from intarsia_pipelines.catalogues.page_rows import split_pages

        source.rows = split_pages(source.rows, source, options, settings)
    source.rows = _noting_columns(source.rows, source)
    return source


def _open(options: Options, settings: Settings) -> Source:
    if all(map(is_url, options.inputs)):
        return Source(_list_rows(options.inputs))
    path = Path(options.inputs[0])
    if len(options.inputs) > 1 or not path.exists() or folders.is_picture(path):
        return Source(folders.matching_rows(options.inputs, with_videos=True), is_listing=True)
    if path.is_dir():
        return Source(folders.folder_rows(path), path, is_listing=True)
    if not path.is_file():
        raise InvalidRequest(f"{path} is a pipe or a device; save it to a file, so that a run can resume")
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == _OLD_OFFICE:
        raise InvalidRequest(f"{path} is an old .xls file or has a password; save it as .xlsx or CSV")
    if magic == b"PK\x03\x04":
        return Source(tables.xlsx_rows(path, options.sheet, options.image_column), path.parent)
    return _open_text(path, options, settings)


def _open_text(path: Path, options: Options, settings: Settings) -> Source:
    encoding, suffix = options.encoding or detect_encoding(path), path.suffix.lower()
    first = next((line for _, line in _numbered_lines(path, encoding)), "")
    if first.startswith("{") or suffix in _JSON_SUFFIXES:
        if first.startswith("[") or first == "{":
            raise InvalidRequest(f"{path} is one JSON value; write one object on each line (jq -c '.[]')")
        if any('"custom_id"' in line and '"body"' in line for line in _first_lines(path, encoding)):
            from intarsia_pipelines.catalogues.openai_lines import request_rows

            return Source(request_rows(_numbered_lines(path, encoding), settings), is_openai=True)
        return Source(_json_rows(path, encoding, options.image_column), path.parent)
    if delimiter := tables.find_delimiter(path, encoding, options.image_column):
        return Source(tables.csv_rows(path, encoding, delimiter, options.image_column), path.parent)
    if _is_list(_first_lines(path, encoding), suffix):
        return Source(_list_rows(line for _, line in _numbered_lines(path, encoding)), path.parent)
    raise tables.csv_without_header(path, encoding, options.image_column)


def _numbered_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Without blank lines and comments."""
    for number, line in enumerate(read_lines(path, encoding), 1):
        if (text := line.strip()) and not _is_comment(text):
            yield number, text


def _is_comment(line: str) -> bool:
    return line.startswith(("# ", "// ")) or (line.startswith("#") and suffix_of(line) not in FILE_SUFFIXES)


def _first_lines(path: Path, encoding: str) -> Iterator[str]:
    return (line for _, line in islice(_numbered_lines(path, encoding), 5))


def _is_list(first_lines: Iterator[str], suffix: str) -> bool:
    """A table's first line must be an image, or else it is a header that lacks the image column."""
    for line in islice(first_lines, 1 if suffix in (".csv", ".tsv") else None):
        if "\t" not in line and (is_url(line.strip('"')) or suffix_of(line) in FILE_SUFFIXES):
            return True
    return False


def _list_rows(lines: Iterable[str]) -> Iterator[Row]:
    for line in lines:
        image = line.strip('"')
        yield Row({"image": image}, image=image)


def _json_rows(path: Path, encoding: str, image_column: str) -> Iterator[Row]:
    spellings: dict[str, str] = {}  # the first of each key, so that "Image" and "image" are one column
    for number, line in _numbered_lines(path, encoding):
        try:
            text = _TRAILING_COMMAS.sub(r"\1", line)
            record = json.loads(text, parse_constant=lambda _: None, parse_float=_number)
        except (ValueError, RecursionError) as error:
            yield Row({}, error=f"line {number} is not JSON: {getattr(error, 'msg', error)}")
            continue
        if isinstance(record, str):
            record = {image_column: record}
        if not isinstance(record, dict):
            yield Row({}, error=f"line {number} is not a JSON object")
            continue
        cells = {spellings.setdefault(plain_name(key), key.strip()): value for key, value in record.items()}
        row = Row(cells if len(cells) == len(record) else record)
        images = [value for key, value in record.items() if plain_name(key) == plain_name(image_column)]
        if len(images) > 1:
            row.error = f"line {number} has {len(images)} keys named {image_column!r}"
        elif images and not isinstance(images[0], str | None):
            row.error = f"line {number}: {image_column!r} must be one path or URL"
        elif images:
            row.image = (images[0] or "").strip()
        yield row
    if spellings and plain_name(image_column) not in spellings:
        keys = ", ".join(map(repr, islice(spellings.values(), 20)))
        raise InvalidRequest(f"{path} has no key {image_column!r}, only {keys}. Name it with --image-column")


def _number(text: str) -> Any:
    return value if math.isfinite(value := float(text)) else text


def _noting_columns(rows: Iterable[Row], source: Source) -> Iterator[Row]:
    for row in rows:
        source.columns.update(dict.fromkeys(row.cells))
        if len(source.columns) > MAX_COLUMNS:
            raise InvalidRequest(f"the input has more than {MAX_COLUMNS} columns")
        yield row if row.error or row.image or row.request else replace(row, error="the row names no image")
