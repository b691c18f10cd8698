"""Calls on a fleet's embedders and rerankers, for the Python client, the gateway and the pipelines."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from redis.asyncio import Redis

from intarsia.client.embedding_jobs import vectors_by_jobs
from intarsia.errors import Unavailable, wrong_task
from intarsia.queue import JobQueue
from intarsia.queue.demand import encoder_loaded
from intarsia.settings import Settings
from intarsia.transport.fleet import HEARTBEAT_SECONDS, members
from intarsia.transport.offers import Offer, Offers
from intarsia.transport.vision_pool import EncoderLost, VisionPool
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_RERANK, Task
from intarsia.v1.vision_pb2 import RerankReply, RerankRequest, VectorsReply, VectorsRequest

if TYPE_CHECKING:
    from intarsia.v1.vision_pb2_grpc import VisionAsyncStub

T = TypeVar("T")

PATIENCE_SECONDS = 60  # for an encoder to come back or to have room
MOST_LOSSES = 3  # a call that has seen so many encoders die may be what kills them
_RETRY_SECONDS = 0.1


class Embedders:
    """Keep one for many calls: it holds their channels. A request names its model exactly.

    A model that loads on demand is loaded first, and a call whose encoder dies goes to another, or waits for
    one. With no `redis`, calls go to `--vision-target`.
    """

    def __init__(self, settings: Settings, redis: Redis | None, queue: JobQueue | None) -> None:
        self._settings, self._redis, self._queue = settings, redis, queue
        self._pools: dict[str, VisionPool] = {}
        self._offers: dict[str, Offer] = {}  # a model stays here while its encoder starts again
        self._looked_at = -math.inf

    async def vectors(self, request: VectorsRequest) -> VectorsReply:
        offer = await self._offer(request.model, TASK_EMBED)
        if offer and offer.facts.pools_decoder and self._queue:
            return await vectors_by_jobs(request, offer.facts, self._queue, self._settings)
        return await self._call(request.model, offer, lambda stub, to: stub.Vectors(request, metadata=to))

    async def rerank(self, request: RerankRequest) -> RerankReply:
        offer = await self._offer(request.model, TASK_RERANK)
        return await self._call(request.model, offer, lambda stub, to: stub.Rerank(request, metadata=to))

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    async def _offer(self, model: str, task: Task.ValueType) -> Offer | None:
        if self._redis is None:
            return None
        known = self._offers.get(model)
        is_fresh = time.monotonic() - self._looked_at < HEARTBEAT_SECONDS
        if not (known and is_fresh and not known.facts.starts_encoder):
            self._offers |= Offers.of(await members(self._redis)).models
            self._looked_at = time.monotonic()
        if not (offer := self._offers.get(model)):
            raise Unavailable(f"no process serves the model {model!r}")
        if offer.facts.task != task:
            raise wrong_task(model, offer.facts.task, task)
        return offer

    async def _call(
        self,
        model: str,
        offer: Offer | None,
        send: Callable[["VisionAsyncStub", tuple[tuple[str, str], ...]], Awaitable[T]],
    ) -> T:
        if model not in self._pools:
            self._pools[model] = VisionPool(self._redis, self._settings, model)
        pool, losses, give_up_at = self._pools[model], 0, math.inf
        loaded: AbstractAsyncContextManager[None] = nullcontext()
        if self._redis and offer and offer.facts.starts_encoder:
            loaded = encoder_loaded(self._redis, offer)
        async with loaded:
            while True:
                try:
                    async with pool.stub() as stub:
                        return await send(stub, pool.metadata)
                except Unavailable as error:
                    losses += isinstance(error, EncoderLost)
                    give_up_at = min(give_up_at, time.monotonic() + PATIENCE_SECONDS)
                    if losses >= MOST_LOSSES or time.monotonic() > give_up_at:
                        raise
                await asyncio.sleep(_RETRY_SECONDS)
