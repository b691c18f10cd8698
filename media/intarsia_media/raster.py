"""Image files: recognised by their bytes, measured by their headers, then decoded. All of it blocks."""

import ctypes
import importlib
import io
import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from intarsia.errors import ImageError
from intarsia.jobs.videos import container_of
from intarsia.settings import Settings
from intarsia_media.colour import to_srgb
from intarsia_media.colour_tags import stated_encoding
from intarsia_media.tiff import camera_raw

SUPPORTED = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC and PDF"

# A format's signature, and the Pillow plug-in that reads it. No other plug-in ever sees a file.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", "PIL.JpegImagePlugin"),
    "PNG": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin"),
    "WEBP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin"),
    "BMP": (rb"BM.{12}[\x0c-\x7c]\0\0\0", "PIL.BmpImagePlugin"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin"),
    "AVIF": (rb"....ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])", "PIL.AvifImagePlugin"),
    "HEIF": (rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif.as_plugin"),
}
# Those that are not TIFFs: Olympus, Panasonic, Fujifilm, Sigma, and two of Canon's.
_CAMERA_RAW = rb"IIR[OS]|MMOR|IIU\0|FUJIFILMCCD-RAW|FOVb|....ftypcrx |II....HEAPCCDR"
# What is often sent by mistake.
_LOOK_ALIKES = {
    "an SVG drawing": rb"(?i).*<svg[\s>]",
    "a web page or XML": rb"(?i)(\xef\xbb\xbf)?\s*<[!?a-z]",
    "JSON": rb'\s*(\{\s*"|\[\s*[{"])',
    "base64 text (encoded twice, or missing `;base64`)": rb"/9j/|iVBORw0K|R0lGOD|UklGR|JVBERi|data:",
    "a ZIP archive or an office document": rb"PK\x03\x04",
    "a Git LFS pointer": rb"version https://git-lfs",
}
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SCAN_HEADER = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e][\x01-\x04]")
_MAX_PIXELS_IN_A_BYTE = 256  # of a whole JPEG, which spends at least two bits on each 8x8 block
_SIZE_BOX = re.compile(rb"\0\0\0\x14ispe\0{4}(.{8})", re.DOTALL)  # in AVIF and HEIC


def configure_pillow(max_pixels: int) -> None:
    """Pillow's limits are global, so they are only ever raised; each decoder checks its own too."""
    if Image.MAX_IMAGE_PIXELS is not None:
        # Pillow refuses at twice this. Its check stays on, since it runs before a GIF's header allocates.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels // 2 + 1)
    # Editors leave megabytes of history in a PNG's text.
    PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 16 * 2**20)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")  # about damaged metadata
    # libtiff would write a line to stderr for each damaged row of a fax.
    with suppress(OSError, AttributeError):
        ctypes.CDLL(importlib.import_module("PIL._imaging").__file__).TIFFSetErrorHandler(None)


def image_format(data: bytes) -> str | None:
    return next((name for name, (magic, _) in _FORMATS.items() if re.match(magic, data, re.DOTALL)), None)


def too_many_pixels(what: str, limit: int) -> ImageError:
    return ImageError(f"{what} pixels, and the limit is {limit:,} (--max-image-pixels)")


