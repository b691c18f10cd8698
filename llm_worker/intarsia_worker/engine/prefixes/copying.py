"""Entries into and out of the prefix cache. It all runs between steps, on the engine's thread."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from intarsia_worker.engine.block_pool import BlockPool
from intarsia_worker.engine.prefixes.entries import HEADER_BYTES, Entry
from intarsia_worker.runners.pools import Bytes, Pool


@dataclass(frozen=True)
class Cache:
    blocks: BlockPool
    states: BlockPool
    pool: Pool

    def export(self, entry: Entry, keys: Sequence[bytes]) -> Bytes | None:
        """With room for the header. None if the cache has lost any of it: a save holds no block back."""
        blocks = [
            block for key in keys[entry.first : entry.end] if (block := self.blocks.find(key)) is not None
        ]
        slot = self.states.find(keys[entry.end - 1]) if entry.has_state else None
        if len(blocks) < entry.end - entry.first or (entry.has_state and slot is None):
            return None
        rows, state = self.parts(entry, value := np.empty(entry.num_bytes, np.uint8))
        for block, row in zip(blocks, rows, strict=True):
            self.pool.read_block(block, row)
        if slot is not None:
            self.pool.read_state(slot, state)
        return value

    def parts(self, entry: Entry, value: Bytes) -> tuple[Bytes, Bytes]:
        end = HEADER_BYTES + (entry.end - entry.first) * self.pool.block_bytes
        return value[HEADER_BYTES:end].reshape(-1, self.pool.block_bytes), value[end:]


class Intake:
    """One prefix on its way in. It holds what has come, which the rest would otherwise evict."""

    def __init__(self, cache: Cache, keys: Sequence[bytes]) -> None:
        self._cache, self._keys = cache, keys
        self._blocks: list[int] = []
        self._slots: list[int] = []
        self._is_closed = False

    @property
    def holds_blocks(self) -> bool:
        return bool(self._blocks)

    def put(self, values: Mapping[Entry, bytes]) -> list[Entry]:
        """Those that it took. It stops where no block is free, or one that came before is gone."""
        return [] if self._is_closed else list(takewhile(lambda each: self._put(each, values[each]), values))

    def close(self) -> None:
        self._is_closed = True
        self._cache.blocks.release(reversed(self._blocks))
        self._cache.states.release(self._slots)

    def _put(self, entry: Entry, value: bytes) -> bool:
        blocks, states, pool = self._cache.blocks, self._cache.states, self._cache.pool
        rows, state = self._cache.parts(entry, np.frombuffer(value, np.uint8))
        for index in range(len(self._blocks), entry.end):
            if (block := blocks.take_cached(self._keys[index])) is not None:
                self._blocks.append(block)
            elif index < entry.first or not blocks.num_free:
                return False
            else:
                self._blocks += blocks.allocate(1)
                pool.write_block(self._blocks[-1], rows[index - entry.first])
                blocks.cache(self._blocks[-1], self._keys[index])
        if entry.has_state:
            if not states.num_free:
                return False
            self._slots += states.allocate(1)
            pool.write_state(self._slots[-1], state)
            states.cache(self._slots[-1], self._keys[entry.end - 1])
        return True
