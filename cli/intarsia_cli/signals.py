"""Makes a signal unwind a command in order, and end it with the shell's status for that signal."""

import asyncio
import signal
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def _stop_signals() -> list[int]:
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_nohup else [signal.SIGHUP])]


def exit_on_signal() -> None:
    """For a command that blocks."""
    for number in _stop_signals():
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def run_until_signal(work: Coroutine[Any, Any, T]) -> T:
    """Each signal cancels `work`."""
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.current_task()
        assert task

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in _stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        return await work

    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        if not received:
            raise
        raise SystemExit(128 + received[0]) from None
