"""A page as the model sees it, with the words to check its answer against."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest

from PIL import Image, ImageStat

from intarsia_media.words import PageWords
from intarsia_pipelines.documents.model.doctags import Box, Word

MAX_SIDE = 4096  # pixels; a PNG of this size always fits a job
WHOLE_PAGE = Box(0, 0, 1, 1)

_INK_CONTRAST = 64  # shades of grey from the paper's
_SPECKS = 0.001  # of an area: no more ink than this is dirt, or the edge of what was painted over
_BAND_MARGIN = 0.03


@dataclass(frozen=True)
class Page:
    image: Image.Image
    words: list[Word] = field(default_factory=list)

    @classmethod
    def of(cls, image: Image.Image, page: PageWords) -> "Page":
        words = []
        for word, following in zip_longest(page.words, page.words[1:]):
            end = "" if not following or following.glued else " " if following.line == word.line else "\n"
            sides = zip(word.box, (page.width, page.height) * 2, strict=True)
            words.append(Word(word.text + end, *(edge / side for edge, side in sides)))
        return cls(image, words)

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

    def cropped(self, area: Box) -> "Page":
        width, height = area.right - area.left, area.bottom - area.top

        def place(x: float, y: float) -> tuple[float, float]:
            return (x - area.left) / width, (y - area.top) / height

        inside = filter(area.holds, self.words)
        words = [Word(w.text, *place(w.left, w.top), *place(w.right, w.bottom)) for w in inside]
        return Page(self.image.crop(area.pixels(self.image.size)), words)


def encoded(image: Image.Image, kind: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
