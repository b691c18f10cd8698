"""Keeps a window of rows on the queue, and writes each answer to the journal as it comes."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress

from intarsia.errors import ConfigError, IntarsiaError, InvalidRequest, NotFound, QueueFull, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.jobs.results import Result
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal

log = logging.getLogger(__name__)

ROWS_READ_AT_ONCE = 4  # only these hold their files in memory
TRIES = 3  # for a job that the fleet lost or could not serve
FIRST_DELAY, MAX_DELAY = 0.05, 2.0
OUTAGE_SECONDS = 60
CANCEL_SECONDS = 3
CANCELS_AT_ONCE = 16  # a server may be far away


def count_row(progress: Progress, entry: Entry) -> None:
    outcomes = {"failed" if answer.error else answer.finish_reason for answer in entry.answers.values()}
    progress.done += 1
    progress.failed += "failed" in outcomes
    progress.cut += bool(outcomes & {"length", "repetition"})


class Feeder(ABC):
    def __init__(self, queue: Queue, journal: Journal, progress: Progress) -> None:
        self._queue, self._journal, self.progress = queue, journal, progress
        self._round = journal.get("round")
        self._reading = asyncio.Semaphore(ROWS_READ_AT_ONCE)
        self._in_flight: set[str] = set()
        self._has_reported_full = False

    async def run(self, entries: Iterable[Entry], window: int, emit: Emit[Entry]) -> None:
        room = asyncio.Semaphore(window)

        async def finish(entry: Entry) -> None:
            await self._finish_row(entry)
            count_row(self.progress, entry)
            await emit(entry)
            room.release()

        try:
            async with asyncio.TaskGroup() as tasks:
                for entry in entries:
                    await room.acquire()
                    tasks.create_task(finish(entry))
        except ExceptionGroup as errors:
            first: Exception = errors
            while isinstance(first, ExceptionGroup):
                first = first.exceptions[0]
            raise first from None

    async def withdraw(self) -> None:
        """Cancels the jobs that `run` left, so that a stopped run stops costing."""
        if self._in_flight:
            self._journal.start_round()  # first, or a resumed run would find the cancelled jobs
            job_ids = iter(self._in_flight)

            async def cancel_some() -> None:
                with suppress(IntarsiaError):
                    for job_id in job_ids:
                        with suppress(NotFound):
                            await self._queue.cancel(job_id)

            with suppress(TimeoutError):
                async with asyncio.timeout(CANCEL_SECONDS):
                    await asyncio.gather(*(cancel_some() for _ in range(CANCELS_AT_ONCE)))

    @abstractmethod
    async def _finish_row(self, entry: Entry) -> None:
        """Asks, and records the answers."""

    async def _submit(self, group: list[Submission], keys: list[str]) -> list[str]:
        # Noted first, since part of a group may be accepted by a call that then fails.
        own_ids = {submission.job.id for submission in group}
        self._in_flight |= own_ids
        delay, last_reply = FIRST_DELAY, time.monotonic()
        while True:
            try:
                job_ids = await self._queue.submit_group(group, keys)
                self._in_flight -= own_ids
                self._in_flight.update(job_ids)
                return job_ids
            except InvalidRequest:
                self._in_flight -= own_ids
                raise
            except QueueFull:
                last_reply = time.monotonic()
                if delay == MAX_DELAY and not self._has_reported_full:
                    self._has_reported_full = True
                    log.warning("the queue is full; rows are sent as it makes room")
            except Unavailable:
                if time.monotonic() - last_reply > OUTAGE_SECONDS:
                    raise
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_DELAY)

    async def _follow(self, job_id: str, has_enough: Callable[[Result], bool] = lambda _: False) -> Result:
        """The job's result. Once `has_enough` says so, the job is cancelled and the result is what came."""
        result = Result(job_id)
        while result.status == "unfinished":
            result = Result(job_id)
            try:
                async with aclosing(self._queue.follow(job_id)) as events:
                    async for _, event in events:
                        result.add(event)
                        if result.status == "unfinished" and has_enough(result):
                            await self._queue.cancel(job_id)
                            result.status = "cancelled"
                            break
            except Unavailable:  # the fleet's watcher ends the run if this lasts
                await asyncio.sleep(MAX_DELAY)
            except NotFound:
                result.status, result.error = "failed", Unavailable("the queue's Redis lost the job")
            except ConfigError:  # such as a key that was withdrawn, which is no fault of the row
                raise
            except IntarsiaError as error:
                result.status, result.error = "failed", error
        self._in_flight.discard(job_id)
        self.progress.pieces += result.timeline.pieces
        self.progress.cached_pieces += result.timeline.cached_pieces
        return result

    def _record(self, entry: Entry, number: int, answer: Answer) -> None:
        self._journal.record(entry.key, number, answer)
        entry.answers[number] = answer
