"""The field cases that need a stack of their own: tiny prefill chunks, a tiny store, low limits."""

import json
import shutil
import urllib.error

import numpy as np
import pytest

from intarsia import Client
from testbed.redis_server import wait_until
from testbed.stack import Stack, http_get
from tests.media.samples import RED, colour_pdf, noise, save, solid

pytestmark = pytest.mark.slow

ROWS_PER_TILE = 16


@pytest.fixture(scope="module")
def stack():
    limits = {"max_images": 3, "max_tiles": 40, "max_image_mb": 0.5, "max_request_mb": 0.75}
    # With no cache of its own, the store keeps to `cache_mb` in the queue's Redis.
    store = {"cache_url": None, "cache_mb": 0.02}
    with Stack(
        gateways=1, precision="fp32", max_step_tokens=7, allow_host=("localhost",), **store, **limits
    ) as started:
        yield started


@pytest.fixture(scope="module")
def chat(stack):
    from tests.media.chat import Chat  # loads Transformers, which collecting tests should not

    asker = Chat(stack)
    with asker.client:
        yield asker


def test_row_16_more_images_at_once_than_the_store_holds(chat, stack):
    images = [noise(128, 40, seed) for seed in (1, 2, 3, 1)]
    assert chat.ask_at_once(images) == [chat.reference(image) for image in images]
    with stack.queue.client() as redis:
        assert 1 <= len(redis.keys("*embedding:*")) <= 4  # of 27


@pytest.mark.parametrize("length", range(1, 8))
def test_row_19_a_chunk_may_end_anywhere_inside_an_image(chat, length):
    image, before = noise(64, 64, seed=19), "~" * length
    assert chat.ask(image, before=before, detail="low") == chat.reference(image, before=before, detail="low")


def test_row_19_a_prefix_hit_may_end_inside_an_image(chat):
    shared, ends_inside = noise(64, 64, seed=190), []
    for length in range(4, 36, 8):
        options = {"before": "^" * length, "detail": "low"}
        chat.ask(shared, noise(64, 64, seed=191), **options)
        answer = chat.ask(shared, noise(64, 64, seed=192), **options)
        assert answer == chat.reference(shared, noise(64, 64, seed=192), **options)
        start = chat.first_image_position(shared, **options)
        ends_inside.append(start < answer.cached_tokens < start + ROWS_PER_TILE)
    assert any(ends_inside)


def test_a_host_that_is_not_allowed_sees_no_connection(chat, origin):
    assert "--allow-host 127.0.0.1" in chat.refusal(origin.serve("/a.png", solid(RED)))
    assert origin.connections == 0


def test_each_limit_on_a_request_names_its_flag_inline_and_fetched(chat, origin):
    def fetched(name, data):
        return origin.serve(f"/{name}", data).replace("127.0.0.1", "localhost")

    large, larger = [save(noise(370, 370, seed)) for seed in (1, 2)], save(noise(450, 450))
    assert "--max-image-mb" in chat.refusal(larger)
    assert "--max-image-mb" in chat.refusal(fetched("larger", larger))
    assert "--max-request-mb" in chat.refusal(*large)
    assert "--max-request-mb" in chat.refusal(*map(fetched, "ab", large))
    assert "--max-images" in chat.refusal(*[solid(RED)] * 4)
    assert "--max-images" in chat.refusal(colour_pdf([RED] * 4))
    assert "51 tiles, and the limit is 40 (--max-tiles)" in chat.refusal(*[solid(RED)] * 3)


def test_row_15_models_that_preprocess_differently_share_a_store(stack, tmp_path):
    other = shutil.copytree(stack.model, tmp_path / "other")
    config = other / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_mean": [0.1] * 3}))
    encoders = [stack.encoders[0], stack.add("vision", model=str(other), encoder="torch")]
    try:
        pieces = []
        for encoder in encoders:
            with Client(vision_target=encoder.address) as client:
                pieces += client.embed([solid(RED)], detail="low", tensors=True)[0]
    finally:
        stack.encoders.pop().kill()
    assert pieces[0].key != pieces[1].key and not pieces[1].cached
    assert np.abs(pieces[0].tensor - pieces[1].tensor).max() > 0.01


def test_row_07_a_dead_encoder_shows_in_the_health_check(stack):
    def is_ready():
        try:
            return bool(http_get(f"{stack.base_url}/readyz"))
        except urllib.error.HTTPError as error:
            assert error.code == 503
            return False

    assert is_ready()
    stack.encoders[0].kill()
    wait_until(lambda: not is_ready(), what="/readyz to fail")
    stack.encoders[0].restart()
    wait_until(is_ready, what="/readyz to recover")
