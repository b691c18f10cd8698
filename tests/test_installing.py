"""`./run` in a real environment, with real uv and pip, and a folder of small wheels for an index."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import install
from testbed.redis_server import wait_until
from tests.conftest import ROOT

PYPROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "product"
version = "1"
dependencies = ["plain", "docling-core", "torch", "openvino"]
optional-dependencies.tensorrt = ["tensorrt"]
[tool.intarsia.parts]
documents = ["docling-core"]
torch = ["torch"]
openvino = ["openvino"]
"""
BACKEND = """
import shutil
def build_editable(folder, *_, **__):
    return shutil.copy("product-1-py3-none-any.whl", folder).rpartition("/")[2]
"""
# It stands in front of uv. While `hold` exists it leaves a package half written, as a stopped uv would.
UV = """#!/bin/sh
echo "$*" >> calls
if [ -e hold ]; then
    cp -r half/* .venv/lib/*/site-packages && touch held
    while [ -e hold ]; do sleep 0.05; done
    rm -r .venv/lib/*/site-packages/docling_core*
fi
case $* in *--torch-backend*) echo "PyTorch's index is out of reach"; exit 1 ;; esac
exec {uv} "$@"
"""


def write_wheel(folder, name, version, *needs):
    folder.mkdir(exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path := folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "main = lambda: print('ran')")
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {each}" for each in needs]))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
        if name == "product":
            wheel.writestr(f"{info}/entry_points.txt", "[console_scripts]\nintarsia = product:main")
    return path


class Clone:
    def __init__(self, root, venv):
        self.root = root
        shutil.copytree(venv, root / ".venv", symlinks=True)
        (self.site,) = root.glob(".venv/lib/*/site-packages")
        files = {name: (ROOT / name).read_text() for name in ("run", "scripts/install.py")} | {
            "pyproject.toml": PYPROJECT,
            "backend.py": BACKEND,
            "constraints.txt": "plain==1\ntyper==1\ndocling-core==1\ntorch==1\nopenvino==1\ntensorrt==1\n",
            "bin/uv": UV.format(uv=shutil.which("uv", path=f"{sys.prefix}/bin")),
            "bin/nvidia-smi": "#!/bin/sh\ncat card",
        }
        for name, text in files.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(0o755)
        for version in "12":
            for name in ("typer", "torch", "openvino", "tensorrt", "tensorrt_cu12"):
                write_wheel(root / "index", name, version)
            write_wheel(root / "index", "plain", version, "typer")
            write_wheel(root / "on-disk", "torch", f"{version}+cpu")
        with zipfile.ZipFile(write_wheel(root / "index", "docling_core", "1", "typer<2")) as wheel:
            wheel.extractall(root / "half", [name for name in wheel.namelist() if "dist-info" in name])
        write_wheel(root, "product", "1")
        (root / "uv.toml").write_text('no-index = true\nfind-links = ["index"]\ncache-dir = "cache"')

    def start(self, *arguments, program="run"):
        environment = {
            "PATH": f"{self.root}/bin:{os.defpath}",
            "PYTHON": sys.executable,
            "PYTHONPATH": f"{ROOT}/shared:{ROOT}/runtime",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": "on-disk",
        }
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [self.root / program, *arguments]
        return subprocess.Popen(command, env=environment, start_new_session=True, **pipes)

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        _, errors = process.communicate()
        assert process.returncode == status, errors
        return errors

    def start_and_hold(self, command):
        self.run("ask")
        (self.root / "hold").touch()
        process = self.start(command)
        wait_until((self.root / "held").exists)
        return process

    @property
    def installed(self):
        names = {path.stem for path in self.site.glob("*.dist-info")}
        return {name for name in names if not name.startswith(("pip", "setuptools", "product"))}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    subprocess.run([sys.executable, "-m", "venv", folder := tmp_path_factory.mktemp("venv")], check=True)
    return folder


@pytest.fixture
def clone(tmp_path, venv):
    if os.path.exists("/dev/nvidiactl"):  # noqa: PTH110
        pytest.skip("the machine's own GPU would be found")
    return Clone(tmp_path / "a clone", venv)


