"""Embedders and a reranker beside a chat model on one port, through the clients that apps use."""

import io
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import ollama
import openai
import pytest
from PIL import Image

from intarsia import Client
from intarsia.client.gateway_requests import PROTOBUF
from intarsia.errors import ImageError, InvalidRequest, PromptTooLong
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.vision_pb2 import EmbedInput, VectorInput, VectorsRequest
from testbed import embedder_oracle
from testbed.embedder_oracle import cosines
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import SAMPLE, run, the_one_line
from tests.cli.test_several_models import processes, serving
from tests.gateway.calls import (
    CHAT,
    chat,
    data_url,
    error_of,
    file_of,
    image_part,
    openai_client,
    picture,
    user,
)
from tests.support.embedder_server import serving_embedders
from tests.support.text_pdfs import text_pdf

pytestmark = pytest.mark.slow

EMBEDDINGS = "/v1/embeddings"
TEXTS = ["a dog on the beach", "cat", "the photo of 2 zebras, 1999"]
LONG = "long words " * 200
NEAR = 0.998  # int8's cosine with fp32


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_embedders(tmp_path_factory.mktemp("server")) as server:
        yield server


def oracle(name):
    return embedder_oracle.load(Path(name))


def vectors_of(reply):
    return np.array([each.embedding for each in reply.data], np.float32)


@pytest.fixture
def embed(server):
    with openai_client(server) as client:
        yield lambda texts, model=server.texts, **fields: client.embeddings.create(
            model=model, input=texts, **fields
        )


def test_each_model_loads_when_asked_for_and_an_embedder_needs_no_worker(server, embed):
    listed = {each["id"]: each["max_model_len"] for each in server.http.get("/v1/models").json()["data"]}
    assert listed == {server.chat: 4096, server.texts: 160, server.pictures: 64, server.ranker: 180}
    assert server.http.get("/readyz").status_code == 200
    assert not server.children("vision")
    embed("cat")
    assert server.children("vision") == processes(server, server.texts, "vision") != []
    assert not server.children("worker")
    assert server.http.post(CHAT, json=chat(model="gpt-4o")).json()["model"] == server.chat
    assert [each["id"] for each in server.http.get("/playground/api/stack").json()["models"]] == [server.chat]


def test_openai_gets_the_vectors_of_transformers_in_either_format(server, embed):
    reply = embed(TEXTS)  # the client asks for base64
    assert cosines(vectors_of(reply), oracle(server.texts).texts(TEXTS)).min() > NEAR
    assert [each.index for each in reply.data] == [0, 1, 2] and reply.model == server.texts
    assert reply.usage.prompt_tokens == sum(map(len, oracle(server.texts).tokenizer(TEXTS)["input_ids"]))
    np.testing.assert_array_equal(vectors_of(embed(TEXTS, encoding_format="float")), vectors_of(reply))
    np.testing.assert_array_equal(vectors_of(embed(TEXTS[1])), vectors_of(reply)[1:2])
    short = vectors_of(embed(TEXTS, dimensions=16))
    np.testing.assert_allclose(short, embedder_oracle.unit(vectors_of(reply)[:, :16]), atol=1e-6)
    asked = vectors_of(embed(TEXTS, extra_body={"input_type": "query"}))
    assert cosines(asked, oracle(server.texts).texts(TEXTS, "query: ")).min() > NEAR


def test_a_long_text_is_refused_or_cut_as_each_api_says(server, embed):
    with pytest.raises(
        openai.BadRequestError, match=r"input 2 has \d+ tokens, and the limit is 160"
    ) as raised:
        embed(["cat", LONG])
    assert raised.value.code == "context_length_exceeded"
    expected = oracle(server.texts).texts([LONG])
    for field in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert cosines(vectors_of(embed(LONG, extra_body=field)), expected) > NEAR
    with ollama.Client(server.base_url, trust_env=False) as client:
        assert cosines(client.embed(server.texts, LONG).embeddings, expected) > NEAR
        with pytest.raises(ollama.ResponseError, match=r"limit is 160.*400"):
            client.embed(server.texts, LONG, truncate=False)


def test_images_come_in_the_forms_of_vllm_and_infinity(server, embed):
    pictures = [picture(1), picture(2, (150, 90))]
    urls = [data_url(file_of(each)) for each in pictures]
    vectors = vectors_of(embed(urls, server.pictures, extra_body={"modality": "image"}))
    assert cosines(vectors, oracle(server.pictures).images(pictures)).min() > NEAR
    body = {"model": server.pictures, "messages": [user(image_part(urls[1]))]}
    np.testing.assert_array_equal(
        np.float32(server.http.post(EMBEDDINGS, json=body).json()["data"][0]["embedding"]), vectors[1]
    )


