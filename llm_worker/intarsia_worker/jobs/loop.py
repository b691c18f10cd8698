"""Claims jobs while the worker has room for them."""

import asyncio
import random
import time

from intarsia.queue.consumer import JobConsumer, Lease
from intarsia.transport.connections import REDIS_ERRORS
from intarsia_worker.jobs.run import JobRun
from intarsia_worker.jobs.services import Services

IDLE_POLL_SECONDS = 0.5  # for jobs that were handed back; a new job ends the wait at once
BUSY_POLL_SECONDS = 0.02
MAX_SUSPECT_WAIT_SECONDS = 30  # since its worker claims nothing meanwhile, and no other suspect runs


class JobLoop:
    def __init__(self, consumer: JobConsumer, services: Services) -> None:
        self.runs: dict[JobRun, asyncio.Task[None]] = {}
        self._consumer = consumer
        self._services = services
        self._settings = services.settings
        # Jobs that await images hold no running slot, so they have a limit of their own.
        self._max_awaiting = max(8, 2 * services.settings.max_sequences)
        self._was_woken = False
        self._took_suspect = False  # in the last claim
        self._claim_in_flight = asyncio.Lock()
        self._claiming: asyncio.Task[None] | None = None

    def start(self, tasks: asyncio.TaskGroup) -> None:
        self._claiming = tasks.create_task(self._keep_claiming())

    async def stop_claiming(self) -> None:
        # Jobs in a reply that nobody read would wait out their lease, and get a strike.
        async with self._claim_in_flight:
            if self._claiming:
                self._claiming.cancel()

    async def drain(self, seconds: float) -> None:
        """Let jobs finish for a while, then hand over the rest. Call `stop_claiming` first."""
        if self.runs:
            await asyncio.wait(self.runs.values(), timeout=seconds)
        for task in self.runs.values():
            task.cancel()
        give_up_at = time.monotonic() + self._settings.lease_seconds
        while len(self._services.keeper) and time.monotonic() < give_up_at:
            await asyncio.sleep(BUSY_POLL_SECONDS)

    async def _keep_claiming(self) -> None:
        while True:
            try:
                await self._claim_once()
            except REDIS_ERRORS as error:
                self._services.keeper.note_outage(error)
                await asyncio.sleep(IDLE_POLL_SECONDS / 2)

    async def _claim_once(self) -> None:
        priorities = self._priorities_with_room()
        if not priorities or any(run.lease.is_suspect for run in self.runs):
            await asyncio.sleep(BUSY_POLL_SECONDS)
            return
        # A suspect comes alone, so a line of them would keep every new job out.
        follows_suspect = self._took_suspect
        async with self._claim_in_flight:
            leases, until_lapse = await self._consumer.claim(
                priorities, lapsed=self._services.keeper.is_settled, suspect=not follows_suspect
            )
            for lease in leases:
                self._begin(lease)
        self._took_suspect = any(lease.is_suspect for lease in leases)
        was_woken, self._was_woken = self._was_woken, False
        if leases or follows_suspect:
            await asyncio.sleep(0)  # lets the jobs say whether they await images
            return
        if was_woken:  # a new job wakes every idle worker; those that lost the race sit out the next ones
            await asyncio.sleep(random.uniform(0, BUSY_POLL_SECONDS))
        longest = BUSY_POLL_SECONDS if len(priorities) < 2 else IDLE_POLL_SECONDS
        self._was_woken = await self._consumer.wait_for_jobs(priorities, min(until_lapse + 0.01, longest))

    def _priorities_with_room(self) -> list[str]:
        live = [run for run in self.runs if run.is_live]
        batch = [run for run in self.runs if not run.is_live]
        # With no encoder up, batch jobs that await one must not keep text-only ones out.
        is_stranded = self._services.vision.is_down and len(batch) < self._max_awaiting
        num_background_choices = sum(
            run.num_choices for run in batch if not (is_stranded and run.awaits_images)
        )
        share = self._settings.fair_share
        num_live_choices = sum(min(run.num_choices, share) for run in live if not run.awaits_images)
        priorities = []
        if (
            num_live_choices < self._settings.max_sequences
            and sum(run.awaits_images for run in live) < self._max_awaiting
            and self._has_memory(is_live=True)
        ):
            priorities.append("live")
        if not batch:  # one batch job at a time goes first, so that batch work never stops
            priorities.insert(0, "batch")
        elif num_background_choices < self._settings.max_sequences // 2 and self._has_memory(is_live=False):
            priorities.append("batch")
        return priorities

    def _has_memory(self, is_live: bool) -> bool:
        return self._services.engine.has_capacity(is_live) and self._services.embeddings.has_capacity(is_live)

    def _begin(self, lease: Lease) -> None:
        run = JobRun(lease, self._services, self._may_hold)
        task = self.runs[run] = asyncio.create_task(self._run_job(run))
        task.add_done_callback(lambda _: self._end(run))
        self._services.keeper.hold(lease, on_lost=task.cancel)

    def _end(self, run: JobRun) -> None:
        self._services.embeddings.release(run.lease)
        if self.runs.pop(run).cancelled() and not run.lease.lost:
            self._services.keeper.hand_over(run.lease)

    async def _run_job(self, run: JobRun) -> None:
        # A suspect waits until the others here have shown that they are harmless.
        start_by = time.monotonic() + (MAX_SUSPECT_WAIT_SECONDS if run.lease.is_suspect else 0)
        while time.monotonic() < start_by and any(map(self._may_yet_crash, self.runs.keys() - {run})):
            await asyncio.sleep(BUSY_POLL_SECONDS)
        await run.run()

    def _may_yet_crash(self, run: JobRun) -> bool:
        return not (run.lease.has_progressed or (run.awaits_images and self._services.vision.is_down))

    def _may_hold(self) -> bool:
        return sum(run.awaits_images for run in self.runs) <= self._max_awaiting // 2
