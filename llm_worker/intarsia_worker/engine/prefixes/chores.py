"""Work for the engine's thread, of which one piece goes before each step, so that no stream stalls."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Chores:
    def __init__(self, wake_engine: Callable[[], None]) -> None:
        self._waiting: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._wake_engine = wake_engine

    def __len__(self) -> int:
        return len(self._waiting)

    def submit(self, work: Callable[[], T]) -> asyncio.Future[T]:
        done: Future[T] = Future()
        self._waiting.append((work, done))
        self._wake_engine()
        return asyncio.wrap_future(done)

    def do_one(self) -> None:
        if self._waiting:
            work, done = self._waiting.popleft()
            if done.set_running_or_notify_cancel():
                try:
                    done.set_result(work())
                except Exception as error:
                    done.set_exception(error)
