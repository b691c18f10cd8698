"""Pieces from all calls, through the tower in batches, and each only once in the whole fleet.

A piece is leased just before its tower pass, never while it queues. So whoever waits for a lease waits
for work that is under way, and no two encoders can wait for each other.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis

from intarsia.errors import IntarsiaError, Unavailable
from intarsia.settings import Settings
from intarsia.store.embeddings import EmbeddingStore
from intarsia.store.leases import Claim
from intarsia.telemetry.metrics import Metrics
from intarsia.telemetry.totals import flush_metrics
from intarsia_runtime.models.base import TowerFamily
from intarsia_vision.batching.tile_queue import TileQueue
from intarsia_vision.batching.tower_thread import TowerThread
from intarsia_vision.encoders.base import Embeddings, Pixels, stack_inputs

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.025  # between looks at a piece that another encoder holds
_FLUSH_SECONDS = 2  # the longest that a piece waits for the queue Redis to count it


@dataclass(frozen=True)
class Encoded:
    embedding: Embeddings
    stored: bool


Outcome = asyncio.Future[Encoded | IntarsiaError]


@dataclass(eq=False)
class Caller:
    """One call's claim on the batcher."""

    is_background: bool
    flights: set["Flight"] = field(default_factory=set)


@dataclass(eq=False)
class Flight:
    """A piece on its way to the store, for as long as some call waits for it or its pass runs."""

    key: str
    pixels: Pixels
    shape: tuple[int, int]  # of the embedding
    on_landing: Callable[[], None]  # called when the pixels are no longer needed
    waiters: dict[Caller, Outcome] = field(default_factory=dict)
    distrust_store: bool = False  # the store said that it had the piece, and then gave nothing


