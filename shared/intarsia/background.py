"""Coroutines for code that blocks, in any thread, whether or not an event loop runs there."""

import asyncio
import atexit
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    """An event loop in a thread of its own."""

    def __init__(self, new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop) -> None:
        self._loop = new_loop()
        self.call_soon = self._loop.call_soon_threadsafe
        self._thread = threading.Thread(target=self._loop.run_forever, name="intarsia", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # any later its thread is frozen, and closing would wait for ever

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    @property
    def is_closed(self) -> bool:
        return not self._thread.is_alive()  # as in a forked child

    def close(self) -> None:
        if self.is_closed:
            return
        atexit.unregister(self.close)
        self.call(self._end_tasks())
        self.call_soon(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _end_tasks(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()
