"""Brings a prompt's beginning from the shelves into the prefix cache, for as long as that beats computing."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from intarsia.prefixes.shelf import Shelf
from intarsia.telemetry.metrics import Metrics
from intarsia_worker.engine.prefixes.chores import Chores
from intarsia_worker.engine.prefixes.copying import Cache, Intake
from intarsia_worker.engine.prefixes.entries import Entries, Entry, unseal
from intarsia_worker.engine.prefixes.guard import Guard

log = logging.getLogger(__name__)
T = TypeVar("T")

# A load may wait this long for its shelves, plus half the time that computing its tokens so far would take.
GRACE_SECONDS = 0.3
_COLD_GRACE = 3  # times as long for a new worker, whose disk and connections are cold
_NAME_SECONDS = 1e-4  # more for each entry that is looked for
BATCH_BYTES = 32 * 2**20  # copied between two steps


@dataclass
class _Patience:
    seconds: float

    async def wait(self, call: Awaitable[T]) -> T:
        started = time.monotonic()
        async with asyncio.timeout(self.seconds):
            result = await call
        self.seconds -= time.monotonic() - started
        return result


class Loader:
    def __init__(
        self, cache: Cache, entries: Entries, chores: Chores, shelves: Sequence[Shelf], metrics: Metrics
    ) -> None:
        self.token_seconds = 0.0  # to compute one. Until the engine has measured it, as the entries say
        self._cache, self._entries, self._chores, self._metrics = cache, entries, chores, metrics
        self._guard = Guard(shelves, metrics, "prefixes are computed instead of loaded for a minute")
        self._turn = asyncio.Lock()  # prompts that begin alike load once

    @property
    def is_loading(self) -> bool:
        return self._turn.locked()

    @property
    def _grace(self) -> float:
        return GRACE_SECONDS if self.token_seconds else GRACE_SECONDS * _COLD_GRACE

    def num_cached_blocks(self, keys: Sequence[bytes]) -> int:
        return next((i for i, key in enumerate(keys) if not self._cache.blocks.is_cached(key)), len(keys))

    async def load(self, keys: Sequence[bytes], intake: Intake) -> None:
        places = await self._find(keys)
        if self._plan(keys, places):
            async with self._turn:
                await self._copy(self._plan(keys, places), places, intake)

    def _wanted(self, keys: Sequence[bytes]) -> tuple[list[Entry], list[Entry]]:
        """The runs that the cache lacks, and the snapshots that would save a run's worth of tokens."""
        cached, entries = self.num_cached_blocks(keys), self._entries
        runs = entries.runs(keys)[cached // entries.run_blocks :]
        if not self._cache.states.num_blocks:
            return runs, []
        served = next((end for end in range(cached, 0, -1) if self._cache.states.is_cached(keys[end - 1])), 0)
        return runs, entries.snapshots(keys, range(served + entries.run_blocks, len(keys) + 1))

    async def _find(self, keys: Sequence[bytes]) -> dict[Entry, list[Shelf]]:
        runs, snapshots = self._wanted(keys)
        places = await self._look_up(runs)
        gap = next((run for run in runs if not places[run]), None)
        return places | await self._look_up([each for each in snapshots if not gap or each.first < gap.end])

    async def _look_up(self, entries: list[Entry]) -> dict[Entry, list[Shelf]]:
        places: dict[Entry, list[Shelf]] = {entry: [] for entry in entries}
        for shelf in self._guard.shelves if places else ():
            with self._guard.using(shelf):
                patience = _Patience(self._grace + _NAME_SECONDS * len(places))
                present = await patience.wait(shelf.present([entry.name for entry in places]))
                for entry in places:
                    places[entry] += [shelf] * (entry.name in present)
        return places

    def _plan(self, keys: Sequence[bytes], places: dict[Entry, list[Shelf]]) -> list[Entry]:
        runs, snapshots = self._wanted(keys)
        gap = next((run for run in runs if not places.get(run)), None)
        if not self._cache.states.num_blocks:
            return [run for run in runs if not gap or run.end < gap.end]
        reached = [each for each in snapshots if places.get(each) and (not gap or each.first < gap.end)]
        return [*(run for run in runs if run.end <= reached[-1].first), reached[-1]] if reached else []

    async def _copy(self, plan: list[Entry], places: dict[Entry, list[Shelf]], intake: Intake) -> None:
        patience, batch = _Patience(self._grace), dict[Entry, bytes]()
        for entry in plan:
            patience.seconds += self._entries.tokens_in(entry) * self.token_seconds / 2
            if value := await self._read(entry, places[entry], patience):
                batch[entry] = value
            if not value or entry is plan[-1] or sum(map(len, batch.values())) >= BATCH_BYTES:
                taken = await self._chores.submit(partial(intake.put, batch))
                self._metrics.count("prefix_loaded_tokens", sum(map(self._entries.tokens_in, taken)))
                if entry not in taken:
                    return
                batch = {}

    async def _read(self, entry: Entry, shelves: list[Shelf], patience: _Patience) -> bytes | None:
        for shelf in (shelf for shelf in shelves if shelf in self._guard.shelves):
            with self._guard.using(shelf):
                if (value := await patience.wait(shelf.read(entry.name))) is None:
                    continue
                if (seconds := await asyncio.to_thread(unseal, entry, value)) is not None:
                    self.token_seconds = self.token_seconds or seconds
                    return value
                log.warning("a stored prefix is damaged (%s), so it is dropped", shelf.name)
                self._metrics.count("prefix_faults", store=shelf.name, cause="damaged")
                await patience.wait(shelf.discard(entry.name))
        return None
