"""Starts, pauses, measures and stops a server's whole process tree."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from benchmarks.serving.config import BenchmarkError

STOP_TIMEOUT_S = 30.0


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [held.getsockname()[1] for held in sockets]


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _signal(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class ProcessTree:
    def __init__(self, arguments: list[str], env: Mapping[str, str], log_path: Path) -> None:
        try:
            with log_path.open("ab") as log:
                self._root = subprocess.Popen(
                    arguments,
                    # Bytecode is one of the caches on disk that a start may use.
                    env={**os.environ, "PYTHONDONTWRITEBYTECODE": "", **env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
        except OSError as error:
            raise BenchmarkError(f"cannot run {arguments[0]}: {error.strerror}") from error
        self._known = [psutil.Process(self._root.pid)]

    @property
    def exit_code(self) -> int | None:
        return self._root.poll()

    def members(self) -> list[psutil.Process]:
        """Live processes, parents first. Those seen once stay members if their parent dies."""
        for process in list(self._known):
            with suppress(psutil.NoSuchProcess):
                self._known += [
                    child for child in process.children(recursive=True) if child not in self._known
                ]
        self._known = [process for process in self._known if _is_alive(process)]
        return list(self._known)

    def pause(self) -> None:
        _signal(self.members(), signal.SIGSTOP)

    def resume(self) -> None:
        # Children first, so that a supervisor never wakes to find them stopped.
        _signal(reversed(self.members()), signal.SIGCONT)

    def pss_bytes(self) -> float:
        return self._total(lambda process: process.memory_full_info().pss)

    def cpu_seconds(self) -> float:
        # user, system, and the same two for children already reaped
        return self._total(lambda process: sum(process.cpu_times()[:4]))

    def stop(self) -> None:
        """Send SIGTERM to the root as an operator would, then kill whatever it leaves behind."""
        self.resume()
        self._root.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._root.wait(STOP_TIMEOUT_S)
        for number in (signal.SIGTERM, signal.SIGKILL):
            _signal(self.members(), number)
            deadline = time.monotonic() + 5
            while self.members() and time.monotonic() < deadline:
                time.sleep(0.02)
        self._root.wait()

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self.members():
            with suppress(psutil.NoSuchProcess):
                total += read(process)
        return total
