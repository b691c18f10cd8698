"""The pixels of the user's files, for the things that a search does with them itself."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder, Picture
from intarsia_pipelines.runs.files import read_file

T = TypeVar("T")


class Pictures:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._decoder = settings, ImageDecoder(settings)

    async def use(self, file: Path | bytes, work: Callable[[Picture], T], side: int = 0, page: int = 0) -> T:
        """What `work` makes of a picture, which has at least `side` pixels each way, or else all of them."""
        data = file if isinstance(file, bytes) else await asyncio.to_thread(read_file, file, self._settings)

        def needed(width: int, height: int) -> tuple[int, int] | None:
            return (min(width, side), min(height, side)) if side else None

        async with aclosing(
            self._decoder.decode(data, ImageSource(pages=str(page or 1)), needed)
        ) as pictures:
            return await asyncio.to_thread(work, await anext(pictures))
