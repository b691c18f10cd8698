"""The engine before a stand-in that is the wrong server, refuses, hangs or dies."""

import asyncio
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from aiohttp import web

from intarsia.errors import ConfigError, IntarsiaError, InvalidRequest, Unavailable
from intarsia.settings import load_settings
from intarsia_runtime.checkpoints import checkpoint
from intarsia_worker.vllm import engine as engine_module
from testbed.tiny_models import tiny_checkpoint
from tests.worker.vllm.asking import KEY, Model, Run, until
from tests.worker.vllm.stand_in import StandIn, refusal


@pytest.fixture(autouse=True)
def watch_closely(monkeypatch):
    monkeypatch.setattr(engine_module, "WATCH_SECONDS", 0.02)


@pytest.fixture
def model(request):
    return request.getfixturevalue(f"{getattr(request, 'param', 'spliced')}_model")


@pytest.fixture
async def server(model):
    server = StandIn(model.family, model.name)
    await server.start()
    yield server
    await server.kill()


@pytest.fixture
async def engine(model, server):
    async with model.engine(server.url + "/v1/") as engine:
        server.requests.clear()
        yield engine


def other_weights(server):
    server.decoder.table = np.roll(server.decoder.table, 1, axis=0)


WRONG_SERVERS = {
    "serves other, and not .* --served-model-name": lambda server: setattr(server, "name", "other"),
    "has other weights": other_weights,
    "with --enable-(prompt-embeds|scale-out --enable-mm-embeds)": lambda server: server.flags.clear(),
    "--engine-api-key": lambda server: setattr(server, "api_key", KEY),
    "backend guidance, and no --reasoning-parser": lambda server: setattr(server, "follows_grammars", False),
    "--max-model-len of 99": lambda server: setattr(server, "max_model_len", 99),
}


@pytest.mark.parametrize("model", ["spliced", "grid"], indirect=True)
@pytest.mark.parametrize("message", WRONG_SERVERS)
async def test_the_wrong_server_is_refused_at_the_start_and_after_a_restart(model, server, engine, message):
    await server.kill()
    await until(lambda: not engine.has_capacity(is_live=True))
    WRONG_SERVERS[message](server)
    await server.start()
    with pytest.raises(ConfigError, match=message):
        await engine.running
    assert not engine.has_capacity(is_live=True)
    with pytest.raises(ConfigError, match=message):
        async with model.engine(server.url, max_model_len=1024):
            pass


@pytest.mark.parametrize("model", ["grid"], indirect=True)
async def test_a_server_that_deep_stack_embeddings_would_crash_is_sent_none(model, server):
    server.has_tower = False
    with pytest.raises(ConfigError, match="without --language-model-only"):
        async with model.engine(server.url):
            pass
    assert len(server.requests) == 1  # of text


async def test_the_key_is_sent_and_never_shown(model, server):
    server.api_key = KEY
    async with model.engine(server.url, engine_api_key=KEY + "\n") as engine:
        assert (engine.limits.backend, engine.limits.max_model_len) == ("vllm", 1024)
    assert KEY not in repr(load_settings(engine_api_key=KEY))


async def test_an_address_with_no_vllm_is_named(model, server):
    with pytest.raises(ConfigError, match="needs --engine-url"):
        async with model.engine(None):
            pass
    with pytest.raises(ConfigError, match="does not list its models as vLLM does"):
        async with model.engine(server.url + "/elsewhere"):
            pass
    await server.kill()
    with pytest.raises(Unavailable, match=f"{server.url} cannot be reached"):
        async with model.engine(server.url):
            pass
    await server.start()


async def test_the_first_qwen_vl_is_refused(server):
    with pytest.raises(ConfigError, match="first Qwen-VL"):
        async with Model(tiny_checkpoint("qwen_vl")).engine(server.url):
            pass


async def test_only_the_embedding_table_is_read(model, server, monkeypatch):
    read, reader = [], checkpoint.read_tensors
    monkeypatch.setattr(
        checkpoint,
        "read_tensors",
        lambda path, names, *more: read.extend(names) or reader(path, names, *more),
    )
    async with model.engine(server.url):
        assert read == ["model.text_model.embed_tokens.weight"]


async def test_the_engine_runs_without_torch(model, server):
    program = f"""
import asyncio, sys, intarsia_worker.service
from tests.worker.vllm.asking import Model, Run
async def main(model):
    async with model.engine({server.url!r}) as engine:
        await Run(model.request()).on(engine)
asyncio.run(main(Model({model.name!r})))
sys.exit("torch" in sys.modules)"""
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program], check=True)


