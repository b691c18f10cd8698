"""A worksheet's rows as a spreadsheet program shows them."""

import datetime
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from typing import Any
from urllib.parse import unquote

from defusedxml.ElementTree import iterparse
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.xml.constants import REL_NS

from intarsia.errors import InvalidRequest

log = logging.getLogger(__name__)

_LINK_FORMULA = re.compile(r'(?i)(?:_xlfn\.)?(?:HYPERLINK|IMAGE)\(\s*"((?:[^"]|"")*)"\s*[,;)]')
_FORMAT_PART = re.compile(r'"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|(.)')


@dataclass
class _Extras:
    """What openpyxl does not tell when it streams a sheet. Rows and columns count from 1."""

    hidden_rows: set[int] = field(default_factory=set)
    merged_to: dict[tuple[int, int], int] = field(default_factory=dict)  # the last row, by the first cell
    # By row: each link's first and last column, and its target.
    links: dict[int, list[tuple[int, int, str]]] = field(default_factory=lambda: defaultdict(list))
    uncomputed: set[tuple[int, int]] = field(default_factory=set)  # formulas with no saved value
    pictures: set[tuple[int, int]] = field(default_factory=set)


class Sheet:
    def __init__(self, sheet: Any) -> None:
        sheet.reset_dimensions()  # some programs state a size of one cell
        self._sheet, self._extras = sheet, _read_extras(sheet)
        self.title: str = sheet.title

    def rows(self) -> Iterator[tuple[int, list[Any]]]:
        """The number and values of each row that shows. A merged cell counts in each of its rows."""
        extras = self._extras
        merged: dict[int, tuple[int, Any]] = {}  # by column: the last row, and the value
        for number, row in enumerate(self._sheet.iter_rows(), 1):
            values = [_value(cell) for cell in row]
            for column, value in enumerate(values, 1):
                if last := extras.merged_to.get((number, column)):
                    merged[column] = last, value
            if any(value != "" for value in values):
                merged = {column: each for column, each in merged.items() if each[0] >= number}
                values += [""] * (max(merged, default=0) - len(values))
                for column, (_, value) in merged.items():
                    values[column - 1] = value
            if number not in extras.hidden_rows:
                yield number, values

    def rows_with_images(
        self, header_row: int, image_column: int, is_image: Callable[[str], bool]
    ) -> Iterator[tuple[int, list[Any]]]:
        """A link in the image column stands for its cell, unless the cell's own text `is_image`."""
        extras = self._extras
        hidden = {number for number in extras.hidden_rows if number > header_row}
        if hidden:
            log.warning("rows that are hidden or filtered out in %r are skipped: %d", self.title, len(hidden))
        links = {
            number: target
            for number, spans in extras.links.items()
            for first, last, target in spans
            if number > header_row and first <= image_column <= last
        }
        linked = {(number, image_column) for number in links}
        self._refuse(
            {cell for cell in extras.uncomputed - linked if cell[0] > header_row and cell[0] not in hidden},
            "has a formula with no saved value; open the workbook in a spreadsheet program, and save it",
        )
        self._refuse(
            {cell for cell in extras.pictures - linked if cell[1] == image_column and cell[0] not in hidden},
            "holds a picture, which is not read; save the pictures as files, and put their paths there",
        )
        for number, values in self.rows():
            if target := links.get(number):
                values += [""] * (image_column - len(values))
                if not is_image(str(values[image_column - 1])):
                    values[image_column - 1] = target
            yield number, values

    def _refuse(self, cells: set[tuple[int, int]], problem: str) -> None:
        if cells:
            row, column = min(cells)
            raise InvalidRequest(f"the cell {get_column_letter(column)}{row} of {self.title!r} {problem}")


def _read_extras(sheet: Any) -> _Extras:
    archive, path, extras = sheet.parent._archive, sheet._worksheet_path, _Extras()
    relations = get_dependents(archive, name) if (name := get_rels_path(path)) in archive.namelist() else []
    targets = {relation.Id: relation.Target for relation in relations}
    row = 0
    with archive.open(path) as file:
        for _, node in iterparse(file):
            match node.tag.rpartition("}")[2]:
                case "row":
                    row = int(node.get("r", row + 1))
                    if node.get("hidden") in ("1", "true"):
                        extras.hidden_rows.add(row)
                    _note_cells(node, row, extras)
                    node.clear()
                case "mergeCell":
                    left, top, _, bottom = _bounds(node)
                    extras.merged_to[top, left] = bottom
                case "hyperlink" if target := targets.get(node.get(f"{{{REL_NS}}}id")):
                    left, top, right, bottom = _bounds(node)
                    for number in range(top, min(bottom, row) + 1):
                        extras.links[number].append((left, right, _unescaped(target)))
    return extras


def _bounds(node: Any) -> list[int]:
    return [edge or 1 for edge in range_boundaries(node.get("ref"))]


def _unescaped(target: str) -> str:
    """Excel writes a relative path as a URL would have it."""
    return target if ":" in target else unquote(target)


def _note_cells(cells: Any, row: int, extras: _Extras) -> None:
    column = 0
    for cell in cells:
        column = coordinate_to_tuple(place)[1] if (place := cell.get("r")) else column + 1
        if cell.get("vm") and cell.get("t") == "e":  # the picture is kept elsewhere, behind "#VALUE!"
            extras.pictures.add((row, column))
        if (formula := cell.findtext("{*}f")) is None:
            continue
        if link := _LINK_FORMULA.match(formula):
            extras.links[row].append((column, column, link[1].replace('""', '"')))
        if not cell.findtext("{*}v") and cell.get("t") != "str":
            extras.uncomputed.add((row, column))


def _value(cell: Any) -> Any:
    match value := cell.value:
        case None:
            return ""
        case str():
            return value.replace("_x000D_", "\r")
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case datetime.date() | datetime.time():
            return str(value)
        case bool():
            return value
    if isinstance(value, float):
        value = float(f"{value:.15g}")  # no program shows more digits
        value = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return _as_shown(value, cell.number_format or "") or value


def _as_shown(number: float, number_format: str) -> str:
    """A percentage or a code, which the bare number would misstate. Empty for an amount."""
    parts: list[tuple[str, bool]] = []  # each with whether it is plain text
    for quoted, escaped, bare in _FORMAT_PART.findall(number_format):
        if bare == ";":
            break
        parts.append((quoted or escaped or bare, bare not in set("0#?.,%/E@")))
    marks = "".join(text for text, is_text in parts if not is_text)
    if "%" in marks:
        step = Decimal(10) ** -marks.partition(".")[2].count("0")
        return f"{(Decimal(str(number)) * 100).quantize(step, ROUND_HALF_UP):f}%"
    shape = "".join("x" if is_text else "0" for text, is_text in parts if text.strip())
    is_code = marks.startswith("00") or "0x" in shape.rstrip("x")
    if not (is_code and isinstance(number, int) and number >= 0 and set(marks) <= set("0#")):
        return ""
    if "[" in re.sub(r"\[[^<>=\]]*\]", "", number_format) and len(str(number)) > len(marks):
        return _as_shown(number, number_format.partition(";")[2])  # as a phone number with its area code
    digits, places, shown = str(number), len(marks), []
    for text, is_text in reversed(parts):
        if not is_text:
            places -= 1
            cut = -1 if places else 0  # the first place takes all that is left
            text, digits = digits[cut:] or text.replace("#", ""), digits[:cut]
        shown.append(text)
    return "".join(reversed(shown)).strip()
