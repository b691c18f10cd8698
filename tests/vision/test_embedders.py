"""Embedders and rerankers through the vision service and the Python client, against Transformers."""

import asyncio
import contextlib

import numpy as np
import pytest

from intarsia import AsyncClient
from intarsia.errors import ImageError, InvalidRequest, PromptTooLong
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import members
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import TASK_EMBED
from testbed import embedder_oracle
from testbed.embedder_oracle import cosines
from testbed.tiny_models import EMBEDDERS, RERANKERS, tiny_checkpoint
from testbed.vision import eventually, file_of, picture, running_service

TEXTS = [
    "A Dog on the beach",
    "",
    "cat",
    "the photo of 2 zebras, 1999! " * 3,
    "x y " * 35,
    "long words " * 90,
]
PICTURES = [picture(0), picture(1, (150, 90)), picture(2, (40, 200))]
NEAR = 0.998  # int8's cosine with fp32. Two different texts are under 0.98


@contextlib.asynccontextmanager
async def served(redis_url, name, **settings):
    async with running_service(redis_url, name, **settings) as service:
        async with queue_redis(service.settings) as redis:
            while not await members(redis):
                await asyncio.sleep(0.01)
        async with AsyncClient(redis_url, model=service.settings.model) as client:
            yield client, service


def oracle(name):
    return embedder_oracle.load(tiny_checkpoint(name))


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        *((name, encoder) for name in EMBEDDERS for encoder in ("auto", "torch")),
        *(pytest.param(name, "openvino", marks=pytest.mark.slow) for name in ("siglip", "xlm_roberta")),
    ],
)
async def test_vectors_are_those_of_transformers(redis_url, name, encoder):
    precision, least = ("fp32", 0.99999) if encoder == "torch" else ("auto", NEAR)
    async with served(redis_url, name, encoder=encoder, precision=precision) as (client, service):
        assert service.tower.encoder.name == encoder.replace("auto", "native")
        vectors, expected = await client.embed_texts(TEXTS, truncate=True), oracle(name).texts(TEXTS)
        assert cosines(vectors.array, expected).min() > least
        assert cosines(vectors.array, np.roll(expected, 1, axis=0)).max() < least
        np.testing.assert_allclose(np.linalg.norm(vectors.array, axis=1), 1, atol=1e-6)
        assert vectors.truncated[-1] and not any(vectors.truncated[:3])
        if name in ("siglip", "clip"):
            vectors = await client.embed_images([*map(file_of, PICTURES)])
            assert cosines(vectors.array, oracle(name).images(PICTURES)).min() > least


@pytest.mark.parametrize("name", RERANKERS)
@pytest.mark.parametrize(("encoder", "tolerance"), [("auto", 0.02), ("torch", 1e-5)])
async def test_scores_are_those_of_transformers(redis_url, name, encoder, tolerance):
    precision = "fp32" if encoder == "torch" else "auto"
    async with served(redis_url, name, encoder=encoder, precision=precision) as (client, _):
        for query in ("a dog?", "qq " * 50, "q " * 300):
            scores = await client.rerank(query, TEXTS, truncate=True)
            np.testing.assert_allclose(scores, oracle(name).scores(query, TEXTS), atol=tolerance)
        with pytest.raises(PromptTooLong, match=r"document 6, with the query, has \d+ tokens.* 180"):
            await client.rerank("a dog?", TEXTS)
        with pytest.raises(InvalidRequest, match="is a reranker, and this needs an embedder"):
            await client.embed_texts(["a dog"])


@pytest.mark.parametrize("name", ["bert", "clip"])
async def test_a_vector_does_not_depend_on_its_batch_or_the_threads(redis_url, name):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["dog", "q", "7x", "the"], size)) for size in random.integers(0, 120, 40)]
    texts += ["a"] * 300  # more than a pack holds
    async with served(redis_url, name) as (client, _):
        alone = [(await client.embed_texts(text, truncate=True)).array[0] for text in texts[:41]]
    async with served(redis_url, name, threads=3) as (client, _):
        calls = (client.embed_texts(each, truncate=True) for each in (texts, texts[::-1]))
        forwards, backwards = await asyncio.gather(*calls)
    np.testing.assert_array_equal(forwards.array[:41], alone)
    np.testing.assert_array_equal(backwards.array[::-1], forwards.array)