async def test_a_death_gives_up_every_request_with_its_tokens_and_work_goes_on_later(model, server, engine):
    (expected,) = (await Run(model.request()).on(engine)).choices
    server.tokens_left, running, awaiting_image = 9, Run(model.request()), Run(model.request())
    awaiting_image.request.prompt.slots[1].is_ready = False
    outcomes = asyncio.gather(running.on(engine), awaiting_image.on(engine), return_exceptions=True)
    await until(lambda: running.result.usage.completion_tokens == 9)
    await server.kill()
    assert list(map(type, await outcomes)) == [Unavailable, Unavailable]
    assert not engine.has_capacity(is_live=True)
    with pytest.raises(Unavailable):
        await Run(model.request()).on(engine)

    server.tokens_left = 1000
    await server.start()
    await until(lambda: engine.has_capacity(is_live=True))
    rest = await Run(model.request(), running.result.choices[0].token_ids).on(engine)
    assert running.result.text + rest.text == expected.text


async def test_a_server_that_hangs_is_given_up(model, server):
    async with model.engine(server.url, engine_timeout_seconds=2) as engine:
        server.tokens_left = 3
        with pytest.raises(Unavailable, match="--engine-timeout-seconds"):
            await Run(model.request()).on(engine)
        assert not engine.has_capacity(is_live=True)


ABORTED = b'data: {"choices": [{"token_ids": [], "finish_reason": "abort"}]}\n\ndata: [DONE]\n\n'


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (lambda: refusal(400, "temperature must be in [0, 2]"), InvalidRequest, "temperature must be"),
        (lambda: refusal(500, "a bug"), IntarsiaError, "failed on the request: a bug"),
        (
            lambda: web.Response(body=b'data: {"error": {"message": "a bug", "code": 500}}\n\n'),
            IntarsiaError,
            "a bug",
        ),
        (lambda: web.Response(status=502, text="<html>"), Unavailable, "status 502"),
        (lambda: web.Response(body=ABORTED), Unavailable, "broke an answer off"),
    ],
)
async def test_only_a_fault_of_the_request_ends_its_job(model, server, engine, fault, kind, message):
    server.fault = fault
    with pytest.raises(kind, match=message) as caught:
        await Run(model.request()).on(engine)
    assert caught.type is kind and engine.has_capacity(is_live=True) == (kind is not Unavailable)


async def test_an_abort_closes_every_choices_stream(model, server, engine):
    server.tokens_left, run = 4, Run(model.request(n=3))
    await engine.add(run.request)
    await until(lambda: server.num_open == 3)
    engine.abort(run.request)
    await until(lambda: server.num_open == 0)


async def test_a_prompt_is_sent_once_its_last_embedding_has_come(model, server, engine):
    expected, late = await Run(model.request()).on(engine), Run(model.request())
    prompt = late.request.prompt
    slot = prompt.slots[1]
    slot.is_ready, embedding = False, prompt.embeddings.pop(slot)
    asyncio.get_running_loop().call_later(0.1, prompt.fill, slot, embedding)
    assert (await late.on(engine)).text == expected.text


async def test_an_end_token_against_the_grammar_is_no_finished_answer(model, server, engine):
    server.follows_grammars, ends = False, dict.fromkeys(model.family.stop_token_ids, 100)
    with pytest.raises(IntarsiaError, match="its grammar does not allow"):
        await Run(model.request(json_schema='{"type": "integer"}', logit_bias=ends)).on(engine)


async def test_json_from_the_start_takes_one_request(model, server, engine):
    await Run(model.request(json_schema='{"type": "object"}')).on(engine)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "sampling",
    [{"repetition_penalty": 1.1}, {"logit_bias": dict.fromkeys(range(1025), 1)}],
    ids=lambda s: next(iter(s)),
)
async def test_what_vllm_would_get_wrong_is_refused_by_name(model, server, engine, sampling):
    with pytest.raises(InvalidRequest, match=next(iter(sampling))):
        await Run(model.request(**sampling)).on(engine)
    assert not server.requests


@pytest.mark.parametrize("model", ["grid"], indirect=True)
@pytest.mark.parametrize("kind", ["given", "video"])
async def test_rows_that_are_not_placed_as_an_image_are_refused(model, engine, kind):
    request = model.request()
    prompt, slot = request.prompt, request.prompt.slots[1]
    if kind == "given":
        prompt.rotary = model.family.rotary(len(prompt.token_ids), [])
    else:
        positions = prompt.rotary.prompt_positions.copy()
        positions[0, slot.position : slot.end] += 1
        prompt.rotary = replace(prompt.rotary, prompt_positions=positions)
    with pytest.raises(InvalidRequest, match="neither video nor given embeddings"):
        await Run(request).on(engine)
