"""The embeddings of a worker's jobs: one copy of each, within a limit on their bytes."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia_runtime.cpu import available_memory

VALUE_BYTES = 4
# With this many jobs of a priority waiting for room, the worker leaves further ones to the rest of the fleet.
MAX_WAITING_JOBS = 4


def max_embedding_bytes(settings: Settings) -> int:
    if settings.max_embeddings_mb:
        return int(settings.max_embeddings_mb * 2**20)
    return available_memory() // 4 // max(1, settings.workers)


@dataclass
class _Entry:
    num_bytes: int
    num_jobs: int = 0
    values: FloatArray | None = None
    loading: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Wish:
    sizes: Mapping[str, int]
    is_live: bool
    granted: asyncio.Event = field(default_factory=asyncio.Event)


class HeldEmbeddings:
    """Jobs of a priority get room in the order in which they ask, and batch jobs use only the first half.
    One that finds no other of its priority holding any gets room whatever its size."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._entries: dict[str, _Entry] = {}
        self._waiting: dict[object, _Wish] = {}
        self._holding: dict[object, _Wish] = {}

    def has_capacity(self, is_live: bool) -> bool:
        return sum(wish.is_live == is_live for wish in self._waiting.values()) < MAX_WAITING_JOBS

    async def reserve(self, job: object, sizes: Mapping[str, int], is_live: bool) -> None:
        """Waits for room for these keys, each with its number of values. `release` must follow."""
        if sizes:
            wish = self._waiting[job] = _Wish(sizes, is_live)
            self._grant()
            await wish.granted.wait()

    def release(self, job: object) -> None:
        self._waiting.pop(job, None)
        for key in self._holding.pop(job).sizes if job in self._holding else ():
            entry = self._entries[key]
            entry.num_jobs -= 1
            if not entry.num_jobs:
                self.num_bytes -= self._entries.pop(key).num_bytes
        self._grant()

    async def get(self, key: str, load: Callable[[], Awaitable[FloatArray | None]]) -> FloatArray | None:
        """The values of a key that the caller has reserved. One job loads them for all."""
        entry = self._entries[key]
        async with entry.loading:
            if entry.values is None:
                entry.values = await load()
        return entry.values

    def _grant(self) -> None:
        for is_live in (True, False):
            for job, wish in [item for item in self._waiting.items() if item[1].is_live == is_live]:
                if not self._fits(wish):
                    break
                self._holding[job] = self._waiting.pop(job)
                for key, size in wish.sizes.items():
                    if key not in self._entries:
                        self._entries[key] = _Entry(size * VALUE_BYTES)
                        self.num_bytes += size * VALUE_BYTES
                    self._entries[key].num_jobs += 1
                wish.granted.set()

    def _fits(self, wish: _Wish) -> bool:
        new_bytes = VALUE_BYTES * sum(size for key, size in wish.sizes.items() if key not in self._entries)
        limit = self._max_bytes if wish.is_live else self._max_bytes // 2
        if not new_bytes or self.num_bytes + new_bytes <= limit:
            return True
        return not any(other.is_live == wish.is_live for other in self._holding.values())
