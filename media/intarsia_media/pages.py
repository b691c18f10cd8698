"""Which pages of a file are read. PDFs and TIFFs have pages; any other file is its own page 1."""

import sys
from contextlib import closing

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.settings.images import PAGE_RANGES
from intarsia_media import tiff
from intarsia_media.pdf import PdfProcess, is_pdf
from intarsia_media.raster import image_format

_MAX_RANGES_LENGTH = 4096


def parse_pages(text: str) -> list[tuple[int, int]]:
    """The first and last page of each range in a text such as "1-3,7,9-"."""
    if len(text) > _MAX_RANGES_LENGTH or not PAGE_RANGES.fullmatch(text):
        raise ImageError(f"the pages {text[:40]!r} are not ranges counted from 1, such as 1-3,7 or 5-")
    ranges = []
    for part in text.replace(" ", "").split(","):
        first, dash, last = part.partition("-")
        ranges.append((int(first), int(last or sys.maxsize) if dash else int(first)))
        if ranges[-1][0] > ranges[-1][1]:
            raise ImageError(f"the page range {part} runs backwards")
    return ranges


def select_pages(ranges: list[tuple[int, int]], num_pages: int, limit: int) -> list[int]:
    """In the order given. A range may run past the end, so that one setting fits many files."""
    spans = [range(first, min(last, num_pages) + 1) for first, last in ranges]
    count = sum(map(len, spans))
    if count == 0:
        raise ImageError(f"the file has none of the pages asked for: its last is page {num_pages}")
    if count > limit:
        raise ImageError(
            f"{count:,} pages of the file are asked for, and the limit is {limit} (--max-pdf-pages); "
            "choose some with a page range"
        )
    return [page for span in spans for page in span]


def count_pages(data: bytes, settings: Settings) -> int:
    """Of a PDF, or of a TIFF that has several; 0 for a single picture. It blocks."""
    if is_pdf(data):
        with closing(PdfProcess(settings)) as pdf:
            return pdf.open(data)
    count = len(tiff.find_pages(data)) if image_format(data) == "TIFF" else 1
    return count if count > 1 else 0