class Raster:
    """A file whose header has been read and found within the limits; a JPEG's size, by `reduce_to`."""

    def __init__(self, data: bytes, settings: Settings) -> None:
        name = image_format(data)
        if name is None:
            raise unsupported(data)
        self._name = {"WEBP": "WebP", "HEIF": "HEIC"}.get(name, name)
        self._max_pixels = settings.max_image_pixels
        self.is_jpeg = name == "JPEG"
        if self.is_jpeg and b"\xff\xd9" not in data[-16:]:
            # Some cameras omit the end marker, and libjpeg reads this far ahead. Adding the
            # marker itself would also pass a file that is cut short, with a grey remainder.
            data += bytes(8)
        if name in ("AVIF", "HEIF"):  # their libraries take a very large size for a damaged header
            for box in _SIZE_BOX.finditer(data, 0, 2**16):
                self._check_size(*struct.unpack(">II", box[1]))
        plugin, file = importlib.import_module(_FORMATS[name][1]), io.BytesIO(data)
        with self._blaming_the_file():
            if name == "HEIF":  # opened directly, to keep it out of Pillow's global registry
                self._image: ImageFile.ImageFile = plugin.HeifImageFile(file)
            elif self.is_jpeg:  # past Pillow's limit, which knows nothing of reduced scales
                self._image = plugin.JpegImageFile(file)
            else:
                self._image = Image.open(file, formats=[name])
        self._stored_size = self._image.size
        # libjpeg keeps the coefficients of every pixel, at any scale, unless one scan holds them all.
        self._has_scans = self.is_jpeg and not _is_one_scan(self._image, data, file.tell())
        is_too_short = math.prod(self._stored_size) > len(data) * _MAX_PIXELS_IN_A_BYTE
        if not self.is_jpeg or self._has_scans or is_too_short:
            self._check_size(*self._stored_size)
        self._tile_pixels = _tiff_tile_pixels(self._image)
        if self._tile_pixels > self._max_pixels:
            raise too_many_pixels(f"a tile of the TIFF has {self._tile_pixels:,}", self._max_pixels)
        # Each scan is a pass over the whole image, however few bytes it has.
        if (
            self._has_scans
            and (scans := sum(1 for _ in _SCAN_HEADER.finditer(data))) > settings.max_jpeg_scans
        ):
            raise ImageError(
                f"the JPEG has {scans:,} scans, and the limit is {settings.max_jpeg_scans} (--max-jpeg-scans)"
            )
        # Other formats may keep their orientation behind the pixels.
        self._orientation = _orientation(self._image) if self.is_jpeg else 1
        self._stretched_size = _with_square_pixels(self._image) if name == "TIFF" else None
        if self._stretched_size:
            self._check_size(*self._stretched_size)
        if name == "PNG":
            _scale_colour_key(self._image)
        self._encoding = stated_encoding(self._image, data)

    @property
    def size(self) -> tuple[int, int]:
        """The full upright size: known at once for a JPEG, and otherwise after `decode`."""
        return self._turned(self._stored_size)

    def reduce_to(self, size: tuple[int, int] | None) -> None:
        """Has a JPEG decoded at 1/2, 1/4 or 1/8 scale, if that still covers the upright `size`."""
        if size:
            self._image.draft(None, self._turned((max(size[0], 1), max(size[1], 1))))
        self._check_size(*self._image.size)

    @property
    def peak_bytes(self) -> int:
        """An upper estimate. Pillow keeps four bytes for an RGB pixel, and a pointer for each row."""
        image = self._image
        per_pixel = 8  # the picture, and a turned or converted copy
        if image.mode not in ("RGB", "L", "1", "CMYK") or image.has_transparency_data:
            per_pixel = 16
        if self._name in ("WebP", "AVIF", "HEIC", "TIFF"):  # their libraries keep frames of their own
            per_pixel += 12
        coefficients = 2 * len(image.getbands()) * self._stored_size[0] * self._stored_size[1]
        buffers = coefficients if self._has_scans else 8 * self._tile_pixels
        width, height = self._stretched_size or image.size
        return (width * per_pixel + 32) * height + buffers

    def decode(self) -> Image.Image:
        """The first frame, upright and in sRGB. It can be called once."""
        image: Image.Image = self._image
        del self._image  # each step then frees the one before
        with self._blaming_the_file():
            if image.info.get("default_image"):  # what an animated PNG shows only where it cannot move
                image.seek(1)
            image.load()
            if not self.is_jpeg:
                self._stored_size, self._orientation = image.size, _orientation(image)
            if self._name == "BMP" and image.mode == "RGBA" and not image.getbbox():
                image = image.convert("RGB")  # Windows leaves an unused alpha channel at zero
            image = to_srgb(image, self._encoding)
            if self._orientation in _TO_UPRIGHT:
                image = image.transpose(_TO_UPRIGHT[self._orientation])
            if self._stretched_size:
                image = image.resize(self._stretched_size, Image.Resampling.BICUBIC)
                self._stored_size = image.size
            image.info = {}  # its profile and orientation no longer apply
            return image

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise too_many_pixels(f"the image has {width}x{height} = {width * height:,}", self._max_pixels)

    def _turned(self, size: tuple[int, int]) -> tuple[int, int]:
        return (size[1], size[0]) if self._orientation >= 5 else size

    @contextmanager
    def _blaming_the_file(self) -> Iterator[None]:
        try:
            yield
        except Image.DecompressionBombError as error:
            count = re.search(r"\d+", str(error))
            what = f"the image has {int(count[0]):,}" if count else "the image has too many"
            raise too_many_pixels(what, self._max_pixels) from None
        except UnidentifiedImageError:
            raise ImageError(
                f"the {self._name} file's header is damaged, or of an unsupported kind"
            ) from None
        except MemoryError:
            raise ImageError(f"the {self._name} file needs more memory than there is") from None
        except Exception as error:  # on damaged input, decoders raise nearly every built-in type
            detail = re.sub("[^!-~]+", " ", str(error)).strip()[:120] or type(error).__name__
            raise ImageError(f"the {self._name} file is damaged or cut short: {detail}") from None


