"""Connections to Redis."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import ConstantBackoff
from redis.exceptions import AuthenticationError, NoPermissionError, RedisError

from intarsia.errors import ConfigError, Unavailable
from intarsia.settings import Settings

REDIS_ERRORS = (RedisError, OSError)

# Every key starts with this. The number is the version of the key layout.
KEY_PREFIX = "intarsia:1:"

MAX_CONNECTIONS = 32
TIMEOUT_SECONDS = 10  # a blocking read must block for less


class _KeepsCancellation(AbstractConnection):
    """On Python 3.11, the `wait_for` around redis-py's writes drops a cancellation that comes as one ends."""

    async def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
        task = asyncio.current_task()
        assert task is not None
        cancellations = task.cancelling()
        await super().send_packed_command(*args, **kwargs)
        if task.cancelling() > cancellations:
            await self.disconnect(nowait=True)  # the reply is still to come
            raise asyncio.CancelledError


def connect(url: str) -> Redis:
    """A client that connects on first use. A command is sent at most twice, so writes must be idempotent."""
    try:
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=MAX_CONNECTIONS,
            timeout=TIMEOUT_SECONDS,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=2,
            retry=Retry(ConstantBackoff(0.05), 1),
            protocol=2,
        )
    except ValueError:
        raise ConfigError(
            "a Redis URL looks like redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH"
        ) from None
    pool.connection_class = type("Connection", (_KeepsCancellation, pool.connection_class), {})
    return Redis.from_pool(pool)


def queue_redis(settings: Settings) -> Redis:
    if settings.redis_url is None:
        raise ConfigError("no Redis is named: set --redis-url (INTARSIA_REDIS_URL)")
    return connect(settings.redis_url)


def cache_redis(settings: Settings) -> Redis:
    return connect(settings.cache_url) if settings.cache_url else queue_redis(settings)


def address_of(redis: Redis) -> str:
    """Where a client points, with no credentials."""
    options = redis.get_connection_kwargs()
    return str(options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}")


@contextmanager
def reaching(redis: Redis) -> Iterator[None]:
    """Turn a failure of Redis into a one-line Unavailable."""
    try:
        yield
    except (AuthenticationError, NoPermissionError) as error:
        raise Unavailable(f"Redis at {address_of(redis)} refused access: {error}") from None
    except REDIS_ERRORS as error:
        raise Unavailable(f"cannot reach Redis at {address_of(redis)}: {error}") from None


async def check(redis: Redis) -> None:
    with reaching(redis):
        await redis.ping()
