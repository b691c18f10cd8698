"""Which of a TIFF's directories are pages.

Pillow takes every directory for a frame, thumbnails and masks too, and stops at one that it cannot decode.
`tifffile` drops a directory that is cut off, so a damaged file would lose pages in silence.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from intarsia.errors import ImageError

_MAX_ENTRIES = 500_000  # in all the directories; a page has about twenty
_PREVIEW, _MASK = 1, 4  # bits of NewSubfileType
_OLD_PREVIEW = 2  # a value of SubfileType
_SENSOR_DATA = (32803, 34892)  # values of PhotometricInterpretation
_SHORT = 3
_MAX_PAGE_BYTES = 2**28  # a cut file's next directory is at most one page past its end


@dataclass(frozen=True)
class _Layout:
    """The `struct` formats of a file, which depend on its byte order and on whether it is a BigTIFF."""

    order: str
    offset: struct.Struct
    count: struct.Struct
    entry: struct.Struct  # tag, type, and the bytes of a value that fits

    @classmethod
    def of(cls, data: bytes) -> "_Layout":
        order = "<" if data.startswith(b"II") else ">"
        formats = ("Q", "Q", "HH8x8s") if b"+" in data[2:4] else ("I", "H", "HH4x4s")
        return cls(order, *(struct.Struct(order + each) for each in formats))

    def number(self, kind: int, value: bytes) -> int:
        return int(struct.unpack_from(self.order + ("H" if kind == _SHORT else "I"), value)[0])


def camera_raw() -> ImageError:
    return ImageError("the file is a camera RAW, which is not developed here; export it as JPEG or TIFF")


def find_pages(data: bytes) -> list[int]:
    """The offset of each page's directory. One that is cut off counts, and fails if it is read."""
    pages: list[int] = []
    previews = []
    if data[8:11] == b"CR\2":  # Canon's
        raise camera_raw()
    for index, (offset, tags) in enumerate(_directories(data)):
        if index == 1 and not {Tag.ImageWidth, Tag.ImageLength} <= tags.keys() and _is_stray(data, offset):
            break
        kind = tags.get(Tag.NewSubfileType, 0)
        is_preview = kind & _PREVIEW or tags.get(Tag.SubfileType) == _OLD_PREVIEW
        # Cameras put a preview first, and hang the sensor's data under it.
        if (
            Tag.DNGVersion in tags
            or tags.get(Tag.PhotometricInterpretation) in _SENSOR_DATA
            or (is_preview and Tag.SubIFDs in tags and not pages)
        ):
            raise camera_raw()
        is_exif_thumbnail = Tag.JpegIFOffset in tags and Tag.ImageWidth not in tags
        if is_preview:
            previews.append(offset)
        elif not (kind & _MASK or is_exif_thumbnail):
            pages.append(offset)
    return pages or previews or [0]


def starting_at(data: bytes, page_offset: int) -> bytes:
    """The file with that page as its first."""
    pointer = _Layout.of(data).offset
    header = data[: pointer.size] + pointer.pack(page_offset)
    return data if data.startswith(header) else b"".join((header, memoryview(data)[len(header) :]))


def _is_stray(data: bytes, offset: int) -> bool:
    """Whether the first page points to where no second one can ever have been, as some scanners' pages do."""
    try:
        tags = TiffImageFile(io.BytesIO(data)).tag_v2
        if tags.get(Tag.PageNumber, (0, 1))[1] > 1:  # of how many
            return False
        starts = tags.get(Tag.StripOffsets) or tags[Tag.TileOffsets]
        lengths = tags.get(Tag.StripByteCounts) or tags[Tag.TileByteCounts]
        in_pixels = any(0 <= offset - at < length for at, length in zip(starts, lengths, strict=False))
    except Exception:  # Pillow raises many kinds for a damaged page, which is refused when it is read
        return False
    return in_pixels or offset > len(data) + _MAX_PAGE_BYTES


def _directories(data: bytes) -> Iterator[tuple[int, dict[int, int]]]:
    """Each one's offset and tags. A tag's value is right only if it is one integer."""
    layout, seen, num_entries = _Layout.of(data), {0}, 0
    pointer = layout.offset.size  # where the next directory's offset is
    while pointer + layout.offset.size <= len(data):
        (offset,) = layout.offset.unpack_from(data, pointer)
        if offset in seen:
            return
        seen.add(offset)
        start = offset + layout.count.size
        count = layout.count.unpack_from(data, offset)[0] if start <= len(data) else 0
        pointer = start + count * layout.entry.size
        if pointer > len(data):
            yield offset, {}
            return
        if (num_entries := num_entries + max(count, 10)) > _MAX_ENTRIES:
            raise ImageError(f"the TIFF's pages have over {_MAX_ENTRIES:,} tags, a fixed limit")
        entries = layout.entry.iter_unpack(data[start:pointer])
        yield offset, {tag: layout.number(kind, value) for tag, kind, value in entries}
