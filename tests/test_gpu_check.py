import os
import re
import signal
import subprocess
import sys
import zipfile
from importlib import metadata

import psutil
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from intarsia_runtime.devices import has_driver
from scripts import check_gpu
from scripts.check_gpu import Part
from testbed.tiny_models import cache_folder


def with_requirements(names):
    found, waiting = set(), list(names)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in found:
            found.add(name)
            installed = next(iter(metadata.distributions(name=name)), None)
            needs = map(Requirement, (installed and installed.requires) or ())
            waiting += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
    return found


@pytest.fixture
def run_bare(tmp_path):
    """Runs the script where only the packages that it names can be imported. Gives its status and report."""
    allowed = with_requirements([*check_gpu.EXPECTED, *check_gpu.GATHERED]) | {"intarsia"}
    owners = metadata.packages_distributions()
    absent = {module for module, names in owners.items() if not allowed & set(map(canonicalize_name, names))}
    absent -= {*sys.stdlib_module_names, *(path.name for path in check_gpu.ROOT.iterdir())}
    assert {"redis", "grpc", "openvino", "gguf"} <= absent
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")

    def run(*flags, **variables):
        command = [sys.executable, check_gpu.__file__, *flags]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": tmp_path, **variables})
        return done.returncode, (tmp_path / "gpu-report.md").read_text()

    return run


@pytest.mark.slow
def test_the_rehearsal_imports_only_what_a_gpu_machine_has_or_is_given(run_bare):
    # Every file is collected. Of the tests that repeat for each decoder, one is enough.
    chosen = "test_encoders_on_gpus or (any_chunks and auto) or not_finite or GPU"
    chosen = f"({chosen}) and not models_on_gpus or (sound_on and auto and (gemma4_moe or siglip))"
    status, report = run_bare(
        "--rehearse", INTARSIA_CACHE_DIR=str(cache_folder().parent), PYTEST_ADDOPTS=f"-k '{chosen}'"
    )
    assert status == 0, report
    for test in ("encoders_on_gpus", "runners_match_transformers", "recurrent_layers", "device_sampling"):
        assert re.search(rf"test_{test}\.py::.* PASSED", report)
    assert len(re.findall(r"test_models_on_gpus\.py::.* PASSED", report)) == 2
    assert "| tiny | torch, cuda:0, bf16 |" in report and "| tiny | native, cpu, int8 | 1 |" in report
    assert len(re.findall(r"times Transformers' speed, \d+% of the bandwidth's limit", report)) == 2


@pytest.mark.skipif(has_driver("cuda") or has_driver("xpu"), reason="this machine may have an accelerator")
def test_a_machine_with_no_gpu_fails_and_is_told_why(run_bare):
    status, report = run_bare()
    assert status == 1 and "cuda: no NVIDIA driver was found" in report and "| passed |" not in report


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Runs programs as parts, with equal shares of the time."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    monkeypatch.setattr(check_gpu, "GRACE_SECONDS", 0.2)

    def run(programs, seconds=600, wheels=()):
        groups = [(1, [Part(name, ["-c", program])]) for name, program in programs.items()]
        passed = check_gpu.check(groups, wheels, tmp_path / "report.md", "Title", seconds)
        return passed, (tmp_path / "report.md").read_text()

    return run


def test_a_part_that_fails_or_crashes_is_reported_and_the_next_one_runs(check, tmp_path):
    with zipfile.ZipFile(wheel := tmp_path / "a.whl", "w") as archive:
        archive.writestr("gathered.py", "print('from the wheel')")
    crash = "import os; print('so far'); os.kill(os.getpid(), 9)"
    passed, report = check({"a": "1 / 0", "b": crash, "c": "import gathered"}, wheels=[wheel])
    outcomes = re.findall(r"^\| [abc] \| (.*?) \|", report, re.M)
    assert not passed and outcomes == ["FAILED with status 1", "FAILED with status -9", "passed"]
    assert "ZeroDivisionError" in report and "so far" in report and "from the wheel" in report


def test_a_part_that_hangs_is_ended_and_leaves_the_others_their_time(check):
    deaf = "import os, signal; signal.signal(2, signal.SIG_IGN); print('pid', os.getpid()); signal.pause()"
    passed, report = check({"a": deaf, **dict.fromkeys("bcdefghij", "")}, seconds=30)
    assert not passed and "| a | OUT OF TIME |" in report and report.count("| passed |") == 9
    assert not psutil.pid_exists(int(re.search(r"pid (\d+)", report)[1]))
