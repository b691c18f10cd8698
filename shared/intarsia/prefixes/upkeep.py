"""Removes the prefixes that have expired, and those that may come from something that a user has deleted.

Nothing records whose a prefix is. So a deletion removes all that no later request has sent again.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from redis.asyncio import Redis, RedisCluster

from intarsia.prefixes.folder import PrefixFolder
from intarsia.prefixes.shared import SharedPrefixes
from intarsia.prefixes.shelf import Shelf
from intarsia.settings import Settings
from intarsia.transport.connections import KEY_PREFIX, REDIS_ERRORS, reaching

log = logging.getLogger(__name__)

DELETED_AT_KEY = f"{KEY_PREFIX}{{fleet}}:deleted-at"
LOOK_SECONDS = 10.0
SWEEP_SECONDS = 300.0
# Every look sweeps for this long after a deletion, since a write from before it may still be under way.
_RECENT_SECONDS = 60.0
_REMEMBERED_SECONDS = 30 * 86400  # for a machine that was off

_NOTE = """#!lua flags=allow-oom
local now = redis.call('TIME')
redis.call('SET', KEYS[1], string.format('%.6f', now[1] + now[2] / 1e6), 'EX', ARGV[1])
"""
_AGE = """#!lua flags=no-writes
local now, deleted_at = redis.call('TIME'), redis.call('GET', KEYS[1])
return deleted_at and tostring(now[1] + now[2] / 1e6 - deleted_at)
"""


def shelves_of(cache: Redis, settings: Settings) -> list[Shelf]:
    """The nearest first. The queue's Redis is never one, since its memory and its files are for jobs."""
    is_own_server = settings.cache_url not in (None, settings.redis_url) and not isinstance(
        cache, RedisCluster
    )
    shared = [SharedPrefixes(cache, settings)] if is_own_server and settings.prefix_shared_mb else []
    return [PrefixFolder(settings), *shared]


async def note_deletion(queue: Redis) -> None:
    with reaching(queue):
        await queue.register_script(_NOTE)([DELETED_AT_KEY], [_REMEMBERED_SECONDS])


class Sweeper:
    def __init__(self, queue: Redis, shelves: Sequence[Shelf]) -> None:
        self._seconds_since_deletion = queue.register_script(_AGE)
        self._shelves = shelves
        self._swept_at = self._deleted_at = 0.0

    async def run(self) -> NoReturn:
        while True:
            await self.look()
            await asyncio.sleep(LOOK_SECONDS)

    async def look(self) -> None:
        with suppress(*REDIS_ERRORS):
            if age := await self._seconds_since_deletion([DELETED_AT_KEY]):
                self._deleted_at = time.time() - float(age)
        now = time.time()
        if self._swept_at < max(self._deleted_at + _RECENT_SECONDS, now - SWEEP_SECONDS):
            self._swept_at = now
            for shelf in self._shelves:
                shelf.deleted_at = self._deleted_at
                try:
                    await shelf.sweep(self._deleted_at)
                except OSError as error:
                    log.warning("old prefixes could not be removed (%s): %s", shelf.name, error)