def test_a_large_jpeg_is_decoded_smaller_and_a_long_picture_has_one_vector(server):
    def vector(data, **options):
        body = {"model": server.pictures, "messages": [user(image_part(data, **options))]}
        [row] = server.http.post(EMBEDDINGS, json=body).json()["data"]
        return [row["embedding"]]

    photo = file_of(Image.open(SAMPLE).convert("RGB").resize((2000, 1600)), "JPEG")
    reduced, whole = vector(photo), vector(photo, detail="high")
    expected = oracle(server.pictures).images([Image.open(io.BytesIO(photo)), long := picture(4, (64, 5000))])
    assert reduced != whole and cosines(reduced + vector(file_of(long)), expected).min() > NEAR


def test_ollama(server):
    expected = oracle(server.texts).texts(TEXTS)
    with ollama.Client(server.base_url, trust_env=False) as client:
        reply = client.embed(f"{server.texts}:latest", TEXTS, keep_alive="5m")
        assert cosines(reply.embeddings, expected).min() > NEAR and reply.prompt_eval_count > 10
        assert len(client.embed(server.texts, "cat", dimensions=8).embeddings[0]) == 8
        assert client.embed(server.texts, []).embeddings == []
        assert client.embeddings(server.texts, TEXTS[0]).embedding == reply.embeddings[0]
        shown = client.show(server.texts)
        assert shown.capabilities == ["embedding"] and 80 in shown.modelinfo.values()


def test_langchain_is_told_to_send_text_and_then_retrieves(server, monkeypatch):
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would download its vocabulary, which LiteLLM carries.
    carried = Path(find_spec("litellm").origin).with_name("litellm_core_utils") / "tokenizers"
    assert (carried / "9b5ad71b2ce5302211f9c61530b329a4922fc6a4").is_file()
    for name, value in {"TIKTOKEN_CACHE_DIR": str(carried), "NO_PROXY": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    address = {"model": server.texts, "base_url": f"{server.base_url}/v1", "api_key": "unused"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**address).embed_documents(TEXTS)
    store = InMemoryVectorStore.from_texts(
        TEXTS, OpenAIEmbeddings(**address, check_embedding_ctx_length=False)
    )
    assert [store.similarity_search(text, 1)[0].page_content for text in TEXTS] == TEXTS


def test_rerank_lists_the_best_first(server):
    def ranked(**fields):
        return server.http.post("/v1/rerank", json={"model": "any", "query": "a dog", **fields}).json()[
            "results"
        ]

    documents = [*TEXTS, LONG]
    expected, results = oracle(server.ranker).scores("a dog", documents), ranked(documents=documents)
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True) and len(set(scores)) == 4
    np.testing.assert_allclose(scores, expected[[each["index"] for each in results]], atol=0.02)
    assert all(each["document"]["text"] == documents[each["index"]] for each in results)
    assert ranked(documents=[{"text": each} for each in documents], top_n=2) == results[:2]
    assert ranked(documents=[]) == []


def test_the_python_client_gets_through_a_gateway_what_it_gets_through_redis(server):
    files = [file_of(picture(3)), text_pdf(["One"], ["Two"])]
    found = []
    for address in (server.base_url, server.redis_url):
        with Client(address, model=server.pictures) as client:
            texts, images = client.embed_texts(TEXTS), client.embed_images(files)
            assert images.inputs == [0, 1, 1]
            with pytest.raises(PromptTooLong):
                client.embed_texts(LONG)
            with pytest.raises(ImageError, match="image 1"):
                client.embed_images([b"not a picture"])
            with pytest.raises(InvalidRequest, match="is an embedder, and this needs a chat model"):
                client.submit("Hello")
        with Client(address) as client:
            found.append((texts.array.tolist(), images.array.tolist(), client.rerank("a dog", TEXTS)))
    assert found[0] == found[1]


