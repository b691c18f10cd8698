"""Finds pages' words, and draws pages to match them, in confined processes on all cores."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from PIL import Image

from intarsia.cores import allowed_cores
from intarsia.errors import ImageError
from intarsia.jobs.data_url import file_limit, file_too_large
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media import merging
from intarsia_media.boxes import grown, pixels
from intarsia_media.decoder import ImageDecoder
from intarsia_media.ocr import OcrProcess
from intarsia_media.pages import count_pages
from intarsia_media.pdf import Layer, PdfProcess, is_pdf
from intarsia_media.process_pool import ProcessPool
from intarsia_media.raster import image_format
from intarsia_media.turning import turned, turned_image, turning
from intarsia_media.words import SURE, Box, PageWords, Word

File = Path | bytes  # a PDF, a TIFF or any other picture
_T = TypeVar("_T")

MAX_SIDE = 4096  # pixels
_PICTURE_SCALE = 200 / 72  # pixels to a point
_OCR_SIDE, _LEAST_OCR_SCALE = 2400, 2  # of a PDF's page
_MAX_PROCESSES, _MAX_OCR_THREADS = 16, 8
_PICTURES_REMEMBERED = 64  # such as the logo on every page


class PageReader:
    """Keep one for a whole run, and close it. Many calls may wait at once; each may raise ImageError."""

    def __init__(self, settings: Settings) -> None:
        self.width = min(allowed_cores(), _MAX_PROCESSES)  # how many pages it reads at once
        self._settings, self._decoder = settings, ImageDecoder(settings)
        self._pdfs = ProcessPool(partial(PdfProcess, settings), self.width)
        self._ocr = ProcessPool(partial(OcrProcess, min(self.width, _MAX_OCR_THREADS)), 1)
        self._ocr_places = asyncio.Semaphore(2)  # one page is drawn while another is read
        self._picture_words: dict[bytes, list[Word]] = {}

    async def count(self, file: File) -> int:
        """0 for a single picture, to which no page range applies."""
        if is_pdf(start := _start(file)):
            return await self._with_pdf(file, lambda pdf: pdf.num_pages)
        if image_format(start) == "TIFF":
            return await asyncio.to_thread(lambda: count_pages(self._bytes(file), self._settings))
        return 0

    async def read(self, file: File, number: int = 1, *, ocr: bool = True) -> PageWords:
        """Without `ocr` it is always quick, and a page with no sound layer has no words."""
        number = number or 1
        if is_pdf(_start(file)):
            layer = await self._with_pdf(file, lambda pdf: pdf.layer(number))
            return await self._complete(file, layer) if ocr else _as_it_is(layer)
        async with self._ocr_places:
            image, width, height = await self._decode(file, number)
            if not ocr:
                return PageWords(number, width, height, "absent")
            return replace(await self._read_image(image, image.width / width, is_page=True), number=number)

    async def draw(self, file: File, page: PageWords, dpi: float, box: Box | None = None) -> Image.Image:
        """The upright page, or a part of it, in RGB: a point is `dpi` / 72 pixels, up to 4,096 a side."""
        scale = min(dpi / 72, MAX_SIDE / max(page.width, page.height))
        if is_pdf(_start(file)):

            def draw(pdf: PdfProcess) -> Image.Image:
                return pdf.draw(page.number, _size(*pdf.shown_size(page.number), scale))

            image = await self._with_pdf(file, draw)
        else:
            image, width, height = await self._decode(file, page.number)
            image = await asyncio.to_thread(
                image.resize, _size(width, height, scale), Image.Resampling.LANCZOS
            )
        return await asyncio.to_thread(_upright, image, page, scale, box)

    def close(self) -> None:
        self._pdfs.close()
        self._ocr.close()

    async def _complete(self, file: File, layer: Layer) -> PageWords:
        """Has OCR read whatever the page shows and its layer does not say."""
        page = layer.page
        if page.verdict == "blank":
            return page
        if page.verdict != "sound" or merging.may_be_scan(page):
            async with self._ocr_places:
                scan = await self._read_image(*await self._for_ocr(file, page), is_page=True)
            if page.verdict != "sound" or merging.num_letters(scan) > 3 * merging.num_letters(page):
                return merging.with_scan(page, scan)
            if scan.turn == layer.turn:
                return merging.with_picture_words(turned(page, layer.turn), scan.words)
        matrix, _, _ = turning(page.width, page.height, layer.turn)
        page = turned(page, layer.turn)
        areas = merging.areas_to_read(page, [matrix.box(*box) for box in layer.lettering])
        if not areas and not any(map(merging.is_misspelt, page.words)):
            return page
        async with self._ocr_places:
            image, scale = await self._for_ocr(file, page)
            page = await self._respelt(page, image, scale)
            for area in areas:
                part = pixels(area, scale, image.size)
                words = await self._read_picture(image.crop(part), scale)
                page = await asyncio.to_thread(
                    merging.with_picture_words, page, words, part[0] / scale, part[1] / scale
                )
        return page

    async def _respelt(self, page: PageWords, image: Image.Image, scale: float) -> PageWords:
        words = list(page.words)
        if places := [at for at, word in enumerate(words) if merging.is_misspelt(word)]:
            boxes = [grown(words[at].box, 0.15 * words[at].size) for at in places]
            readings = await self._ocr.run(lambda ocr: ocr.read_boxes(image, scale, boxes))
            for at, (text, confidence) in zip(places, readings, strict=True):
                if confidence >= SURE:
                    words[at] = words[at]._replace(text=text, source="ocr", confidence=confidence)
        return replace(page, words=words)

    async def _read_picture(self, image: Image.Image, scale: float) -> list[Word]:
        key = await asyncio.to_thread(
            lambda: hashlib.sha256(f"{image.size}{scale}".encode() + image.tobytes()).digest()
        )
        if (words := self._picture_words.pop(key, None)) is None:
            words = (await self._read_image(image, scale, is_page=False)).words
        self._picture_words[key] = words
        if len(self._picture_words) > _PICTURES_REMEMBERED:
            del self._picture_words[next(iter(self._picture_words))]
        return words

    async def _read_image(self, image: Image.Image, scale: float, is_page: bool) -> PageWords:
        return await self._ocr.run(lambda ocr: ocr.read(image, scale, is_page))

    async def _for_ocr(self, file: File, page: PageWords) -> tuple[Image.Image, float]:
        side = max(page.width, page.height)
        scale = min(max(_OCR_SIDE / side, _LEAST_OCR_SCALE), MAX_SIDE / side)
        return await self.draw(file, page, 72 * scale), scale

    async def _with_pdf(self, file: File, work: Callable[[PdfProcess], _T]) -> _T:
        try:
            status = file.stat() if isinstance(file, Path) else None
        except OSError as error:
            raise _unreadable(error) from None
        subject = (file, status and (status.st_size, status.st_mtime_ns, status.st_ino))
        return await self._pdfs.run(work, subject, lambda pdf: pdf.open(file))

    async def _decode(self, file: File, number: int) -> tuple[Image.Image, float, float]:
        """A picture within MAX_SIDE, and its page's size."""
        data, source = await asyncio.to_thread(self._bytes, file), ImageSource(pages=str(number))

        def needed(width: int, height: int) -> tuple[int, int]:
            return _size(width, height, min(1, MAX_SIDE / max(width, height)))

        async with aclosing(self._decoder.decode(data, source, needed)) as pictures:
            picture = await anext(pictures)
            await asyncio.to_thread(picture.image.thumbnail, (MAX_SIDE, MAX_SIDE))
            return picture.image, picture.width / _PICTURE_SCALE, picture.height / _PICTURE_SCALE

    def _bytes(self, file: File) -> bytes:
        if isinstance(file, bytes):
            return file
        max_bytes, flag = file_limit(self._settings, is_video=False)
        try:
            if (size := file.stat().st_size) > max_bytes:
                raise file_too_large(size, max_bytes, flag)
            return file.read_bytes()
        except OSError as error:
            raise _unreadable(error) from None


def _as_it_is(layer: Layer) -> PageWords:
    return turned(layer.page if layer.page.verdict == "sound" else replace(layer.page, words=[]), layer.turn)


def _start(file: File) -> bytes:
    if isinstance(file, bytes):
        return file[:1024]
    try:
        if not file.is_file() and file.stat():  # opening a pipe would wait for ever
            raise ImageError("it is not a file")
        with file.open("rb") as opened:
            return opened.read(1024)
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> ImageError:
    return ImageError(f"cannot read it: {error.strerror}")


def _size(width: float, height: float, scale: float) -> tuple[int, int]:
    return max(1, round(width * scale)), max(1, round(height * scale))


def _upright(image: Image.Image, page: PageWords, scale: float, box: Box | None) -> Image.Image:
    image = turned_image(image, page.turn)
    width, height = size = _size(page.width, page.height, scale)
    if image.size != size:  # Pillow rounds a turned picture's size outwards
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    if not box:
        return image
    left, top, right, bottom = pixels(box, scale, size)
    return image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))
