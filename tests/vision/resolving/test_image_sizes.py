"""What the options, the server's limit and an image's shape make of it."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from intarsia.errors import ImageError, InvalidRequest, PromptTooLong
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, ImageSource
from intarsia_vision.resolving.planning import Planner
from testbed.tiny_models import FAMILIES
from testbed.vision import data_url, file_of, picture, tiny_family
from tests.media.samples import BLUE, RED, colour_pdf, colour_tiff
from tests.runtime.models.helpers import open_model
from tests.runtime.models.test_image_plans import DYNAMIC, with_processor

PHOTO = (4032, 3024)


def tokens(family, size, limit=None, **options):
    plan = Planner(family, Settings(max_image_tokens=limit)).plan(*size, ImageSource(**options))
    return sum(piece.rows for piece in plan.pieces)


def source(data, **options):
    return ImageSource(url=data_url(data), **options)


@pytest.fixture(params=DYNAMIC)
def qwen(request, tmp_path):
    """With the published processors' limit."""
    cell = tiny_family(request.param).pixels_per_token
    return open_model(with_processor(request.param, tmp_path / "model", max_pixels=16384 * cell))


def test_a_phone_photo_is_about_1280_tokens_at_auto_and_whole_at_high(qwen):
    assert 1200 < tokens(qwen, PHOTO) <= 1280
    assert tokens(qwen, PHOTO, detail=DETAIL_HIGH) == pytest.approx(
        math.prod(PHOTO) / qwen.pixels_per_token, 0.01
    )
    assert tokens(qwen, (1024, 768)) == tokens(qwen, (1024, 768), detail=DETAIL_HIGH)


def test_a_request_may_ask_for_more_than_auto_gives(qwen):
    assert 3800 < tokens(qwen, PHOTO, max_pixels=4000 * qwen.pixels_per_token) <= 4000
    assert 3000 <= tokens(qwen, PHOTO, min_pixels=3000 * qwen.pixels_per_token) <= 6000


def test_the_servers_limit_caps_every_request_and_raises_none(qwen):
    for options in ({}, {"detail": DETAIL_HIGH}, {"max_pixels": 2**31}, {"min_pixels": 2**31}):
        assert 450 < tokens(qwen, PHOTO, 500, **options) <= 500
    assert tokens(qwen, PHOTO, 4000) == tokens(qwen, PHOTO)
    assert tokens(tiny_family("idefics3"), PHOTO, 80, detail=DETAIL_HIGH) == 80  # four tiles and an overview


@pytest.mark.slow
@pytest.mark.parametrize("size", [(30, 20), (161, 184), (13, 900), (700, 700)])
def test_row_34_pixel_limits_give_the_reference_processors_grid(size):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    limits = {"min_pixels": 100 * 28**2, "max_pixels": 400 * 28**2}
    height, width = smart_resize(size[1], size[0], 28, **limits)
    plan = Planner(tiny_family("qwen2_vl"), Settings()).plan(*size, ImageSource(**limits))
    assert plan.grid == (height // 28, width // 28)


async def test_min_pixels_gives_more_tiles_and_is_part_of_a_files_key(vision):
    data = file_of(picture(1))
    images = await vision.embed(source(data), source(data, min_pixels=128 * 128))
    assert [len(image.pieces) for image in images] == [1, 5]
    with pytest.raises(InvalidRequest, match="min_pixels is above"):
        await vision.embed(source(data, min_pixels=9, max_pixels=8))


async def test_services_with_different_limits_do_not_share_a_layout(start_service):
    whole, capped = await start_service(), await start_service(max_image_tokens=16)
    photo = source(file_of(picture(1, (256, 256)), "JPEG"), detail=DETAIL_HIGH)
    assert [len((await service.resolve(photo))[1]) for service in (whole, capped)] == [17, 1]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(300, 3000), st.integers(4097, 40_000), st.booleans())
