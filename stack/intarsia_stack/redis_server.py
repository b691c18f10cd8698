"""A Redis server on a private Unix socket, set up as the queue or as the cache."""

import socket
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from intarsia.settings import Settings
from intarsia_stack.append_only_file import drop_trailing_zeros, explain_damage
from intarsia_stack.processes import Child, Nursery

SNAPSHOT = "cache.rdb"


def queue_options(settings: Settings) -> dict[str, str]:
    # Admission stops at --max-queue-mb. The rest is room for accepted jobs' events and finished logs.
    return {
        "appendonly": "yes",
        "appendfsync": settings.queue_fsync,
        "maxmemory": f"{int(2 * settings.max_queue_mb) + 256}mb",
        "maxmemory-policy": "noeviction",
    }


def cache_options(size_mb: float) -> dict[str, str]:
    # With a save point set, Redis also saves when it is stopped.
    return {
        "save": "300 1",
        "hz": "4",  # its housekeeping wakes an idle machine
        "dbfilename": SNAPSHOT,
        "rdbcompression": "no",
        "stop-writes-on-bgsave-error": "no",
        "shutdown-on-sigterm": "force",
        "maxmemory": str(int(size_mb * 2**20)),
        "maxmemory-policy": "allkeys-lru",
        # An embedding is one value, and may pass Redis's own limit of 512 MiB.
        "proto-max-bulk-len": f"{max(512, int(size_mb))}mb",
    }


def socket_url(path: Path) -> str:
    return f"unix://{quote(str(path))}"


def answers(path: Path) -> bool:
    """Whether a Redis there has loaded its data. A bare socket lets services start before redis-py loads."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            connection.connect(str(path))
            connection.sendall(b"PING\r\n")
            return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
    except OSError:
        return False


class EmbeddedRedis(Child):
    """Keeps nothing on disk unless `options` say so."""

    def __init__(
        self, nursery: Nursery, name: str, program: Path, folder: Path, options: Mapping[str, str]
    ) -> None:
        self.folder = folder.absolute()
        self._program = program
        self.socket = nursery.folder / f"{name}.sock"
        self.url = socket_url(self.socket)
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        config = {
            "port": "0",
            "unixsocket": str(self.socket),
            "unixsocketperm": "600",
            "dir": str(self.folder),
            "save": "",
            "loglevel": "warning",
            **options,
        }
        arguments = [part for option, value in config.items() for part in (f"--{option}", value)]
        super().__init__(
            nursery, f"{name} Redis", [str(program), *arguments], {}, nursery.folder / f"{name}.log"
        )

    def answers(self) -> bool:
        return answers(self.socket)

    def start(self) -> None:
        if (self.exit_status or 0) > 0:
            # It could not read its files. The cache's are disposable; the queue has no snapshot.
            (self.folder / SNAPSHOT).unlink(missing_ok=True)
        for unfinished in self.folder.glob("temp-*"):  # a killed rewrite or snapshot, which Redis would keep
            unfinished.unlink()
        drop_trailing_zeros(self.folder)
        super().start()

    def cause_of_death(self) -> str:
        assert self.log_file
        lines = self.log_file.read_text(errors="replace").strip().splitlines()
        if lines and (self.exit_status or 0) > 0:
            last_words = lines[-1].split(" # ", 1)[-1]
            damage = explain_damage(self.folder, self._program, last_words)
            return damage or f"{self.name} failed in {self.folder}: {last_words}"
        return super().cause_of_death()
