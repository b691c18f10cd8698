"""Pictures and videos in other colour encodings give the sRGB colours that they were made from."""

import io
import struct

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from intarsia_media.video_process.frames import Unreadable
from testbed.videos import number_on, numbered_video
from tests.media.samples import pixels_of, png_chunk, raw_png, save
from tests.media.test_image_decoding import SRGB, SWAPPED
from tests.media.test_video_files import opened, read, shown

COLOURS = np.array([(255, 0, 0), (60, 160, 90), (70, 90, 200), (128, 128, 128), (255, 255, 255)])
LIGHT = np.where(COLOURS > 10, ((COLOURS / 255 + 0.055) / 1.055) ** 2.4, 0)
# From linear sRGB, as BT.2087, SMPTE EG 432 and Adobe publish them.
TO_PRIMARIES = {
    1: np.eye(3),
    9: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    12: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
    "adobe": [[0.7152, 0.2848, 0], [0, 1, 0], [0, 0.0412, 0.9588]],
}
TAGS = {"PQ": (9, 16), "HLG": (9, 18), "P3": (12, 13), "BT.2020": (9, 13), "linear": (1, 8)}
each_encoding = pytest.mark.parametrize("tags", TAGS.values(), ids=TAGS)


def encoded(primaries, curve, light=LIGHT):
    """A band of each colour, 16 pixels wide, from 0 to 1. `curve` is a code point, or a gamma."""
    light = light @ np.transpose(TO_PRIMARIES[primaries])
    if curve == 16:
        power = (light * 203 / 10_000) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    elif curve == 18:
        light = light * 0.203
        scene = light * (light @ [0.2627, 0.6780, 0.0593])[:, None] ** (-1 / 6)
        upper = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    elif curve == 13:
        signal = np.maximum(1.055 * light ** (1 / 2.4) - 0.055, 0)
    else:
        signal = light ** (1 if curve == 8 else 1 / curve)
    return np.tile(signal.repeat(16, axis=0), (16, 1, 1))


def as_image(signal):
    return Image.fromarray(np.rint(signal * 255).astype(np.uint8))


def png_with(signal, *chunks):
    rows = [row.tobytes() for row in np.asarray(as_image(signal))]
    return raw_png(signal.shape[1], 16, 8, 2, rows, b"".join(png_chunk(*chunk) for chunk in chunks))


def assert_right(pixels):
    """One step of 8 bits moves a channel that is near black far, so red's others get more room."""
    errors = np.abs(np.asarray(pixels, int)[8, 8::16] - COLOURS)
    assert errors[COLOURS > 0].max() <= 8 and errors.max() <= 24, errors


@each_encoding
async def test_row_13_a_10_bit_heic_follows_its_tags(tags):
    import pillow_heif

    samples, file = np.rint(encoded(*tags) * 65535).astype("<u2"), io.BytesIO()
    options = {"color_primaries": tags[0], "transfer_characteristics": tags[1], "matrix_coefficients": 9}
    pillow_heif.from_bytes("RGB;16", (80, 16), samples.tobytes()).save(
        file, quality=-1, chroma=444, **options
    )
    assert_right(await pixels_of(file.getvalue()))


@each_encoding
async def test_an_avif_and_a_png_follow_their_tags(tags):
    data = save(as_image(encoded(*tags)), "AVIF", quality=100, subsampling="4:4:4")
    at = data.index(b"nclx") + 4
    assert_right(await pixels_of(data[:at] + struct.pack(">HH", *tags) + data[at + 4 :]))
    assert_right(await pixels_of(png_with(encoded(*tags), (b"cICP", bytes([*tags, 0, 1])))))
    narrow = (16 + 219 * encoded(*tags)) / 255
    assert_right(await pixels_of(png_with(narrow, (b"cICP", bytes([*tags, 0, 0])))))


async def test_highlights_stay_apart_and_darker_colours_stay_as_they_are():
    light = np.array([0.2159, 1, 2, 5])[:, None] * np.ones(3)
    pixels = await pixels_of(png_with(encoded(9, 16, light), (b"cICP", bytes([9, 16, 0, 1]))))
    grey, white, bright, brightest = pixels[8, 8::16, 0]
    assert abs(grey - 128) <= 2 and 230 < white < bright < brightest == 255


async def test_a_pngs_gamma_and_chromaticities_apply_unless_it_says_srgb():
    def chunks(gamma, *primaries):
        return (b"gAMA", struct.pack(">I", gamma)), (b"cHRM", struct.pack(">8I", 31270, 32900, *primaries))

    wide = chunks(100_000, 70800, 29200, 17000, 79700, 13100, 4600)
    assert_right(await pixels_of(png_with(encoded(9, 8), *wide)))
    usual, damaged = chunks(45455, 64000, 33000, 30000, 60000, 15000, 6000), chunks(0, *[0] * 6)
    for plain in (usual, damaged, [(b"sRGB", b"\0"), *wide]):
        assert ((await pixels_of(png_with(encoded(1, 13), *plain)))[8, 8::16] == COLOURS).all()