def test_slices_are_equal_and_overlap_from_end_to_end(name, short, long, is_wide):
    planner = Planner(tiny_family(name), Settings(max_tiles=10_000))
    size = (long, short) if is_wide else (short, long)
    boxes = planner.slices(*size, ImageSource())
    spans = [(box.left, box.right) if is_wide else (box.top, box.bottom) for box in boxes]
    assert (len(boxes) > 1) == (long > 4 * short)
    assert (spans[0][0], spans[-1][1]) == (0, long)
    assert len({end - start for start, end in spans}) == 1
    assert all(before[0] < after[0] < before[1] for before, after in itertools.pairwise(spans))
    for options in ({"detail": DETAIL_LOW}, {"detail": DETAIL_HIGH}, {"max_pixels": 1000}):
        assert len(planner.slices(*size, ImageSource(**options))) == 1


def banded(size):
    """Red in its first twentieth and blue in its last."""
    image = Image.new("RGB", sorted(size), "white")
    image.paste(RED, (0, 0, image.width, image.height // 20))
    image.paste(BLUE, (0, image.height * 19 // 20, *image.size))
    return image.transpose(Image.Transpose.TRANSPOSE) if size[0] > size[1] else image


@pytest.mark.parametrize(
    ("size", "kind"), [((1000, 5000), "PNG"), ((5000, 1000), "JPEG"), ((1000, 5000), "PDF")]
)
async def test_row_28_both_ends_of_a_very_long_image_reach_a_tower_that_takes_the_middle(
    start_service, size, kind
):
    vision = await start_service(family="llava", max_images=1)
    data = file_of(banded(size), kind, resolution=144)
    for _ in range(2):  # decoded, then recalled
        layout, _ = await vision.resolve(source(data))
        assert [image.span for image in layout.images] == [0] * 6
    first, last = (np.reshape(vision.passes[index], (-1, 3)) for index in (0, -1))
    assert np.abs(first[0].astype(int) - RED).max() < 16 and np.abs(last[-1].astype(int) - BLUE).max() < 16
    (image,) = await vision.embed(data)
    assert [piece.key for piece in image.pieces] == [each.pieces[0].key for each in layout.images]


async def test_row_28_past_a_limit_the_error_gives_the_size(start_service):
    vision, long = await start_service(family="llava", max_tiles=10), source(file_of(banded((1000, 5000))))
    with pytest.raises(PromptTooLong, match="image 1 has 1000x5000 pixels"):
        await vision.resolve(long, max_prompt_tokens=100)
    with pytest.raises(ImageError, match=r"12 tiles.*image 1 has 1000x5000 pixels"):
        await vision.resolve(long, long)
    with pytest.raises(ImageError, match=r"--max-tiles.*500x12000 pixels"):
        await vision.resolve(source(file_of(banded((500, 12_000)))))
    assert not vision.passes


@pytest.mark.parametrize(
    ("family", "data", "ignored"),
    [
        ("idefics3", colour_pdf([RED]), []),
        ("idefics3", colour_tiff([RED, BLUE]), ["dpi"]),
        ("llava", file_of(picture(1), "JPEG"), ["dpi", "max_pixels", "min_pixels"]),
    ],
    ids=["pdf", "tiff", "one size"],
)
async def test_an_option_that_cannot_apply_is_named(start_service, family, data, ignored):
    vision = await start_service(family=family)
    for _ in range(2):  # decoded, then recalled
        options = {"detail": DETAIL_AUTO, "pages": "1", "dpi": 72, "min_pixels": 4, "max_pixels": 10**6}
        assert (await vision.resolve(source(data, **options)))[0].ignored_fields == ignored
    assert (await vision.resolve(source(data)))[0].ignored_fields == []


async def test_a_new_version_of_the_tower_shares_no_embedding_with_the_old(start_service, monkeypatch):
    data = file_of(picture(1))
    (old,) = await (await start_service()).embed(data)
    monkeypatch.setattr(
        type(tiny_family("idefics3")), "tower_version", tiny_family("idefics3").tower_version + 1
    )
    (new,) = await (await start_service()).embed(data)
    assert new.pieces[0].key != old.pieces[0].key and not new.pieces[0].cached
