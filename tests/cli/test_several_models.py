"""`serve` with several models, each loaded on demand."""

import asyncio
import json
import re
from contextlib import aclosing, contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest

from intarsia import AsyncClient, Client
from intarsia.errors import InvalidRequest, Unavailable
from intarsia.queue import JobQueue
from intarsia.settings import load_settings
from intarsia_stack import on_demand
from intarsia_stack.supervisor import local_stack
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import SAMPLE, run, running, the_one_line
from tests.gateway.calls import CHAT, ENDLESS, chat, error_of, http_client, image_part

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seeing():
    return str(tiny_checkpoint("idefics3"))


@pytest.fixture(scope="module")
def reading():
    return str(tiny_checkpoint("llama"))


def flags_for(tmp_path, *models, **settings):
    own = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    shared = {"--data-dir": tmp_path, "--device": "cpu", "--encoder-nice": 0}
    return [*(f"--model={model}" for model in models), *(f"{k}={v}" for k, v in (shared | own).items())]


@contextmanager
def serving(tmp_path, *models, **settings):
    with running(tmp_path, "serve", *flags_for(tmp_path, *models, port=0, grpc_port=0, **settings)) as serve:
        serve.wait_for(lambda: "OpenAI API" in serve.stdout, "the addresses")
        printed = dict(re.findall(r"^  (\w+(?: \w+)?) +(\S.*)$", serve.stdout, re.MULTILINE))
        serve.redis_url = printed["Queue Redis"]
        with http_client(SimpleNamespace(base_url=printed["Playground"])) as serve.http:
            yield serve
        serve.children()
        serve.process.terminate()
        assert serve.process.wait(120) == 0
        serve.assert_all_gone()
        assert "Traceback" not in serve.stderr


def processes(serve, model, role="worker"):
    found = []
    for child in serve.children(role):
        with suppress(psutil.Error):
            found += [child] if child.environ().get("INTARSIA_MODEL") == model else []
    return found


def wait_until_unloaded(serve):
    serve.wait_for(lambda: not serve.children("worker") and not serve.children("vision"), "the unloading")


def test_each_loads_by_any_door_and_keeps_its_embeddings_while_unloaded(tmp_path, seeing, reading):
    names = {"alias": f"gpt-4o={seeing}", "default_model": reading}
    with serving(tmp_path, seeing, reading, unload_seconds=1, stranded_seconds=0, **names) as serve:
        http = serve.http
        listed = {each["id"]: each["max_model_len"] for each in http.get("/v1/models").json()["data"]}
        assert listed == {seeing: 4096, reading: 4096, "gpt-4o": 4096}
        assert http.get("/readyz").status_code == 200
        assert "only text" in error_of(http.post(CHAT, json=chat(image_part(1), model="x")), 400)["message"]
        assert not serve.children("worker") and not serve.children("vision")

        assert http.post(CHAT, json=chat(model="llava:7b")).json()["model"] == reading
        assert "vision service" not in serve.stderr and not processes(serve, seeing)

        with Client(serve.redis_url, model="gpt-4o") as client:
            [pieces] = client.embed([SAMPLE])
            assert not any(piece.cached for piece in pieces)
            wait_until_unloaded(serve)
            result = client.wait(client.submit("What?", [SAMPLE], max_tokens=4), timeout=300)
            assert result.timeline.cached_pieces == result.timeline.pieces == len(pieces)

        wait_until_unloaded(serve)
        asked = run("ask", "Why?" * 400, "--json", "--max-tokens=2", "--redis-url", serve.redis_url)
        assert json.loads(asked.stdout)["model"] == reading
        wait_until_unloaded(serve)
        usage = http.post(CHAT, json=chat("Why?" * 400, model=reading)).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 64 > 512
        wait_until_unloaded(serve)
        assert re.search(rf"{re.escape(seeing)} +unloaded", run("status", "--data-dir", tmp_path).stdout)