async def test_a_cameras_adobe_rgb_needs_no_profile_and_yields_to_one():
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.ColorSpace: 0xFFFF, ExifTags.IFD.Interop: {1: "R03"}}
    options = {"exif": exif.tobytes(), "quality": 100, "subsampling": 0}
    assert_right(await pixels_of(save(as_image(encoded("adobe", 2.2)), "JPEG", **options)))
    swapped = as_image(encoded(1, 13)[..., ::-1])
    assert_right(await pixels_of(save(swapped, "JPEG", icc_profile=SWAPPED, **options)))


async def test_a_profile_that_names_pq_is_read_by_that_name():
    at = SRGB.index(b"cprt")
    start = int.from_bytes(SRGB[at + 4 : at + 8])
    profile = bytearray(SRGB)
    profile[at : at + 4], profile[start : start + 12] = b"cicp", b"cicp\0\0\0\0" + bytes([9, 16, 0, 1])
    assert_right(await pixels_of(save(as_image(encoded(9, 16)), icc_profile=bytes(profile))))


def video(signal, tags=(1, 1), matrix=1, is_full=False, codec="libx264"):
    """Lossless and of 10 bits, with the planes worked out here."""
    red, green, blue = np.moveaxis(signal, -1, 0)
    if matrix == 8:
        luma, chroma, span = (
            (red + blue) / 4 + green / 2,
            [green / 2 - (red + blue) / 4, (red - blue) / 2],
            876,
        )
    else:
        kr, kb = {1: (0.2126, 0.0722), 6: (0.299, 0.114)}.get(matrix, (0.2627, 0.0593))
        luma = kr * red + (1 - kr - kb) * green + kb * blue
        chroma, span = [(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)], 896
    planes = [1023 * luma if is_full else 64 + 876 * luma]
    planes += [512 + (1023 if is_full else span) * each for each in chroma]
    frame = av.VideoFrame(80, 16, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.frombuffer(plane, "<u2").reshape(16, -1)
        rows[:, :80] = np.rint(values).clip(0, 1023)
    with av.open(file := io.BytesIO(), "w", "matroska") as output:
        stream = output.add_stream(codec, 30, {"qp": "0"}, width=80, height=16, pix_fmt="yuv444p10le")
        for each in (stream.codec_context, frame):
            each.color_primaries, each.color_trc = tags
            each.colorspace, each.color_range = matrix, 1 + is_full
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@each_encoding
def test_row_13_a_video_follows_its_tags(tags):
    assert_right(shown(opened(video(encoded(*tags), tags, matrix=9)), 0))


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", [1, 6, 8, 9], ids=["BT.709", "BT.601", "YCgCo", "BT.2020"])
def test_a_video_follows_its_matrix_and_range(matrix, is_full):
    reader = opened(video(encoded(1, 13), matrix=matrix, is_full=is_full))
    for _ in range(2):
        assert np.abs(np.asarray(shown(reader, 0))[8, 8::16] - COLOURS).max() <= 3


def test_a_matrix_that_cannot_be_converted_is_named():
    with pytest.raises(Unreadable, match="colour matrix, number 14"):
        shown(opened(video(encoded(1, 13), matrix=14)), 0)


async def test_a_transparent_video_has_a_background():
    pixels = np.zeros((32, 32, 4), np.uint8)
    pixels[:, :16, 3] = 255
    with av.open(file := io.BytesIO(), "w", "mov") as output:
        stream = output.add_stream("prores_ks", 30, width=32, height=32, pix_fmt="yuva444p10le")
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")), *stream.encode()])
    _, [frame] = await read(file.getvalue(), [0])
    assert [frame.getpixel((x, 8)) for x in (4, 28)] == [(0, 0, 0), (255, 255, 255)]


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_a_transparent_webm_has_a_background(codec):
    with av.open(file := io.BytesIO(), "w", "webm") as output:
        options = {"auto-alt-ref": "0", "g": "4", "deadline": "realtime"}
        stream = output.add_stream(codec, 30, options, width=64, height=32, pix_fmt="yuva420p")
        for number in range(12):  # a black bar that grows
            pixels = np.zeros((32, 64, 4), np.uint8)
            pixels[:, : 4 * number + 4, 3] = 255
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgba")))
        output.mux(stream.encode())
    reader = opened(file.getvalue())
    assert [(np.asarray(shown(reader, n))[8, :, 1] < 128).sum() for n in (0, 1, 9, 11)] == [4, 8, 40, 48]


def test_dolby_vision_needs_a_standard_picture():
    def dolby(curve):
        # With two frames x265 sets no delay for their decoding times, which the muxer may then refuse.
        data = numbered_video(
            4, codec="libx265", prepare=lambda s: setattr(s.codec_context, "color_trc", curve)
        )
        assert b"hev1" in data
        return opened(data.replace(b"hev1", b"dvhe"))

    assert number_on(shown(dolby(18), 1)) == 1
    with pytest.raises(Unreadable, match="Dolby Vision with no standard colours"):
        dolby(2)
