import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from intarsia import Client
from testbed.redis_server import wait_until
from testbed.stack import http_get
from tests.cli.commands import SAMPLE, is_alive, run, running, the_one_line, tiny_flags

FREE_PORTS = ("--port=0", "--grpc-port=0")


def addresses(serve):
    serve.wait_for(lambda: "OpenAI API" in serve.stdout, "the addresses")
    return dict(re.findall(r"^  (\w+(?: \w+)?) +(\S.*)$", serve.stdout, re.MULTILINE))


def answer(printed, tmp_path):
    model = next(flag for flag in tiny_flags(tmp_path) if flag.startswith("--model=")).partition("=")[2]
    with Client(printed["Queue Redis"], model=model) as client:
        return client.wait(client.submit("What?", [SAMPLE], max_tokens=4), timeout=300)


@pytest.mark.slow
def test_a_stack_heals_stops_cleanly_and_keeps_its_cache(tmp_path):
    command = ("serve", *FREE_PORTS, *tiny_flags(tmp_path), "--api-key=hunter2")
    with running(tmp_path, *command) as serve:
        printed = addresses(serve)
        http_get(printed["Playground"] + "readyz")
        first = answer(printed, tmp_path)
        assert first.timeline.cached_pieces == 0
        assert not any("hunter2" in " ".join(child.cmdline()) for child in serve.children())

        status = json.loads(run("status", "--json", "--data-dir", tmp_path).stdout)
        assert sorted(process["role"] for process in status["processes"]) == ["encoder", "gateway", "worker"]
        assert "another `intarsia serve`" in the_one_line(run(*command))

        victims = [*serve.children("worker"), *serve.children("gateway")]
        victims += [child for child in serve.children() if "queue.sock" in " ".join(child.cmdline())]
        assert len(victims) == 3
        for victim in victims:
            victim.kill()
        serve.wait_for(lambda: serve.stderr.count("restarting") == 3, "the restarts")
        serve.wait_for(lambda: "gateway@" in run("status", "--data-dir", tmp_path).stdout, "Redis")
        assert answer(printed, tmp_path).text == first.text
        serve.wait_for(lambda: is_ready(printed), "the gateway, on its old port")

        serve.children()
        serve.process.terminate()
        assert serve.process.wait(120) == 0
        serve.assert_all_gone()
        assert "Traceback" not in serve.stderr
    assert "no `intarsia serve` is running" in the_one_line(run("status", "--data-dir", tmp_path))

    with running(tmp_path, *command, "--encoders=2") as serve:
        printed = addresses(serve)
        assert len(set(printed["Vision gRPC"].split(", "))) == 2
        again = answer(printed, tmp_path)
        assert (again.text, again.timeline.cached_pieces) == (first.text, first.timeline.pieces)

        serve.children()
        serve.process.kill()
        serve.assert_all_gone()


def is_ready(printed):
    try:
        return http_get(printed["Playground"] + "readyz") is not None
    except OSError:
        return False


def test_a_port_in_use_ends_it_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "--port", port, "--workers=0", "--encoders=0", "--data-dir", tmp_path)
    assert str(port) in the_one_line(result)


def test_with_a_named_redis_it_starts_none(tmp_path, redis_url):
    flags = ("--workers=0", "--encoders=0", "--data-dir", tmp_path / "data", "--redis-url", redis_url)
    with running(tmp_path, "serve", *FREE_PORTS, *flags) as serve:
        assert "Queue Redis" not in addresses(serve)
        assert not any("redis" in child.name() for child in serve.children())
        serve.process.send_signal(signal.SIGINT)
        assert serve.process.wait(60) == 0
        serve.assert_all_gone()
    assert not (tmp_path / "data").exists()


@pytest.mark.slow
def test_on_an_accelerator_workers_wait_for_the_other_roles(tmp_path, tiny_model):
    flags = ("--device=cuda:99", "--encoders=0", "--model", tiny_model, "--data-dir", tmp_path)
    result = run("serve", *FREE_PORTS, *flags)
    *earlier, last = result.stderr.splitlines()
    assert any("gateway: listening" in line for line in earlier)
    assert (result.returncode, last.startswith("intarsia: --device cuda:99")) == (1, True)


PARENT = """
import sys, time
from intarsia_stack.processes import Child, Nursery
nursery = Nursery()
Child(nursery, "shell", ["/bin/sh", "-c", "sleep 600 & sleep 600"]).start()
print(nursery.folder, flush=True)
time.sleep(600)
"""


def test_killing_the_parent_ends_grandchildren_and_removes_its_files():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            folder = Path(parent.stdout.readline().strip())
            family = psutil.Process(parent.pid)
            wait_until(lambda: sum(each.name() == "sleep" for each in family.children(recursive=True)) == 2)
            descendants = family.children(recursive=True)
            assert folder.is_dir()
        finally:
            parent.kill()
    wait_until(lambda: not any(map(is_alive, descendants)))
    assert not folder.exists()