def unsupported(data: bytes) -> ImageError:
    if not data:
        return ImageError("the file is empty")
    if re.match(_CAMERA_RAW, data, re.DOTALL):
        return camera_raw()
    if container_of(data):
        return ImageError("the file is a video, not an image; send it as `video_url`")
    kinds = [kind for kind, start in _LOOK_ALIKES.items() if re.match(start, data[:256], re.DOTALL)]
    what = f"is {kinds[0]}, not an image" if kinds else "is not an image"
    return ImageError(f"the file {what} in a supported format; those are {SUPPORTED}")


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # a viewer shows the picture whatever is wrong with its metadata
        return 1
    return value if isinstance(value, int) and value in _TO_UPRIGHT else 1


def _is_one_scan(jpeg: Image.Image, data: bytes, header_end: int) -> bool:
    """Pillow stops reading after the first scan's header, whose length tells how many channels it has."""
    scan_start = header_end - 8 - 2 * len(jpeg.getbands())
    return not jpeg.info.get("progressive") and data.startswith(b"\xff\xda", scan_start)


def _with_square_pixels(tiff: Image.Image) -> tuple[int, int] | None:
    """The upright size, if the pixels are oblong: a fax has 204 of them to an inch across, and 98 down."""
    tags = getattr(tiff, "tag_v2", {})
    try:
        tallness = float(tags[ExifTags.Base.XResolution]) / float(tags[ExifTags.Base.YResolution])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    if not 1 / 5 < tallness < 5 or abs(tallness - 1) < 0.02:  # a mistake, or too little to see
        return None
    if tags.get(ExifTags.Base.Orientation) in (5, 6, 7, 8):  # Pillow's size is the upright one
        tallness = 1 / tallness
    return round(tiff.width * max(1, 1 / tallness)), round(tiff.height * max(1, tallness))


def _tiff_tile_pixels(image: Image.Image) -> int:
    """A tile is allocated whole, even where it is far larger than the image."""
    tags = getattr(image, "tag_v2", {})
    width, height = tags.get(ExifTags.Base.TileWidth), tags.get(ExifTags.Base.TileLength)
    return width * height if isinstance(width, int) and isinstance(height, int) else 0


def _scale_colour_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's samples to 8 bits, but leaves its transparent colour at the file's depth."""
    key = image.info.get("transparency")
    if key is None or not image.tile:
        return
    match image.tile[0].args, key:
        case "L;2", int() if key < 4:
            image.info["transparency"] = key * 85
        case "L;4", int() if key < 16:
            image.info["transparency"] = key * 17
        case "RGB;16B", tuple():
            image.info["transparency"] = tuple(sample >> 8 for sample in key)
