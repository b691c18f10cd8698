"""Files that other programs wrote, each against what a viewer shows."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from tests.media.samples import BLACK, BLUE, GREEN, WHITE, difference, pixels_of

GREY = (128, 128, 128)


def as_stored(image):
    return with_its_gamma(ImageOps.exif_transpose(image).convert("RGB"), image)


def with_its_gamma(pixels, file):
    """PngSuite's files hold linear light, and say so."""
    if file.info.get("gamma") != 1:
        return pixels
    light = np.arange(256) / 255
    curve = np.rint(255 * np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light))
    return Image.fromarray(curve.astype(np.uint8)[np.asarray(pixels, np.uint8)])


def on(colour):
    def flatten(image):
        image = ImageOps.exif_transpose(image).convert("RGBA")
        colours = with_its_gamma(image.convert("RGB"), image)
        return Image.composite(colours, Image.new("RGB", image.size, colour), image.getchannel("A"))

    return flatten


def grey(values):
    return np.repeat(np.rint(values)[..., None], 3, axis=2)


def scaled_from_16_bits(image):
    values = np.asarray(image)
    is_clear = values == image.info.get("transparency")
    return np.where(is_clear[..., None], GREY, with_its_gamma(grey(values / 257), image))


def stretched(image):
    values = np.asarray(image).astype(float)
    return grey((values - values.min()) / np.ptp(values) * 255)


def through_its_profile(image):
    profile = io.BytesIO(image.info["icc_profile"])
    return ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")


def through_libheif(path):
    import pillow_heif

    return np.asarray(pillow_heif.open_heif(path))


REFERENCES = {
    as_stored: """animated.gif animated.webp basi2c08.png basn0g01.png basn2c16.png basn3p04.png exif2c08.png
        exif_landscape_1.jpg exif_landscape_2.jpg exif_landscape_3.jpg exif_landscape_6.jpg
        exif_landscape_8.jpg exif_orientation_5.jpg fax_g4.tif gainmap.jpg grey.jpg lossy_icc.webp cmyk.jpg
        multipage.tiff photo.avif progressive.jpg rgb24.bmp s01n3p01.png s03n3p01.png stereo.mpo""",
    on(WHITE): """basn4a08.png basn4a16.png basn6a08.png rotated_alpha.avif tm3n3p02.png
        transparent.gif transparent.webp""",
    on(GREY): "tbrn2c08.png tp1n3p08.png",
    on(BLACK): "transparent_text.png",
    scaled_from_16_bits: "basn0g16.png tbwn0g16.png",
    stretched: "grey16_big_endian.tif",
    through_its_profile: "adobe_rgb_icc.jpg",
    through_libheif: "example.heic",
}
REFERENCE = {name: reference for reference, names in REFERENCES.items() for name in names.split()}

# Read off a contact sheet, and so not dependent on any library: the size, then (x, y, colour).
SEEN = {
    "basn0g16.png": ((32, 32), (0, 0, BLACK), (28, 0, WHITE), (14, 0, (187, 187, 187))),
    "cmyk.jpg": ((100, 100), (5, 2, (237, 28, 36)), (50, 90, BLACK)),
    "exif_orientation_5.jpg": ((302, 403),),
    "example.heic": ((1280, 854),),
    "multipage.tiff": ((10, 10), (5, 5, (0, 128, 0))),
    "rotated_alpha.avif": ((256, 512), (0, 0, WHITE)),
    "s01n3p01.png": ((1, 1), (0, 0, BLUE)),
    "s03n3p01.png": ((3, 3), (0, 0, GREEN), (1, 1, (255, 182, 0))),
    "tm3n3p02.png": ((32, 32), (0, 0, WHITE), (31, 0, (170, 170, 255)), (31, 31, BLUE)),
    "transparent.gif": ((200, 150), (0, 0, WHITE)),
}


def test_every_sample_has_a_reference(shared_images):
    assert {path.name for path in (shared_images / "formats").iterdir()} - {"SOURCES.md"} == set(REFERENCE)


@pytest.mark.parametrize("name", sorted(REFERENCE))
async def test_a_sample_decodes_to_what_a_viewer_shows(shared_images, name):
    path, reference = shared_images / "formats" / name, REFERENCE[name]
    pixels = await pixels_of(path.read_bytes(), pages="1")
    if reference is through_libheif:
        assert difference(pixels, reference(path)) == 0
    else:
        with Image.open(path) as image:
            assert difference(pixels, reference(image)) < 0.1
    if name in SEEN:
        size, *points = SEEN[name]
        assert pixels.shape[1::-1] == size
        for x, y, colour in points:
            assert np.abs(pixels[y, x] - colour).max() < 24, (x, y, pixels[y, x])


@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
async def test_row_01_a_turned_photo_matches_the_upright_one_at_reduced_scale(shared_images, orientation):
    upright, turned = [
        await pixels_of((shared_images / f"formats/exif_landscape_{n}.jpg").read_bytes(), needed=(200, 150))
        for n in (1, orientation)
    ]
    assert upright.shape == (150, 225, 3)
    assert difference(upright, turned) < 2