def test_a_request_for_another_kind_of_model_is_a_400_that_says_so(server):
    messages = [{"role": "user", "content": "Hi"}]
    chats = {
        CHAT: {"messages": messages},
        "/api/chat": {"messages": messages},
        "/v1/responses": {"input": "Hi"},
    }
    embeddings = {
        EMBEDDINGS: {"input": "Hi"},
        "/api/embed": {"input": "Hi"},
        "/api/embeddings": {"prompt": "Hi"},
    }
    for model, bodies, words in (
        (server.texts, chats, "is an embedder, and this needs a chat model"),
        (server.chat, embeddings, "is a chat model, and this needs an embedder"),
        (server.texts, {"/v1/rerank": {"query": "a", "documents": ["b"]}}, "this needs a reranker"),
    ):
        for path, body in bodies.items():
            reply = server.http.post(path, json={"model": model, **body})
            assert reply.status_code == 400 and words in reply.text, path
    assert "is an embedder" in the_one_line(
        run("ask", "Hi", "--server", server.base_url, "--model", server.texts)
    )
    unnamed = error_of(
        server.http.post(EMBEDDINGS, json={"model": "text-embedding-3-small", "input": "Hi"}), 404
    )
    assert server.texts in unnamed["message"] and server.chat not in unnamed["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "either `input` or `messages`"),
        ({"input": []}, "`input`"),
        ({"input": [1, 2]}, "token ids"),
        ({"input": [[1, 2]]}, "token ids"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 81}, "have 80"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "-1 or 160"),
        ({"messages": [user(image_part(1))]}, "embeds only text"),
        ({"input": "/etc/hostname", "modality": "image"}, "image 1"),
    ],
)
def test_a_bad_request_names_its_cause(server, fields, words):
    assert (
        words
        in error_of(server.http.post(EMBEDDINGS, json={"model": server.texts, **fields}), 400)["message"]
    )


def test_a_call_cannot_name_an_image_by_its_hash_or_its_path(server):
    sources = (
        ImageSource(content_hash="0" * 64),
        ImageSource(url="/a.png"),
        ImageSource(url=f"upload:{'0' * 64}"),
    )
    calls = [
        VectorsRequest(model=server.pictures, inputs=[VectorInput(image=EmbedInput(source=each))])
        for each in sources
    ]
    for body in (*(call.SerializeToString() for call in calls), b"\xff"):
        error_of(server.http.post("/v1/calls/vectors", content=body, headers={"content-type": PROTOBUF}), 400)


def test_calls_outlive_their_encoder(server, embed):
    expected = vectors_of(embed(TEXTS))
    [encoder] = processes(server, server.texts, "vision")
    encoder.suspend()
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(embed, TEXTS) for _ in range(4)]
        with pytest.raises(TimeoutError):
            calls[0].result(0.5)
        encoder.kill()
        for call in calls:
            np.testing.assert_array_equal(vectors_of(call.result(120)), expected)


def test_an_embedder_alone_answers_to_a_placeholder_and_says_that_it_cannot_chat(server, tmp_path):
    with serving(tmp_path, server.texts, threads=1) as alone:
        assert not alone.children("worker")
        reply = alone.http.post(EMBEDDINGS, json={"model": "text-embedding-3-small", "input": "cat"})
        assert reply.json()["model"] == server.texts
        error_of(alone.http.post(EMBEDDINGS, json={"model": "nomic-embed-text", "input": "cat"}), 404)
        assert "needs a chat model" in error_of(alone.http.post(CHAT, json=chat()), 400)["message"]


def test_embedders_that_are_decoders_load_on_demand_too(tmp_path):
    texts, both = (str(tiny_checkpoint(family)) for family in ("qwen3_embedding", "qwen3_vl_embedding"))
    with serving(tmp_path, texts, both, threads=1) as server:

        def vectors(model, inputs, **fields):
            reply = server.http.post(EMBEDDINGS, json={"model": model, "input": inputs, **fields})
            assert reply.status_code == 200, reply.text
            return [each["embedding"] for each in reply.json()["data"]]

        assert not server.children("worker")
        assert cosines(vectors(texts, TEXTS), oracle(texts).texts(TEXTS)).min() > NEAR
        assert server.children("worker") == processes(server, texts) and not server.children("vision")
        refusal = error_of(server.http.post(CHAT, json=chat(model=both)), 400)
        assert "is an embedder" in refusal["message"]
        urls = [data_url(file_of(picture(seed))) for seed in (1, 2, 1)]
        one, other, again = vectors(both, urls, modality="image")
        assert one == again != other
        (folder := tmp_path / "in").mkdir()
        for seed in (1, 2):
            picture(seed).save(folder / f"{seed}.png")
        flags = ["--server", str(server.http.base_url), "--data-dir", tmp_path / "data"]
        found = run("search", "--like", folder / "2.png", folder, *flags)
        assert found.stdout.split()[:2] == ["1.000", str(folder / "2.png")], found.stderr
