"""Ordinary inputs that have broken other servers, through HTTP on the shared tiny stack.

An awkward image must give the tokens and log probabilities of its clean equivalent.
`pytest tests/media -k row_07` runs one case at every level.
test_field_cases_cramped.py has the rest.
"""

import io
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw

from intarsia.store.codec import pack_embedding
from testbed.redis_server import wait_until
from testbed.stack import http_get
from tests.media.samples import (
    BLACK,
    BLUE,
    GREEN,
    RED,
    WHITE,
    colour_pdf,
    data_url,
    noise,
    png_chunk,
    quadrants,
    raw_png,
    save,
    solid,
    stored_with_orientation,
)

pytestmark = pytest.mark.slow


def opened(data):
    return Image.open(io.BytesIO(data))


def test_row_01_a_turned_photo_is_seen_upright(chat):
    # Flat 16-pixel blocks compress alike however they are turned.
    options = {"quality": 100, "subsampling": 0}
    upright = chat.ask(opened(save(quadrants(128, 64), "JPEG", **options)).convert("RGB"), detail="auto")
    for orientation in range(1, 9):
        photo = stored_with_orientation(quadrants(128, 64), orientation, **options)
        assert chat.ask(photo, detail="auto") == upright, orientation
    assert chat.ask(quadrants(128, 64).rotate(180), detail="auto") != upright


def test_row_02_colours_under_transparent_pixels_are_not_seen(chat):
    def logo(background):
        image = Image.new("RGBA", (64, 64), background)
        ImageDraw.Draw(image).rectangle((10, 20, 50, 30), "black")
        return image

    clean = chat.ask(logo(WHITE).convert("RGB"))
    assert [chat.ask(logo((*hidden, 0))) for hidden in (BLACK, RED)] == [clean, clean]
    assert chat.ask(logo(RED)) != clean


def test_row_03_a_trns_colour_is_transparent(chat):
    rgb = raw_png(2, 1, 8, 2, [bytes(GREEN + BLUE)], png_chunk(b"tRNS", struct.pack(">3H", *GREEN)))
    palette = raw_png(
        2, 1, 8, 3, [b"\0\1"], png_chunk(b"PLTE", bytes(GREEN + BLUE)) + png_chunk(b"tRNS", b"\0")
    )
    clean = chat.ask(raw_png(2, 1, 8, 2, [bytes(WHITE + BLUE)]))
    assert [chat.ask(rgb), chat.ask(palette)] == [clean, clean]


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "JPEG"), ("LA", "PNG"), ("P", "PNG"), ("1", "PNG"), ("CMYK", "JPEG")]
)
def test_row_04_every_mode_is_seen_as_rgb(chat, mode, kind):
    data = save(quadrants(224, 224).convert(mode), kind)
    assert chat.ask(data) == chat.ask(opened(data).convert("RGB"))


@pytest.mark.parametrize(("order", "kind"), [("<u2", "PNG"), (">u2", "TIFF")])
def test_row_05_a_16_bit_ramp_is_seen_as_the_8_bit_one(chat, order, kind):
    ramp = np.tile(np.arange(256), (16, 1))
    clean = chat.ask(Image.fromarray(ramp.astype(np.uint8)).convert("RGB"))
    assert chat.ask(save(Image.fromarray((ramp * 257).astype(order)), kind)) == clean


@pytest.mark.parametrize("size", [(1, 1), (499, 1), (22, 3), (3, 3), (3, 5000)], ids=str)
def test_row_06_a_thin_image_is_answered_with_its_channels_in_place(chat, size):
    thin = Image.new("RGB", size, (200, 90, 10))
    assert chat.ask(thin, detail="low") == chat.reference(thin.resize((64, 64)), detail="low")
    assert chat.ask(thin).prompt_tokens > chat.ask(thin, detail="low").prompt_tokens
    assert chat.ask(thin, detail="auto").tokens


def test_row_07_a_cut_off_jpeg_fails_alone(chat):
    url = data_url(save(noise(96, 96), "JPEG"), "image/jpeg")
    with ThreadPoolExecutor() as threads:
        beside = threads.submit(chat.ask, url)
        assert "image 2: the JPEG file is damaged or cut short" in chat.refusal(url, url[:-100])
    assert chat.ask(url) == beside.result()


@pytest.mark.parametrize("kind", ["WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF"])
def test_row_08_what_clients_send_is_accepted(chat, kind):
    import pillow_heif

    data = save(quadrants(64, 64), kind)
    clean = pillow_heif.open_heif(io.BytesIO(data)).to_pillow() if kind == "HEIF" else opened(data)
    assert chat.ask(data) == chat.ask(Image.fromarray(np.asarray(clean.convert("RGB"))))


def test_row_08_another_format_is_refused_with_the_list(chat):
    assert "JPEG, PNG, WebP, GIF" in chat.refusal(save(quadrants(), "PPM"))


def test_row_09_a_refusing_origin_is_quoted_without_the_urls_secrets(chat, origin, fp32_stack):
    origin.serve("/a.png", status=403)
    message = chat.refusal(f"http://me:hunter2@{origin.host}/a.png?signature=hunter2")
    assert "HTTP 403" in message and f"{origin.base}/a.png" in message
    assert origin.seen[0].headers["User-Agent"].startswith("Intarsia/")
    metrics = http_get(f"{fp32_stack.base_url}/metrics").decode()
    assert "hunter2" not in message + metrics + fp32_stack.logs()


def test_row_10_a_redirecting_link_is_followed(chat, origin):
    origin.serve("/b.png", solid(RED))
    assert chat.ask(origin.serve("/a", status=302, location="/b.png")) == chat.ask(solid(RED))