class Batcher:
    def __init__(
        self,
        family: TowerFamily,
        settings: Settings,
        tower: TowerThread,
        store: EmbeddingStore,
        metrics: Metrics,
        metrics_redis: Redis,
    ) -> None:
        self._family, self._tower, self._store = family, tower, store
        self._metrics, self._metrics_redis = metrics, metrics_redis
        self._lease_seconds = settings.lease_seconds
        self._holder = secrets.token_hex(16)
        self._flights: dict[str, Flight] = {}
        self._queue: TileQueue[Flight] = TileQueue()
        self._has_work = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        # On an accelerator, a second loop gets its batch ready while the first one's runs.
        for _ in range(1 if self._tower.encoder.on_cpu else 2):
            self._spawn(self._dispatch())
        self._queue_changed()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(self._store.leases.release(key, self._holder) for key in self._flights))

    def has(self, key: str) -> bool:
        return key in self._flights

    def submit(self, flight: Flight, caller: Caller, outcome: Outcome) -> None:
        self._flights[flight.key] = flight
        self._queue.add(flight, caller, caller.is_background)
        self.join(flight.key, caller, outcome)

    def join(self, key: str, caller: Caller, outcome: Outcome) -> None:
        """Wait for a piece that the batcher has. It moves up to this caller's place, if that is better."""
        flight = self._flights[key]
        flight.waiters[caller] = outcome
        caller.flights.add(flight)
        if flight in self._queue:
            self._enqueue(flight)

    def leave(self, caller: Caller) -> None:
        """Drop the queued pieces that only this caller waited for."""
        queued = [flight for flight in caller.flights if flight in self._queue]
        self._queue.withdraw(caller, caller.is_background)
        for flight in caller.flights:
            del flight.waiters[caller]
        caller.flights.clear()
        for flight in queued:
            if not flight.waiters:
                self._forget(flight)
        self._queue_changed()

    def _enqueue(self, flight: Flight) -> None:
        if not flight.waiters:
            self._forget(flight)
        for caller in flight.waiters:
            self._queue.add(flight, caller, caller.is_background)
        self._queue_changed()

    def _queue_changed(self) -> None:
        self._metrics.gauge("encoder_queued_tiles", len(self._queue))
        if self._queue:
            self._has_work.set()
        else:
            self._has_work.clear()

    async def _dispatch(self) -> None:
        while not _is_cancelled():
            await self._has_work.wait()
            await self._run_next_batch()

    async def _run_next_batch(self) -> None:
        flights = self._queue.take(self._tower.encoder.max_batch, lambda flight: flight.pixels.shape)
        self._queue_changed()
        granted = []
        for flight, claim in zip(flights, await self._claim(flights), strict=True):
            if claim is Claim.GRANTED or (claim is Claim.STORED and flight.distrust_store):
                granted.append(flight)
            else:
                self._spawn(self._watch(flight, claim))
        if granted:
            renewal = self._spawn(self._renew(granted))
            results = await self._encode(granted)
            self._spawn(self._publish(granted, results, renewal))

    async def _claim(self, flights: Sequence[Flight]) -> list[Claim]:
        return await asyncio.gather(
            *(self._store.leases.claim(f.key, self._holder, self._lease_seconds) for f in flights)
        )

    async def _renew(self, flights: Sequence[Flight]) -> None:
        while not _is_cancelled():
            await asyncio.sleep(self._lease_seconds / 4)
            await self._claim(flights)

    async def _watch(self, flight: Flight, claim: Claim) -> None:
        """Wait for another encoder's result. If its lease ends without one, the piece queues again."""
        while claim is Claim.TAKEN and flight.waiters and not _is_cancelled():
            await asyncio.sleep(_POLL_SECONDS)
            claim = await self._store.leases.peek(flight.key, self._holder)
        if claim is Claim.STORED:
            [embedding] = await self._store.get([flight.key], {flight.key: flight.shape})
            if embedding is not None:
                self._land(flight, Encoded(embedding, stored=True))
                return
            flight.distrust_store = True
        self._enqueue(flight)

    async def _encode(self, flights: Sequence[Flight]) -> list[Embeddings | IntarsiaError]:
        try:
            inputs = await asyncio.to_thread(stack_inputs, self._family, [f.pixels for f in flights])
            started = time.perf_counter()
            embeddings = await self._tower.encode(inputs, len(flights))
            shape = (len(flights), *flights[0].shape)
            if embeddings.shape != shape:
                raise IntarsiaError(f"the tower gave the shape {embeddings.shape}, and {shape} was planned")
        except Unavailable as error:
            return [error] * len(flights)
        except Exception as error:
            if len(flights) > 1:  # one bad piece must not fail the others
                return [result for flight in flights for result in await self._encode([flight])]
            log.warning("a piece could not be encoded: %s", error)
            return [error if isinstance(error, IntarsiaError) else IntarsiaError(f"encoding failed: {error}")]
        self._metrics.observe("encode_seconds", time.perf_counter() - started)
        self._metrics.count("tiles_encoded", len(flights))
        return list(embeddings)

    async def _publish(
        self,
        flights: Sequence[Flight],
        results: Sequence[Embeddings | IntarsiaError],
        renewal: asyncio.Task[None],
    ) -> None:
        async def keep(key: str, result: Embeddings | IntarsiaError) -> Encoded | IntarsiaError:
            if isinstance(result, IntarsiaError):
                return result
            return Encoded(result, await self._store.put(key, result))

        # Counted first, so that whoever learns of a piece, from any encoder, finds it in the counter.
        await asyncio.wait(
            [self._spawn(flush_metrics(self._metrics, self._metrics_redis))], timeout=_FLUSH_SECONDS
        )
        outcomes = await asyncio.gather(*map(keep, (flight.key for flight in flights), results))
        renewal.cancel()
        for flight, outcome in zip(flights, outcomes, strict=True):
            self._land(flight, outcome)
        await asyncio.gather(*(self._store.leases.release(flight.key, self._holder) for flight in flights))

    def _land(self, flight: Flight, result: Encoded | IntarsiaError) -> None:
        for caller, outcome in flight.waiters.items():
            caller.flights.remove(flight)
            if not outcome.done():
                outcome.set_result(result)
        self._forget(flight)

    def _forget(self, flight: Flight) -> None:
        del self._flights[flight.key]
        flight.on_landing()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            # Calls would wait for this task's pieces for ever, so the service must not pass for healthy.
            log.error("the batcher failed", exc_info=error)
            self._tower.mark_broken(f"the batcher failed with {error!r}")


def _is_cancelled() -> bool:
    """On Python 3.11, redis-py can swallow a cancellation that arrives while it sends."""
    task = asyncio.current_task()
    return task is not None and task.cancelling() > 0
