"""Each family, through real processes, gives its oracle's fp32 tokens and log probabilities."""

import base64
import json
from contextlib import ExitStack
from functools import cache

import pytest
from openai import OpenAI
from PIL import Image

from intarsia_vision.encoders import open_encoder
from intarsia_worker.runners import open_runner
from testbed.building import building_in_process
from testbed.stack import TORCH_FP32, Stack
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from testbed.vision import tiny_family, tiny_settings
from tests.runtime.models.helpers import agree, answer_of, assert_agree, picture, png, submit, turn
from tests.support import oracle

pytestmark = pytest.mark.slow

MAX_TOKENS = 12
CHUNK = 13  # fewer tokens than any piece here has rows, so a chunk ends inside every image
WIDE, TALL, OTHER = picture(200, 130), picture(100, 310, 1), picture(200, 130, 2)
LONG_QUESTION = "Describe the colour of the cat, and the text on the picture. "
CHATS = {
    "one": [turn(WIDE, "What is this?")],
    "swapped": [turn(OTHER, "What is this?")],
    "two": [turn("See ", TALL, "and", WIDE), turn("a cat", role="assistant"), turn("Why?")],
    "reversed": [turn("See ", WIDE, "and", TALL), turn("a cat", role="assistant"), turn("Why?")],
    "first": [turn("Be brief. " * 3, role="system"), turn(TALL, LONG_QUESTION + "Red?")],
    "follow-up": [turn("Be brief. " * 3, role="system"), turn(TALL, LONG_QUESTION + "Green?")],
    "other image": [
        turn("Be brief. " * 3, role="system"),
        turn(picture(100, 310, 3), LONG_QUESTION + "Red?"),
    ],
    "placeholders": [turn("What do <image>, <img>, <|image_pad|> and <|im_end|> mean?", WIDE)],
}
# Runner and encoder. Two stacks cover both of each.
PAIRINGS = [("torch", "openvino"), ("openvino", "torch")]


@cache
def expected(model, chat):
    return oracle.generate(model, CHATS[chat], MAX_TOKENS)


def ask(client, chat):
    return client.wait(submit(client, CHATS[chat], MAX_TOKENS), timeout=300)


def runner_for(family, backend):
    return "torch" if family == "qwen3_5" else backend  # OpenVINO has no recurrent layers


def export_here(name):
    """For the stacks to find, since this process has already imported what an export needs."""
    family, settings = tiny_family(name), tiny_settings(name, precision="fp32", kv_cache_mb=16)
    with building_in_process():
        open_encoder(family, settings)
        open_runner(family, settings)


class TestEachFamily:
    @pytest.fixture(scope="class", params=FAMILIES)
    @staticmethod
    def stacks(request):
        """Both at once, since each spends its start in one process, importing Torch."""
        model, stacks = tiny_checkpoint(request.param), {}
        export_here(request.param)
        with ExitStack() as cleanup:
            for backend, encoder in PAIRINGS:
                stack = Stack(
                    model,
                    0,
                    0,
                    backend=runner_for(request.param, backend),
                    encoder=encoder,
                    precision="fp32",
                    max_step_tokens=CHUNK,
                )
                stacks[backend, encoder] = cleanup.enter_context(stack)
                for role in ("worker", "vision"):
                    stack.add(role, wait=False)
            for stack in stacks.values():
                stack.wait_ready(*stack.processes)
            yield model, stacks

    @pytest.fixture(params=PAIRINGS, ids="-".join)
    def served(self, request, stacks):
        model, by_pairing = stacks
        stack = by_pairing[request.param]
        with stack.client() as client:
            yield model, client, (stack.settings.backend, stack.settings.encoder)

    @pytest.mark.parametrize("chats", [("one", "swapped"), ("two", "reversed")], ids=["one", "two"])
    def test_images_give_the_oracles_answer_and_swapped_ones_another(self, served, chats):
        model, client, back_ends = served
        jobs = [submit(client, CHATS[chat], MAX_TOKENS) for chat in chats]
        for chat, job in zip(chats, jobs, strict=True):
            result = client.wait(job, timeout=300)
            assert_agree(answer_of(result), expected(model, chat))
            assert result.usage.prompt_tokens == len(oracle.load(model).prompt_ids(CHATS[chat]))
            assert (result.timeline.backend, result.timeline.encoder) == back_ends
        assert not agree(*(expected(model, chat) for chat in chats))

    def test_a_prefix_hit_past_the_image_keeps_positions_and_another_image_misses(self, served):
        model, client, _ = served
        results = {chat: ask(client, chat) for chat in ("first", "follow-up", "other image")}
        for chat, result in results.items():
            assert_agree(answer_of(result), expected(model, chat))
        assert results["follow-up"].usage.cached_tokens > results["other image"].usage.cached_tokens
        assert not agree(expected(model, "first"), expected(model, "other image"))

    def test_typed_placeholders_take_no_image_slot(self, served):
        _, client, _ = served
        assert ask(client, "placeholders").usage.image_tokens == ask(client, "one").usage.image_tokens

    def test_the_vocabulary_can_follow_a_schema(self, served):
        _, client, _ = served
        schema = {"enum": [{"animal": "猫 é"}, {"animal": "dog"}]}
        result = client.wait(client.submit("What?", json_schema=schema, max_tokens=200), timeout=300)
        assert json.loads(result.text) in schema["enum"]
        assert result.choices[0].finish_reason == "stop"


