"""The bytes of a row's image, for the few things that the command does with them itself."""

import asyncio
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from intarsia.errors import ImageError
from intarsia.jobs.data_url import file_limit, file_too_large
from intarsia.jobs.videos import container_of
from intarsia.settings import Settings

if TYPE_CHECKING:
    from intarsia_media.fetching.fetcher import Fetcher


def stamp_of(path: Path) -> str:
    """Changes whenever the content does. Empty if there is no such file."""
    with suppress(OSError, ValueError):
        status = path.stat()
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
    return ""


def hash_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_file(path: Path, settings: Settings, is_video: bool = False) -> bytes:
    max_bytes, flag = file_limit(settings, is_video)
    try:
        if (size := path.stat().st_size) > max_bytes:
            raise file_too_large(size, max_bytes, flag)
        if not path.is_file():  # opening a pipe would wait for ever
            raise ImageError(f"{path} is not a file")
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise ImageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def read_picture(path: Path, settings: Settings, is_video: bool) -> bytes:
    """For sending. A table may name any file, so no other kind leaves this process."""
    from intarsia_media.pdf import is_pdf  # here, since these import Pillow
    from intarsia_media.raster import image_format, unsupported

    data = read_file(path, settings, is_video)
    if not (image_format(data) or is_pdf(data) or container_of(data)):
        raise unsupported(data)
    return data


async def read_image(
    place: str | Path, fetcher: "Fetcher", settings: Settings, is_video: bool = False
) -> bytes:
    if isinstance(place, Path):
        return await asyncio.to_thread(read_file, place, settings, is_video)
    return (await fetcher.fetch(place, None, is_video)).data or b""
