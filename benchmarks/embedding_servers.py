"""Passages a second through /v1/embeddings, beside ONNX Runtime and OpenVINO in this process, and llama.cpp.

    python -m benchmarks.embedding_servers [--llama-server PROGRAM --gguf FILE ...] [--rounds 9]

A server gets the passages of `benchmarks.embedders` in requests of 32, two at a time, and tokenises them. The
libraries get tokens, with no HTTP. Each GGUF file holds the same model.
"""

import argparse
import base64
import json
import subprocess
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.default_stack import default_stack
from benchmarks.embedders import EXPORTS, OURS, Engine, compare, manual, peers, workloads
from intarsia.settings import load_settings
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.models import load_family
from intarsia_stack.processes import free_port
from testbed.embedder_oracle import load
from testbed.redis_server import wait_until
from testbed.stack import http_get

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
IN_A_REQUEST, AT_ONCE = 32, 2


def through_http(base_url: str, passages: Sequence[str]) -> Engine:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(start: int) -> list[Any]:
        texts = passages[start : start + IN_A_REQUEST]
        body = json.dumps({"model": MODEL, "input": texts, "encoding_format": "base64", "truncate": True})
        headers = {"content-type": "application/json"}
        with opener.open(
            urllib.request.Request(f"{base_url}/v1/embeddings", body.encode(), headers)
        ) as reply:
            return [
                np.frombuffer(base64.b64decode(row["embedding"]), "f") for row in json.load(reply)["data"]
            ]

    threads = ThreadPoolExecutor(AT_ONCE)
    return lambda: [row for rows in threads.map(post, range(0, len(passages), IN_A_REQUEST)) for row in rows]


@contextmanager
def llama_server(program: str, gguf: Path) -> Iterator[str]:
    def is_ready() -> bool:
        with suppress(OSError):
            return bool(http_get(f"http://127.0.0.1:{port}/health"))
        return False

    port = free_port()
    flags = (
        f"--embeddings --port {port} --threads {allowed_cores()} --parallel 4 --ctx-size 2048 --cache-ram 0"
    )
    with subprocess.Popen([program, "--model", gguf, *flags.split()], stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_ready, 60, "llama-server")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    settings = load_settings(model=MODEL, device="cpu")
    *_, work = workloads(settings, [], has_texts=True)
    tokenizer = load(load_family(settings).checkpoint.folder).tokenizer
    passages = sorted(manual()[0], key=lambda text: min(256, len(tokenizer(text)["input_ids"])))
    with ExitStack() as held:
        stack = held.enter_context(default_stack(MODEL, workers=0, gateways=1))
        engines = {OURS: through_http(stack.base_url, passages)}
        engines |= peers(work, EXPORTS / MODEL, allowed_cores())
        for gguf in options.gguf:
            address = held.enter_context(llama_server(options.llama_server, gguf))
            engines[f"llama.cpp, {gguf.name}"] = through_http(address, passages)
        print("| Inputs | Engine | Mean cosine | Least | A second | Intarsia's speed over its |")
        compare(work, engines, options.rounds)


if __name__ == "__main__":
    main()
