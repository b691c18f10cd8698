import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from intarsia.errors import ImageError
from tests.media.samples import (
    BLACK,
    BLUE,
    FORMATS,
    RED,
    WHITE,
    decode_all,
    difference,
    noise,
    pixels_of,
    png_chunk,
    quadrants,
    raw_png,
    save,
    stored_with_orientation,
)

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# sRGB with its red and blue primaries exchanged.
SWAPPED = SRGB.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("profile", [None, SRGB, b"damaged"], ids=["untagged", "srgb", "damaged profile"])
async def test_a_plain_file_gives_exactly_pillows_pixels(kind, profile):
    data = save(noise(67, 45), kind, icc_profile=profile)
    assert difference(await pixels_of(data), Image.open(io.BytesIO(data))) == 0


@pytest.mark.parametrize("kind", FORMATS)
async def test_row_08_every_listed_format_decodes(kind):
    assert difference(await pixels_of(save(quadrants(128, 96), kind)), quadrants(128, 96)) < 6


@pytest.mark.parametrize(
    ("data", "what"),
    [
        *((save(quadrants(), kind), "is not an image") for kind in ("PPM", "ICO", "EPS", "TGA", "PCX")),
        (b"<!DOCTYPE html><html>Sign in", "is a web page"),
        (b'<?xml version="1.0"?>\n<svg xmlns="">', "is an SVG"),
        (b'{"error": "expired"}', "is JSON"),
        (b"iVBORw0KGgoAAAANSUhEUg", "is base64"),
        (b"BMW is a make of car, not a bitmap", "is not an image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_row_08_another_format_is_refused_with_the_list(data, what):
    with pytest.raises(ImageError, match=f"{what}.*JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC and PDF"):
        await decode_all(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
async def test_row_01_all_eight_orientations_come_upright(kind):
    for orientation in range(1, 9):
        (picture,) = await decode_all(stored_with_orientation(quadrants(128, 64), orientation, kind))
        assert (picture.width, picture.height) == (128, 64), orientation
        assert difference(picture.image, quadrants(128, 64)) < 8, orientation


async def test_an_orientation_stored_behind_a_pngs_pixels_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    plain = save(quadrants().transpose(Image.Transpose.ROTATE_90))
    data = plain[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + plain[-12:]
    assert difference(await pixels_of(data), quadrants()) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0MM\0*\0\0\0\x08\0\x09"]
)
async def test_damaged_exif_does_not_spoil_the_picture(kind, exif):
    assert difference(await pixels_of(save(quadrants(), kind, exif=exif)), quadrants()) < 12


async def test_bulky_metadata_and_trailing_bytes_are_ignored():
    history = png_chunk(b"zTXt", b"history\0\0" + zlib.compress(b"x" * 3_000_000))
    assert (await pixels_of(raw_png(1, 1, 8, 2, [bytes(RED)], history)) == RED).all()
    photo = save(quadrants(), "JPEG", comment=b"%PDF-1.4")
    assert (
        difference(await pixels_of(photo + b"\0\0\0\x18ftypmp42 a motion photo"), await pixels_of(photo)) == 0
    )


@pytest.mark.parametrize("seed", range(8))
async def test_a_whole_jpeg_needs_no_end_marker(seed):
    photo = save(noise(48, 40, seed), "JPEG")
    assert difference(await pixels_of(photo[:-2]), await pixels_of(photo)) == 0


def word(colour, hidden, size=(120, 40)):
    mask = Image.new("1", size)
    ImageDraw.Draw(mask).text((4, 4), "Intarsia", 1, font_size=24)
    image = Image.new("RGBA", size, (*hidden, 0))
    image.paste((*colour, 255), mask=mask)
    return image, np.asarray(mask)


@pytest.mark.parametrize("hidden", [BLACK, WHITE, RED])
@pytest.mark.parametrize(("ink", "background"), [(BLACK, WHITE), (BLUE, WHITE), (WHITE, BLACK)])
async def test_row_02_transparency_shows_the_ink_and_never_the_hidden_colour(hidden, ink, background):
    image, mask = word(ink, hidden)
    for data in (save(image), save(image, "WEBP", lossless=True, exact=True), save(image, "TIFF")):
        assert difference(await pixels_of(data), np.where(mask[..., None], ink, background)) == 0


async def test_white_and_black_ink_together_both_stay_visible():
    both = np.vstack([word(WHITE, BLACK)[0], word(BLACK, BLACK)[0]])
    assert set(np.unique(await pixels_of(save(Image.fromarray(both))))) == {0, 128, 255}


async def test_a_dark_theme_charts_white_labels_stay_visible_beside_large_bars():
    chart, _ = word(WHITE, BLACK, (240, 160))
    chart.paste((60, 140, 220, 255), (20, 50, 200, 150))
    assert tuple((await pixels_of(save(chart)))[-1, -1]) == BLACK


async def test_a_white_plot_with_black_labels_on_a_clear_margin_stays_on_white():
    chart, _ = word(BLACK, BLACK, (240, 160))
    ImageDraw.Draw(chart).rectangle((20, 50, 200, 150), "white", "black")
    assert tuple((await pixels_of(save(chart)))[-1, -1]) == WHITE


async def test_partial_alpha_blends():
    assert tuple((await pixels_of(save(Image.new("RGBA", (4, 4), (255, 0, 0, 128)))))[0, 0]) == (
        255,
        127,
        127,
    )


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "palette", "kept"),
    [
        (8, 2, bytes([9, 8, 7, 9, 8, 6]), struct.pack(">3H", 9, 8, 7), b"", (9, 8, 6)),
        (16, 2, b"\x10\x01\x20\x02\x30\x03\x01\0\x02\0\x03\0", b"\x10\x01\x20\x02\x30\x03", b"", (1, 2, 3)),
        (8, 3, bytes([0, 1]), b"\0", bytes(RED + BLUE), BLUE),
        (2, 0, bytes([0b0110_0000]), b"\0\x01", b"", (170,) * 3),
        (4, 0, bytes([0x12]), b"\0\x01", b"", (34,) * 3),
        (8, 0, bytes([5, 6]), b"\0\x05", b"", (6,) * 3),
        (16, 0, b"\x40\x40\x40\x41", b"\x40\x40", b"", (64,) * 3),
    ],
)
async def test_row_03_a_trns_colour_is_transparent_at_every_depth(
    depth, colour_type, row, key, palette, kept
):
    extra = (png_chunk(b"PLTE", palette) if palette else b"") + png_chunk(b"tRNS", key)
    assert difference(await pixels_of(raw_png(2, 1, depth, colour_type, [row], extra)), [[WHITE, kept]]) == 0


async def test_a_bitmaps_unused_alpha_channel_does_not_blank_it():
    header = struct.pack("<IiiHHI20x4I", 108, 1, 1, 1, 32, 3, 0xFF0000, 0xFF00, 0xFF, 0xFF000000).ljust(
        108, b"\0"
    )
    assert (await pixels_of(b"BM" + struct.pack("<I4xI", 126, 122) + header + b"\0\0\xff\0") == RED).all()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("L", "JPEG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("1", "PNG"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("LAB", "TIFF"),
    ],
)
async def test_row_04_every_mode_becomes_rgb(mode, kind):
    clean = Image.new("RGB", (32, 32), WHITE)
    clean.paste(BLACK if mode in ("L", "LA", "1") else RED, (0, 0, 16, 32))
    assert difference(await pixels_of(save(clean.convert(mode), kind)), clean) < 3


RAMP = np.tile(np.arange(256), (16, 1))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ((RAMP * 257).astype("<u2"), "PNG"),
        ((RAMP * 257).astype("<u2"), "TIFF"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 16).astype("<u2"), "PNG"),
        ((RAMP * 1000 - 5000).astype("<i4"), "TIFF"),
        ((RAMP / 255).astype("<f4"), "TIFF"),
        (RAMP.astype("<f4"), "TIFF"),
    ],
    ids=["png", "little-endian", "big-endian", "12 of 16 bits", "signed", "float to 1", "float to 255"],
)
async def test_row_05_a_deep_ramp_survives(values, kind):
    assert (await pixels_of(save(Image.fromarray(values), kind)) == RAMP[..., None]).all()


