"""Reference-counted KV blocks or state slots, with a cache of them by the prefix that they end."""

from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    def __init__(self, num_blocks: int, max_evictable: int | None = None) -> None:
        self.num_blocks = num_blocks
        self._max_evictable = num_blocks if max_evictable is None else max_evictable
        self.min_evictable = 0  # raises that limit for a while
        self._references = [0] * num_blocks
        # A stack, so that memory already touched is used again before any other.
        self._empty = list(reversed(range(num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached and unreferenced, oldest first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> list[int]:
        assert count <= self.num_free
        blocks = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def is_cached(self, key: bytes) -> bool:
        return key in self._block_by_key

    def find(self, key: bytes) -> int | None:
        """With no reference, so it may be another's after the next allocation."""
        return self._block_by_key.get(key)

    def take_cached(self, key: bytes) -> int | None:
        """A new reference to the block that ends this prefix, if there is one."""
        block = self._block_by_key.get(key)
        if block is not None:
            self._evictable.pop(block, None)
            self._references[block] += 1
        return block

    def refresh(self, key: bytes) -> None:
        """If it is cached, it is now the last to be evicted."""
        if (block := self._block_by_key.get(key, -1)) in self._evictable:
            self._evictable.move_to_end(block)

    def cache(self, block: int, key: bytes) -> None:
        """Call once the block is full. If a block in use has the key, this one stays private."""
        self.forget(key)  # an older one would go before those that follow
        if key not in self._block_by_key:
            self._block_by_key[key] = block
            self._key_by_block[block] = key

    def forget(self, key: bytes) -> None:
        """Empties the block that has this key, unless it is in use."""
        if (block := self._block_by_key.get(key, -1)) in self._evictable:
            del self._evictable[block]
            self.uncache(block)
            self._empty.append(block)

    def is_private(self, block: int) -> bool:
        return block not in self._key_by_block

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def uncache(self, block: int) -> None:
        del self._block_by_key[self._key_by_block.pop(block)]

    def release(self, blocks: Iterable[int]) -> None:
        """Cached blocks are evicted in the order given."""
        for block in blocks:
            assert self._references[block] > 0
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._empty.append(block)
        while len(self._evictable) > max(self._max_evictable, self.min_evictable):
            self._empty.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        self.uncache(block)
        return block
