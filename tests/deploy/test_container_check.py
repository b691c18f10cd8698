"""The script's own logic. Stand-ins take the place of the engines, which no test may count on."""

import json
import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from scripts import check_containers
from scripts.containers import Failure, checks
from scripts.containers.compose import ROLES
from scripts.containers.emulated.unit import documented_unit
from scripts.containers.gateway import Gateway


@pytest.fixture
def run_with(tmp_path):
    """Runs the script where each engine is this shell code. Gives its error and the engines' calls."""

    def run(*flags, **engines):
        for name, code in engines.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@" >> "{tmp_path}/calls"\n{code}\n')
            (tmp_path / name).chmod(0o755)
        command = [sys.executable, "-S", check_containers.__file__, *flags]  # -S: with no package
        done = subprocess.run(command, env={"PATH": tmp_path}, capture_output=True, text=True)
        assert done.returncode == 1 and "PASSED" not in done.stdout
        return done.stderr, (tmp_path / "calls").read_text().splitlines()

    return run


def test_a_refusal_is_told_in_the_engines_own_words_and_nothing_else_is_tried(run_with):
    error, calls = run_with("--base=mine", podman="echo 'Operation not permitted' >&2; exit 126")
    assert (
        "docker: it is not installed\n  podman: it cannot run a container: Operation not permitted" in error
    )
    assert calls == ["podman run --rm mine true"]


def test_a_stack_that_does_not_start_shows_its_logs_and_is_removed(run_with):
    error, calls = run_with(docker='case "$*" in *"up --wait") exit 3;; esac')
    assert error == "FAILED: `compose up` exited with 3\n"
    verbs = [next(word for word in call.split()[2:] if word[0] != "-") for call in calls[2:]]
    assert verbs == ["build", "up", "logs", "down"]
    assert all("--project-name=intarsia-check-" in call for call in calls[2:])  # never the user's own stack


def test_compose_takes_the_given_images_and_none_of_the_users_servers(run_with, conda_forge, tmp_path):
    (tmp_path / "env").write_text("INTARSIA_REDIS_URL=redis://production\n")
    program = f"{conda_forge('docker-compose')}/docker-compose --env-file={tmp_path}/env"
    config = f'{program} "$2" "$3" "$4" config --format json > {tmp_path}/config'
    run_with("--base=mine", "--redis-image=its", docker=f'case "$*" in *build) {config}; exit 1;; esac')
    services = json.loads((tmp_path / "config").read_text())["services"]
    assert [services[name]["image"] for name in ("secrets", "queue", "cache")] == ["its"] * 3
    for role in ROLES:
        assert services[role]["build"]["args"] == {"BASE": "mine", "PARTS": ""}
        assert services[role]["environment"]["INTARSIA_REDIS_URL"] == ""  # so the generated one counts


@pytest.mark.slow
def test_the_questions_are_asked_of_a_real_stack(tiny_stack, capsys):
    def compose(*arguments, given):
        command = [sys.executable, *arguments[arguments.index("-c") :]]
        variables = {"INTARSIA_REDIS_URL": tiny_stack.queue.url, "INTARSIA_CACHE_URL": tiny_stack.cache.url}
        return subprocess.check_output(command, input=given, text=True, env=os.environ | variables)

    gateway = compose.gateway = Gateway(tiny_stack.base_url.removeprefix("http://"), "any")
    found = checks.look_inside(compose)
    with pytest.raises(Failure, match="the queue answers rightly"):  # the weights are random
        checks.check_answers(compose, found, "red house")
    checks.check_answers(compose, found, None)
    checks.check_documents(compose, found)
    assert "ok: HTTP gives the same answer" in capsys.readouterr().out
    assert gateway.finished(found["job"])["choices"][0]["message"]["content"] == found["answer"]
    assert gateway.processes("worker") == gateway.processes("encoder") == 1
    with pytest.raises(Failure, match="answered 404"):
        gateway.finished(found["job"][:-8] + "0" * 8)


@pytest.mark.parametrize(
    ("rest", "resumptions", "failure"),
    [("bc", 1, None), ("abc", 1, "nothing is repeated"), ("c", 1, "or lost"), ("bc", 0, "mid-answer")],
)
def test_a_kill_counts_only_if_it_cuts_an_answer_that_then_ends_whole(rest, resumptions, failure):
    calls = []

    def stream(body):
        yield from "abc" if ("kill", "one") in calls else "a" + rest

    def metric(name):
        return {"": resumptions * (("kill", "one") in calls)}

    compose = SimpleNamespace(
        gateway=SimpleNamespace(stream=stream, metric=metric),
        containers=lambda service: ["one", "other"],
        ask_engine=lambda *arguments: calls.append(arguments),
    )
    with pytest.raises(Failure, match=failure) if failure else nullcontext():
        checks.check_a_kill(compose)
    assert calls == [("pause", "other"), ("kill", "one"), ("unpause", "other")]


def test_the_manual_has_one_systemd_unit_for_the_emulated_machine_to_run():
    assert "\nExecStart=%h/.local/bin/intarsia serve\n" in documented_unit()
