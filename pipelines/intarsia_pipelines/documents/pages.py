"""Draws one page at a time, so that neither a job nor this process ever holds a whole PDF."""

import asyncio
import io
from collections import Counter
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from PIL import Image, ImageStat

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.pages import count_pages
from intarsia_media.pdf import PdfProcess, Word, is_pdf
from intarsia_media.raster import image_format
from intarsia_pipelines.documents.doctags import Box
from intarsia_pipelines.runs.files import read_file

MAX_SIDE = 4096  # pixels; a PNG of this size always fits a job
WHOLE_PAGE = Box(0, 0, 1, 1)

_INK_CONTRAST = 64  # shades of grey from the paper's
_SPECKS = 0.001  # of an area: no more ink than this is dirt, or the edge of what was painted over
_BAND_MARGIN = 0.03
_SIDEWAYS_SHARE = 0.7  # of a page's words
_HEBREW = "\u0590"  # the scripts before it run from left to right; some later ones run leftwards or down


@dataclass(frozen=True)
class Page:
    image: Image.Image
    words: list[Word] = field(default_factory=list)  # its text layer

    @property
    def text(self) -> str:
        return "".join(word.text for word in self.words)

    @cached_property
    def _paper(self) -> int:
        """Its shade of grey."""
        return int(ImageStat.Stat(self.image.convert("L")).median[0])

    def _ink(self, area: Box) -> Image.Image:
        shades = self.image.crop(area.pixels(self.image.size)).convert("L")
        return shades.point(lambda shade: 255 * (abs(shade - self._paper) > _INK_CONTRAST))

    def has_ink(self, area: Box) -> bool:
        ink = self._ink(area)
        return ink.histogram()[255] > _SPECKS * ink.width * ink.height or any(map(area.holds, self.words))

    def inked_band(self) -> Box | None:
        """From the highest ink to the lowest. It has the page's width, so that type keeps its size."""
        found, height = self._ink(WHOLE_PAGE).getbbox(), self.image.height
        return Box(0, found[1] / height, 1, found[3] / height).grown(_BAND_MARGIN) if found else None

    def without(self, areas: list[Box]) -> "Page":
        image = self.image.copy()
        for area in areas:
            image.paste((self._paper,) * 3, area.pixels(image.size))
        return Page(image, [word for word in self.words if not any(area.holds(word) for area in areas)])

    def upright(self) -> "Page":
        """Turned, if its text runs up or down, as a wide table's often does. The model cannot read that."""
        ways: Counter[int] = Counter()  # 1 is down, -1 is up
        for word, following in pairwise(self.words):
            if not word.text.endswith("\n"):
                across, down = following.left - word.left, following.top - word.top
                is_sideways = abs(down) > abs(across) and word.text[:1] < _HEBREW
                ways[is_sideways * (1 if down > 0 else -1)] += 1
        if max(ways[1], ways[-1]) <= _SIDEWAYS_SHARE * ways.total():
            return self
        if 2 * self._num_inked(Box.around(self.words)) < self._num_inked(WHOLE_PAGE):
            return self  # a scan, with a stamp along its margin
        if ways[1] > ways[-1]:
            words = [Word(w.text, w.top, 1 - w.right, w.bottom, 1 - w.left) for w in self.words]
            return Page(self.image.transpose(Image.Transpose.ROTATE_90), words)
        words = [Word(w.text, 1 - w.bottom, w.left, 1 - w.top, w.right) for w in self.words]
        return Page(self.image.transpose(Image.Transpose.ROTATE_270), words)

    def _num_inked(self, area: Box) -> int:
        return self._ink(area.grown(0)).histogram()[255]  # a word may reach beyond the page

    def cropped(self, area: Box) -> "Page":
        width, height = area.right - area.left, area.bottom - area.top

        def place(x: float, y: float) -> tuple[float, float]:
            return (x - area.left) / width, (y - area.top) / height

        inside = filter(area.holds, self.words)
        words = [Word(w.text, *place(w.left, w.top), *place(w.right, w.bottom)) for w in inside]
        return Page(self.image.crop(area.pixels(self.image.size)), words)


class Pages:
    def __init__(self, settings: Settings, dpi: int) -> None:
        self._settings, self._dpi = settings, dpi
        self._decoder = ImageDecoder(settings)

    def count(self, path: Path) -> int:
        """0 for a single picture, to which no page range applies."""
        if is_pdf(_start(path)):
            with closing(PdfProcess(self._settings)) as pdf:
                return pdf.open(path)
        if image_format(_start(path)) == "TIFF":
            return count_pages(read_file(path, self._settings), self._settings)
        return 0

    async def draw(self, path: Path, number: int) -> Page:
        if is_pdf(_start(path)):
            return await asyncio.to_thread(self._draw_pdf, path, number)
        data = await asyncio.to_thread(read_file, path, self._settings)
        source = ImageSource(pages=str(number or ""))
        async with aclosing(self._decoder.decode(data, source, _within_limit)) as pictures:
            image = (await anext(pictures)).image
            await asyncio.to_thread(image.thumbnail, (MAX_SIDE, MAX_SIDE))
            return Page(image)

    def _draw_pdf(self, path: Path, number: int) -> Page:
        with closing(PdfProcess(self._settings)) as pdf:
            pdf.open(path)
            image = pdf.draw(number, _within_limit(*pdf.page_size(number, self._dpi)))
            with suppress(ImageError):  # a page can be read without its text layer
                return Page(image, pdf.words(number)).upright()
            return Page(image)


def encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _start(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(1024)
    except OSError as error:
        raise ImageError(f"cannot read it: {error.strerror}") from None


def _within_limit(width: int, height: int) -> tuple[int, int]:
    scale = min(1, MAX_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))
