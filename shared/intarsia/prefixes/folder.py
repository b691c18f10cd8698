"""Prefixes as files that only their user can read. A file's time of change is its stamp.

Any number of processes may share the folder with no lock: a file appears whole, and a missing one is a miss.
"""

import asyncio
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from intarsia.settings import Settings

T = TypeVar("T")

DISK_RESERVE_BYTES = 2 * 2**30  # or a tenth of a small disk, stay free: the queue's files may be on it
_WHOLE, _UNFINISHED = ".prefix", ".prefix-unfinished"  # no other file in the folder is touched
_UNFINISHED_SECONDS = 60  # then its writer has died


class File(NamedTuple):
    stamp: float
    size: int
    path: str


class PrefixFolder:
    name = "disk"
    deleted_at = 0.0

    def __init__(self, settings: Settings) -> None:
        self.path = settings.data_dir / "prefixes"
        self.max_bytes = int(settings.prefix_disk_mb * 2**20)
        self._ttl = settings.prefix_ttl_seconds
        # For a load, a save and a sweep. They are its own, so a disk that hangs holds up nothing else.
        self._threads = ThreadPoolExecutor(3, "prefixes")

    def files(self) -> list[File]:
        """The oldest first."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            for entry in (each for each in entries if each.name.endswith((_WHOLE, _UNFINISHED))):
                with suppress(FileNotFoundError):
                    status = entry.stat()
                    found.append(File(status.st_mtime, status.st_size, entry.path))
        return sorted(found)

    def stale_files(self, before: float = 0) -> list[File]:
        now = time.time()
        before = max(before, now - self._ttl)
        return [
            file
            for file in self.files()
            if file.stamp < (now - _UNFINISHED_SECONDS if file.path.endswith(_UNFINISHED) else before)
        ]

    async def present(self, names: Sequence[str]) -> set[str]:
        return await self._in_thread(lambda: {name for name in names if self._stamp(name)})

    async def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return await self._in_thread(self._file(name).read_bytes)
        return None

    async def renew(self, stamps: dict[str, float]) -> set[str]:
        return await self._in_thread(lambda: {name for name in stamps if self._renew(name, stamps[name])})

    async def make_room(self, num_bytes: int, stamp: float) -> int:
        return await self._in_thread(lambda: self._make_room(num_bytes, stamp))

    async def write(self, name: str, value: memoryview, stamp: float) -> bool:
        await self._in_thread(lambda: self._write(name, value, stamp))
        return True

    async def discard(self, name: str) -> None:
        await self._in_thread(lambda: self._file(name).unlink(missing_ok=True))

    async def sweep(self, before: float) -> None:
        await self._in_thread(lambda: remove(self.stale_files(before)))

    def _file(self, name: str) -> Path:
        return self.path / f"{name}{_WHOLE}"

    def _stamp(self, name: str) -> float:
        """0 for an entry that is missing or has expired."""
        try:
            stamp = self._file(name).stat().st_mtime
        except FileNotFoundError:
            return 0
        return stamp if stamp > time.time() - self._ttl else 0

    def _renew(self, name: str, stamp: float) -> bool:
        if 0 < (old := self._stamp(name)) < stamp:
            with suppress(FileNotFoundError):
                os.utime(self._file(name), (stamp, stamp))
        return bool(old)

    def _make_room(self, num_bytes: int, stamp: float) -> int:
        for folder in (self.path.parent, self.path):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files, disk = self.files(), shutil.disk_usage(self.path)
        spare = disk.free - min(DISK_RESERVE_BYTES, disk.total // 10)
        room = min(self.max_bytes - sum(file.size for file in files), spare)
        for file in files:
            if room >= num_bytes or file.stamp >= stamp:
                break
            remove([file])
            room += file.size
        return max(0, min(room, num_bytes))

    def _write(self, name: str, value: memoryview, stamp: float) -> None:
        """With no fsync: what a power cut leaves fails its checksum."""
        descriptor, draft = tempfile.mkstemp(_UNFINISHED, dir=self.path)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(value)
            os.utime(draft, (stamp, stamp))
            Path(draft).replace(self._file(name))
        finally:
            Path(draft).unlink(missing_ok=True)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)


def remove(files: Sequence[File]) -> None:
    for file in files:
        Path(file.path).unlink(missing_ok=True)
