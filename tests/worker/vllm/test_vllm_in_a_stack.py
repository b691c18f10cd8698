"""A whole stack on --backend vllm, with deaths. On a real vLLM, Transformers is the oracle."""

import asyncio
import json

import jsonschema
import pytest

from intarsia.errors import ConfigError
from testbed.redis_server import wait_until
from testbed.stack import http_get
from testbed.tiny_models import tiny_checkpoint
from testbed.vision import file_of, picture
from testbed.vllm_server import FLAGS, VllmProcess
from tests.reliability.rig import PATIENCE, Rig
from tests.support import oracle
from tests.worker.vllm.asking import Model, needs_vllm
from tests.worker.vllm.stand_in import StandIn

pytestmark = pytest.mark.slow

PICTURES = [picture(1, (128, 128)), picture(2, (200, 90))]
QUESTION = {
    "prompt": "What is this?",
    "images": [*map(file_of, PICTURES)],
    "detail": "high",
    "temperature": 0,
}
PARTS = [*({"type": "image", "image": each} for each in PICTURES), {"type": "text", "text": "What is this?"}]
LONG_LIST = {"type": "array", "items": {"enum": ["red", "blue", "green"]}, "minItems": 50, "maxItems": 50}


def rig_on(model, url, **settings):
    return Rig(model, backend="vllm", engine_url=url, encoder="torch", precision="fp32", **settings)


def transformers_answer(model, max_tokens):
    return oracle.generate(model, [{"role": "user", "content": PARTS}], max_tokens)[0]


async def test_a_job_outlives_deaths_of_vllm_unless_it_never_gets_further(spliced_model):
    server, loop = StandIn(spliced_model.family, spliced_model.name), asyncio.get_running_loop()
    await server.start()

    def call(coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    def scenario():
        with rig_on(spliced_model.name, server.url, encoders=0, max_tries=2) as rig:
            request = {"prompt": "Hello", "json_schema": LONG_LIST, "max_tokens": 30, "temperature": 0}

            def kill_under(job, times):
                for _ in range(times):
                    wait_until(lambda: rig.field(job, "state") == "running" and server.num_open, PATIENCE)
                    call(server.kill())
                    wait_until(lambda: rig.field(job, "state") != "running", PATIENCE)
                    server.tokens_left = 5  # three go to the check
                    call(server.start())
                    wait_until(lambda: server.tokens_left <= 2, PATIENCE)

            expected, server.tokens_left = rig.undisturbed(request), 0
            kill_under(job := rig.submit(request), 3)
            server.tokens_left = 10**6
            assert rig.answers(job) == expected

            server.tokens_left = 0
            kill_under(job := rig.submit(request), 4)
            error = wait_until(lambda: rig.logged(job).error, PATIENCE)
            assert error.code == "job_crashed" and "the last was vLLM" in error.message
            server.tokens_left = 10**6

            call(server.kill())
            server.name = "other"
            call(server.start())
            assert rig.workers[0].wait() == 1
            assert "serves other" in rig.workers[0].log().splitlines()[-1]

    await asyncio.to_thread(scenario)
    await server.kill()


@needs_vllm
def test_answers_equal_transformers_across_the_deaths_of_a_worker_and_of_vllm(tiny_model):
    with VllmProcess(tiny_model, *FLAGS) as vllm, rig_on(tiny_model, vllm.url) as rig:
        plain = QUESTION | {"max_tokens": 300}
        held = QUESTION | {"max_tokens": 400, "json_schema": LONG_LIST}
        [(expected, _, _)], expected_json = rig.undisturbed(plain), rig.undisturbed(held)
        assert expected == transformers_answer(tiny_model, 300)
        jsonschema.validate(json.loads(expected_json[0][1]), LONG_LIST)
        tower_passes = rig.wait_for_metric("intarsia_tiles_encoded_total", 1)

        cancelled = rig.submit(QUESTION | {"max_tokens": 700})
        rig.wait_for_tokens(cancelled)
        rig.jobs.cancel(cancelled)
        wait_until(lambda: vllm_metric(vllm, "num_requests_running") == 0, PATIENCE)
        assert vllm_metric(vllm, "generation_tokens_total") < 300 + len(expected_json[0][0]) + 700

        jobs = [rig.submit(held), rig.submit(plain)]
        for victim, count in ((rig.workers[0], 5), (vllm, 40)):
            for job in jobs:
                rig.wait_for_tokens(job, count)
            victim.kill()
            assert [rig.logged(job).status for job in jobs] == ["unfinished"] * 2
            victim.start()
        assert rig.answers(jobs[0]) == expected_json and rig.answers(jobs[1])[0][0] == expected
        assert rig.tower_passes() == tower_passes


@needs_vllm
@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        ("qwen2_vl", "--pipeline-parallel-size=1"),
        ("qwen2_5_vl", "--pipeline-parallel-size=1"),
        ("qwen3_vl", "--tensor-parallel-size=2"),
        pytest.param(
            "llava",
            "--pipeline-parallel-size=2",
            marks=pytest.mark.xfail(reason="vLLM's CPU build crashes even on plain text", strict=True),
        ),
    ],
)
def test_each_family_equals_transformers(family, ranks):
    model = tiny_checkpoint(family)
    with VllmProcess(model, *FLAGS, ranks) as vllm, rig_on(model, vllm.url) as rig:
        [(token_ids, _, _)] = rig.undisturbed(QUESTION | {"max_tokens": 32})
    assert token_ids == transformers_answer(model, 32)


@needs_vllm
@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        ("idefics3", (), "with --enable-prompt-embeds"),
        ("qwen3_vl", (*FLAGS, "--language-model-only"), "without --language-model-only"),
    ],
    ids=["lacking", "harmful"],
)
async def test_a_servers_flag_is_named(family, flags, message):
    model = Model(tiny_checkpoint(family))
    with VllmProcess(model.name, *flags) as vllm, pytest.raises(ConfigError, match=message):
        async with model.engine(vllm.url):
            pass


def vllm_metric(vllm, name):
    lines = http_get(f"{vllm.url}/metrics").decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))
