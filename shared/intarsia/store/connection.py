"""The store's way to the cache Redis, on which a command that fails returns None."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from redis.asyncio import Redis, RedisCluster
from redis.exceptions import RedisClusterException
from redis.exceptions import TimeoutError as RedisTimeout

from intarsia.transport.connections import MAX_NODE_CONNECTIONS, REDIS_ERRORS

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 5
_REST_SECONDS = 10  # Redis is left alone this long after a time-out, or every call would wait for its own


class CacheConnection:
    def __init__(self, redis: Redis, consequence: str = "embeddings travel over gRPC") -> None:
        self.redis: Any = redis
        self.clustered = isinstance(self.redis, RedisCluster)
        self._consequence = consequence
        self._rest_until = self._quiet_until = 0.0
        # Commands wait for a connection here, off the clock: a long line is no sign that Redis hangs.
        connections = MAX_NODE_CONNECTIONS if self.clustered else redis.connection_pool.max_connections
        self._turns = asyncio.Semaphore(connections)

    async def script(self, source: str, keys: Sequence[str], *arguments: object) -> Any:
        # EVAL, as the scripts are short and EVALSHA costs two more round trips after a restart.
        return await self.attempt(lambda: self.redis.eval(source, len(keys), *keys, *arguments))

    async def attempt(self, command: Callable[[], Awaitable[Any]]) -> Any:
        async with self._turns:
            return await self._attempt_now(command)

    async def _attempt_now(self, command: Callable[[], Awaitable[Any]]) -> Any:
        if time.monotonic() < self._rest_until:
            return None
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                return await command()
        except (*REDIS_ERRORS, RedisClusterException) as error:
            now = time.monotonic()
            if isinstance(error, RedisTimeout | TimeoutError):
                self._rest_until = now + _REST_SECONDS
            if now >= self._quiet_until:
                self._quiet_until = now + 60
                cause = str(error)[:200] or "it does not answer"
                log.warning("the cache Redis failed, so %s: %s", self._consequence, cause)
            return None
