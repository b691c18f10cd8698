"""A bounded number of confined processes, which start when they are needed and end when they are not."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from intarsia_media.decoder import run_on
from intarsia_media.file_process import FileProcess

_P = TypeVar("_P", bound=FileProcess)
_T = TypeVar("_T")

_IDLE_SECONDS = 60


@dataclass(eq=False)
class _Idle(Generic[_P]):
    process: _P
    subject: Hashable
    timer: asyncio.TimerHandle


class ProcessPool(Generic[_P]):
    def __init__(self, start: Callable[[], _P], size: int) -> None:
        self._start = start
        self._places = asyncio.Semaphore(size)
        self._threads = ThreadPoolExecutor(size, "process-pool")
        self._idle: list[_Idle[_P]] = []
        self._busy: set[_P] = set()

    async def run(
        self, work: Callable[[_P], _T], subject: Hashable = None, prepare: Callable[[_P], object] = id
    ) -> _T:
        """`prepare` runs first, unless the process last worked on that `subject`. One that fails is ended."""
        async with self._places:
            idle = next((each for each in self._idle if each.subject == subject), None)
            is_prepared = bool(idle)
            if idle := idle or next(iter(self._idle), None):
                self._idle.remove(idle)
                idle.timer.cancel()
            process = idle.process if idle else self._start()
            self._busy.add(process)

            def do() -> _T:
                if not is_prepared:
                    prepare(process)
                return work(process)

            try:
                result = await run_on(self._threads, do, interrupt=process.kill)
            except BaseException:
                process.close()
                raise
            finally:
                self._busy.discard(process)
            timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._end_oldest)
            self._idle.append(_Idle(process, subject, timer))
            return result

    def close(self) -> None:
        while self._idle:
            self._end_oldest()
        for process in self._busy:
            process.kill()
        self._threads.shutdown(wait=False)

    def _end_oldest(self) -> None:
        idle = self._idle.pop(0)
        idle.timer.cancel()
        idle.process.close()
