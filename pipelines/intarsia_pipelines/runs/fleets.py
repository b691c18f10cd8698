"""A running fleet as `ask`, `batch` and `convert` reach it: through its Redis, or through a gateway."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from redis.asyncio import Redis

from intarsia.errors import ConfigError
from intarsia.jobs.builder import Submission, url_scheme
from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import members
from intarsia.transport.offers import Offers
from intarsia.v1.jobs_pb2 import Event


class Queue(Protocol):
    """The part of JobQueue that the commands use."""

    async def submit_group(
        self, submissions: Sequence[Submission], idempotency_keys: Sequence[str | None]
    ) -> list[str]: ...

    def follow(self, job_id: str) -> AsyncGenerator[tuple[int, Event]]: ...

    async def cancel(self, job_id: str) -> bool: ...


@dataclass(frozen=True)
class Fleet:
    queue: Queue
    offers: Callable[[], Awaitable[Offers]]
    redis: Redis | None = None  # None through a gateway


def names_fleet(settings: Settings) -> bool:
    return bool(settings.server or settings.redis_url)


@asynccontextmanager
async def open_fleet(settings: Settings) -> AsyncIterator[Fleet]:
    if settings.server and settings.redis_url:
        raise ConfigError("--server (INTARSIA_SERVER) and --redis-url (INTARSIA_REDIS_URL) are set; give one")
    if settings.server:
        from intarsia_pipelines.runs.server_queue import ServerQueue  # here, since aiohttp is slow to import

        server = ServerQueue(settings.server, next(iter(settings.api_key), None))
        try:
            yield Fleet(server, server.offers)
        finally:
            await server.close()
        return
    if url_scheme(settings.redis_url or "") in ("http", "https"):
        raise ConfigError("--redis-url names Redis; an HTTP address goes in --server")
    async with queue_redis(settings) as redis:

        async def offers() -> Offers:
            return Offers.of(await members(redis))

        queue = JobQueue(redis, settings)
        try:
            yield Fleet(queue, offers, redis)
        finally:
            await queue.close()
