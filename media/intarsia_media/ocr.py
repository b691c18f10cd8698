"""OCR, in one process that uses all cores: a second copy of the engine would only take memory."""

from functools import cache
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

from intarsia_media.file_process import FileProcess
from intarsia_media.words import Box, PageWords


@cache
def _page_type() -> TypeAdapter[PageWords]:
    return TypeAdapter(PageWords)


class OcrProcess(FileProcess):
    """`scale` is always pixels to a point."""

    def __init__(self, threads: int) -> None:
        super().__init__("intarsia_media.ocr_process")
        self._threads = threads

    def read(self, image: Image.Image, scale: float, is_page: bool) -> PageWords:
        """A page is turned upright first."""
        return _page_type().validate_python(self._about(image, scale=scale, is_page=is_page))

    def read_boxes(self, image: Image.Image, scale: float, boxes: list[Box]) -> list[tuple[str, float]]:
        """The text in each, and the confidence in it."""
        readings = self._about(image, boxes=[[side * scale for side in box] for box in boxes])["readings"]
        return [(text, confidence) for text, confidence in readings]

    def _about(self, image: Image.Image, **request: object) -> dict[str, Any]:
        return self._ask(image.tobytes(), size=image.size, threads=self._threads, **request)

    def _cause_of_death(self, is_late: bool) -> str:
        return "the OCR engine stopped: it is short of memory, or not installed (`./run install documents`)"