def test_the_lock_holds_only_versions_and_covers_the_project():
    pins = {}
    for line in re.findall(r"(?m)^[^#].*", (ROOT / "constraints.txt").read_text()):
        assert re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/]+)?", line)
        pins.setdefault(Requirement(line).name, []).append(line.split()[0].partition("==")[2])
    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needs = [Requirement(each) for each in file["project"]["dependencies"]]
    assert {name for part in install.PARTS.values() for name in part} <= {need.name for need in needs}
    for listed in (file["build-system"]["requires"], *install.EXTRAS.values()):
        needs += [Requirement(each) for each in listed if each != "pip"]
    for need in needs:
        versions = pins.get(canonicalize_name(need.name))
        assert versions and all(each in need.specifier for each in versions), f"{need}: run `./run lock`"


def test_each_command_gets_its_part_at_the_locked_versions(clone):
    assert clone.start("ask").communicate()[0] == "ran\n"
    assert clone.installed == {"plain-1", "typer-1"}
    clone.run("serve")
    assert clone.installed == {"plain-1", "typer-1", "docling_core-1"}
    assert clone.run("convert") == ""
    assert "there is no part tourch" in clone.run("install", "tourch", status=1)


def test_a_back_end_gets_its_part_with_the_cpus_torch_and_follows_the_lock(clone):
    clone.run("ask")
    program = "from intarsia_runtime.parts import need; need('openvino'); import torch, openvino"
    clone.run("-Bc", program, program=".venv/bin/python")
    assert clone.installed == {"plain-1", "typer-1", "torch-1+cpu", "openvino-1"}
    assert clone.run("-Bc", program, program=".venv/bin/python") == ""
    lock = clone.root / "constraints.txt"
    lock.write_text(lock.read_text().replace("torch==1", "torch==2").replace("plain==1", "plain==2"))
    clone.run("ask")
    clone.run("-Bc", program, program=".venv/bin/python")
    assert clone.installed == {"plain-2", "typer-1", "torch-2+cpu", "openvino-1"}


def test_with_no_cpu_build_the_usual_one_is_not_taken_but_the_users_own_is_kept(clone):
    shutil.rmtree(clone.root / "on-disk")
    assert "PyTorch's index is out of reach" in clone.run("install", "torch", status=1)
    assert clone.installed == {"plain-1", "typer-1"}
    with zipfile.ZipFile(write_wheel(clone.root, "torch", "2+xpu")) as wheel:
        wheel.extractall(clone.site)
    clone.run("install")
    assert {"torch-2+xpu", "openvino-1"} < clone.installed


@pytest.mark.parametrize(
    ("card", "builds", "tensorrt"),
    [
        ("580.65.06, 9.0", [], {"tensorrt-1"}),
        ("550.54, 8.6", ["auto"], {"tensorrt_cu12-1"}),
        ("580.65.06, 7.0", ["cu126"], set()),
    ],
)
def test_a_gpu_gets_builds_that_it_can_run_at_once(clone, card, builds, tensorrt):
    (clone.root / "card").write_text(card)
    assert ("the GPU cannot be used" in clone.run("ask")) == bool(builds)  # their index is out of reach
    assert re.findall(r"--torch-backend=(\w+)", (clone.root / "calls").read_text()) == builds
    assert clone.installed == {"plain-1", "typer-1", "torch-1"} | tensorrt
    assert clone.run("ask") == ""


def test_a_failure_names_its_cause_and_serve_goes_on(clone):
    write_wheel(clone.root / "index", "docling_core", "1", "typer>=2")
    errors = clone.run("convert", status=1)
    assert "typer>=2" in errors and "network" not in errors
    assert clone.run("serve").endswith("serving with the packages that are installed\n")


def test_two_commands_take_turns_and_install_once(clone):
    first, second = clone.start_and_hold("convert"), clone.start("serve")
    assert second.stderr.readline() == "Waiting for another command's installation\n"
    (clone.root / "hold").unlink()
    assert (first.communicate()[0], second.communicate()) == ("ran\n", ("ran\n", ""))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_installation_stops_serve_and_is_mended(clone, number):
    process = clone.start_and_hold("serve")
    os.killpg(process.pid, number)
    assert process.communicate()[0] == ""
    (clone.root / "hold").unlink()
    clone.run("convert")
    assert (clone.site / "docling_core.py").exists()