async def test_prompts_and_dimensions(redis_url):
    async with served(redis_url, "xlm_roberta") as (client, _):
        for purpose, prompt in (("query", "query: "), ("document", "passage: ")):
            vectors = await client.embed_texts(TEXTS[:3], purpose=purpose)
            assert cosines(vectors.array, oracle("xlm_roberta").texts(TEXTS[:3], prompt)).min() > NEAR
            assert vectors.tokens[2] == len(oracle("xlm_roberta").tokenizer(f"{prompt}cat")["input_ids"])
        short = await client.embed_texts(TEXTS[:3], purpose="document", dimensions=16)
        np.testing.assert_allclose(short.array, embedder_oracle.unit(vectors.array[:, :16]), atol=1e-6)


async def test_bad_calls_are_refused_with_their_cause(redis_url):
    async with served(redis_url, "bert") as (client, service):
        with pytest.raises(PromptTooLong, match=r"input 6 has 812 tokens, and the limit is 160"):
            await client.embed_texts(TEXTS)
        with pytest.raises(PromptTooLong, match="input 1 has over 16,000 characters"):
            await client.embed_texts(" " * 10**6 + "dog")
        with pytest.raises(InvalidRequest, match="dimensions is 129"):
            await client.embed_texts("dog", dimensions=129)
        with pytest.raises(InvalidRequest, match="2,049 items"):
            await client.embed_texts(["a"] * 2049)
        with pytest.raises(InvalidRequest, match="item 2 of texts"):
            await client.embed_texts(["a", "\ud800"])
        with pytest.raises(InvalidRequest, match="reads only text"):
            await client.embed_images([file_of(PICTURES[0])])
        with pytest.raises(InvalidRequest, match="reads only text"):
            await service.embed(file_of(PICTURES[0]))
        with pytest.raises(InvalidRequest, match="is an embedder, and this needs a reranker"):
            await client.rerank("a", ["b"])
        assert not service.passes
        assert (await client.embed_texts([])).array.shape == (0, 128)


async def test_an_image_is_encoded_once_and_a_document_has_a_row_for_each_page(redis_url):
    pages = file_of(PICTURES[0], "TIFF", save_all=True, append_images=[PICTURES[1].copy()])
    strip = file_of(picture(3, (100, 5000)))
    async with served(redis_url, "siglip") as (client, service):
        first = await client.embed_images([file_of(PICTURES[1]), pages, strip])
        assert (first.inputs, first.tokens, service.tiles_encoded) == ([0, 1, 1, 2], [64] * 4, 3)
        with pytest.raises(ImageError, match="image 2"):
            await client.embed_images([strip, b"no picture"])
        async with queue_redis(service.settings) as redis:
            (offer,) = Offers.of(await members(redis)).models.values()
        assert (offer.facts.task, offer.facts.vector_width, offer.sees_images) == (TASK_EMBED, 128, True)
    async with served(redis_url, "siglip") as (client, other):
        np.testing.assert_array_equal((await client.embed_images([pages])).array, first.array[1:3])
        assert other.tiles_encoded == 0


async def test_a_live_query_passes_a_batch_of_texts(redis_url):
    async with served(redis_url, "bert") as (client, service):
        service.gate.clear()
        batch = asyncio.create_task(client.embed_texts(["q " * 100] * 100, priority="batch"))
        await eventually(lambda: service.passes)
        queue = service.service.embedder.batcher._queue
        waiting = len(queue)
        live = asyncio.create_task(client.embed_texts("q " * 7))
        await eventually(lambda: len(queue) > waiting)
        service.gate.set()
        await asyncio.gather(live, batch)
        assert len(service.passes[2]) % 102 == 9 and len(service.passes) > 10


async def test_a_call_goes_to_another_encoder_when_its_own_stops(redis_url):
    async with (
        served(redis_url, "bert", drain_seconds=0) as (_, doomed),
        served(redis_url, "bert") as (_, other),
    ):
        doomed.gate.clear()
        targets = f"{doomed.service.address},{other.service.address}"
        async with AsyncClient(vision_target=targets) as client:
            calls = [asyncio.create_task(client.embed_texts("a dog")) for _ in range(8)]
            await eventually(lambda: doomed.passes)
            doomed.stop.set_result(None)
            results = await asyncio.gather(*calls)
    assert cosines([each.array[0] for each in results], oracle("bert").texts(["a dog"] * 8)).min() > NEAR
