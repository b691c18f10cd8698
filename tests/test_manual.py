"""The manual's commands and examples, run as they are written, on the real default models."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import click
import pytest
from PIL import Image

from intarsia_cli.main import COMMANDS, intarsia
from testbed.image_origin import image_origin
from testbed.videos import numbered_video
from tests.support.text_pdfs import text_pdf

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path.read_text() for path in sorted(ROOT.glob("docs/*.md"))}
# Their commands need an installer, an engine, a cluster or a GPU. The checks in scripts/ run those.
OPERATIONS = {"install", "deployment", "hardware", "security", "vllm"}
FOREIGN_FLAGS = {
    "--reinstall",
    "--scale",
    "--build",
    "--emulated",
    "--default_lua_flags",
    "--gather",
    "--rehearse",
}
FOREIGN_FLAGS |= {"--tensor-parallel-size", "--reasoning-parser", "--served-model-name"}
ADDRESS, ORIGIN = "http://127.0.0.1:8000", "https://example.com"
RECEIPT = ["", "Harbour Store", "Date: 22/04/2026", "Rope 12.50", "Lamp 30.00", "Total: 42.50"]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line for line in lines if line.strip() and not line.startswith("#")]


def environment(data_dir, **more):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    places = {"INTARSIA_DATA_DIR": str(data_dir), "INTARSIA_PORT": "0", "INTARSIA_GRPC_PORT": "0"}
    return os.environ | places | {"PATH": path, "no_proxy": "127.0.0.1", "PYTHONUTF8": "1"} | more


@contextmanager
def serving(command, env):
    with subprocess.Popen(
        ["sh", "-c", f"exec {command}"], env=env, stdout=subprocess.PIPE, text=True
    ) as serve:
        try:
            addresses = (found[1] for line in serve.stdout if (found := re.search(r"(http\S+)/v1", line)))
            address = next(addresses, None)
            assert address, f"{command} did not start"
            yield address
        finally:
            serve.terminate()
    assert serve.returncode == 0


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the manual names."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("photos", "reports", "receipts"):
        (folder / name).mkdir()
    Image.open(ROOT / "docs/images/sample.png").convert("RGB").resize((400, 300)).save(folder / "photo.jpg")
    shutil.copy(folder / "photo.jpg", folder / "photos")
    (folder / "reports/report.pdf").write_bytes(text_pdf(["", "The harbour opens in May."]))
    (folder / "invoice.pdf").write_bytes(text_pdf(RECEIPT))
    shutil.copy(folder / "invoice.pdf", folder / "receipts")
    (folder / "clip.mp4").write_bytes(numbered_video())
    (folder / "receipt.json").write_text(*blocks("batch", "json"))
    return folder


@pytest.fixture(scope="module")
def localised(home):
    """Points an example at a real server and a real host of pictures."""
    with image_origin(lambda name: (home / name).read_bytes()) as origin:
        env = environment(home / "served", INTARSIA_ALLOW_HOST=origin.removeprefix("http://"))
        with serving("intarsia serve", env) as address:
            yield lambda text: text.replace(ADDRESS, address).replace(ORIGIN, origin)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page not in OPERATIONS and (commands(page) or blocks(page, "python"))]
)
def test_a_pages_commands_and_examples_run(page, home, localised, tmp_path):
    shutil.copytree(home, folder := tmp_path / "home", ignore=shutil.ignore_patterns("served"))
    env = environment(tmp_path / "data")

    def run(*command):
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command[-1]}\n{done.stdout}{done.stderr}"
        return done.stdout

    for command in commands(page):
        if command.startswith("intarsia serve"):
            with serving(command, env):
                continue
        run("sh", "-c", localised(command))
        for output in re.findall(r"--out (\S+)", command):
            assert (folder / output).exists()
    if program := "\n".join(blocks(page, "python")):
        assert run(sys.executable, "-c", localised(program)).strip()


def test_every_flag_that_the_manual_names_exists():
    context = click.Context(intarsia)
    found = [intarsia, *(intarsia.get_command(context, name) for name in COMMANDS)]
    found += [inner for each in found[1:] for inner in getattr(each, "commands", {}).values()]
    flags = {name for each in found for param in each.get_params(context) for name in param.opts}
    prose = re.sub(r"(?ms)^```.*?^```", "", "\n".join(PAGES.values()))
    assert set(re.findall(r"[` ](--[a-z][\w-]+)", prose)) - flags - FOREIGN_FLAGS == set()


def test_the_manual_stays_short():
    readme = len((ROOT / "README.md").read_text().split())
    assert readme <= 800
    assert readme + sum(len(page.split()) for page in PAGES.values()) <= 25_000
