"""Qwen-VL's own token streams, its long-context arithmetic, given embeddings and the Ksana plugin."""

import asyncio
import importlib.util
import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from intarsia.errors import ConfigError, ImageError, InvalidRequest, Unavailable
from intarsia.spans import encode_span
from intarsia_stack.processes import free_port
from testbed.stack import Stack
from testbed.tiny_models import tiny_checkpoint
from testbed.vision import one_tile, running_service
from tests.runtime.models.helpers import (
    agree,
    answer_of,
    assert_agree,
    picture,
    png,
    submit,
    tiny_family,
    turn,
)
from tests.support import oracle
from tests.support.oracle_qwen_vl import QwenVLOracle

pytestmark = pytest.mark.slow

MAX_TOKENS = 8
IMAGES = [picture(120, 90, seed) for seed in range(9)]
CHAT = [turn(IMAGES[0], IMAGES[1], "What is this?")]


@pytest.fixture(scope="module")
def stack():
    with Stack(tiny_checkpoint("qwen_vl"), precision="fp32") as stack:
        yield stack


@pytest.fixture(scope="module")
def client(stack):
    with stack.client() as client:
        yield client


@pytest.fixture(scope="module")
def reference():
    return oracle.load(tiny_checkpoint("qwen_vl"))


@pytest.fixture(scope="module")
def start():
    return tiny_family("qwen_vl").span_start_id


def run(client, token_ids, **options):
    job = client.submit(token_ids=token_ids, max_tokens=MAX_TOKENS, logprobs=0, **options)
    return client.wait(job, timeout=300)


def padded(url, length):
    return url + "?" + "x" * (length - len(url) - 1)


@pytest.mark.parametrize("url_bytes", [40, 254, 256])
def test_a_stream_of_the_original_tokenizer_works_as_it_is(client, reference, pictures_url, url_bytes):
    urls = [padded(f"{pictures_url}/{seed}", url_bytes) for seed in (0, 1)]
    expected = reference.generate(CHAT, MAX_TOKENS)
    assert_agree(answer_of(run(client, reference.prompt_ids(CHAT, urls=urls))), expected)
    assert not agree(answer_of(run(client, reference.prompt_ids(CHAT, urls=urls[::-1]))), expected)


def test_a_span_without_pads_grows_to_its_256_slots(client, reference, pictures_url, start):
    token_ids = reference.prompt_ids(CHAT, urls=[f"{pictures_url}/0", f"{pictures_url}/1"])
    result = run(client, [token_id for token_id in token_ids if token_id != start + 2])
    assert_agree(answer_of(result), reference.generate(CHAT, MAX_TOKENS))


def test_a_url_too_long_for_a_span_is_fetched(client, reference, pictures_url):
    urls = [padded(f"{pictures_url}/{seed}", 2000) for seed in (0, 1)]
    result = client.wait(client.submit("What is this?", urls, max_tokens=MAX_TOKENS, logprobs=0), timeout=300)
    assert_agree(answer_of(result), reference.generate(CHAT, MAX_TOKENS))


@pytest.mark.parametrize(
    ("span", "message"),
    [
        (lambda img: [img, 104, img + 2], "never closed"),
        (lambda img: [img, 104, img, 104, img + 1, img + 1], "nested"),
        (lambda img: [img, *[img + 2] * 256, img + 1], "empty"),
        (lambda img: [img, 0xFF, 0xFE, img + 2, img + 1], "not UTF-8"),
        (lambda img: [img + 1], "none is open"),
        (lambda img: [img, *b"picture.png", img + 2, img + 1], "http"),
    ],
)
def test_a_malformed_span_fails_only_its_own_request(client, start, span, message):
    with pytest.raises(InvalidRequest, match=message):
        run(client, [5, *span(start), 6])
    assert len(run(client, [5, 6]).choices[0].token_ids) == MAX_TOKENS


def test_grounding_tags_survive_detokenising(client, start):
    for token_id, tag in enumerate(("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"), start - 6):
        assert run(client, [5, 6], logit_bias={token_id: 100}).text == tag * MAX_TOKENS