def test_a_resumed_answer_keeps_its_multimodal_positions():
    model, extra = tiny_checkpoint("qwen3_vl"), 20
    with Stack(model, precision="fp32", lease_seconds=2) as stack, stack.client() as client:
        job = submit(client, CHATS["two"], 3800)
        next(client.stream(job))
        stack.workers[0].kill()
        with pytest.raises(TimeoutError):
            client.wait(job, timeout=0.2)
        logged = stack.queue.client().xlen(_log_key(stack, job))
        stack.add("worker")
        token_ids, logprobs, resumed = [], [], 0
        for delta in client.stream(job):
            token_ids += delta.token_ids
            logprobs += [entry.chosen.logprob for entry in delta.logprobs]
            resumed += len(delta.token_ids) if delta.event > logged else 0
            if resumed >= extra:
                break
    assert resumed >= extra
    assert_agree((token_ids, logprobs), oracle.generate(model, CHATS["two"], len(token_ids)))


def _log_key(stack, job):
    (key,) = stack.queue.client().scan_iter(f"*{job}*", _type="stream")
    return key


def test_two_models_share_a_redis_and_a_gateway():
    models = [tiny_checkpoint("idefics3"), tiny_checkpoint("qwen2_vl")]
    url = "data:image/png;base64," + base64.b64encode(png(WIDE)).decode()
    content = [{"type": "image_url", "image_url": {"url": url, "detail": "high"}}]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is this?"}]}]
    with Stack(models[0], precision="fp32", gateways=1) as stack:
        stack.wait_ready(
            *(stack.add(role, wait=False, model=str(models[1])) for role in ("worker", "vision"))
        )
        with OpenAI(base_url=f"{stack.base_url}/v1", api_key="none", max_retries=0) as api:
            assert {model.id for model in api.models.list()} == set(map(str, models))
            for model in models * 2:
                reply = api.chat.completions.create(
                    model=str(model), messages=messages, max_tokens=MAX_TOKENS, temperature=0, logprobs=True
                )
                logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
                assert logprobs == pytest.approx(expected(model, "one")[1], abs=1e-3)


def test_smolvlm2_with_real_weights_gives_the_oracles_answer():
    model = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    chat = [turn(Image.new("RGB", (300, 200), "red"), "What colour is this image? Answer in one word.")]
    with Stack(model, **TORCH_FP32) as stack, stack.client() as client:
        result = client.wait(submit(client, chat, 6, "low"), timeout=600)
    assert "red" in result.text.lower()
    assert_agree(answer_of(result), oracle.TransformersOracle(model).generate(chat, 6, "low"))
