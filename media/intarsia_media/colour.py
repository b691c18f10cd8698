"""From any mode, depth, profile and transparency to the 8-bit sRGB that a viewer shows."""

import functools
import io
import itertools
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from intarsia_media import light

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsProfile, ImageCmsTransform

_WHITE, _GREY, _BLACK = (255, 255, 255), (128, 128, 128), (0, 0, 0)
_SAMPLE_SIDE = 768
_MAX_PROFILE_BYTES = 4 * 2**20  # press profiles reach 3.5 MB
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


def to_srgb(image: Image.Image, encoding: light.Encoding | None = None) -> Image.Image:
    """An `encoding` takes the profile's place. Opaque sRGB is returned as it is. `image` may be altered."""
    profile = None if encoding else image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        with_alpha = "LA" if image.mode in ("1", "L", "LA", "La") else "RGBA"
        if image.mode != with_alpha:
            image = image.convert(with_alpha)
        alpha = image.getchannel("A")
        image = image.convert(with_alpha[:-1])
    elif image.mode not in ("RGB", "L", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and 0 < len(profile) <= _MAX_PROFILE_BYTES:
        image = _apply_profile(image, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if encoding and encoding != light.Encoding():
        light.convert(image, encoding)
    if alpha is not None and alpha.getextrema() != (255, 255):
        image.paste(_background(image, alpha), mask=alpha.point(range(255, -1, -1)))
    return image


def _to_8_bits(image: Image.Image) -> Image.Image:
    values = np.array(image, dtype=np.float32)
    key = image.info.get("transparency")
    opaque = None if key is None else values != key
    if image.mode == "F":
        np.nan_to_num(values, copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    white = 1.0 if image.mode == "F" else 65535.0
    # Sensors put 8 to 12 bits into a 16-bit file, which plain scaling would leave black.
    narrow = image.mode != "F" and high < 4096
    if low < high and (narrow or low < 0 or high > white):
        values /= 2  # the span of float32 values can overflow
        values -= low / 2
        values /= (high - low) / 2
    else:
        values /= white
    np.clip(values, 0, 1, out=values)
    values *= 255
    if getattr(image, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        np.subtract(255, values, out=values)
    grey = Image.fromarray(np.rint(values, out=values).astype(np.uint8))
    if opaque is not None:
        grey.putalpha(Image.fromarray(opaque))
    return grey


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    transform = _transform(profile, image.mode)
    if transform is None:
        return image
    return transform.apply_in_place(image) if image.mode == "RGB" else transform.apply(image)


@functools.lru_cache(maxsize=8)
def _transform(profile: bytes, mode: str) -> "ImageCmsTransform | None":
    """None for sRGB, and for a damaged or mismatched profile, which viewers ignore too."""
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.ImageCmsTransform(source, _srgb(), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        # sRGB profiles go by many names, so they are told by their effect.
        probe = np.array([list(itertools.product((0, 48, 112, 176, 255), repeat=3))], np.uint8)
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe)), np.int16) - probe).max() <= 3:
            return None
    return transform


def _srgb() -> "ImageCmsProfile":
    from PIL import ImageCms

    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))


def _background(colours: Image.Image, alpha: Image.Image) -> tuple[int, int, int]:
    """White, unless shapes would melt into it. Colours under transparent pixels have no weight."""
    size = (min(colours.width, _SAMPLE_SIDE), min(colours.height, _SAMPLE_SIDE))
    luma = np.asarray(colours.resize(size, Image.Resampling.NEAREST).convert("L"))
    ink = np.asarray(alpha.resize(size, Image.Resampling.NEAREST))
    clear = np.pad(ink < 128, 1)
    if np.count_nonzero(clear) < 0.05 * ink.size:  # such as a screenshot's rounded corners
        return _WHITE
    outline = clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    light, dark = luma >= 224, luma < 64
    light_ink, dark_ink = int(ink[light].sum()), int(ink[dark].sum())
    if 3 * int(ink[outline & light].sum()) <= int(ink[outline].sum()) or light_ink < dark_ink / 2:
        return _WHITE
    return _BLACK if dark_ink < light_ink / 100 else _GREY
