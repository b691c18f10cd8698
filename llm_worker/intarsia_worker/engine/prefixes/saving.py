"""Which prefixes are saved, and their way from the prefix cache to the shelves, an entry for each step.

Text that has come before is always saved. The rest may never come again, so few prompts' is: what is new, and
whatever follows an image, since a catalogue asks several questions about each of its images and then no more.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from intarsia.prefixes.shelf import LEAST_TOKENS, STAMP_STEP_SECONDS, Shelf
from intarsia.telemetry.metrics import Metrics
from intarsia_worker.engine.prefixes.chores import Chores
from intarsia_worker.engine.prefixes.copying import Cache
from intarsia_worker.engine.prefixes.entries import Entries, Entry, seal
from intarsia_worker.engine.prefixes.guard import Guard

# A worker saves this many prompts that may not come again, and then one in each period.
FIRST_CHANCES = 8
CHANCE_SECONDS = 300.0
MAX_WAITING = 16


@dataclass
class Save:
    keys: Sequence[bytes]  # of the prompt's whole blocks
    num_repeated_blocks: int  # of text that the cache had already
    accepted_at: float
    token_seconds: float = 0.0
    has_chance: bool = False


class Saver:
    def __init__(
        self, cache: Cache, entries: Entries, chores: Chores, shelves: Sequence[Shelf], metrics: Metrics
    ) -> None:
        self.task: asyncio.Task[None] | None = None  # while any is waiting
        self._cache, self._entries, self._chores, self._metrics = cache, entries, chores, metrics
        self._guard = Guard(shelves, metrics, "prefixes are not saved for a minute")
        self._waiting: deque[Save] = deque(maxlen=MAX_WAITING)
        self._chances, self._counted_at = float(FIRST_CHANCES), time.monotonic()

    def add(self, save: Save) -> asyncio.Task[None]:
        self._waiting.append(save)
        self.task = self.task or asyncio.create_task(self._save_all())
        return self.task

    async def _save_all(self) -> None:
        try:
            while self._waiting:
                save = self._waiting.popleft()
                for shelf in self._guard.shelves:
                    with self._guard.using(shelf):
                        await self._save(save, shelf)
        finally:
            self.task = None

    async def _save(self, save: Save, shelf: Shelf) -> None:
        whole = self._entries_of(save.keys, shelf)
        stamps = {entry.name: save.accepted_at - i * STAMP_STEP_SECONDS for i, entry in enumerate(whole)}
        present = await shelf.renew(stamps)
        missing = [entry for entry in whole if entry.name not in present]
        repeated = set(self._entries_of(save.keys[: save.num_repeated_blocks], shelf))
        if not repeated.issuperset(missing) and not self._take_chance(save):
            missing = [entry for entry in missing if entry in repeated]
        if not missing:
            return
        older = min(stamps.values()) - STAMP_STEP_SECONDS  # so that it drops no part of itself
        room = await shelf.make_room(wanted := sum(entry.num_bytes for entry in missing), older)
        if room < wanted:
            self._guard.note_full(shelf)
        for entry in missing:
            room -= entry.num_bytes
            is_deleted = save.accepted_at < shelf.deleted_at  # its prompt may have waited for minutes
            if is_deleted or room < 0 or not await self._write(save, entry, shelf, stamps[entry.name]):
                return

    async def _write(self, save: Save, entry: Entry, shelf: Shelf, stamp: float) -> bool:
        value = await self._chores.submit(partial(self._cache.export, entry, save.keys))
        if value is None:
            return entry.has_state  # later runs need every earlier one, but no snapshot
        await asyncio.to_thread(seal, entry, value, save.token_seconds)
        if is_kept := await shelf.write(entry.name, value.data, stamp):
            self._metrics.count("prefix_saved_bytes", entry.num_bytes, store=shelf.name)
        return is_kept

    def _entries_of(self, keys: Sequence[bytes], shelf: Shelf) -> list[Entry]:
        """In order, as far as they would serve a prompt. One prefix takes half of a shelf at most."""
        entries, states = self._entries, self._cache.states
        ends = [end for end, key in enumerate(keys, 1) if states.is_cached(key)]
        found, size = [], 0
        for entry in sorted((*entries.runs(keys), *entries.snapshots(keys, ends)), key=lambda each: each.end):
            size += entry.num_bytes
            if size > shelf.max_bytes // 2:
                break
            found.append(entry)
        while states.num_blocks and found and not found[-1].has_state:
            found.pop()
        return found if len(keys) * entries.block_size >= LEAST_TOKENS else []

    def _take_chance(self, save: Save) -> bool:
        now = time.monotonic()
        self._chances = min(FIRST_CHANCES, self._chances + (now - self._counted_at) / CHANCE_SECONDS)
        self._counted_at = now
        if not save.has_chance and self._chances >= 1:
            self._chances, save.has_chance = self._chances - 1, True
        return save.has_chance
