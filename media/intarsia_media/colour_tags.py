"""What an image file says of its colours, other than by an ICC profile's tables."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
from PIL import ExifTags, Image

from intarsia_media.iso_boxes import boxes
from intarsia_media.light import ADOBE_RGB, SRGB, Encoding, to_srgb_matrix

_MAX_PARTS = 10_000  # boxes, chunks or a profile's tags that are looked through
_UNCALIBRATED = 0xFFFF


def stated_encoding(image: Image.Image, data: bytes) -> Encoding | None:
    """None where the profile decides, or nothing is said. A damaged tag is ignored, as viewers do."""
    with suppress(struct.error, LookupError, ValueError):
        profile = image.info.get("icc_profile")
        if image.format == "PNG" and (tag := _png_cicp(data)):
            return Encoding.of(tag[0], tag[1], is_narrow=not tag[3])
        stated = _item_encoding(data) if image.format in ("AVIF", "HEIF") else None
        if isinstance(profile, bytes) and profile:
            # A profile's tables cannot hold light above white.
            return next((each for each in (stated, _profile_cicp(profile)) if each and each.is_hdr), None)
        if image.format == "PNG":
            return None if "srgb" in image.info else _png_gamma(image)
        return stated or _camera_encoding(image)
    return None


def _png_cicp(data: bytes) -> bytes:
    at = 8
    for _ in range(_MAX_PARTS):
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IDAT":
            break
        if kind == b"cICP" and length == 4:
            return data[at + 8 : at + 12]
        at += length + 12
    return b""


def _png_gamma(image: Image.Image) -> Encoding:
    """Most programs write sRGB's own values, rounded."""
    gamma, primaries = 1 / (image.info.get("gamma") or 1 / 2.2), image.info.get("chromaticity", SRGB)
    with np.errstate(all="ignore"):
        is_own = not np.allclose(primaries, SRGB, atol=0.005) and np.abs(to_srgb_matrix(primaries)).max() < 10
    is_curved = 0.1 <= gamma <= 10 and abs(gamma - 2.2) > 0.1
    return Encoding(primaries if is_own else SRGB, gamma if is_curved else 0)


def _profile_cicp(profile: bytes) -> Encoding | None:
    table = profile[132 : 132 + 12 * min(int.from_bytes(profile[128:132]), _MAX_PARTS)]
    for name, at, _ in struct.iter_unpack(">4sII", table):
        if name == b"cicp":
            return Encoding.of(profile[at + 8], profile[at + 9])
    return None


def _camera_encoding(image: Image.Image) -> Encoding | None:
    """A camera that is set to Adobe RGB embeds no profile, and says so in its EXIF."""
    with suppress(Exception):  # Pillow raises many kinds for damaged metadata
        exif = image.getexif()
        if (
            exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == _UNCALIBRATED
            and exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"
        ):
            return Encoding(ADOBE_RGB, 2.2)
    return None


def _item_encoding(data: bytes) -> Encoding | None:
    """Of the main picture, since a gain map has its own. The decoder applies the matrix and range."""

    def inside(box: memoryview) -> dict[bytes, memoryview]:
        return {kind: content for kind, content, _ in islice(boxes(box), _MAX_PARTS)}

    if (meta := inside(memoryview(data)).get(b"meta")) is None:
        return None
    parts = inside(meta[4:])
    described = inside(parts[b"iprp"])
    properties = list(islice(boxes(described[b"ipco"]), _MAX_PARTS))
    for number in _property_numbers(described[b"ipma"], int.from_bytes(parts[b"pitm"][4:8])):
        kind, content, _ = properties[number - 1]
        if number and kind == b"colr" and bytes(content[:4]) == b"nclx":
            primaries, transfer = struct.unpack_from(">HH", content, 4)
            return Encoding.of(primaries, transfer)
    return None


def _property_numbers(table: memoryview, item: int) -> Iterator[int]:
    id_bytes, number_bytes, at = 4 if table[0] else 2, 1 + (table[3] & 1), 8
    for _ in range(min(int.from_bytes(table[4:8]), _MAX_PARTS)):
        start = at + id_bytes + 1
        end = start + table[start - 1] * number_bytes
        if int.from_bytes(table[at : at + id_bytes]) == item:
            for place in range(start, end, number_bytes):  # the top bit says "essential"
                yield int.from_bytes(table[place : place + number_bytes]) % 2 ** (8 * number_bytes - 1)
        at = end
