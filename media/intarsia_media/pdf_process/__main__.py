"""Answers requests about one PDF at a time.

Each request on stdin and each reply on stdout is a line of JSON. A request with no `page` opens a file, which
follows it unless it has a `path`. RGB pixels follow the reply to a request that has a `size`.
"""

import contextlib
import functools
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium

from intarsia_media.confinement import confine, end_in, reply
from intarsia_media.pdf_process.fonts import Fonts

_MAX_CHARACTERS = 2**15  # of a page's text; a dense page has 10,000
_USER_UNIT = re.compile(rb"/UserUnit\s+(\d*\.?\d+)(\s+0\s+R)?")
_DYNAMIC_XFA = (
    "the PDF is a dynamic XFA form, whose pages only Adobe's readers can draw; "
    "open it in one, print it to PDF, and send that"
)
_PORTFOLIO = "the PDF is a portfolio, whose only page is a cover; send the files that it holds"


def _points(page: pdfium.PdfPage, number: int) -> list[float]:
    """PDFium neither applies nor tells a page's UserUnit, but writes it out plainly in a copy of the page."""
    copy, file = pdfium.PdfDocument.new(), io.BytesIO()
    with contextlib.closing(copy), contextlib.suppress(pdfium.PdfiumError):
        copy.import_pages(page.pdf, [number - 1])
        copy.save(file)
    found = _USER_UNIT.search(file.getbuffer())
    if found and found[2]:  # a reference
        found = re.search(rb"\s%b 0 obj\s+(\d*\.?\d+)" % found[1], file.getbuffer())
    return [side * ((found and float(found[1])) or 1) for side in page.get_size()]


def _draw(page: pdfium.PdfPage, width: int, height: int) -> None:
    # PdfPage.render takes one scale and rounds up; these calls give exactly the size asked for.
    bitmap = pdfium.PdfBitmap.new_native(width, height, pdfium.raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    flags = pdfium.raw.FPDF_ANNOT | pdfium.raw.FPDF_REVERSE_BYTE_ORDER
    placement = (bitmap, page, 0, 0, width, height, 0, flags)
    pdfium.raw.FPDF_RenderPageBitmap(*placement)
    if page.formenv:
        pdfium.raw.FPDF_FFLDraw(page.formenv, *placement)
    reply(stride=bitmap.stride)
    sys.stdout.buffer.write(bitmap.buffer)
    sys.stdout.buffer.flush()


class _File:
    def __init__(self, source: Path | bytes, fonts: Fonts) -> None:
        self._source, self._fonts = source, fonts
        self._closing = contextlib.ExitStack()
        self.document = self._open()
        self._number, self._page = 0, None

    def close(self) -> None:
        self._closing.close()

    def _open(self) -> pdfium.PdfDocument:
        source = self._source
        file = self._closing.enter_context(source.open("rb")) if isinstance(source, Path) else source
        return self._closing.enter_context(contextlib.closing(pdfium.PdfDocument(file)))

    @functools.cached_property
    def _copy(self) -> pdfium.PdfDocument:
        """Whose pages may be changed."""
        document = self._open()
        document.init_forms()
        return document

    def answer(self, request: dict[str, Any]) -> None:
        if self._page is None or request["page"] != self._number:
            if self._page is not None:
                self._page.close()
            self._number, self._page = request["page"], self.document[request["page"] - 1]
        page: pdfium.PdfPage = self._page
        if "size" in request:
            with contextlib.ExitStack() as held:
                if missing := self._fonts.complete(page) or self._complete_annotations(page, held):
                    reply(missing_font=missing)
                else:
                    _draw(page, *request["size"])
        elif "shown" in request:
            reply(shown=page.get_size())
        elif "layer" in request:
            reply(**self._layer(page))
        elif "text" in request:
            reply(text=self._text(page)[:_MAX_CHARACTERS])
        else:
            reply(points=_points(page, self._number))

    def _complete_annotations(
        self, page: pdfium.PdfPage, held: contextlib.ExitStack
    ) -> tuple[str, str] | None:
        if not pdfium.raw.FPDFPage_GetAnnotCount(page):
            return None
        with self._flattened(page) as flat:
            return None if flat is page else self._fonts.complete_annotations(page, flat, held)

    @contextlib.contextmanager
    def _flattened(self, page: pdfium.PdfPage) -> Iterator[pdfium.PdfPage]:
        """The page with what its annotations show as a part of it."""
        from intarsia_media.pdf_process import annotations  # a plain page need not wait for this

        if not annotations.has_painted(page):
            yield page
            return
        with contextlib.closing(self._copy[self._number - 1]) as flat:
            annotations.flatten(flat)
        with contextlib.closing(self._copy[self._number - 1]) as flat:
            yield flat

    def _text(self, page: pdfium.PdfPage) -> str:
        with contextlib.closing(page.get_textpage()) as letters:
            if not (letters.count_chars() or pdfium.raw.FPDFPage_GetAnnotCount(page)):
                return ""  # a scan need not be drawn to tell
        from intarsia_media.turning import turned
        from intarsia_media.words import PageWords

        layer = self._layer(page)
        found = PageWords(**layer["page"])
        return turned(found, layer["turn"]).text if found.verdict == "sound" else ""

    def _layer(self, page: pdfium.PdfPage) -> dict[str, Any]:
        from intarsia_media.pdf_process import layer  # drawing alone need not wait for this

        with self._flattened(page) as flat:
            return layer.read_layer(page, flat, self._number, self._fonts)


def main() -> None:
    requests = sys.stdin.buffer
    request = json.loads(requests.readline())
    confine(request["memory"])
    seconds, fonts, file = request["seconds"], Fonts(), None
    fonts.setup()
    unsupported: set[int] = set()
    listener = pdfium.PdfUnspHandler()
    listener.handlers["note"] = unsupported.add
    listener.setup(add_default=False)
    try:
        for request in itertools.chain([request], map(json.loads, requests)):  # noqa: B020
            end_in(seconds)
            if file and "page" in request:
                file.answer(request)
            else:
                if file:
                    file.close()
                file = _File(
                    Path(request["path"]) if "path" in request else requests.read(request["length"]), fonts
                )
                # Each of these has a page that only asks for another viewer.
                if file.document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
                    return reply(error=_DYNAMIC_XFA)
                if pdfium.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in unsupported:
                    return reply(error=_PORTFOLIO)
                file.document.init_forms()  # or filled-in fields stay blank
                reply(pages=len(file.document))
            end_in(0)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        reply(error="the PDF needs a password" if locked else "the PDF is damaged, cut short or empty")


if __name__ == "__main__":
    main()
