import asyncio
import struct
import threading
from contextlib import aclosing

import pytest
from PIL import Image, ImageFile

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, ImageSource
from intarsia_media.budget import MemoryBudget
from intarsia_media.decoder import ImageDecoder
from intarsia_media.raster import Raster
from tests.media.samples import FORMATS, RED, colour_pdf, decode_all, quadrants, raw_png, save, solid


def declaring(kind, width, height):
    """A tiny file whose header says otherwise."""
    if kind == "PNG":
        return raw_png(width, height, 8, 2, [bytes(3)])
    data = save(quadrants(77, 55), kind)
    layout = {"JPEG": ">HH", "GIF": "<HH", "BMP": "<ii", "AVIF": ">II"}[kind]
    order = -1 if kind == "JPEG" else 1
    return data.replace(
        struct.pack(layout, *(77, 55)[::order]), struct.pack(layout, *(width, height)[::order]), 1
    )


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "BMP", "AVIF"])
async def test_a_billion_declared_pixels_are_refused_from_the_header(kind, monkeypatch):
    data = declaring(kind, 40_000, 25_000)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("the pixels were read"))
    with pytest.raises(ImageError, match=r"1,000,000,000 pixels.* 250,000,000 \(--max-image-pixels\)"):
        await decode_all(data)


async def test_a_tiff_tile_counts_against_the_pixel_limit():
    data = save(quadrants(), "TIFF", tiffinfo={60_330: 32_000, 60_331: 32_000})
    for written, tag in ((60_330, 322), (60_331, 323)):  # Pillow would drop TileWidth and TileLength
        data = data.replace(struct.pack("<H", written), struct.pack("<H", tag), 1)
    with pytest.raises(ImageError, match="a tile of the TIFF has 1,024,000,000 pixels"):
        await decode_all(data)


def test_a_200_megapixel_phone_photo_is_within_the_default_limits():
    ImageDecoder(Settings())
    raster = Raster(declaring("JPEG", 16_320, 12_240), Settings())
    raster.reduce_to((2048, 1536))
    assert raster.size == (16_320, 12_240)
    assert raster.peak_bytes < 128 * 2**20


@pytest.mark.parametrize("kind", FORMATS)
async def test_the_pixel_limit_is_exact(kind):
    data = save(quadrants(64, 64), kind)
    assert len(await decode_all(data, max_image_pixels=4096)) == 1
    with pytest.raises(ImageError, match="64x64 = 4,096 pixels, and the limit is 4,095"):
        await decode_all(data, max_image_pixels=4095)


@pytest.mark.parametrize("detail", [DETAIL_AUTO, DETAIL_HIGH])
async def test_the_pixel_limit_applies_to_the_size_that_is_decoded(detail, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    options = {"needed": (200, 100), "detail": detail, "max_image_pixels": 30_000}
    for data in (save(quadrants(1600, 800), "JPEG"), colour_pdf([RED], (14_400, 7200))):
        (picture,) = await decode_all(data, **options)
        assert (picture.image.size, picture.width >= 1600) == ((200, 100), True)
    # The first is held whole while it is decoded, and the second is too short for what it declares.
    for data in (save(quadrants(1600, 800), "JPEG", progressive=True), declaring("JPEG", 1600, 800)):
        with pytest.raises(ImageError, match="1600x800"):
            await decode_all(data, **options)


async def test_high_detail_decodes_every_pixel_that_the_limit_allows():
    for data in (save(quadrants(1600, 800), "JPEG"), colour_pdf([RED], (800, 400))):
        (picture,) = await decode_all(data, needed=(200, 100), detail=DETAIL_HIGH)
        assert picture.image.size == (1600, 800)


async def test_bytes_and_scans_are_limited():
    with pytest.raises(ImageError, match="--max-image-mb"):
        await decode_all(save(quadrants(), "BMP"), max_image_mb=0.001)
    progressive = save(quadrants(), "JPEG", progressive=True)
    assert len(await decode_all(progressive, max_jpeg_scans=10)) == 1
    with pytest.raises(ImageError, match=r"10 scans, and the limit is 9 \(--max-jpeg-scans\)"):
        await decode_all(progressive, max_jpeg_scans=9)


def pictures(decoder, data):
    return aclosing(decoder.decode(data, ImageSource(), lambda *_: None))


@pytest.mark.parametrize(("side", "at_once"), [(240, 2), (1000, 1)])
async def test_the_budget_bounds_the_pictures_held_across_requests(side, at_once):
    decoder, data = ImageDecoder(Settings(decode_memory_mb=1)), solid(RED, (side, side))
    held, peak, full = set(), 0, asyncio.Event()

    async def request(number):
        nonlocal peak
        async with pictures(decoder, data) as stream:
            async for _ in stream:
                held.add(number)
                peak = max(peak, len(held))
                if peak == at_once:
                    full.set()
                await full.wait()
                await asyncio.sleep(0.02)
                held.remove(number)

    await asyncio.wait_for(asyncio.gather(*map(request, range(6))), 60)
    assert (peak, decoder.budget.used) == (at_once, 0)


async def test_a_failed_decode_returns_its_memory():
    decoder = ImageDecoder(Settings())
    with pytest.raises(ImageError):
        async with pictures(decoder, save(quadrants(), "BMP")[:-500]) as stream:
            await anext(stream)
    assert decoder.budget.used == 0


async def test_row_12_decoding_is_off_the_loop_and_a_cancelled_one_stays_counted(monkeypatch):
    entered, leave = threading.Event(), threading.Event()
    monkeypatch.setattr(
        Raster, "decode", lambda _: (entered.set(), leave.wait(60), Image.new("RGB", (1, 1)))[2]
    )
    decoder = ImageDecoder(Settings())
    async with pictures(decoder, solid(RED)) as stream:
        task = asyncio.ensure_future(anext(stream))
        assert await asyncio.to_thread(entered.wait, 60)
        task.cancel()
        await asyncio.sleep(0.02)
        assert decoder.budget.used > 0
        leave.set()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert decoder.budget.used == 0


async def test_waiters_are_served_in_order_and_a_cancelled_one_frees_the_line():
    budget, served = MemoryBudget(10), []

    async def take(amount):
        async with budget.hold(amount):
            served.append(amount)

    async with budget.hold(6):
        large, small = asyncio.create_task(take(9)), asyncio.create_task(take(1))
        await asyncio.sleep(0)
        assert served == []
        large.cancel()
        await asyncio.wait_for(small, 30)
        granted_then_cancelled = asyncio.create_task(take(8))
        await asyncio.sleep(0)
    granted_then_cancelled.cancel()
    await asyncio.gather(granted_then_cancelled, return_exceptions=True)
    assert (served, budget.used) == ([1], 0)