async def test_a_dim_16_bit_picture_is_not_brightened():
    assert (
        await pixels_of(save(Image.fromarray((RAMP // 4 * 257).astype("<u2")))) == RAMP[..., None] // 4
    ).all()


@pytest.mark.parametrize("size", [(1, 1), (499, 1), (22, 3), (3, 3), (1, 499), (60, 20_000)])
async def test_row_06_thin_images_keep_their_layout(size):
    assert difference(await pixels_of(save(noise(*size), compress_level=0)), noise(*size)) == 0


@pytest.mark.parametrize("kind", FORMATS)
async def test_row_07_a_file_cut_short_is_refused(kind):
    data = save(noise(64, 64), kind)
    with pytest.raises(ImageError, match="damaged"):
        await decode_all(data[:-75])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"), ("AVIF", "RGB"), ("HEIF", "RGB")],
)
async def test_a_colour_profile_is_applied(kind, mode):
    data = save(Image.new("RGB", (64, 64), RED).convert(mode), kind, icc_profile=SWAPPED)
    assert difference(await pixels_of(data), Image.new("RGB", (64, 64), BLUE)) < 4


def profile_with_one_tag(classes, tag, body):
    header = struct.pack(">I", 144 + len(body)) + bytes(4) + b"\2\x10\0\0" + classes + SRGB[24:128]
    return header + struct.pack(">I4sII", 1, tag, 144, len(body)) + body


async def test_grey_and_cmyk_profiles_are_applied():
    linear = profile_with_one_tag(b"mntrGRAYXYZ ", b"kTRC", b"curv" + bytes(8))
    assert (await pixels_of(save(Image.new("L", (8, 8), 128), icc_profile=linear)) == 188).all()

    # A press on which black ink prints black, and any others L* = 50.
    matrix, curve = (np.eye(3) * 65536).astype(">i4").tobytes(), bytes(range(256))
    lab_values = bytes([128, 128, 128, 0, 128, 128]) * 8
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + matrix + curve * 4 + lab_values + curve * 3
    press = profile_with_one_tag(b"prtrCMYKLab ", b"A2B0", table)
    cyan = save(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=press)
    assert np.abs(await pixels_of(cyan) - 119).max() <= 2


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF", "MPO"])
async def test_an_animation_gives_its_first_frame(kind):
    first, second = Image.new("RGB", (32, 32), RED), Image.new("RGB", (32, 32), BLUE)
    assert difference(await pixels_of(save(first, kind, save_all=True, append_images=[second])), first) < 3


async def test_an_animated_pngs_stand_in_is_not_shown():
    stand_in, *frames = (Image.new("RGB", (32, 32), colour) for colour in (BLACK, RED, BLUE))
    data = save(stand_in, save_all=True, append_images=frames, default_image=True)
    assert (await pixels_of(data) == RED).all()


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("needed", "size"),
    [
        ((10, 5), (200, 100)),
        ((400, 20), (400, 200)),
        ((20, 201), (800, 400)),
        ((4000, 9), (1600, 800)),
        (None, (1600, 800)),
    ],
)
async def test_a_jpeg_is_decoded_at_the_smallest_scale_that_covers_the_need(orientation, needed, size):
    (picture,) = await decode_all(stored_with_orientation(quadrants(1600, 800), orientation), needed)
    assert (picture.width, picture.height) == (1600, 800)
    assert difference(picture.image, quadrants(*size)) < 3
