"""A memory budget shared by all requests."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class MemoryBudget:
    """First come, first served, so that small images cannot starve a large one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    @asynccontextmanager
    async def hold(self, num_bytes: int) -> AsyncIterator[None]:
        """More than the whole budget is granted too, once nothing else is held."""
        num_bytes = min(num_bytes, self.capacity)
        granted = asyncio.get_running_loop().create_future()
        self._waiting.append((num_bytes, granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            granted.cancel()  # no effect once granted
            if not granted.cancelled():
                self.used -= num_bytes
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            num_bytes, granted = self._waiting[0]
            if not granted.cancelled():
                if self.used + num_bytes > self.capacity:
                    return
                self.used += num_bytes
                granted.set_result(None)
            self._waiting.popleft()
