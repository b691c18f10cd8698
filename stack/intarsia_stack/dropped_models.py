"""Ends the jobs that an earlier `serve` left for a model which this one does not have."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from redis.asyncio import Redis

from intarsia.errors import NotFound, Unavailable, UnknownFormat
from intarsia.queue import JobQueue
from intarsia.queue.demand import refuse_unfinished
from intarsia.settings import Settings
from intarsia.transport.connections import KEY_PREFIX, queue_redis, reaching
from intarsia.transport.fleet import members

log = logging.getLogger(__name__)

RETRY_SECONDS = 1


async def refuse_jobs_of_dropped_models(settings: Settings, served: list[str]) -> None:
    """After --stranded-seconds, in which the user can still stop and name the model."""
    async with queue_redis(settings) as redis:
        if not (dropped := await _patiently_find(redis, settings, served)):
            return
        log.warning(
            "unfinished jobs wait for %s. They fail in %g s, unless you stop now and add --model",
            ", ".join(sorted(dropped)),
            settings.stranded_seconds,
        )
        await asyncio.sleep(settings.stranded_seconds)
        for model in dropped & await _patiently_find(redis, settings, served):
            with suppress(Unavailable):  # their deadline ends them then
                error = Unavailable(f"the server was started again without the model {model!r}")
                await refuse_unfinished(redis, model, error)


async def _patiently_find(redis: Redis, settings: Settings, served: list[str]) -> set[str]:
    while True:
        with suppress(Unavailable), reaching(redis):
            offered = {member.model for member in await members(redis)}
            return await _models_with_jobs(redis, settings) - offered - set(served)
        await asyncio.sleep(RETRY_SECONDS)


async def _models_with_jobs(redis: Redis, settings: Settings) -> set[str]:
    queue, models = JobQueue(redis, settings), set()
    async for key in redis.scan_iter(f"{KEY_PREFIX}{{*}}:open:*", count=1000):
        job_ids: Any = await redis.zrange(key, 0, 15)  # a key holds only a hash of its model's name
        for job_id in job_ids:
            with suppress(NotFound, UnknownFormat):
                models.add((await queue.job(job_id.decode())).model)
                break
    return models
