"""PDFs. Each is drawn in a process of its own: a page is a program, whose time and memory no header tells."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from pydantic import TypeAdapter

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.file_process import FileProcess
from intarsia_media.raster import image_format
from intarsia_media.words import Box, PageWords


class Layer(NamedTuple):
    page: PageWords  # as a viewer shows it
    turn: int  # degrees clockwise that would have its text read across
    lettering: list[Box]  # where more text may be drawn, as curves


class MissingFont(ImageError):
    """The process can still draw other pages."""


@cache
def _layer_type() -> TypeAdapter[Layer]:
    return TypeAdapter(Layer)


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not image_format(data)  # readers allow this much before the header


class PdfProcess(FileProcess):
    def __init__(self, settings: Settings) -> None:
        super().__init__("intarsia_media.pdf_process")
        self._settings = settings
        self.num_pages = 0

    def open(self, data: bytes | Path) -> int:
        """The number of pages. Of a path, only the parts that are needed are read."""
        memory, seconds = self._settings.pdf_memory_mb * 2**20, self._settings.pdf_timeout
        if isinstance(data, Path):
            reply = self._ask(path=str(data), memory=memory, seconds=seconds)
        else:
            reply = self._ask(data, length=len(data), memory=memory, seconds=seconds)
        self.num_pages = int(reply["pages"])
        return self.num_pages

    def shown_size(self, page: int) -> tuple[float, float]:
        """In the page's own units, as its words' boxes are."""
        width, height = self._ask(page=page, shown=True)["shown"]
        return width, height

    def page_size(self, page: int, dpi: int) -> tuple[int, int]:
        width, height = (max(1, round(min(side, 1e9) * dpi / 72)) for side in self._ask(page=page)["points"])
        return width, height

    def draw(self, page: int, size: tuple[int, int]) -> Image.Image:
        reply = self._ask(page=page, size=size)
        if "missing_font" in reply:
            font, letters = reply["missing_font"]
            raise MissingFont(
                f"page {page} uses the font {font}, which the PDF does not embed, and no font on the server "
                f"can stand in for it ({letters}); save the PDF with its fonts embedded, "
                "or install fonts there (`intarsia doctor` names those that it lacks)"
            )
        return self._read_image(size, reply["stride"])

    def layer(self, page: int) -> Layer:
        if not 1 <= page <= self.num_pages:
            raise ImageError(f"the file has no page {page}: its last is page {self.num_pages}")
        return _layer_type().validate_python(self._ask(page=page, layer=True))

    def text(self, page: int) -> str:
        """The visible words of a sound layer, or else nothing."""
        return str(self._ask(page=page, text=True)["text"])

    def _cause_of_death(self, is_late: bool) -> str:
        settings = self._settings
        if is_late:
            return f"a page of the PDF took longer than {settings.pdf_timeout:g} s to draw (--pdf-timeout)"
        return f"the PDF is damaged, or needs more than {settings.pdf_memory_mb} MiB (--pdf-memory-mb)"
