import io
import struct

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.pages import count_pages
from tests.media.samples import (
    BLUE,
    FORMATS,
    GREEN,
    RED,
    colour_pdf,
    colour_tiff,
    decode_all,
    difference,
    pixels_of,
    quadrants,
    save,
    summary,
)
from tests.media.test_image_decoding import SWAPPED

SIZE = (64, 32)
PREVIEW = {254: 1}


def tiff_of(*pictures):
    """Each is a colour, a size and tags."""
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for colour, size, tags in pictures:
            Image.new("RGB", size, colour).save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
async def test_row_25_a_tiff_has_pages_as_a_pdf_does(options):
    data = colour_tiff([RED, GREEN, BLUE], **options)
    assert summary(await decode_all(data)) == [(SIZE, RED), (SIZE, GREEN), (SIZE, BLUE)]
    assert summary(await decode_all(data, pages="3,1")) == [(SIZE, BLUE), (SIZE, RED)]
    assert summary(await decode_all(data, pdf_pages="2")) == [(SIZE, GREEN)]
    with pytest.raises(ImageError, match="its last is page 3"):
        await decode_all(data, pages="4")
    with pytest.raises(ImageError, match=r"3 pages .* limit is 2 \(--max-pdf-pages\)"):
        await decode_all(data, max_pdf_pages=2)


async def test_big_endian_pages():
    first, second = (Image.fromarray(np.full((4, 4), value, ">u2")) for value in (0, 65535))
    data = save(first, "TIFF", save_all=True, append_images=[second])
    assert data[:2] == b"MM"
    assert [colour for _, colour in summary(await decode_all(data))] == [(0, 0, 0), (255, 255, 255)]


async def test_each_page_has_its_own_size_orientation_and_profile():
    data = tiff_of((RED, SIZE, {34675: SWAPPED}), (RED, (10, 20), {274: 6}), (GREEN, (8, 9), {}))
    assert summary(await decode_all(data)) == [(SIZE, BLUE), ((20, 10), RED), ((8, 9), GREEN)]


@pytest.mark.parametrize("mark", [PREVIEW, {254: 3}, {254: 4}, {255: 2}], ids=str)
async def test_thumbnails_and_masks_are_not_pages(mark):
    small = (BLUE, (8, 4), mark)
    data = tiff_of(small, (RED, SIZE, {254: 2}), small, (GREEN, SIZE, {254: 2}))
    assert summary(await decode_all(data)) == [(SIZE, RED), (SIZE, GREEN)]


async def test_a_file_of_previews_alone_gives_them_all():
    data = tiff_of((BLUE, (8, 4), PREVIEW), (RED, SIZE, PREVIEW))
    assert summary(await decode_all(data)) == [((8, 4), BLUE), (SIZE, RED)]


def pointing_to(offset, tags):
    data = bytearray(tiff_of((RED, SIZE, tags)))
    struct.pack_into("<I", data, 10 + 12 * data[8], offset)
    return bytes(data)


@pytest.mark.parametrize("offset", [1000, 1001, 1002, 0x20202020, 0xFFFFFFFF])
async def test_a_stray_pointer_after_the_only_page_is_ignored(offset):
    assert summary(await decode_all(pointing_to(offset, {}))) == [(SIZE, RED)]
    with pytest.raises(ImageError, match="page 2: "):
        await decode_all(pointing_to(offset, {297: (0, 2)}))


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}], ids=str)
def test_no_cut_or_blanked_end_makes_two_pages_look_like_one(options):
    data = colour_tiff([RED, GREEN], **options)
    first_page = len(colour_tiff([RED], **options))
    for length in range(first_page, len(data), 7):
        for damaged in (data[:length], data[:length].ljust(len(data), b"\0")):
            assert count_pages(damaged, Settings()) == 2


async def test_pages_that_are_cut_off_are_not_lost_in_silence():
    data = colour_tiff([RED, GREEN])[: len(colour_tiff([RED]))]
    with pytest.raises(ImageError, match=r"page 2: .*damaged"):
        await decode_all(data)
    assert summary(await decode_all(data, pages="1")) == [(SIZE, RED)]


async def test_a_chain_of_directories_may_loop_but_not_go_on_for_ever():
    data = bytearray(colour_tiff([RED]))
    struct.pack_into("<I", data, 10 + 12 * data[8], 8)
    assert summary(await decode_all(bytes(data))) == [(SIZE, RED)]
    endless = b"II*\0\x08\0\0\0" + b"".join(struct.pack("<HI", 0, 14 + 6 * n) for n in range(60_000))
    with pytest.raises(ImageError, match="over 500,000 tags"):
        await decode_all(endless)


def test_counting_pages():
    files = [colour_pdf([RED]), colour_tiff([RED, BLUE]), colour_tiff([RED]), save(quadrants()), b"text"]
    assert [count_pages(data, Settings()) for data in files] == [1, 2, 0, 0, 0]


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_single_picture_is_page_1_and_has_no_other(kind):
    data = save(quadrants(), kind)
    for options in ({"pages": "1"}, {"pages": "1-3"}, {"pdf_pages": "2"}):
        assert len(await decode_all(data, **options)) == 1
    for pages, cause in (("2", "its last is page 1"), ("first", "not ranges")):
        with pytest.raises(ImageError, match=cause):
            await decode_all(data, pages=pages)


@pytest.mark.parametrize(
    "data",
    [
        tiff_of((BLUE, (160, 120), {**PREVIEW, 50706: b"\1\4\0\0"})),
        tiff_of((BLUE, (160, 120), {**PREVIEW, 330: 4096})),
        colour_tiff([RED]).replace(
            struct.pack("<HHII", 262, 3, 1, 2), struct.pack("<HHII", 262, 3, 1, 32803)
        ),
        b"II*\0\x10\0\0\0CR\2\0" + bytes(64),
        b"\0\0\0\x18ftypcrx \0\0\0\1crx isom",
        b"FUJIFILMCCD-RAW 0201",
        b"IIRO\x08\0\0\0",
    ],
    ids=["dng", "nef", "pef", "cr2", "cr3", "raf", "orf"],
)
async def test_row_27_a_camera_raw_is_refused_by_name(data):
    with pytest.raises(ImageError, match=r"camera RAW.*export it as JPEG"):
        await decode_all(data)


@pytest.mark.parametrize(
    ("dpi", "orientation", "size"),
    [((200, 100), 1, (64, 64)), ((100, 200), 1, (128, 32)), ((200, 100), 6, (64, 64)), ((72, 1), 1, SIZE)],
)
async def test_oblong_pixels_are_made_square(dpi, orientation, size):
    (picture,) = await decode_all(save(quadrants(*SIZE), "TIFF", dpi=dpi, tiffinfo={274: orientation}))
    upright = quadrants(*size).rotate(-90 if orientation == 6 else 0)
    assert (picture.width, picture.height) == size
    assert difference(picture.image, upright) < 3


async def test_a_standard_fax_has_the_proportions_of_its_paper():
    fax = save(Image.new("1", (1728, 1078), 1), "TIFF", compression="group4", dpi=(204, 98))
    assert (await pixels_of(fax)).shape == (2244, 1728, 3)
