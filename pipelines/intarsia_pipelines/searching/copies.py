"""Sorts a folder's files into groups that each hold one picture."""

import asyncio
import io
import os
import struct
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media import tiff
from intarsia_media.decoder import Picture
from intarsia_media.pdf import is_pdf
from intarsia_media.raster import image_format
from intarsia_pipelines.results import Progress
from intarsia_pipelines.searching import likeness
from intarsia_pipelines.searching.index import Content, Index
from intarsia_pipelines.searching.pictures import Pictures

MOST_COMPARISONS = 3  # for one picture, so that a thousand pages of one form cost no million
_SIZES = struct.Struct("<QQ")  # before a sketch: the picture's pixels, and its file's bytes


class Copies:
    def __init__(self, index: Index, folder: Path, settings: Settings) -> None:
        self._index, self._folder, self._pictures = index, folder, Pictures(settings)
        self._names: dict[int, list[bytes]] = defaultdict(list)  # by content

    async def content_of(self, data: bytes) -> Content:
        """A file of several pages or frames gets no sketch, so only the same bytes are a copy of it."""

        def sketch(picture: Picture) -> dict[int, bytes]:
            sizes = _SIZES.pack(picture.width * picture.height, len(data))
            return {} if _has_several_pictures(data) else {0: sizes + likeness.sketch_of(picture.image)}

        try:
            return Content(
                {} if is_pdf(data) else await self._pictures.use(data, sketch, likeness.SKETCHED_FROM)
            )
        except ImageError as error:
            return Content(error=error.message)

    async def groups(self, progress: Progress) -> list[list[Path]]:
        """Each begins with its largest picture. The others are compared with that one, so no chain forms."""
        candidates = await self._candidates()
        progress.unit, progress.total, progress.done = "close pictures", len(candidates), 0
        progress.failed, progress.started = 0, time.monotonic() if candidates else None
        leaders: dict[int, int] = {}
        for content, near in candidates.items():
            others = list(dict.fromkeys(leaders.get(other, other) for other in near))[:MOST_COMPARISONS]
            if (leader := await self._original_of(content, others)) is not None:
                leaders[content] = leader
            progress.done += 1
        for content, leader in leaders.items():
            self._names[leader] += self._names.pop(content)
        groups = (self._distinct_files(names) for names in self._names.values() if len(names) > 1)
        return sorted((group for group in groups if len(group) > 1), key=lambda group: (-len(group), group))

    async def _candidates(self) -> dict[int, list[int]]:
        """By content, the largest first: the larger ones that it may be a copy of."""
        sketches: dict[int, bytes] = {}
        for name, content, data in self._index.contents():
            self._names[content].append(name)
            if data:
                sketches[content] = data
        contents = sorted(sketches, key=lambda content: _SIZES.unpack_from(sketches[content]), reverse=True)
        table = np.empty((len(contents), likeness.SKETCH_BYTES), np.uint8)
        for row, content in enumerate(contents):
            table[row] = np.frombuffer(sketches.pop(content), np.uint8, offset=_SIZES.size)
        near: dict[int, list[int]] = {}
        for some in likeness.nearest_earlier(table):
            near |= some
            await asyncio.sleep(0)
        return {contents[row]: [contents[other] for other in near[row]] for row in sorted(near)}

    async def _original_of(self, content: int, others: list[int]) -> int | None:
        own = None
        for other in others:
            if (is_same := self._index.verdict((content, other))) is None:
                try:
                    own, theirs = own or await self._picture(content), await self._picture(other)
                except ImageError:  # it has just gone, or is too large to decode whole
                    continue
                is_same = await asyncio.to_thread(likeness.is_same_picture, own, theirs)
                self._index.note_verdict((content, other), is_same)
            if is_same:
                return other
        return None

    async def _picture(self, content: int) -> Image.Image:
        def shrunk(picture: Picture) -> Image.Image:
            size = min(picture.width, likeness.COMPARED_SIDE), min(picture.height, likeness.COMPARED_SIDE)
            return picture.image.resize(size, Image.Resampling.LANCZOS)

        return await self._pictures.use(self._folder / os.fsdecode(self._names[content][0]), shrunk)

    def _distinct_files(self, names: list[bytes]) -> list[Path]:
        """A link is no copy: whoever deleted the file that it points to would lose the picture."""
        files: dict[Path, Path] = {}
        for path in (self._folder / os.fsdecode(name) for name in names):
            with suppress(OSError):
                real = path.resolve(strict=True)
                if real not in files or real == self._folder.resolve() / path.relative_to(self._folder):
                    files[real] = path
        return list(files.values())


def _has_several_pictures(data: bytes) -> bool:
    """Of a file that has been decoded."""
    if (name := image_format(data)) == "TIFF":
        return len(tiff.find_pages(data)) > 1
    if name not in ("GIF", "PNG", "WEBP", "AVIF"):
        return False
    try:
        return bool(getattr(Image.open(io.BytesIO(data), formats=[name]), "is_animated", False))
    except Exception:  # on a damaged second frame, decoders raise nearly every built-in type
        return True
