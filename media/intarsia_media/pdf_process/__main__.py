"""Answers requests about one PDF.

Each request on stdin and each reply on stdout is a line of JSON. The file follows the first request,
unless that has its `path`. RGB pixels follow the reply to a request that has a `size`.
"""

import contextlib
import ctypes
import io
import json
import re
import signal
import sys
from pathlib import Path

import pypdfium2 as pdfium

from intarsia_media.confinement import confine, reply
from intarsia_media.pdf_process.fonts import Fonts

_MAX_CHARACTERS = 2**15  # of a page's text; a dense page has 10,000
_GRID = 100_000
# PDFium writes this code for a hyphen that splits a word over two lines.
_WORD = re.compile(r"([^\s\0-\x1f\ufffe]+)[\x02\ufffe]?(\s*)")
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


def _words(page: pdfium.PdfPage) -> list[tuple[str, float, float, float, float]]:
    """Each with the space that follows it, and its box as shares of the drawn page."""
    raw, layer, x, y = pdfium.raw, page.get_textpage(), ctypes.c_int(), ctypes.c_int()

    def corners(index: int) -> list[tuple[float, float]]:
        left, bottom, right, top = layer.get_charbox(index, loose=True)
        found = []
        for point in ((left, top), (right, bottom)):
            raw.FPDF_PageToDevice(page, 0, 0, _GRID, _GRID, 0, *point, x, y)
            found.append((x.value / _GRID, y.value / _GRID))
        return found

    codes = (raw.FPDFText_GetUnicode(layer, at) for at in range(min(layer.count_chars(), _MAX_CHARACTERS)))
    words = []
    for word in _WORD.finditer("".join(chr(code) if code <= sys.maxunicode else " " for code in codes)):
        xs, ys = zip(*corners(word.start()), *corners(word.end(1) - 1), strict=True)
        if max(xs) > 0 and max(ys) > 0 and min(xs) < 1 and min(ys) < 1:
            text = word[1].encode("utf-16", "surrogatepass").decode("utf-16", "ignore")  # joins pairs
            words.append(
                (text + ("\n" if "\n" in word[2] else word[2][:1]), min(xs), min(ys), max(xs), max(ys))
            )
    layer.close()
    return words


def main() -> None:
    requests = sys.stdin.buffer
    opening = json.loads(requests.readline())
    confine(opening["memory"])
    fonts = Fonts()
    fonts.setup()
    unsupported: set[int] = set()
    listener = pdfium.PdfUnspHandler()
    listener.handlers["note"] = unsupported.add
    listener.setup(add_default=False)
    try:
        signal.setitimer(signal.ITIMER_REAL, opening["seconds"])
        source = Path(opening["path"]).open("rb") if "path" in opening else requests.read(opening["length"])  # noqa: SIM115
        document = pdfium.PdfDocument(source)
        # Each of these has a page that only asks for another viewer.
        if document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL:
            return reply(error=_DYNAMIC_XFA)
        if pdfium.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in unsupported:
            return reply(error=_PORTFOLIO)
        document.init_forms()  # or filled-in fields stay blank
        reply(pages=len(document))
        signal.setitimer(signal.ITIMER_REAL, 0)
        number, page = None, None
        for request in map(json.loads, requests):
            signal.setitimer(signal.ITIMER_REAL, opening["seconds"])
            if page is None or request["page"] != number:
                if page is not None:
                    page.close()
                number, page = request["page"], document[request["page"] - 1]
            if "size" in request and (missing := fonts.complete(page)):
                reply(missing_font=missing)
            elif "size" in request:
                _draw(page, *request["size"])
            elif "words" in request:
                reply(words=_words(page))
            else:
                reply(points=_points(page, request["page"]))
            signal.setitimer(signal.ITIMER_REAL, 0)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        reply(error="the PDF needs a password" if locked else "the PDF is damaged, cut short or empty")


if __name__ == "__main__":
    main()
