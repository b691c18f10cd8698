"""The queue as a supervisor that loads models on demand uses it, and how a call with no job asks for one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from redis.asyncio import Redis

from intarsia.errors import IntarsiaError, Unavailable
from intarsia.jobs.keys import model_shard
from intarsia.queue.lua import script
from intarsia.transport.connections import reaching
from intarsia.transport.fleet import members
from intarsia.transport.offers import Offer, Offers

ASK_SECONDS = 0.25
ASK_LASTS_SECONDS = 2
MAX_CAUSE_LENGTH = 2000


@dataclass(frozen=True)
class Demand:
    is_pending: bool
    latest_jobs: bytes  # changes with each new job, so that one which came and went between looks shows
    is_dismissed: bool


async def read_demand(redis: Redis, model: str) -> Demand:
    with reaching(redis):
        count, latest_jobs, dismissals = await script(redis, "demand")([model_shard(model)])
    return Demand(count > 0, latest_jobs, dismissals > 0)


async def dismiss(redis: Redis, model: str) -> None:
    """Has the model's supervisor act as if its idle time had run out. A busy model stays."""
    with reaching(redis):
        await redis.set(f"{model_shard(model)}dismissed", 1, ex=ASK_LASTS_SECONDS)


async def refuse_unfinished(redis: Redis, model: str, error: IntarsiaError) -> None:
    arguments: list[str | bytes] = [error.code, error.message[:MAX_CAUSE_LENGTH].encode(errors="replace")]
    with reaching(redis):
        while await script(redis, "refuse")([model_shard(model)], arguments):
            pass


@asynccontextmanager
async def encoder_loaded(redis: Redis, offer: Offer) -> AsyncIterator[None]:
    """Has a supervisor load the model, and keep it for the length of the block. Raises if it cannot."""

    async def ask() -> None:
        with reaching(redis):
            await redis.set(f"{model_shard(offer.name)}asked-for", 1, ex=ASK_LASTS_SECONDS)

    async def keep_asking() -> None:
        while True:
            await asyncio.sleep(ASK_SECONDS)
            with suppress(Unavailable):
                await ask()

    await ask()
    asking = asyncio.create_task(keep_asking())
    try:
        now: Offer | None = offer
        while now and not now.has_encoder:
            if now.facts.failures != offer.facts.failures:
                raise Unavailable(now.facts.last_failure or f"nobody is loading {offer.name}")
            await asyncio.sleep(ASK_SECONDS)
            now = Offers.of(await members(redis)).models.get(offer.name)
        yield
    finally:
        asking.cancel()
