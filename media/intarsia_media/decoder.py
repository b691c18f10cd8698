"""From a file to pictures, off the event loop and under the memory budget."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import PIL
from PIL import Image

from intarsia.clips import Clip
from intarsia.errors import ImageError
from intarsia.jobs.data_url import file_limit, file_too_large
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia_media import tiff
from intarsia_media.budget import MemoryBudget
from intarsia_media.pages import parse_pages, select_pages
from intarsia_media.pdf import PdfProcess, is_pdf
from intarsia_media.raster import Raster, configure_pillow, image_format, too_many_pixels
from intarsia_media.video import VideoProcess

FrameSource = Callable[[int], Awaitable[Image.Image]]
NeededSize = Callable[[int, int], tuple[int, int] | None]
_T = TypeVar("_T")

# Raise it with any change to the pixels or the text that a file gives. Embeddings go by pixels alone.
_RULES_VERSION = 7
_PAGE_BYTES_PER_PIXEL = 10  # PDFium's bitmap, the bytes piped from it, and Pillow's image
_VIDEO_BYTES_PER_PIXEL = 48  # the frames that a codec refers to, and a pair in RGB on both sides of the pipe


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # RGB; perhaps smaller than the full size
    width: int  # the full upright size
    height: int
    text: str = ""  # the visible words of a PDF page's text layer
    is_drawn: bool = False  # from a PDF, at some DPI


class ImageDecoder:
    def __init__(self, settings: Settings) -> None:
        configure_pillow(settings.max_image_pixels)
        self._settings = settings
        self.budget = MemoryBudget(settings.decode_memory_mb * 2**20)
        self._image_threads = ThreadPoolExecutor(settings.decode_threads, "decode")
        self._pdf_threads = ThreadPoolExecutor(settings.decode_threads, "pdf")
        self._pdf_slots = asyncio.Semaphore(settings.decode_threads)
        self._video_threads = ThreadPoolExecutor(settings.decode_threads, "video")
        self._video_slots = asyncio.Semaphore(settings.decode_threads)
        # All that changes the output besides the file and its ImageSource.
        self.fingerprint = f"{_RULES_VERSION}|{PIL.__version__}|{settings.pdf_dpi}|{settings.pdf_pages}"

    def decode(
        self, data: bytes, source: ImageSource, needed_size: NeededSize
    ) -> AsyncGenerator[Picture, None]:
        """One picture, or one for each chosen page of a PDF or a TIFF; ImageError if there is none.

        A picture is never smaller than `needed_size(width, height)`, where None asks for the full size.
        At high detail it has its full size too, unless that is past the limit.
        It counts against the budget until the next is asked for, so use `contextlib.aclosing`, and do not
        wait for another file's picture while holding one.
        """
        return (self._decode_pdf if is_pdf(data) else self._decode_image)(data, source, needed_size)

    @contextlib.asynccontextmanager
    async def open_video(self, data: bytes) -> AsyncIterator[tuple[Clip, FrameSource]]:
        """The video's facts, and a function that gives its frames by rising numbers.

        It counts against the budget while it is open, so do not wait for another file meanwhile.
        """
        self._check_length(data, is_video=True)
        async with self._video_slots:
            with contextlib.closing(VideoProcess(self._settings)) as video:

                async def ask(method: Callable[..., _T], *args: object) -> _T:
                    return await run_on(self._video_threads, lambda: method(*args), interrupt=video.kill)

                clip = await ask(video.open, data)
                async with self.budget.hold(clip.width * clip.height * _VIDEO_BYTES_PER_PIXEL):
                    yield clip, lambda number: ask(video.frame, number)

    async def _decode_image(
        self, data: bytes, source: ImageSource, needed_size: NeededSize
    ) -> AsyncGenerator[Picture, None]:
        self._check_length(data)
        settings = self._settings
        # Not on the decoding threads: a refusal should not queue behind large photos.
        offsets = await asyncio.to_thread(tiff.find_pages, data) if image_format(data) == "TIFF" else [0]
        has_pages = len(offsets) > 1
        ranges = parse_pages(source.pages or (settings.pdf_pages if has_pages else "1"))

        def open_page(offset: int) -> Raster:
            return Raster(tiff.starting_at(data, offset) if offset else data, settings)

        for page in select_pages(ranges, len(offsets), settings.max_pdf_pages):
            try:
                raster = await asyncio.to_thread(open_page, offsets[page - 1])
                if raster.is_jpeg:
                    raster.reduce_to(self._enough(source, needed_size, *raster.size))
                async with self.budget.hold(raster.peak_bytes):
                    yield Picture(await run_on(self._image_threads, raster.decode), *raster.size)
            except ImageError as error:
                raise ImageError(f"page {page}: {error.message}") if has_pages else error from None

    async def _decode_pdf(
        self, data: bytes, source: ImageSource, needed_size: NeededSize
    ) -> AsyncGenerator[Picture, None]:
        self._check_length(data)
        settings = self._settings
        ranges, dpi = parse_pages(source.pages or settings.pdf_pages), source.dpi or settings.pdf_dpi
        async with self._pdf_slots:
            with contextlib.ExitStack() as processes:
                pdf, has_text = processes.enter_context(contextlib.closing(PdfProcess(settings))), True

                async def ask(method: Callable[..., _T], *args: object) -> _T:
                    return await run_on(self._pdf_threads, lambda: method(*args), interrupt=pdf.kill)

                for page in select_pages(ranges, await ask(pdf.open, data), settings.max_pdf_pages):
                    width, height = await ask(pdf.page_size, page, dpi)
                    needed, limit = (
                        self._enough(source, needed_size, width, height),
                        settings.max_image_pixels,
                    )
                    size = _drawing_size(width, height, needed, limit)
                    if (area := math.prod(size)) > limit:
                        what = f"at {dpi} DPI, page {page} has {size[0]}x{size[1]} = {area:,}"
                        raise too_many_pixels(what, limit)
                    try:
                        text = await ask(pdf.text, page) if has_text else ""
                    except ImageError:  # the model can still read the pictures
                        pdf = processes.enter_context(contextlib.closing(PdfProcess(settings)))
                        text, has_text = "", False
                        await ask(pdf.open, data)
                    async with self.budget.hold(size[0] * size[1] * _PAGE_BYTES_PER_PIXEL):
                        yield Picture(await ask(pdf.draw, page, size), width, height, text, is_drawn=True)

    def _enough(
        self, source: ImageSource, needed_size: NeededSize, width: int, height: int
    ) -> tuple[int, int] | None:
        """The reference processing starts from every pixel."""
        if source.detail == DETAIL_HIGH and width * height <= self._settings.max_image_pixels:
            return None
        return needed_size(width, height)

    def _check_length(self, data: bytes, is_video: bool = False) -> None:
        max_bytes, flag = file_limit(self._settings, is_video)
        if len(data) > max_bytes:
            raise file_too_large(len(data), max_bytes, flag)


def _drawing_size(width: int, height: int, needed: tuple[int, int] | None, limit: int) -> tuple[int, int]:
    """Twice what is needed, if `limit` allows: thin strokes come out better scaled down than drawn small."""
    least = min(1, max(needed[0] / width, needed[1] / height)) if needed else 1
    scale = min(1, 2 * least)
    if round(width * scale) * round(height * scale) > limit:
        scale = least
    return max(1, round(width * scale)), max(1, round(height * scale))


async def run_on(
    threads: ThreadPoolExecutor, work: Callable[[], _T], interrupt: Callable[[], None] = lambda: None
) -> _T:
    """If cancelled, waits for work already begun, so that its memory stays counted while in use."""
    job = threads.submit(work)
    result = asyncio.wrap_future(job)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not job.cancel():
            interrupt()
            await asyncio.gather(result, return_exceptions=True)
        raise
