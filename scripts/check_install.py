"""Install Intarsia into new environments outside the checkout, and use it there. Needs uv.

clone       clone the last commit, and run the README's commands there, in its order
wheel, git  install the working tree's wheel, or the last commit, as a tool; run the README's commands with
            it, and then `ask` and `serve` with no hub
lowest      install the lowest versions that pyproject.toml allows, then run a subset of the tests
"""

import argparse
import base64
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT))

from tests.support.text_pdfs import text_pdf  # noqa: E402

SAMPLE = ROOT / "docs" / "images" / "sample.png"
QUESTION, ANSWER = "What colour is the house?", "red"
SENTENCE = "The harbour opens in May."
LOCKED = ["--constraints", ROOT / "constraints.txt"]
TEST_TOOLS = ["pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "openai", "trustme"]
SUBSET = [
    "tests/pipelines/catalogues/test_batch_reading.py",
    "tests/cli/test_flags.py",
    "tests/deploy/test_redis_urls.py",
    "tests/deploy/test_traces.py",
    "tests/worker/text/test_prompts.py",
    "tests/gateway/openai/test_chat_completions.py",
    "tests/gateway/openai/test_files_and_batches.py",
    "tests/media/test_image_decoding.py",
    "tests/media/test_pdf_pages.py",
    "tests/vision/encoders/test_native_tower.py",
    "tests/shared/client/test_client.py",
]


def run(*command, **options):
    return subprocess.run(
        [*map(str, command)], check=True, text=True, stdout=subprocess.PIPE, **options
    ).stdout


def require(is_met, what):
    if not is_met:
        sys.exit(f"FAILED: {what}")
    print(f"ok: {what}", flush=True)


def uv_options(folder):
    """Held to this environment's PyTorch, so that no CUDA build is downloaded beside a CPU one."""
    (folder / "torch.txt").write_text(f"torch=={version('torch')}")
    sources = [f"--find-links={place}" for place in os.environ.get("PIP_FIND_LINKS", "").split()]
    if not sources and version("torch").endswith("+cpu"):
        sources = ["--torch-backend=cpu"]
    return ["--quiet", "--constraints", folder / "torch.txt", *sources]


def uv_pip(folder, verb, *arguments):
    if not (folder / "venv").exists():
        run("uv", "venv", "--quiet", "--python", sys.executable, folder / "venv")
    return run("uv", "pip", verb, "--python", folder / "venv", *uv_options(folder), *arguments)


def check_clone(folder):
    clone = folder / "clone"
    run("git", "clone", "--quiet", ROOT, clone)
    follow_readme(clone, clone, "./run")
    if not Path("/dev/nvidiactl").exists():
        heavy = [path for name in ("torch", "openvino") for path in clone.glob(f".venv/lib/*/*/{name}")]
        require(not heavy, "they needed neither Torch nor OpenVINO")


def check_wheel(folder):
    run("uv", "build", "--quiet", "--out-dir", folder, ROOT)  # by way of the source archive
    check_tool(folder, *folder.glob("*.whl"))


def check_git(folder):
    check_tool(folder, f"git+{ROOT.as_uri()}")


def check_tool(folder, source):
    places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    options = ["--python", sys.executable, *LOCKED, *uv_options(folder)]
    run("uv", "tool", "install", *options, source, env=os.environ | places)
    shutil.copytree(SAMPLE.parent, folder / SAMPLE.parent.relative_to(ROOT))
    follow_readme(ROOT, folder, str(folder / "bin/intarsia"))
    use_offline(folder, folder / "tools" / "intarsia")


def follow_readme(checkout, folder, program):
    for name in ("reports", "photos"):
        (folder / name).mkdir()
    shutil.copy(SAMPLE, folder / "photos")
    lines = ["", SENTENCE, "Timber and grain will come to the northern quay."]
    (folder / "reports/report.pdf").write_bytes(text_pdf(lines))
    places = {"INTARSIA_PORT": "0", "INTARSIA_GRPC_PORT": "0", "INTARSIA_DATA_DIR": str(folder / "data")}
    options, printed = {"cwd": folder, "env": os.environ | places}, {}
    block = re.search(r"(?s)```sh\n(.*?)```", (checkout / "README.md").read_text())[1]
    for line in re.findall(r"(?m)^[^#\n].*", block):
        print("$", line, flush=True)
        job, command = line.split()[1], line.replace("./run", program, 1)
        if job == "serve":
            with serving(["sh", "-c", f"exec {command}"], **options) as address:
                use_gateway(address)
        else:
            printed[job] = run("sh", "-c", command, timeout=1800, **options)
    require(ANSWER in printed["ask"].lower().split(".")[0], f"ask answers {printed['ask'].strip()!r}")
    require(SENTENCE in (folder / "md/report.md").read_text(), "convert reads the page")
    for name in ("captions.csv", "captions.html"):
        require("house" in (folder / name).read_text(), f"batch describes the photo in {name}")
    require(SAMPLE.name in printed["search"], "search lists the photo")


def check_lowest(folder):
    pins = folder / "lowest.txt"
    lowest = ["--resolution=lowest-direct", "--extra=tracing", "--no-annotate", "--no-header"]
    uv_pip(folder, "compile", *lowest, ROOT / "pyproject.toml", f"--output-file={pins}")
    print(" ".join(pins.read_text().split()), flush=True)
    uv_pip(folder, "install", "--requirements", pins, ROOT, *TEST_TOOLS)
    tests = subprocess.run([folder / "venv/bin/pytest", "-q", "-p", "no:cacheprovider", *SUBSET], cwd=ROOT)
    require(tests.returncode == 0, "the tests pass on the lowest versions")


def use_offline(folder, venv):
    intarsia = venv / "bin/intarsia"
    require(run(intarsia, "--version") == f"intarsia {version('intarsia')}\n", "--version")
    require(any(venv.glob("share/intarsia/protos/intarsia/v1/*.proto")), "the protos are installed")
    run(intarsia, "prepare", cwd=folder)
    # It stands for the hub and for every proxy, and never answers.
    with socket.create_server(("127.0.0.1", 0)) as outside:
        names = ["HF_ENDPOINT", "HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"]
        environment = os.environ | dict.fromkeys(names, f"http://127.0.0.1:{outside.getsockname()[1]}")
        environment |= {"NO_PROXY": "", "no_proxy": "", "INTARSIA_DATA_DIR": str(folder / "data")}
        answer = run(intarsia, "ask", QUESTION, SAMPLE, cwd=folder, env=environment, timeout=600)
        require(ANSWER in answer.lower(), f"ask answers {answer.strip()!r}")
        command = [intarsia, "serve", "--port=0", "--grpc-port=0"]
        with serving(command, cwd=folder, env=environment) as address:
            use_gateway(address)
            direct = environment | {"INTARSIA_SERVER": address}
            answer = run(intarsia, "ask", QUESTION, SAMPLE, cwd=folder, env=direct, timeout=600)
            require(ANSWER in answer.lower(), f"ask --server answers {answer.strip()!r}")
        require(not select.select([outside], [], [], 0)[0], "nothing called the hub or a proxy")


@contextmanager
def serving(command, **options):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as serve:
        try:
            address = next((m[1] for line in serve.stdout if (m := re.search(r"(http\S+)/v1", line))), "")
            require(address, "serve starts")
            yield address
        finally:
            serve.terminate()
    require(serve.returncode == 0, "serve stops")


def use_gateway(address):
    def fetch(path, body=None):
        request = urllib.request.Request(address + path, body and json.dumps(body).encode())
        request.add_header("content-type", "application/json")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as reply:
            return reply.read().decode()

    assets = re.findall(r'"/?(playground/[\w.]+)"', fetch("/"))
    require(assets and all(fetch(f"/{name}") for name in assets), "the playground is served")
    url = "data:image/png;base64," + base64.b64encode(SAMPLE.read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    chat = {"model": "any", "temperature": 0, "messages": [{"role": "user", "content": content}]}
    answer = json.loads(fetch("/v1/chat/completions", chat))["choices"][0]["message"]["content"]
    require(ANSWER in answer.lower(), f"the API answers {answer.strip()!r}")


def main():
    checks = {"clone": check_clone, "wheel": check_wheel, "git": check_git, "lowest": check_lowest}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checks", nargs="+", choices=checks)
    for name in parser.parse_args().checks:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            checks[name](Path(folder))


if __name__ == "__main__":
    main()
