"""The program that draws one PDF. It is run by path, so that it imports nothing but PDFium.

Each request on stdin and each reply on stdout is a line of JSON. The file follows the first request,
and RGB pixels follow the reply to a request that has a `size`.
"""

import contextlib
import json
import resource
import signal
import sys

import pypdfium2 as pdfium


def _reply(**fields: object) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")
    sys.stdout.buffer.flush()


def _draw(page: pdfium.PdfPage, width: int, height: int) -> None:
    # PdfPage.render takes one scale and rounds up; these calls give exactly the size asked for.
    bitmap = pdfium.PdfBitmap.new_native(width, height, pdfium.raw.FPDFBitmap_BGR, rev_byteorder=True)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    flags = pdfium.raw.FPDF_ANNOT | pdfium.raw.FPDF_REVERSE_BYTE_ORDER
    placement = (bitmap, page, 0, 0, width, height, 0, flags)
    pdfium.raw.FPDF_RenderPageBitmap(*placement)
    if page.formenv:
        pdfium.raw.FPDF_FFLDraw(page.formenv, *placement)
    _reply(stride=bitmap.stride)
    sys.stdout.buffer.write(bitmap.buffer)
    sys.stdout.buffer.flush()


def main() -> None:
    requests = sys.stdin.buffer
    opening = json.loads(requests.readline())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (opening["memory"], opening["memory"]))
    # The alarm kills this process even inside PDFium, and even if the service has died meanwhile.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    try:
        signal.setitimer(signal.ITIMER_REAL, opening["seconds"])
        document = pdfium.PdfDocument(requests.read(opening["length"]))
        document.init_forms()  # or filled-in fields stay blank
        _reply(pages=len(document))
        signal.setitimer(signal.ITIMER_REAL, 0)
        number, page = None, None
        for request in map(json.loads, requests):
            signal.setitimer(signal.ITIMER_REAL, opening["seconds"])
            if page is None or request["page"] != number:
                if page is not None:
                    page.close()
                number, page = request["page"], document[request["page"] - 1]
            if "size" in request:
                _draw(page, *request["size"])
            else:
                _reply(points=page.get_size())
            signal.setitimer(signal.ITIMER_REAL, 0)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        _reply(error="the PDF needs a password" if locked else "the PDF is damaged, cut short or empty")


if __name__ == "__main__":
    main()
