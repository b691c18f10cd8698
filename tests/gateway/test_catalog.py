import pytest

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia.v1.fleet_pb2 import TASK_EMBED, ModelFacts
from intarsia.wire.statuses import HttpError
from intarsia_gateway.catalog import Catalog

PLACEHOLDERS = ["", "any", "gpt-4o", "gpt-4.1-mini", "openai/gpt-4o", "claude-sonnet-4-5", "default:latest"]
OURS = ["org/Qwen3-VL-2B-Instruct:latest", "qwen3-vl-2b-instruct", "qwen3-vl:2b", "qwen3-vl", "llava:13b"]
OTHERS = ["qwen3-vl:8b", "qwen3:2b", "Qwen/Qwen2.5-VL", "llava", "gemma3:latest", "minicpm-v", "Mine-500M"]
OTHERS += ["falcon3", "nemotron-mini"]
MODEL = "org/Qwen3-VL-2B-Instruct"


async def test_the_only_model_answers_to_any_name_but_another_checkpoints(redis_url):
    settings = load_settings(redis_url=redis_url, alias=[f"llava:13b={MODEL}"])
    async with queue_redis(settings) as redis, Announcer(redis, "worker", MODEL, {}, Metrics()):
        catalog = Catalog(redis, settings)
        assert {await catalog.resolve(name) for name in PLACEHOLDERS + OURS} == {MODEL}
        assert list(await catalog.listing()) == [MODEL, "llava:13b"]
        for name in OTHERS:
            with pytest.raises(HttpError, match=f"{name}.* these are: {MODEL}"):
                await catalog.resolve(name)
        covered = Catalog(redis, load_settings(default_model=MODEL))
        assert {await covered.resolve(name) for name in OTHERS} == {MODEL}


async def test_a_placeholder_means_the_only_model_of_its_kind_even_while_that_is_away(redis_url):
    settings = load_settings(redis_url=redis_url, worker_grace_seconds=0, default_model=MODEL)
    async with queue_redis(settings) as redis, Announcer(redis, "worker", MODEL, {}, Metrics()):
        catalog = Catalog(redis, settings)
        with pytest.raises(InvalidRequest, match="needs an embedder; give the server one with --model"):
            await catalog.offer_for("text-embedding-3-small", TASK_EMBED)
        async with Announcer(redis, "encoder", "org/e5", {}, Metrics(), facts=ModelFacts(task=TASK_EMBED)):
            assert (await catalog.offer_for("text-embedding-3-small", TASK_EMBED)).name == "org/e5"
            assert await catalog.resolve("gpt-4o") == MODEL
        await catalog.refresh()
        with pytest.raises(Unavailable):
            await catalog.offer_for("text-embedding-3-small", TASK_EMBED)


def test_another_checkpoint_is_a_404_in_every_dialect(http, tiny_stack):
    name, messages = "qwen3-vl:2b", [{"role": "user", "content": "Hi"}]
    bodies = {path: {"messages": messages} for path in ("/v1/chat/completions", "/v1/jobs", "/api/chat")}
    bodies |= {"/v1/responses": {"input": "Hi"}, "/api/generate": {"prompt": "Hi"}, "/api/show": {}}
    replies = [http.post(path, json={"model": name, **body}) for path, body in bodies.items()]
    for reply in (*replies, http.get(f"/v1/models/{name}")):
        assert reply.status_code == 404 and tiny_stack.model in reply.text, reply.url