def test_a_job_is_finished_whichever_process_is_killed_while_it_loads_or_runs(tmp_path, seeing, reading):
    options = {"max_tokens": 1500, "seed": 1, "temperature": 0}
    settings = {"lease_seconds": 1, "speculative_tokens": 0, "unload_seconds": 1}
    with running(tmp_path, "serve", *flags_for(tmp_path, seeing, reading, port=0, **settings)) as serve:
        serve.wait_for(lambda: "Queue Redis" in serve.stdout, "the addresses")
        with Client(serve.stdout.split()[-1], model=reading) as client:
            job_id = client.submit("Why?", **options)
        serve.wait_for(lambda: processes(serve, reading), "the loading")
    serve.assert_all_gone()

    with (
        serving(tmp_path, seeing, reading, **settings) as serve,
        Client(serve.redis_url, model=reading) as client,
    ):
        serve.wait_for(lambda: processes(serve, reading), "the loading, for the job that was left")
        processes(serve, reading)[0].kill()
        next(iter(client.stream(job_id)))
        processes(serve, reading)[0].kill()
        answer = client.wait(job_id, timeout=300)
        assert serve.stderr.count("restarting worker") == 2
        assert answer.text == client.wait(client.submit("Why?", **options), timeout=300).text


def test_one_that_does_not_fit_or_load_says_so_and_a_bad_name_ends_the_start(tmp_path, seeing, reading):
    with serving(tmp_path, seeing, reading, kv_cache_mb=2**26) as serve:
        message = error_of(serve.http.post(CHAT, json=chat(model=reading)), 503)["message"]
        assert message.startswith(f"cannot load {reading}: it does not fit in memory: it needs at least")
        assert error_of(serve.http.post(CHAT, json=chat()), 404)["code"] == "model_not_found"
        with Client(serve.redis_url, model=seeing) as client, pytest.raises(Unavailable, match="not fit"):
            client.embed([SAMPLE])
    with serving(tmp_path, seeing, reading, kv_cache_mb=1, max_model_len=10**6) as serve:
        message = error_of(serve.http.post(CHAT, json=chat(model=reading)), 503)["message"]
        assert re.match("cannot load .* cannot hold 4096 tokens", message)
    flags = flags_for(tmp_path, seeing, tmp_path / "absent", port=0, log_level="warning")
    assert "absent is neither a folder" in the_one_line(run("serve", *flags))


async def test_models_that_do_not_fit_together_take_turns(tmp_path, reading, monkeypatch, caplog):
    monkeypatch.setattr(on_demand, "available_memory", lambda: int(1.5 * on_demand.PROCESS_BYTES))
    monkeypatch.setattr(on_demand, "TURN_SECONDS", 0.1)
    caplog.set_level("INFO", "intarsia_stack")
    other = str(tiny_checkpoint("qwen2"))
    settings = load_settings(data_dir=tmp_path, port=0, device="cpu", drain_seconds=0)
    async with local_stack(settings, serving=True, on_demand=[reading, other]) as stack:
        url = stack.settings.redis_url
        async with AsyncClient(url, model=reading) as busy, AsyncClient(url, model=other) as newcomer:
            endless = await busy.submit("Why?", **ENDLESS)
            async with aclosing(busy.stream(endless)) as deltas:
                await anext(deltas)
            assert (await newcomer.wait(await newcomer.submit("Why?", max_tokens=2), timeout=300)).text
            assert f"unloading {reading} to make room for {other}" in caplog.text

            stopped_at = len(await JobQueue(busy._redis, settings).read_log(endless))
            async with asyncio.timeout(300), aclosing(busy.stream(endless, after=stopped_at)) as deltas:
                await anext(deltas)
            assert f"unloading {other} to make room for {reading}" in caplog.text


@pytest.mark.parametrize("unload_seconds", [0, 1])
def test_a_single_text_model_is_loaded_at_the_start_with_no_vision_service(tmp_path, reading, unload_seconds):
    with serving(tmp_path, reading, unload_seconds=unload_seconds) as serve:
        assert f"serving {reading}: backend" in serve.stderr and not serve.children("vision")
        assert serve.http.get("/readyz").status_code == 200
        if unload_seconds:
            wait_until_unloaded(serve)
        with Client(serve.redis_url) as client, pytest.raises(InvalidRequest, match="only text"):
            client.wait(client.submit("What?", [SAMPLE]), timeout=300)


def test_ask_batch_and_prepare_wait_for_no_vision_service(tmp_path, reading):
    flags = flags_for(tmp_path, reading)
    assert "Encoder" not in (prepared := run("prepare", *flags)).stdout and "Decoder" in prepared.stdout
    assert "reads only text" in the_one_line(run("ask", "What?", SAMPLE, *flags))
    lines = [
        {"custom_id": str(n), "method": "POST", "url": CHAT, "body": chat(*parts)}
        for n, parts in enumerate([["Why?"], [image_part(1)]])
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    result = run("batch", tmp_path / "in.jsonl", "--out", tmp_path / "out.jsonl", *flags)
    assert "1 rows answered, 1 failed" in result.stderr and "reads only text" in result.stderr