def test_row_11_the_bytes_decide_not_the_label(chat, origin):
    for label in ("application/octet-stream", "image/jpeg"):
        assert chat.ask(origin.serve("/object", solid(RED), content_type=label)) == chat.ask(solid(RED))
    assert "web page" in chat.refusal(
        origin.serve("/a.png", b"<html>Sign in</html>", content_type="image/png")
    )


def test_row_12_stalled_downloads_hold_up_nobody_else(chat, origin, fp32_stack):
    with ThreadPoolExecutor(15) as threads:
        try:
            stalled = [threads.submit(chat.ask, origin.stall(f"/{n}.png", solid(RED))) for n in range(15)]
            wait_until(lambda: len(origin.seen) >= fp32_stack.settings.max_host_fetches, what="the fetches")
            http_get(f"{fp32_stack.base_url}/healthz")
            assert chat.ask().tokens and chat.ask(noise(64, 64, seed=12)).tokens
            assert not any(request.done() for request in stalled)
        finally:
            origin.released.set()
    assert [request.result() for request in stalled] == [chat.ask(solid(RED))] * 15


def test_row_13_a_url_never_stands_for_its_content(chat, origin):
    red, blue = chat.ask(solid(RED)), chat.ask(solid(BLUE))
    assert red != blue
    assert chat.ask(origin.serve("/A.png", solid(RED), cache_control="max-age=3600")) == red
    assert chat.ask(origin.serve("/a.png", solid(BLUE), etag='"1"')) == blue
    assert chat.ask(origin.serve("/a.png", solid(RED), etag='"2"')) == red
    assert chat.ask(origin.serve("/a.png", status=304)) == red
    assert chat.ask(origin.serve("/A.png", status=500)) == red
    assert origin.statuses == [200, 200, 200, 304]


def test_row_14_the_prefix_cache_tells_images_apart(chat):
    images = [opened(solid(colour)) for colour in (RED, BLUE, RED)]
    expected = [chat.reference(image, before="Row 14.") for image in images]
    assert expected[0] != expected[1]
    in_turn = [chat.ask(image, before="Row 14.") for image in images]
    assert in_turn == expected
    assert in_turn[2].cached_tokens > in_turn[2].prompt_tokens / 2
    fresh = [chat.reference(image, before="At once.") for image in images]
    assert chat.ask_at_once(images * 2, before="At once.") == fresh * 2


def test_row_15_one_file_under_two_details_shares_a_store(chat):
    image = noise(150, 100, seed=15)
    for detail in ("low", "high", "low"):
        assert chat.ask(image, detail=detail) == chat.reference(image, detail=detail)


def test_row_15_a_stored_embedding_of_the_wrong_shape_is_encoded_again(chat, fp32_stack):
    image = noise(64, 64, seed=151)
    with fp32_stack.client() as client, fp32_stack.cache.client() as cache:
        ((piece,),) = client.embed([save(image)], detail="low")
        cache.set(piece.key, pack_embedding(piece.key, np.ones((3, piece.shape[1]), np.float32)))
    assert chat.ask(image, detail="low") == chat.reference(image, detail="low")


def test_row_16_an_embedding_deleted_between_look_up_and_prefill_is_encoded_again(chat, origin, fp32_stack):
    first, second = noise(64, 64, seed=16), noise(64, 64, seed=17)
    with fp32_stack.client() as client, fp32_stack.cache.client() as cache, ThreadPoolExecutor() as threads:
        ((piece,),) = client.embed([save(first)], detail="low")
        wait_until(lambda: cache.ttl(piece.key) > 0, what="the embedding")
        cache.persist(piece.key)  # the service's look-up will give it a lifetime again
        answer = threads.submit(chat.ask, first, origin.stall("/b.png", save(second)), detail="low")
        try:
            wait_until(lambda: cache.ttl(piece.key) > 0, what="the look-up")
            assert cache.delete(piece.key)
        finally:
            origin.released.set()
    assert answer.result() == chat.reference(first, second, detail="low")


@pytest.mark.parametrize(
    "size", [(161, 184), (184, 161), (63, 63), (64, 64), (65, 65), (64, 257), (255, 129), (256, 128)], ids=str
)
def test_row_18_token_counts_agree_with_the_encoder_at_every_edge(chat, size):
    image = noise(*size, seed=18)
    low, auto, high = (chat.ask(image, detail=detail) for detail in ("low", "auto", "high"))
    assert (low, high) == (chat.reference(image, detail="low"), chat.reference(image))
    assert low.prompt_tokens <= auto.prompt_tokens <= high.prompt_tokens


def test_row_20_images_of_different_sizes_share_a_request_and_a_batch(chat):
    images = [noise(*size, seed=20) for size in ((90, 90), (300, 70), (70, 300))]
    assert chat.ask_at_once(images) == [chat.reference(image) for image in images]
    images = [noise(*size, seed=21) for size in ((90, 90), (300, 70))]
    assert chat.ask(*images) == chat.reference(*images)


def test_a_pdf_is_seen_as_its_pages_whether_a_file_part_or_a_url(chat, origin):
    pdf = colour_pdf([RED, GREEN, BLUE])
    pages = [solid(colour, (144, 72)) for colour in (RED, GREEN, BLUE)]
    assert chat.ask(origin.serve("/scan", pdf)) == chat.ask(*pages)
    file = {"file_data": data_url(pdf, "application/pdf"), "filename": "scan.pdf", "pages": "3", "dpi": 72}
    assert chat.ask({"type": "file", "file": file}) == chat.ask(solid(BLUE, (72, 36)), detail="auto")


def test_a_local_file_is_not_an_image_url(chat, tmp_path):
    path = tmp_path / "a.png"
    path.write_bytes(solid(RED))
    assert all("http" in chat.refusal(url) for url in (path.as_uri(), str(path)))
