"""doctor, prepare and cache."""

import json
import os
import time

import pytest
from filelock import FileLock

from intarsia.settings import Settings
from intarsia_media.font_check import missing_scripts
from intarsia_runtime.artifacts import MANIFEST
from intarsia_stack.redis_binary import find_redis
from tests.cli.commands import run, the_one_line, tiny_flags


def test_doctor_gives_a_reason_for_all_that_it_passes_over(redis_url):
    report = json.loads(
        run("doctor", "--json", "--device=cpu", "--precision=fp32", "--redis-url", redis_url).stdout
    )
    assert [report[part]["chosen"] for part in ("device", "backend", "encoder")] == [
        "cpu",
        "openvino",
        "openvino",
    ]
    reasons = {each["name"]: each["reason"] for each in report["backend"]["passed_over"]}
    assert reasons.keys() == {"native", "torch", "vllm"}
    assert "fp32" in reasons["native"]
    assert report["redis"].endswith("answers")
    assert report["missing_fonts"] == missing_scripts(Settings())


@pytest.mark.parametrize("flags", [["--device", "cuda:99"], ["--encoder", "tensorrt", "--device", "cpu"]])
def test_doctor_fails_on_something_named_that_is_absent(flags):
    assert " ".join(flags[:2]) in the_one_line(run("doctor", *flags))


@pytest.mark.slow
def test_prepare_builds_both_halves(tmp_path):
    result = run("prepare", *tiny_flags(tmp_path))
    assert result.returncode == 0, result.stderr
    assert "Encoder: native" in result.stdout
    assert "Decoder: native" in result.stdout


def test_prune_removes_what_is_old_or_unfinished_but_not_a_running_build(tmp_path):
    artifacts = tmp_path / "artifacts"
    for name in ("new-1", "old-1", "killed-1.building-1", "running-1.building-2"):
        (artifacts / name).mkdir(parents=True)
        (artifacts / name / ("part" if "building" in name else MANIFEST)).write_text("{}")
    os.utime(artifacts / "old-1", (time.time() - 40 * 86400,) * 2)

    def cache(*arguments):
        return run("cache", *arguments, "--cache-dir", tmp_path).stdout

    with FileLock(artifacts / "running-1.lock"):
        assert cache("prune", "--dry-run").splitlines()[:-1] == ["killed-1.building-1", "old-1"]
        assert (artifacts / "old-1").exists()
        cache("prune")
    left = [(each["path"], each["bytes"], each["whole"]) for each in json.loads(cache("list", "--json"))]
    assert left == [(str(artifacts / "new-1"), 2, True), (str(artifacts / "running-1.building-2"), 2, False)]


def test_an_old_redis_on_path_and_a_half_installed_one_are_passed_over(tmp_path, monkeypatch):
    (tmp_path / "redis" / "bin").mkdir(parents=True)
    (tmp_path / "redis" / "bin" / "redis-server").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, version, found in (
        ("redis-server", "6.0.16", None),
        ("valkey-server", "8.1.0", "valkey-server"),
    ):
        (tmp_path / name).write_text(f"#!/bin/sh\necho server v={version}\n")
        (tmp_path / name).chmod(0o755)
        assert find_redis(tmp_path) == (found and tmp_path / found)
