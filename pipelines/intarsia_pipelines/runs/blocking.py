"""Runs a pipeline's coroutines for a caller that blocks. One with a loop of its own can await them."""

import asyncio
import atexit
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import closing, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import uvloop

from intarsia.background import BackgroundLoop
from intarsia_pipelines.results import OnProgress, Progress

T = TypeVar("T")
Emit = Callable[[T], Awaitable[None]]

MAX_UNREAD = 256  # results; the work then waits for the caller
REPORT_SECONDS = 0.25


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    with closing(BackgroundLoop()) as loop:
        return loop.call(work)


def results_of(
    work: Callable[[Emit[T]], Coroutine[Any, Any, None]], progress: Progress, on_progress: OnProgress | None
) -> Generator[T]:
    """Yields what `work` emits. However this ends, `work` has unwound by then."""
    unread: SimpleQueue[T | None] = SimpleQueue()
    room, ended = asyncio.Semaphore(MAX_UNREAD), threading.Event()
    report = on_progress or id

    async def emit(result: T) -> None:
        await room.acquire()
        unread.put(result)

    async def start() -> asyncio.Task[None]:
        task = asyncio.create_task(work(emit))
        task.add_done_callback(lambda _: ended.set())
        task.add_done_callback(lambda _: unread.put(None))
        return task

    def stop() -> None:
        while not (ended.is_set() or loop.is_closed):
            with suppress(KeyboardInterrupt, SystemExit):  # another Ctrl-C hurries it
                loop.call_soon(task.cancel)
                ended.wait()

    report(replace(progress))
    with closing(BackgroundLoop(uvloop.new_event_loop)) as loop:
        task = loop.call(start())
        atexit.register(stop)  # for a caller that never closes this
        try:
            while True:
                try:
                    result = unread.get(timeout=REPORT_SECONDS)
                except Empty:
                    report(replace(progress))
                    continue
                report(replace(progress))
                if result is None:
                    return task.result()
                loop.call_soon(room.release)
                yield result
        finally:
            stop()
            atexit.unregister(stop)
