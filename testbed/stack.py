"""A stack of real processes for tests. Nothing restarts by itself, so a test decides every fault."""

import asyncio
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from intarsia.settings import load_settings
from intarsia_stack.environment import child_environment
from intarsia_stack.processes import Child, Nursery, free_port, role_command
from intarsia_stack.redis_server import cache_options
from testbed.redis_server import RedisServer, wait_until

# A first start builds artifacts, perhaps on a busy machine.
START_TIMEOUT = 600
# Back ends and precision are left as users get them. `precision="fp32"` gives OpenVINO, to compare exactly.
DEFAULTS = {
    "device": "cpu",
    "threads": 1,  # a tiny model gains nothing from more, and they would spin on other tests' cores
    "kv_cache_mb": 256,
    "encoder_nice": 0,  # on a busy machine a nice encoder starves
    "allow_host": ("127.0.0.1", "localhost"),
}
TORCH_FP32 = {"backend": "torch", "encoder": "torch", "precision": "fp32"}  # exact too, with no export
RUNNING = []


class RoleProcess(Child):
    """One `intarsia worker`, `vision` or `gateway`. `start()` after a death reuses its port."""

    def __init__(self, stack, role, name, overrides):
        self.role = role
        self.port = None if role == "worker" else free_port()
        ports = {"vision": {"grpc_port": self.port}, "gateway": {"port": self.port}}.get(role, {})
        self.settings = load_settings(**{**stack.values, **ports, **overrides})
        self.address = f"127.0.0.1:{self.port}"
        self.base_url = f"http://{self.address}"
        self._stack = stack
        log_file = stack.nursery.folder / f"{name}.log"
        super().__init__(stack.nursery, name, role_command(role), child_environment(self.settings), log_file)

    def log(self):
        return self.log_file.read_text(errors="replace")

    def pause(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def terminate(self):
        """Send SIGTERM and return at once."""
        self.send_signal(signal.SIGTERM)

    def wait(self, timeout=120):
        """Its exit status."""
        wait_until(lambda: not self.running, timeout, f"{self.name} to exit")
        return self.exit_status

    def restart(self):
        self.kill()
        self.start()
        self._stack.wait_ready(self)

    def is_ready(self):
        assert self.running, f"{self.cause_of_death()}:\n{self.log()}"
        if self.role != "gateway":
            return any(member.id.endswith(f":{self.pid}") for member in self._stack.members())
        try:
            http_get(f"{self.base_url}/healthz")
        except OSError:
            return False
        return True


class Stack:
    """`with Stack(workers=2, gateways=1, lease_seconds=1) as stack`. Keywords are settings, over DEFAULTS.

    The model defaults to the tiny Idefics3. `workers`, `encoders` and `gateways` become lists of RoleProcess,
    and `queue` and `cache` are RedisServers. Its methods block, and may be called from async tests too.
    """

    def __init__(self, model=None, workers=1, encoders=1, gateways=0, **settings):
        if model is None:
            from testbed.tiny_models import tiny_checkpoint

            model = tiny_checkpoint("idefics3")
        self.model = str(model)
        self.values = {**DEFAULTS, "model": self.model, **settings}
        self.workers, self.encoders, self.gateways = [], [], []
        self._counts = {"worker": workers, "vision": encoders, "gateway": gateways}
        self._cleanup = ExitStack()

    def __enter__(self):
        with ExitStack() as cleanup:
            self.queue = cleanup.enter_context(RedisServer("queue"))
            self.cache = cleanup.enter_context(RedisServer("cache", appendonly="no", **cache_options(512)))
            self.nursery = Nursery()
            cleanup.callback(self.nursery.close)
            urls = {"redis_url": self.queue.url, "cache_url": self.cache.url}
            self.values = {**urls, "data_dir": self.nursery.folder / "data", **self.values}
            self.settings = load_settings(**self.values)
            cleanup.callback(self._kill_all)
            for role, count in self._counts.items():
                for _ in range(count):
                    self.add(role, wait=False)
            self.wait_ready(*self.processes)
            RUNNING.append(self)
            cleanup.callback(RUNNING.remove, self)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, kind, error, traceback):
        if error is not None:
            error.add_note(self.logs())
        self._cleanup.close()

    @property
    def processes(self):
        return [*self.workers, *self.encoders, *self.gateways]

    @property
    def base_url(self):
        """The first gateway, without /v1."""
        return self.gateways[0].base_url

    def add(self, role, wait=True, **settings):
        """Start one more "worker", "vision" or "gateway", with `settings` over the stack's."""
        group = {"worker": self.workers, "vision": self.encoders, "gateway": self.gateways}[role]
        process = RoleProcess(self, role, f"{role}-{len(group)}", settings)
        group.append(process)
        process.start()
        if wait:
            self.wait_ready(process)
        return process

    def wait_ready(self, *processes):
        def all_ready():
            states = [process.is_ready() for process in processes]  # ask each, to notice any death at once
            return all(states)

        try:
            wait_until(all_ready, START_TIMEOUT, "the stack to start", interval=0.1)
        except TimeoutError as error:
            error.add_note(self.logs())
            raise

    def client(self):
        from intarsia import Client

        return Client(_settings=self.settings)

    def async_client(self):
        from intarsia import AsyncClient

        return AsyncClient(_settings=self.settings)

    def members(self):
        from intarsia.transport.fleet import members

        return self._on_queue(members)

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels; 0 if there are none.

        Processes flush their metrics periodically, so wait for a value with `wait_for_metric`.
        """
        from intarsia.queue import JobQueue
        from intarsia.telemetry.exposition import exposition

        text = self._on_queue(lambda redis: exposition(redis, JobQueue(redis, self.settings)))
        families = text_string_to_metric_families(text.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def wait_for_metric(self, name, at_least, **labels):
        wait_until(
            lambda: self.metric(name, **labels) >= at_least, what=f"{name} >= {at_least}", interval=0.1
        )
        return self.metric(name, **labels)

    def logs(self, lines=60):
        tails = {process.name: process.log().splitlines()[-lines:] for process in self.processes}
        return "\n".join(f"--- {name}\n" + "\n".join(tail) for name, tail in tails.items())

    def _kill_all(self):
        for process in self.processes:
            process.kill()

    def _on_queue(self, function):
        from intarsia.transport.connections import queue_redis

        async def call():
            async with queue_redis(self.settings) as redis:
                return await function(redis)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, call()).result()


def http_get(url):
    """The body, without any proxy that the environment names."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read()
