"""Image files made for the tests, and a short way to decode them."""

import base64
import io
import struct
import zlib

import numpy as np
from PIL import Image

from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, ImageSource
from intarsia_media.decoder import ImageDecoder

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)
FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"]


def save(image, kind="PNG", **options):
    file = io.BytesIO()
    if kind == "HEIF":
        import pillow_heif

        pillow_heif.from_pillow(image).save(file, **options)
    else:
        image.save(file, kind, **options)
    return file.getvalue()


def solid(colour, size=(64, 64)):
    return save(Image.new("RGB", size, colour))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def quadrants(width=64, height=32):
    """Red, blue above green, white: no turn or flip leaves it the same."""
    return Image.fromarray(np.array([[RED, BLUE], [GREEN, WHITE]], np.uint8)).resize((width, height), 0)


def stored_with_orientation(upright, orientation, kind="JPEG", **options):
    """Built from the EXIF standard's table, without Pillow's transposes."""
    pixels = np.asarray(upright)
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    exif = Image.Exif()
    exif[0x0112] = orientation
    return save(Image.fromarray(pixels), kind, exif=exif.tobytes(), **options)


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def raw_png(width, height, depth, colour_type, rows, extra=b""):
    """For what Pillow cannot write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + png_chunk(b"IEND", b"")


def raw_pdf(*objects, trailer=b""):
    """The objects are numbered from 1, and the first is the catalogue."""
    body, table = b"%PDF-1.7\n", b"0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(body)
        body += b"%d 0 obj\n%s\nendobj\n" % (number, content)
    count = len(objects) + 1
    ending = b"trailer\n<</Size %d/Root 1 0 R%s>>\nstartxref\n%d\n%%%%EOF\n" % (count, trailer, len(body))
    return body + b"xref\n0 %d\n" % count + table + ending


def pdf_stream(content, entries=b""):
    return b"<</Length %d%s>>\nstream\n%s\nendstream" % (len(content), entries, content)


def colour_pdf(colours, size=(72, 36)):
    """A page of each colour, `size` points large."""
    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(colours)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(colours))]
    for colour in colours:
        page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents %d 0 R>>" % (*size, len(objects) + 2)
        objects += [page, pdf_stream(b"%f %f %f rg 0 0 %d %d re f" % (*(c / 255 for c in colour), *size))]
    return raw_pdf(*objects)


def colour_tiff(colours, **options):
    first, *rest = (Image.new("RGB", (64, 32), colour) for colour in colours)
    return save(first, "TIFF", save_all=True, append_images=rest, **options)


def summary(pictures):
    """The size and colour of each."""
    return [(picture.image.size, picture.image.getcolors()[0][1]) for picture in pictures]


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


async def decode_all(data, needed=None, pages="", dpi=0, detail=DETAIL_AUTO, **settings):
    pictures = ImageDecoder(Settings(**settings)).decode(
        data, ImageSource(pages=pages, dpi=dpi, detail=detail), lambda *_: needed
    )
    return [picture async for picture in pictures]


async def pixels_of(data, **options):
    (picture,) = await decode_all(data, **options)
    assert picture.image.mode == "RGB"
    return np.asarray(picture.image).astype(int)


def difference(first, second):
    """The mean absolute difference of two pictures of one size."""
    first, second = np.asarray(first).astype(int), np.asarray(second).astype(int)
    assert first.shape == second.shape
    return np.abs(first - second).mean()
