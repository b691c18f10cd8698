"""A limit on the bytes that all requests together hold in one stage."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class MemoryBudget:
    """First come, first served, so small images cannot starve a large one. `parent` is charged too."""

    def __init__(self, capacity: int, parent: "MemoryBudget | None" = None) -> None:
        self.capacity = capacity
        self.used = 0
        self._parent = parent
        self._waiting: deque[asyncio.Event] = deque()

    def try_reserve(self, size: int) -> bool:
        if self._waiting or self.used + size > self.capacity:
            return False
        if self._parent and not self._parent.try_reserve(size):
            return False
        self.used += size
        return True

    async def reserve(self, size: int) -> None:
        """Waits for room. A size above the capacity waits until nothing else is reserved."""
        turn = asyncio.Event()
        self._waiting.append(turn)
        try:
            while self._waiting[0] is not turn or (self.used and self.used + size > self.capacity):
                turn.clear()
                await turn.wait()
            if self._parent:
                await self._parent.reserve(size)
            self.used += size
        finally:
            self._waiting.remove(turn)
            self._wake()

    def release(self, size: int) -> None:
        self.used -= size
        self._wake()
        if self._parent:
            self._parent.release(size)

    @asynccontextmanager
    async def hold(self, size: int) -> AsyncIterator[None]:
        await self.reserve(size)
        try:
            yield
        finally:
            self.release(size)

    def _wake(self) -> None:
        if self._waiting:
            self._waiting[0].set()
