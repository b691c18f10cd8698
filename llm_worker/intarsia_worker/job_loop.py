"""Claims jobs while the worker has room for them."""

import asyncio
import time
from typing import NoReturn

from intarsia.connections import REDIS_ERRORS
from intarsia.queue.consumer import JobConsumer, Lease
from intarsia_worker.job_run import JobRun, Services

IDLE_POLL_SECONDS = 0.5  # for jobs that were handed back; a new job ends the wait at once
BUSY_POLL_SECONDS = 0.02


class JobLoop:
    def __init__(self, consumer: JobConsumer, services: Services) -> None:
        self.runs: dict[JobRun, asyncio.Task[None]] = {}
        self._consumer = consumer
        self._services = services
        self._settings = services.settings
        # Jobs that await images hold no running slot, so they have a limit of their own.
        self._max_awaiting = max(8, 2 * services.settings.max_sequences)

    async def run(self) -> NoReturn:
        while True:
            try:
                await self._claim_once()
            except REDIS_ERRORS as error:
                self._services.keeper.note_outage(error)
                await asyncio.sleep(IDLE_POLL_SECONDS / 2)

    async def drain(self, seconds: float) -> None:
        """Let jobs finish for a while, then hand over the rest. Call it once `run` is cancelled."""
        if self.runs:
            await asyncio.wait(self.runs.values(), timeout=seconds)
        for task in self.runs.values():
            task.cancel()
        give_up_at = time.monotonic() + self._settings.lease_seconds
        while len(self._services.keeper) and time.monotonic() < give_up_at:
            await asyncio.sleep(BUSY_POLL_SECONDS)

    async def _claim_once(self) -> None:
        priorities = self._priorities_with_room()
        suspects = [run.lease.tries for run in self.runs if run.lease.tries and not run.has_progressed]
        if not priorities or self._settings.max_tries - 1 in suspects:
            await asyncio.sleep(BUSY_POLL_SECONDS)
            return
        takes_lapsed = "live" in priorities and self._services.keeper.is_settled
        leases, until_lapse = await self._consumer.claim(
            priorities, lapsed=takes_lapsed, suspect=not suspects
        )
        for lease in leases:
            self._begin(lease)
        if leases:
            await asyncio.sleep(0)  # lets the jobs say whether they await images
            return
        is_waiting_on_self = suspects or len(priorities) < 2
        longest = BUSY_POLL_SECONDS if is_waiting_on_self else IDLE_POLL_SECONDS
        await self._consumer.wait_for_jobs(priorities, min(until_lapse + 0.01, longest))

    def _priorities_with_room(self) -> list[str]:
        live = [run for run in self.runs if run.is_live]
        num_batch_choices = sum(run.num_choices for run in self.runs if not run.is_live)
        short_of_blocks = self._services.engine.engine.scheduler.first_without_room
        priorities = []
        if (
            sum(run.num_choices for run in live if not run.awaits_images) < self._settings.max_sequences
            and sum(run.awaits_images for run in live) < self._max_awaiting
            and not (short_of_blocks and short_of_blocks.is_live)
        ):
            priorities.append("live")
        if num_batch_choices == 0:  # one batch job at a time goes first, so that batch work never stops
            priorities.insert(0, "batch")
        elif num_batch_choices < self._settings.max_sequences // 2 and not short_of_blocks:
            priorities.append("batch")
        return priorities

    def _begin(self, lease: Lease) -> None:
        run = JobRun(lease, self._services)
        task = self.runs[run] = asyncio.create_task(self._run_job(run))
        task.add_done_callback(lambda _: self._end(run))
        self._services.keeper.hold(lease, on_lost=task.cancel)

    def _end(self, run: JobRun) -> None:
        if self.runs.pop(run).cancelled() and not run.lease.lost:
            self._services.keeper.hand_over(run.lease)

    async def _run_job(self, run: JobRun) -> None:
        if run.lease.tries == self._settings.max_tries - 1:
            # On its last try a job waits until the others here have shown that they are harmless.
            while any(
                not other.has_progressed and not other.awaits_images for other in self.runs.keys() - {run}
            ):
                await asyncio.sleep(BUSY_POLL_SECONDS)
        await run.run(lambda: sum(other.awaits_images for other in self.runs) <= self._max_awaiting // 2)
