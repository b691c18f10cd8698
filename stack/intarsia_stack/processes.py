"""Child processes that cannot outlive their parent, however it dies."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

# Reads the list of process groups each time it changes, until the parent says "end" or is gone.
_REAPER = """
trap '' HUP INT TERM
while read -r line && [ "$line" != end ]; do groups=$line; done
for group in $groups; do kill -s KILL -- "-$group"; done 2>/dev/null
rm -rf "$1"
"""
# A Unix socket's path has about 100 bytes at most.
_MAX_TEMP_PATH = 60
MAX_HELD_PORTS = 256
_held_ports: list[int] = []  # descriptors


class Nursery:
    """A private scratch folder, and a shell that removes it and kills all children once this process ends.

    Unlike a parent-death signal, that covers grandchildren (a model export, say) and works on macOS.
    """

    def __init__(self) -> None:
        too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_TEMP_PATH
        self.folder = Path(tempfile.mkdtemp(prefix="intarsia-", dir="/tmp" if too_long else None))
        # If set, a file that lists the children's ids, and that each child keeps open.
        self.roll: BinaryIO | None = None
        self._groups: set[int] = set()
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "intarsia-reaper", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            bufsize=0,
            process_group=0,
        )

    def watch(self, group: int) -> None:
        self._groups.add(group)
        self._send_groups()

    def forget(self, group: int) -> None:
        self._groups.discard(group)
        self._send_groups()

    def close(self) -> None:
        if self._reaper.returncode is None:
            self._reaper.communicate(b"end\n")  # a fork of this process would keep the pipe open
        shutil.rmtree(self.folder, ignore_errors=True)

    def _send_groups(self) -> None:
        assert self._reaper.stdin
        line = " ".join(map(str, self._groups)).encode() + b"\n"
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(line)
        if self.roll:
            with suppress(OSError):  # a full disk must not stop a restart
                self.roll.truncate(os.pwrite(self.roll.fileno(), line, 0))


class Child:
    """A command that can be started again after it dies. Its output goes to `log_file`, or to stderr."""

    def __init__(
        self,
        nursery: Nursery,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str] | None = None,
        log_file: Path | None = None,
    ) -> None:
        self.name = name
        self.log_file = log_file
        self._nursery = nursery
        self._command = command
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._group_is_ours = False

    @property
    def pid(self) -> int:
        assert self._process, f"{self.name} was never started"
        return self._process.pid

    @property
    def running(self) -> bool:
        if self._process is None or self._process.returncode is not None:
            return False
        if self._process.poll() is None:
            return True
        self.kill()  # whatever it started must not stay behind
        return False

    @property
    def exit_status(self) -> int | None:
        return None if self._process is None or self.running else self._process.returncode

    def start(self) -> None:
        with ExitStack() as files:
            output = files.enter_context(self.log_file.open("ab")) if self.log_file else 2
            # A group of its own keeps Ctrl-C for the parent, which stops children in order. The session is
            # shared, because Linux weighs `nice` only within one, and the encoder yields by priority.
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[self._nursery.roll.fileno()] if self._nursery.roll else (),
                process_group=0,
            )
        self._nursery.watch(self.pid)
        self._group_is_ours = True

    def send_signal(self, number: signal.Signals) -> None:
        if self.running:
            os.kill(self.pid, number)

    def kill(self) -> None:
        """End it and everything that it started, at once."""
        if self._process and self._group_is_ours:
            self._group_is_ours = False
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
            self._nursery.forget(self.pid)

    def cause_of_death(self) -> str:
        status = self.exit_status or 0
        if status < 0:
            return f"{self.name} was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"{self.name} exited with status {status}"


def role_command(role: str) -> list[str]:
    # -P keeps the current folder's modules from shadowing ours.
    return [sys.executable, "-P", "-m", "intarsia_cli", role]


def free_port(host: str = "127.0.0.1") -> int:
    """A port for a child to listen on. Linux gives it to nobody else meanwhile, even if the child restarts.

    That takes a socket which stays bound, and beside which a server can listen only on Linux.
    """
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        port = int(holder.getsockname()[1])
        if sys.platform == "linux":
            _held_ports.append(holder.detach())
    if len(_held_ports) > MAX_HELD_PORTS:
        os.close(_held_ports.pop(0))
    return port