@pytest.mark.parametrize(("repeats", "alpha"), [(105, 3), (250, 7)])
def test_past_the_trained_length_ntk_and_logn_follow_their_formulas(client, repeats, alpha):
    chat = [turn(IMAGES[0], "0123456789" * repeats)]
    formulas = QwenVLOracle(tiny_checkpoint("qwen_vl"))
    rows, trained, head_size = formulas.input_embeddings(chat), formulas.config["seq_length"], 128
    assert alpha == max(1, 2 ** math.ceil(math.log2(len(rows) / trained) + 1) - 1)

    def generate():
        mask = torch.ones(1, len(rows), dtype=torch.long)
        return oracle.greedy(formulas.network, MAX_TOKENS, inputs_embeds=rows[None], attention_mask=mask)

    def apply_logn(projection):
        seen = 0

        def scale(module, inputs, queries):  # rotation is linear, so scaling may come before it
            nonlocal seen
            places = torch.arange(seen + 1, seen + queries.shape[1] + 1)
            seen += queries.shape[1]
            return queries * torch.where(places > trained, places.log() / math.log(trained), 1)[:, None]

        projection.register_forward_hook(scale)

    base = 10000 * alpha ** (head_size / (head_size - 2))
    formulas.network.model.rotary_emb.inv_freq.copy_(base ** -(torch.arange(0, head_size, 2) / head_size))
    without_logn = generate()
    for layer in formulas.network.model.layers:
        apply_logn(layer.self_attn.q_proj)

    # A shorter prompt with the same beginning leaves keys that were rotated with another base.
    client.wait(submit(client, [turn(IMAGES[0], "0123456789" * 20)], 1), timeout=300)
    answer = answer_of(client.wait(submit(client, chat, MAX_TOKENS), timeout=300))
    assert_agree(answer, generate())
    assert not agree(answer, without_logn)


class TestGivenEmbeddings:
    @pytest.fixture
    def prompt(self, reference, start):
        token_ids = reference.prompt_ids(CHAT)
        return token_ids, [index + 1 for index, token_id in enumerate(token_ids) if token_id == start]

    def test_tensors_and_keys_give_the_images_answer_and_enter_the_prefix_cache(
        self, client, reference, prompt
    ):
        token_ids, positions = prompt
        tensors = [reference.embed(image) for image in IMAGES[:2]]
        keys = [pieces[0].key for pieces in client.embed([png(image) for image in IMAGES[:2]])]

        def with_embeddings(values):
            return run(client, token_ids, embeddings=dict(zip(positions, values, strict=True)))

        expected = reference.generate(CHAT, MAX_TOKENS)
        assert_agree(answer_of(with_embeddings(tensors)), expected)
        assert_agree(answer_of(with_embeddings(keys)), expected)
        assert with_embeddings(tensors).usage.cached_tokens > positions[1]
        swapped = with_embeddings(tensors[::-1])
        assert swapped.usage.cached_tokens <= positions[0]
        assert_agree(
            answer_of(swapped), reference.generate([turn(*IMAGES[1::-1], "What is this?")], MAX_TOKENS)
        )

    @pytest.mark.parametrize(
        ("embeddings", "message"),
        [
            ({1: np.zeros((4, 255))}, r"takes \[rows, 256\]"),
            ({1: np.zeros((4, 256)), 4: np.zeros((2, 256))}, "overlaps"),
            ({7: np.zeros((4, 256))}, "overrun"),
            ({1: np.full((4, 256), np.nan)}, "NaN"),
            ({1: "0" * 64}, "not in the store"),
        ],
    )
    def test_bad_ones_are_clear_errors(self, client, embeddings, message):
        with pytest.raises(InvalidRequest, match=message):
            run(client, list(range(10)), embeddings=embeddings)


