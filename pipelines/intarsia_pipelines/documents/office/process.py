"""Reads one office file at a time. Each request on stdin and each reply on stdout is a line of JSON."""

import json
import os
import re
import sys
import zipfile
from io import BytesIO
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from intarsia.errors import ImageError
from intarsia_media.confinement import confine, end_in, reply
from intarsia_pipelines.documents.office.markup import mend

_MAX_UNPACKED, _MAX_PARTS = 512 * 2**20, 10_000
_COMPOUND_FILE = bytes.fromhex("d0cf11e0a1b11ae1")
_PAGE = re.compile(rb"<(?:\w+:)?(?:sldId|sheet)\s")
_UNSAVED = re.compile(rb'<c(?: (?!t="str")[\w:]+="[^"]*")*><f[^>]*>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


class _Kind(NamedTuple):
    format: str
    backend: str
    page_list: str = ""  # the part that has one


_HTML = _Kind("html", "html_backend:HTMLDocumentBackend")
_KINDS = {  # by a folder of the archive
    "word/": _Kind("docx", "msword_backend:MsWordDocumentBackend"),
    "ppt/": _Kind("pptx", "mspowerpoint_backend:MsPowerpointDocumentBackend", "ppt/presentation.xml"),
    "xl/": _Kind("xlsx", "msexcel_backend:MsExcelDocumentBackend", "xl/workbook.xml"),
}


def _survey(path: Path) -> tuple[_Kind, int, int]:
    """Its kind, its number of pages, and the bytes of its markup."""
    with path.open("rb") as file:
        start = file.read(len(_COMPOUND_FILE))
    if start == _COMPOUND_FILE:
        raise ImageError("the file needs a password, or is in Office's old format; save it anew without one")
    if not start.startswith(b"PK\3\4") and "htm" in path.suffix.lower():
        if (size := path.stat().st_size) > _MAX_UNPACKED:
            raise ImageError(f"the file has {size:,} bytes, and the limit is {_MAX_UNPACKED:,}")
        return _HTML, 0, size
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()  # a part is never unpacked beyond the size that it states
        if (size := sum(part.file_size for part in parts)) > _MAX_UNPACKED or len(parts) > _MAX_PARTS:
            raise ImageError(
                f"the file unpacks to {size:,} bytes in {len(parts):,} parts, "
                f"and the limits are {_MAX_UNPACKED:,} and {_MAX_PARTS:,}"
            )
        for folder, kind in _KINDS.items():
            if any(part.filename.startswith(folder) for part in parts):
                count = len(_PAGE.findall(archive.read(kind.page_list))) if kind.page_list else 0
                return kind, count, sum(part.file_size for part in parts if part.filename.endswith(".xml"))
    raise ImageError("the archive is not a DOCX, a PPTX or an XLSX")


def _read(path: Path, kind: _Kind, num_pages: int) -> list[str]:
    from docling.datamodel.backend_options import HTMLBackendOptions
    from docling.datamodel.base_models import InputFormat
    from docling.datamodel.document import InputDocument

    from intarsia_pipelines.documents.office.blocks import pages_of
    from intarsia_pipelines.documents.reading import Reading

    # Only data URLs are read: remote and local fetching are off. Text before the first heading is kept.
    html = HTMLBackendOptions(fetch_images=True, infer_furniture=False, add_title=False)
    backend, data = resolve_name(f"docling.backend.{kind.backend}"), BytesIO(path.read_bytes())
    options, name = html if kind is _HTML else None, f"file.{kind.format}"
    opened = InputDocument(data, InputFormat(kind.format), backend, options, name)
    if not opened.valid:
        raise ImageError(f"the {kind.format.upper()} file is damaged, cut short or empty")
    reader: Any = opened._backend
    if kind is _HTML:
        mend(reader.soup)
    readings = list(map(Reading, pages_of(reader.convert(), max(num_pages, 1))))
    if kind.format == "xlsx" and _has_unsaved_values(path):
        readings[0].doubt = "the workbook has formulas with no saved value; save it in a spreadsheet program"
    return [reading.as_answer().text for reading in readings]


def _has_unsaved_values(path: Path) -> bool:
    """A program that writes formulas does not compute them, so their cells are empty."""
    with zipfile.ZipFile(path) as archive:
        sheets = (name for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return any(_UNSAVED.search(archive.read(name)) for name in sheets)


def _answer(request: dict[str, Any]) -> dict[str, object]:
    path = Path(request["path"])
    try:
        kind, num_pages, size = _survey(path)
        if "count" in request:
            return {"count": num_pages}
        end_in(request["seconds"] * (1 + size / 2**20))
        return {"readings": _read(path, kind, num_pages)}
    except ImageError as error:
        return {"error": error.message}
    except MemoryError:
        raise
    except ImportError as error:
        return {"error": f"its reader cannot be loaded ({error}); run `./run install documents`"}
    except Exception as error:  # the readers' errors share no base
        return {"error": f"the file is damaged, cut short or empty ({type(error).__name__})"}


def main() -> None:
    os.nice(10)  # a stream's decoder goes first
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Docling would spend seconds on importing the first, and with the second it would start LibreOffice.
    absent: Any = None
    sys.modules.update(torch=absent, docling_parse=absent)
    for request in map(json.loads, sys.stdin.buffer):
        confine(request["memory"])
        end_in(request["seconds"])
        reply(**_answer(request))
        end_in(0)


if __name__ == "__main__":
    main()
