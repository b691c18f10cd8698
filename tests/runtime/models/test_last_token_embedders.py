"""Embedders that are decoders, through workers and the Python client, against Transformers."""

import asyncio

import numpy as np
import pytest
import torch

from intarsia.client.embedders import Embedders
from intarsia.errors import ConfigError, ImageError, InvalidRequest, PromptTooLong
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.results import Result
from intarsia.queue import JobQueue
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.tensors import array_from_tensor
from intarsia.transport.connections import queue_redis
from intarsia.v1.jobs_pb2 import Sampling, TokenInput
from intarsia.v1.vision_pb2 import EmbedInput, VectorInput, VectorsRequest
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner
from testbed import embedder_oracle
from testbed.embedder_oracle import cosines
from testbed.stack import Stack
from testbed.tiny_models import tiny_checkpoint
from testbed.tiny_models.last_token import MAX_TOKENS, QUERY_PROMPT, SYSTEM_PROMPT
from testbed.vision import file_of, picture
from tests.runtime.models.test_embedder_files import edited, family_in
from tests.support import oracle

TEXTS = ["A Dog on the beach", "", "\n猫 é, 1999! " * 3, "long words " * 90, "x y " * 10**5]
NEAR = 0.998


@pytest.fixture(scope="module")
def text_stack():
    with Stack(tiny_checkpoint("qwen3_embedding"), encoders=0, max_step_tokens=64, lease_seconds=1) as stack:
        yield stack


def text_oracle():
    return embedder_oracle.load(tiny_checkpoint("qwen3_embedding"))


def test_vectors_are_those_of_transformers_in_any_batch(text_stack):
    with text_stack.client() as client:
        for purpose, prompt in ((None, ""), ("query", QUERY_PROMPT)):
            vectors = client.embed_texts(TEXTS, purpose=purpose, truncate=True)
            expected = text_oracle().texts([text[:2000] for text in TEXTS], prompt)
            assert cosines(vectors.array, expected).min() > NEAR
            assert cosines(vectors.array, np.roll(expected, 1, axis=0)).max() < NEAR
            assert (vectors.truncated, vectors.tokens[3:]) == ([False] * 3 + [True] * 2, [MAX_TOKENS] * 2)
        crowd = client.embed_texts(["a"] * 70 + TEXTS[2::-1], purpose="query")
        np.testing.assert_array_equal(crowd.array[:69:-1], vectors.array[:3])
        short = client.embed_texts(TEXTS[:3], purpose="query", dimensions=16)
        np.testing.assert_allclose(short.array, embedder_oracle.unit(vectors.array[:3, :16]), atol=1e-6)


async def test_bad_calls_are_refused_and_leave_no_job(text_stack):
    settings = text_stack.settings
    async with text_stack.async_client() as client, queue_redis(settings) as redis:
        with pytest.raises(
            PromptTooLong, match=rf"input 4: the text has \d+ tokens.* is {MAX_TOKENS} tokens"
        ):
            await client.embed_texts(TEXTS[:4])
        with pytest.raises(InvalidRequest, match="dimensions is 9999"):
            await client.embed_texts("a", dimensions=9999)
        with pytest.raises(InvalidRequest, match="reads only text"):
            await client.embed_images([file_of(picture(0))])
        assert not await redis.keys("*:job:*")
        queue = JobQueue(redis, settings)
        job_id = await queue.submit(
            JobBuilder(settings, settings.model).tokens(TokenInput(ids=[5]), Sampling())
        )
        result = Result.from_events(job_id, [event async for _, event in queue.follow(job_id)])
        await queue.close()
    assert "is an embedder, and this needs a chat model" in result.error.message


async def test_a_call_outlives_its_worker(text_stack):
    async with text_stack.async_client() as client:
        texts = [f"{number} {TEXTS[3][:200]}" for number in range(150)]
        call = asyncio.create_task(client.embed_texts(texts))
        async with queue_redis(text_stack.settings) as redis:
            while not await redis.keys("*:leases:live"):
                await asyncio.sleep(0.001)
        text_stack.workers[0].pause()
        assert not call.done()
        await asyncio.to_thread(text_stack.workers[0].restart)
        assert cosines((await call).array[::30], text_oracle().texts(texts[::30])).min() > NEAR


async def test_images_texts_and_both_are_those_of_transformers():
    folder, images = tiny_checkpoint("qwen3_vl_embedding"), [picture(0, (96, 64)), picture(1, (150, 90))]
    reference = oracle.load(folder)

    def expected(image=None, text=""):
        parts = [{"type": "image", "image": image}] * bool(image) + [{"type": "text", "text": text}]
        inputs = reference.inputs(
            [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": parts}]
        )
        assert inputs["input_ids"][0, -1] == reference.tokenizer.convert_tokens_to_ids("<|endoftext|>")
        with torch.inference_mode():
            return reference.network.model(**inputs).last_hidden_state[0, -1]

    pages = file_of(images[0].copy(), "TIFF", save_all=True, append_images=[images[1].copy()])
    both = VectorInput(text="What is it?", image=EmbedInput(data=file_of(images[0])))
    with Stack(folder) as stack:
        async with stack.async_client() as client, queue_redis(stack.settings) as redis:
            of_texts = await client.embed_texts(["a dog", TEXTS[3]], truncate=True)
            of_pages = await client.embed_images([pages], pages="1-2")
            with pytest.raises(ImageError, match=r"^image 2: "):
                await client.embed_images([pages, b"no picture"])
            queue = JobQueue(redis, stack.settings)
            request = VectorsRequest(model=stack.model, inputs=[both])
            first, again = [await Embedders(stack.settings, redis, queue).vectors(request) for _ in range(2)]
            await queue.close()
    ours = [of_texts.array[0], *of_pages.array, array_from_tensor(first.vectors)[0]]
    theirs = [expected(text="a dog"), *map(expected, images), expected(images[0], both.text)]
    assert cosines(ours, theirs).min() > NEAR > cosines(ours, np.roll(theirs, 1, axis=0)).max()
    assert (of_texts.truncated, of_texts.tokens[1], of_pages.inputs) == ([False, True], MAX_TOKENS, [0, 0])
    assert again.rows[0].cached and again.vectors == first.vectors


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "mean"}, "mean pooling of a decoder"),
        ("config.json", {"is_causal": False}, "attention both ways"),
    ],
)
def test_a_decoder_that_would_give_wrong_vectors_is_refused(tmp_path, file, changes, message):
    with pytest.raises(ConfigError, match=message):
        family_in(edited(tmp_path, "qwen3_embedding", file, **changes))


@pytest.mark.parametrize("backend", ["torch", pytest.param("openvino", marks=pytest.mark.slow)])
def test_the_other_back_ends_give_the_state(backend):
    family, token_ids = (
        family_in(tiny_checkpoint("qwen3_embedding")),
        text_oracle().tokenizer("a dog")["input_ids"],
    )
    settings = load_settings(backend=backend, device="cpu", kv_cache_mb=8)
    stepper = Stepper(open_runner(family, settings), family.decoder, settings, Metrics())
    prompt = Prompt(token_ids, [], family.rotary(len(token_ids), []))
    stepper.add(Generation(prompt, Sampling(), load_tokenizer(family), max_total_tokens=MAX_TOKENS))
    (ended,) = stepper.step()
    assert cosines([ended.state], text_oracle().texts(["a dog"]))[0] > NEAR
