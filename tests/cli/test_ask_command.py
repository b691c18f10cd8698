import asyncio
import functools
import json
import os
import signal
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from intarsia.errors import Unavailable
from intarsia.settings import load_settings
from intarsia_pipelines.runs import fleet_watch
from intarsia_pipelines.runs.arguments import hosts_of
from intarsia_pipelines.runs.fleets import open_fleet
from intarsia_stack.processes import free_port
from tests.cli.commands import SAMPLE, run, running, the_one_line, tiny_flags


@pytest.fixture
def ask_fleet(tiny_stack):
    return functools.partial(run, "ask", INTARSIA_REDIS_URL=tiny_stack.settings.redis_url)


@pytest.fixture
def sample_url():
    handler = functools.partial(SimpleHTTPRequestHandler, directory=SAMPLE.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{SAMPLE.name}"
        server.shutdown()


def test_a_missing_file_fails_before_anything_starts(tmp_path):
    result = run("ask", "What?", tmp_path / "no such.jpg", "--data-dir", tmp_path / "data")
    assert "no such.jpg: No such file" in the_one_line(result)
    assert not (tmp_path / "data").exists()


def test_an_unreachable_redis_is_named_without_its_password():
    port = free_port()
    line = the_one_line(run("ask", "What?", "--redis-url", f"redis://:hunter2@127.0.0.1:{port}"))
    assert f"cannot reach Redis at 127.0.0.1:{port}" in line
    assert "hunter2" not in line


def test_a_fleet_with_no_worker_is_refused(redis_url):
    assert "no worker is running" in the_one_line(run("ask", "What?", "--redis-url", redis_url))


async def test_waiting_ends_when_the_workers_stay_away(redis_url, monkeypatch):
    monkeypatch.setattr(fleet_watch, "OUTAGE_SECONDS", 0)
    async with open_fleet(load_settings(redis_url=redis_url)) as fleet:
        with pytest.raises(Unavailable, match="no worker"):
            await fleet_watch.while_served(asyncio.Event().wait(), fleet, "model", needs_encoder=False)


def test_only_hosts_that_the_user_typed_are_allowed():
    images = [
        "http://a:b@NAS.local:81/x",
        "https://[::1]/x",
        "photo.jpg",
        "http://*/x",
        "http://a,*/x",
        "http://[",
    ]
    assert hosts_of(images) == ["nas.local", "::1"]


@pytest.mark.slow
def test_the_streamed_answer_is_the_clients(tiny_stack, ask_fleet):
    with tiny_stack.client() as client:
        expected = client.wait(client.submit("What?", [SAMPLE], max_tokens=12, detail="low")).text
    result = ask_fleet("What?", SAMPLE, "--max-tokens=12", "--detail=low")
    assert (result.returncode, result.stdout) == (0, expected.lstrip() + "\n")
    assert "--max-tokens" in result.stderr


@pytest.mark.slow
def test_a_schema_saved_as_utf_16_shapes_the_answer(ask_fleet, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": ["red", "blue"]}', encoding="utf-16")
    assert json.loads(ask_fleet("Colour?", "--schema", tmp_path / "schema.json").stdout) in ("red", "blue")


@pytest.mark.slow
def test_a_prompt_over_the_limit_gets_one_line(ask_fleet):
    assert "the limit is" in the_one_line(ask_fleet("qz " * 6000))


@pytest.mark.slow
def test_its_own_stack_keeps_embeddings_between_runs_and_allows_the_users_host(tmp_path, sample_url):
    def ask(image):
        result = run("ask", "What?", image, "--json", "--max-tokens=4", *tiny_flags(tmp_path))
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    first, second = ask(sample_url), ask(SAMPLE)
    assert first["timeline"]["cached_pieces"] == 0
    assert second["timeline"]["cached_pieces"] == second["timeline"]["pieces"] > 0
    assert (second["text"], second["usage"]["completion_tokens"]) == (first["text"], 4)


@pytest.mark.slow
def test_a_file_that_is_no_image_gets_one_line_even_with_a_damaged_cache(tmp_path):
    (tmp_path / "one-off-cache").mkdir()
    (tmp_path / "one-off-cache" / "cache.rdb").write_text("REDIS0011 cut short")
    (tmp_path / "notes.jpg").write_text("Buy milk.")
    line = the_one_line(run("ask", "What?", tmp_path / "notes.jpg", *tiny_flags(tmp_path)))
    assert "image 1" in line


def test_a_fault_that_all_children_share_is_shown_once(tmp_path):
    result = run("ask", "What?", SAMPLE, "--model", tmp_path, "--data-dir", tmp_path / "data")
    assert "config.json" in the_one_line(result)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["starting", "answering"])
def test_ctrl_c_leaves_no_process(tmp_path, moment):
    with running(
        tmp_path, "ask", "What?", "--max-tokens=4000", "--temperature=1", *tiny_flags(tmp_path)
    ) as ask:
        ask.wait_for(lambda: ask.children("worker") and (moment == "starting" or ask.stdout), moment)
        assert not ask.children("vision"), "a text-only question needs no encoder"
        os.killpg(ask.process.pid, signal.SIGINT)
        assert ask.process.wait(60) == 130
        ask.assert_all_gone()
        assert "Traceback" not in ask.stderr
