"""A real vLLM server on loopback, from the environment that benchmarks/README.md installs."""

import os
from pathlib import Path

from intarsia_stack.processes import Child, Nursery, free_port
from testbed.redis_server import wait_until
from testbed.stack import START_TIMEOUT, http_get

# As in docs/vllm.md and the deployment files.
FLAGS = (
    *("--enable-prompt-embeds", "--enable-mm-embeds", "--enable-scale-out", "--skip-mm-profiling"),
    *("--structured-outputs-config.backend=guidance", "--enable-prompt-tokens-details", "--max-logprobs=21"),
)
SMALL = (
    *("--dtype=float32", "--enforce-eager", "--max-model-len=1024", "--max-num-seqs=16", "--block-size=32"),
    *("--kv-cache-memory-bytes=128M", "--disable-uvicorn-access-log"),
)


class VllmProcess(Child):
    """`with VllmProcess(model, *flags) as server`. `start()` after a death reuses its port."""

    def __init__(self, model, *flags):
        port, nursery = free_port(), Nursery()
        programs = Path(os.environ["PEERS"]).expanduser() / "vllm/bin"
        self.url = f"http://127.0.0.1:{port}"
        command = [programs / "vllm", "serve", model, "--host=127.0.0.1", f"--port={port}", *SMALL, *flags]
        environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": "",
            # Without these, each start spends minutes on compiling.
            "PYTHONDONTWRITEBYTECODE": "",
            "TORCHDYNAMO_DISABLE": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # one rank then needs no process of its own
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            # One unbound thread for each rank, since tests share the cores.
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": "1",
        }
        super().__init__(nursery, "vLLM", [*map(str, command)], environment, nursery.folder / "log")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._nursery.close()

    def start(self):
        super().start()
        wait_until(self._is_ready, START_TIMEOUT, "vLLM to start", interval=0.5)

    def _is_ready(self):
        assert self.running, self.log_file.read_text(errors="replace")[-6000:]
        return is_healthy(self.url)


def is_healthy(url):
    try:
        http_get(f"{url}/health")
    except OSError:
        return False
    return True
