"""Converts one file at a time.

Each request on stdin and each reply on stdout is a line of JSON. The settings and the file follow a request.
"""

import asyncio
import json
import os
import pickle
import re
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import chardet

from intarsia.errors import ConfigError, ImageError, IntarsiaError, InvalidRequest, Unavailable
from intarsia.settings import Settings
from intarsia_media.confinement import reply
from intarsia_media.pages import parse_pages, select_pages
from intarsia_media.pdf import is_pdf
from intarsia_media.raster import image_format
from intarsia_pipelines.documents.conversion import convert_file
from intarsia_pipelines.documents.office.reader import HTML_SUFFIXES, OFFICE_SUFFIXES, DocumentReader
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs.fleets import open_fleet

MAX_PAGES = 1000
_STEM = "intarsia-upload"
_PICTURE = re.compile(rf"(?m)^!\[Image\]\({_STEM}_pictures/.*\)$")
_HTML_START = re.compile(rb"(?i)\W*<(!doctype html|html)\b")
_UNKNOWN_KIND = "the file is not a PDF, a picture, a DOCX, PPTX, XLSX or HTML file, or plain text"


def _suffix_for(data: bytes, name: str, media_type: str) -> str:
    """One that `convert` reads, or none for plain text. The readers tell the exact kind from the bytes."""
    given = Path(name).suffix.lower()
    if is_pdf(data) or image_format(data) or given == ".pdf":
        return ".pdf"
    if data.startswith(b"PK\3\4") or given in OFFICE_SUFFIXES - HTML_SUFFIXES:
        return ".docx"
    return ".html" if given in HTML_SUFFIXES or "html" in media_type or _HTML_START.match(data[:256]) else ""


def _as_text(data: bytes) -> dict[str, Any]:
    """Open WebUI sends its loader every upload, notes and source code included."""
    encoding = chardet.detect(data, max_bytes=len(data))["encoding"]
    if not encoding or data.startswith(b"{\\rtf"):
        raise InvalidRequest(_UNKNOWN_KIND, "file")
    return {
        "markdown": data.decode(encoding, "replace"),
        "pages": 1,
        "faults": {},
        "doubts": {},
        "unchecked": [],
    }


async def _convert(
    data: bytes, request: dict[str, Any], settings: Settings, reader: DocumentReader
) -> dict[str, Any]:
    if not (suffix := _suffix_for(data, request["name"], request["media_type"])):
        return _as_text(data)
    with TemporaryDirectory(prefix="intarsia-document-") as folder:
        (path := Path(folder, _STEM + suffix)).write_bytes(data)
        ranges, count = parse_pages(request["pages"] or "1-"), await reader.count(path)
        num_pages = len(set(select_pages(ranges, count, sys.maxsize))) if count else 1
        if num_pages > MAX_PAGES:
            raise InvalidRequest(
                f"{num_pages:,} pages are asked for, and the limit is {MAX_PAGES:,}", "pages"
            )
        options = Options(
            (str(path),), Path(folder, "out"), read=request["read"], pages=request["pages"] or "1-"
        )
        async with open_fleet(settings) as fleet:
            done = await convert_file(options, settings, fleet, reader)
        if not done.path:
            raise ImageError(done.error, "file")
        markdown = _PICTURE.sub("<!-- picture -->", done.path.read_text(encoding="utf-8"))
    notes = {"faults": done.faults, "doubts": done.doubts, "unchecked": done.unchecked}
    return {"markdown": markdown, "pages": num_pages, **notes}


async def _serve() -> None:
    loop, task, requests = asyncio.get_running_loop(), asyncio.current_task(), sys.stdin.buffer
    assert task
    reader = None
    while line := await asyncio.to_thread(requests.readline):
        request = json.loads(line)
        pickled, data = map(requests.read, request["lengths"])
        settings = pickle.loads(pickled).model_copy(update={"server": None})
        reader = reader or DocumentReader(settings)
        loop.add_signal_handler(signal.SIGTERM, task.cancel)
        try:
            reply(**await _convert(data, request, settings, reader))
        except ConfigError as error:  # of the fleet, such as a model that it lacks
            reply(refusal=[Unavailable.code, error.message])
        except IntarsiaError as error:
            reply(refusal=[error.code, error.message, error.param])
        except Exception as error:
            reply(refusal=[IntarsiaError.code, f"the conversion failed ({type(error).__name__})"])
        loop.remove_signal_handler(signal.SIGTERM)


if __name__ == "__main__":
    os.nice(10)  # a stream's decoder goes first, and the readers inherit this
    asyncio.run(_serve())
