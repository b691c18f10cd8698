"""A role's process under the supervisor."""

import asyncio
import logging
import signal
import socket
import time
import uuid
from collections.abc import Sequence

from intarsia.errors import ConfigError, Unavailable
from intarsia.settings import Settings
from intarsia.transport.exposure import is_exposed
from intarsia_stack.environment import FAILURE_FILE_VARIABLE, child_environment
from intarsia_stack.load_clock import LoadClock
from intarsia_stack.processes import Child, Nursery, role_command

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5  # each look wakes an idle machine
FIRST_RESTART_DELAY = 0.25
MAX_RESTART_DELAY = 30.0
# A child that ran this long was healthy, so its next restart is immediate.
HEALTHY_SECONDS = 10.0
EXIT_SECONDS = 5.0  # for a process to exit after draining
# Each role needs the later ones to finish its work.
STOP_ORDER = ("gateway", "worker", "vision")


class Service(Child):
    def __init__(self, nursery: Nursery, role: str, number: int, settings: Settings) -> None:
        self.role, self.settings = role, settings
        model = uuid.uuid5(uuid.NAMESPACE_URL, settings.model)
        self._failure_file = nursery.folder / f"{model}-{role}-{number}.failure"
        environment = {**child_environment(settings), FAILURE_FILE_VARIABLE: str(self._failure_file)}
        super().__init__(nursery, f"{role} {number}", role_command(role), environment)

    @property
    def member_id(self) -> str:
        """Its name in the fleet."""
        return f"{'encoder' if self.role == 'vision' else self.role}@{socket.gethostname()}:{self.pid}"

    def start(self) -> None:
        self._failure_file.write_text("")
        super().start()

    def cause_of_death(self) -> str:
        return self._failure_file.read_text() or super().cause_of_death()


def plan_services(settings: Settings, with_gateway: bool) -> list[tuple[str, Settings]]:
    """Each process's role and settings, the slowest to start first."""
    plan = [("worker", _share_cores(settings, settings.workers)) for _ in range(settings.workers)]
    host = "127.0.0.1" if is_exposed(settings, "grpc_token") else settings.host  # enough for its own workers
    for number in range(settings.encoders):
        own = {"host": host, "grpc_port": settings.grpc_port if number == 0 else 0}
        plan.append(("vision", _share_cores(settings, settings.encoders).model_copy(update=own)))
    return [*plan, ("gateway", settings)] if with_gateway else plan


def start_order(settings: Settings) -> list[tuple[str, ...]]:
    """Roles that start together. Encoders must be on a device before a worker measures what is free."""
    return [("vision", "gateway"), ("worker",)] if workers_take_free_memory(settings) else [STOP_ORDER]


async def keep_alive(child: Child, model: str = "") -> None:
    name, delay = f"{child.name} of {model}" if model else child.name, 0.0
    started = time.monotonic()
    while True:
        while child.running:
            await asyncio.sleep(WATCH_SECONDS)
        if time.monotonic() - started > HEALTHY_SECONDS:
            delay = 0.0
        log.warning("restarting %s in %g s: %s", name, delay, child.cause_of_death())
        await asyncio.sleep(delay)
        delay = min(max(2 * delay, FIRST_RESTART_DELAY), MAX_RESTART_DELAY)
        started = time.monotonic()
        try:
            child.start()
        except OSError as error:  # out of memory or of processes, which may pass
            log.error("cannot start %s: %s", name, error)
        if isinstance(child, Service):
            await _end_if_it_never_loads(child)


async def _end_if_it_never_loads(service: Service) -> None:
    from intarsia.transport.connections import queue_redis
    from intarsia.transport.fleet import members

    clock = LoadClock(service.settings.load_timeout_seconds)
    async with queue_redis(service.settings) as redis:
        while service.running:
            try:
                if any(member.id == service.member_id for member in await members(redis)):
                    return
                clock.check([service])
            except ConfigError as error:
                log.error("%s", error.message)
            except Unavailable:
                pass  # it cannot join while Redis is away
            await asyncio.sleep(WATCH_SECONDS)


async def drain_services(services: Sequence[Service], drain_seconds: float) -> None:
    """Let them finish or hand over their work."""
    for role in STOP_ORDER:
        await terminate([each for each in services if each.role == role], drain_seconds + EXIT_SECONDS)


async def terminate(children: Sequence[Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    try:
        for child in children:
            child.send_signal(signal.SIGTERM)
            child.send_signal(signal.SIGCONT)
        while any(child.running for child in children) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
    finally:
        for child in children:
            child.kill()


def workers_take_free_memory(settings: Settings) -> bool:
    """Whether KV pools may fill an accelerator. Told without torch, which the supervisor never loads."""
    if settings.kv_cache_mb or settings.device == "cpu" or settings.backend in ("native", "openvino", "vllm"):
        return False
    if settings.device != "auto":
        return True
    from intarsia_runtime.devices import has_driver, torch_version

    build = (has_driver("cuda") or has_driver("xpu")) and torch_version()
    return bool(build and not build.endswith("+cpu"))


def _share_cores(settings: Settings, processes: int) -> Settings:
    """Each role divides all the cores among its own processes, so it can use what the other leaves idle."""
    if settings.threads is not None or processes == 1:
        return settings
    from intarsia_runtime.cpu import allowed_cores

    return settings.model_copy(update={"threads": max(1, allowed_cores() // processes)})
