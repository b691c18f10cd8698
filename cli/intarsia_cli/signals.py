"""Runs a command's coroutine so that a signal unwinds it in order."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


def run_until_signal(work: Coroutine[Any, Any, T]) -> T:
    """Each SIGINT, SIGTERM or SIGHUP cancels `work`. If it ends so, exit with the shell's status for that."""
    received: list[int] = []

    async def guarded() -> T:
        task = asyncio.current_task()
        assert task

        def cancel(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        return await work

    try:
        return uvloop.run(guarded())
    except asyncio.CancelledError:
        if not received:
            raise
        raise SystemExit(128 + received[0]) from None
