"""Seeded damage gives a result or a typed error. Anything else, or a hang, fails the test."""

import random
from collections import Counter

import pytest

from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs.data_url import parse_data_url
from intarsia.settings import Settings
from intarsia.spans import encode_span, find_spans
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.fetching.urls import parse_target, redact
from tests.media.samples import BLUE, RED, colour_pdf, data_url, noise, save, stored_with_orientation

pytestmark = pytest.mark.timeout(120)

START = 1000
PICTURE = noise(24, 16)
FILES = {
    "jpeg": lambda: stored_with_orientation(PICTURE, 6),
    "progressive jpeg": lambda: save(PICTURE, "JPEG", progressive=True),
    "mpo": lambda: save(PICTURE, "MPO", save_all=True, append_images=[PICTURE]),
    "png": lambda: stored_with_orientation(PICTURE.convert("RGBA"), 8, "PNG"),
    "palette png": lambda: save(PICTURE.quantize(8), transparency=1),
    "webp": lambda: stored_with_orientation(PICTURE, 3, "WEBP"),
    "gif": lambda: save(PICTURE.quantize(8), "GIF", transparency=1, disposal=2),
    "bmp": lambda: save(PICTURE.quantize(8), "BMP"),
    "tiff": lambda: save(PICTURE.convert("L").convert("I;16"), "TIFF"),
    "lzw tiff": lambda: save(PICTURE, "TIFF", compression="tiff_lzw"),
    "fax tiff": lambda: save(PICTURE.convert("1"), "TIFF", compression="group4"),
    "paged tiff": lambda: save(PICTURE, "TIFF", save_all=True, append_images=[PICTURE], dpi=(204, 98)),
    "avif": lambda: save(PICTURE, "AVIF"),
    "heic": lambda: save(PICTURE, "HEIF"),
    "pdf": lambda: colour_pdf([RED, BLUE]),
}


def damage(items, alphabet, rng):
    items = list(items)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(min(len(items), rng.choice([64, 256, len(items)])) + 1)  # headers matter most
        match rng.randrange(6):
            case 0:
                del items[at : at + rng.choice([1, 4, len(items)])]
            case 1:
                items[at:at] = rng.choices(alphabet, k=rng.randint(1, 4))
            case 2:
                items[at:at] = items[rng.randrange(at + 1) : at]
            case _:
                items[at : at + 1] = [rng.choice(alphabet)]
    return items


@pytest.mark.parametrize("kind", FILES)
async def test_damaged_files(kind, capfd):
    rng, data, outcomes = random.Random(kind), FILES[kind](), Counter()
    decoder = ImageDecoder(Settings(max_image_pixels=1_000_000))
    alphabet = [*range(256), *[0, 1, 127, 128, 255] * 30]
    for _ in range(10 if kind == "pdf" else 150):
        try:
            async for picture in decoder.decode(
                bytes(damage(data, alphabet, rng)), ImageSource(), lambda *_: None
            ):
                assert (picture.image.mode, picture.image.size) == ("RGB", (picture.width, picture.height))
                assert 0 < picture.width * picture.height <= 1_000_000
                outcomes["decoded"] += 1
        except ImageError as error:
            assert error.message.isprintable()
            outcomes["refused"] += 1
    assert outcomes["decoded"] and outcomes["refused"]
    assert decoder.budget.used == 0
    assert not capfd.readouterr().err


def test_damaged_data_urls():
    rng, outcomes = random.Random(0), Counter()
    for _ in range(5000):
        file = rng.randbytes(rng.randint(1, 40))
        assert parse_data_url(data_url(file), 40) == file
        try:
            url = "".join(damage(data_url(file), "Aa0+/-_=%,;:' \n\0é\ud800", rng))
            assert 0 < len(parse_data_url(url, 40)) <= 40
            outcomes["parsed"] += 1
        except ImageError:
            outcomes["refused"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 500


def test_damaged_http_urls():
    """They are only parsed, never fetched."""
    rng, outcomes = random.Random(0), Counter()
    urls = [
        "https://me:pw@bücher.example:8443/a b/%41?q=1#f",
        "http://[2001:db8::1]:80/",
        "http://192.0.2.1/a",
    ]
    for _ in range(5000):
        url = "".join(damage(rng.choice(urls), "a0x.:/\\@[]%?#- \n\0é。²\u200b\ud800\udc80", rng))
        assert redact(url).isprintable()
        try:
            target = parse_target(url)
        except ImageError:
            outcomes["refused"] += 1
            continue
        assert target.url.isascii() and target.url.isprintable() and " " not in target.url
        assert parse_target(target.url).origin == target.origin  # what was judged is what is requested
        outcomes["parsed"] += 1
    assert min(outcomes["parsed"], outcomes["refused"]) > 500


def test_damaged_token_streams():
    rng, outcomes = random.Random(0), Counter()
    alphabet = [START, START + 1, START + 2, START + 3, -1, 0, 65, 128, 195, 255, 256, 2**31 - 1, 2**70]
    for _ in range(5000):
        urls = ["".join(rng.choices("a/é猫🙂", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 3))]
        stream = [token for url in urls for token in (7, 500, *encode_span(url, START, rng.randrange(12)))]
        assert [span.url for span in find_spans(stream, START)] == urls
        stream = damage(stream, alphabet, rng)
        try:
            spans = find_spans(stream, START)
        except InvalidRequest:
            outcomes["refused"] += 1
            continue
        outcomes["parsed"] += 1
        assert len(spans) == stream.count(START) == stream.count(START + 1)
        for span in spans:
            assert stream[span.begin : span.end] == encode_span(span.url, START, span.end - span.begin - 2)
    assert min(outcomes["parsed"], outcomes["refused"]) > 500
