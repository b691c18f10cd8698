"""Keeps a worker's leases: renews them, stores their events in batches, and hands them back."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from intarsia.queue.consumer import JobConsumer, Lease
from intarsia.transport.connections import REDIS_ERRORS
from intarsia.v1.jobs_pb2 import Event

log = logging.getLogger(__name__)

MAX_RENEWAL_SECONDS = 0.25  # a renewal is also how a job with no new tokens learns of its cancellation


class LeaseKeeper:
    def __init__(self, consumer: JobConsumer, lease_seconds: float) -> None:
        self._consumer = consumer
        self._lease_seconds = lease_seconds
        self._on_lost: dict[Lease, Callable[[], object]] = {}
        self._hand_over_delays: dict[Lease, float] = {}
        self._has_work = asyncio.Event()
        self._renewed_at = time.monotonic()
        self._interrupted_at = -math.inf

    def __len__(self) -> int:
        return len(self._on_lost)

    @property
    def is_settled(self) -> bool:
        """False for a while after an outage or a pause, when lapsed leases may have healthy owners."""
        now = time.monotonic()
        is_renewing = now - self._renewed_at < self._lease_seconds / 2
        return is_renewing and now - self._interrupted_at > self._lease_seconds

    def hold(self, lease: Lease, on_lost: Callable[[], object]) -> None:
        """Keep the lease until its final event is stored, it is handed over, or it is lost."""
        self._on_lost[lease] = on_lost

    def append(self, lease: Lease, event: Event) -> None:
        lease.append(event)
        if not event.HasField("started"):  # which goes with the first token, or the next renewal
            self._has_work.set()

    def hand_over(self, lease: Lease, delay_seconds: float = 0) -> None:
        self._hand_over_delays[lease] = delay_seconds
        self._has_work.set()

    def note_outage(self, error: Exception) -> None:
        if time.monotonic() - self._interrupted_at > self._lease_seconds:
            log.warning("the queue's Redis failed, retrying: %s", error)
        self._interrupted_at = time.monotonic()

    async def run(self) -> NoReturn:
        period = min(self._lease_seconds / 4, MAX_RENEWAL_SECONDS)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(0, self._renewed_at + period - time.monotonic())):
                    await self._has_work.wait()
            await asyncio.sleep(0)  # a job that just got its last token adds its final event
            self._has_work.clear()
            try:
                await self._write(renews_all=time.monotonic() - self._renewed_at >= period)
            except REDIS_ERRORS as error:
                self.note_outage(error)
                await asyncio.sleep(period)

    async def _write(self, renews_all: bool) -> None:
        started = time.monotonic()
        due = [
            lease
            for lease in self._on_lost
            if renews_all or lease.has_unstored_events or lease in self._hand_over_delays
        ]
        if due:
            await self._consumer.write(due)
        if renews_all:
            if time.monotonic() - self._renewed_at > self._lease_seconds:
                self._interrupted_at = time.monotonic()
            self._renewed_at = started
        for lease in due:
            if lease.strikes and lease.has_progressed:
                await self._consumer.acquit(lease)
            if lease in self._hand_over_delays and not lease.lost and not lease.has_unstored_events:
                await self._consumer.release(lease, self._hand_over_delays[lease])
            if lease.is_over:
                self._hand_over_delays.pop(lease, None)
                on_lost = self._on_lost.pop(lease)
                if lease.lost:
                    on_lost()