class TestKsanaPlugin:
    @pytest.fixture
    def load_plugin(self, tmp_path, monkeypatch):
        """As Ksana's loader does it: from a file, with these arguments."""

        def load(**variables):
            for name, value in variables.items():
                monkeypatch.setenv(f"INTARSIA_{name.upper()}", value)
            path = tmp_path / "ksana_plugin.py"
            path.write_text("from intarsia.ksana import KsanaPlugin\n")
            spec = importlib.util.spec_from_file_location("ksana_plugin", path)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            plugin = module.KsanaPlugin()
            status = plugin.init_plugin(
                preprocess=True,
                postprocess=True,
                model_path=str(tiny_checkpoint("qwen_vl")),
                config_file=str(tmp_path / "ksana.yaml"),
                enable_trt=True,
                model_type="qwen_vl",
                vit_model_type="",
            )
            assert status == {"plugin_trt": False}
            return plugin

        return load

    @staticmethod
    def preprocessed(plugin, token_ids):
        refit = SimpleNamespace(pos=[], embedding_tensors=[])
        request = SimpleNamespace(input_tokens=list(token_ids), input_refit_embedding=refit)
        plugin.preprocess(ksana_python_input=request)
        plugin.postprocess(ksana_python_input=request, ksana_python_output=None)
        return request

    def test_it_fills_positions_and_tensors_for_many_images_from_many_threads(
        self, load_plugin, stack, reference, pictures_url, start
    ):
        plugin = load_plugin(vision_target=stack.encoders[0].address)
        urls = [f"{pictures_url}/{seed}" for seed in range(len(IMAGES))]
        token_ids = reference.prompt_ids([turn(*IMAGES, "Why?")], urls=urls)
        with ThreadPoolExecutor(3) as threads:
            requests = list(threads.map(self.preprocessed, [plugin] * 3, [token_ids] * 3))
        expected = [reference.embed(image) for image in IMAGES]
        for request in requests:
            refit = request.input_refit_embedding
            assert request.input_tokens == token_ids
            assert refit.pos == [index + 1 for index, token_id in enumerate(token_ids) if token_id == start]
            for tensor, rows in zip(refit.embedding_tensors, expected, strict=True):
                assert (tensor.dtype, tensor.device.type, tensor.is_contiguous()) == (
                    torch.float32,
                    "cpu",
                    True,
                )
                np.testing.assert_allclose(tensor, rows, atol=1e-3)

    def test_it_finds_the_service_through_redis_and_grows_a_short_span(
        self, load_plugin, stack, pictures_url, start
    ):
        plugin = load_plugin(redis_url=stack.queue.url, model=stack.model)
        request = self.preprocessed(plugin, [5, start, *f"{pictures_url}/0".encode(), start + 1, 6])
        assert request.input_tokens == [5, start, *[start + 2] * 256, start + 1, 6]
        assert request.input_refit_embedding.pos == [2]

    async def test_it_sends_the_token(self, load_plugin, redis_url, start, caplog):
        async with running_service(redis_url, "qwen_vl", grpc_token="secret") as vision:
            plugin = await asyncio.to_thread(
                load_plugin, vision_target=vision.service.address, grpc_token="secret"
            )
            request = await asyncio.to_thread(self.preprocessed, plugin, encode_span(one_tile(1).url, start))
        assert request.input_refit_embedding.pos == [1]
        assert "will fail" not in caplog.text

    def test_a_failed_download_is_an_error_and_not_a_blank_image(
        self, load_plugin, stack, pictures_url, start
    ):
        plugin = load_plugin(vision_target=stack.encoders[0].address)
        with pytest.raises(ImageError, match="404"):
            self.preprocessed(plugin, [start, *f"{pictures_url}/none".encode(), start + 1])

    @pytest.mark.parametrize("error", [Unavailable, ConfigError])
    def test_without_a_service_text_passes_and_images_fail(self, load_plugin, pictures_url, start, error):
        plugin = load_plugin(**{"vision_target": f"127.0.0.1:{free_port()}"} if error is Unavailable else {})
        assert self.preprocessed(plugin, [5, 6]).input_refit_embedding.pos == []
        with pytest.raises(error, match=r"(?i)vision"):
            self.preprocessed(plugin, [start, *f"{pictures_url}/0".encode(), start + 1])
