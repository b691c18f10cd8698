"""How long the store's records stay: each expires a fixed time after its last use.

A Redis of the cache's own evicts when it is full. The queue's Redis must never evict, so there the store
keeps a ledger of sizes and last uses, and itself drops the least recently used to stay within a budget.
"""

import time
from collections.abc import Sequence

from intarsia.settings import Settings
from intarsia.store.connection import CacheConnection
from intarsia.store.lent_room import take_back
from intarsia.store.ranges import RANGE_BYTES, write_draft
from intarsia.transport.connections import KEY_PREFIX

_LEDGER = [f"{KEY_PREFIX}cache:last-use", f"{KEY_PREFIX}cache:sizes"]

# This script and the last reach keys that they do not declare, so neither runs on a cluster.
_LOOK_UP = f"""
local ttl, ledger = ARGV[1], KEYS[2]
local found = {{redis.call('GET', KEYS[1])}}
if not found[1] then return {{}} end
local now = redis.call('TIME')
local function touch(key)
  if ledger then redis.pcall('ZADD', ledger, 'XX', now[1] + now[2] / 1e6, key) end
  return redis.call('EXPIRE', key, ttl) == 1
end
touch(KEYS[1])
for key in string.gmatch(found[1], '{KEY_PREFIX}embedding:%x+') do
  if touch(key) then table.insert(found, key) end
end
if ledger then redis.call('EXPIRE', ledger, ttl); redis.call('EXPIRE', KEYS[3], ttl) end
return found
"""

# ARGV: the value's length, the budget.
_FITS = """
local size, budget = ARGV[1] + 512, tonumber(ARGV[2])  -- 512 for Redis's own records
local memory = redis.pcall('INFO', 'memory')
local limit = type(memory) == 'string' and tonumber(string.match(memory, 'maxmemory:(%d+)')) or 0
if limit > 0 then budget = math.min(budget, limit / 4) end  -- the rest is the queue's
if size > budget then return 0 end
"""

# KEYS: the key, its draft.
_PUBLISH = "redis.call('RENAME', KEYS[2], KEYS[1]) return redis.call('EXPIRE', KEYS[1], ARGV[1])"

# KEYS: the key, the ledger, and any draft. ARGV: those of _FITS, the seconds to live, the value if no draft.
_PUT_WITHIN_BUDGET = f"""{_FITS}
local key, last_use, sizes, draft = unpack(KEYS)
local ttl = ARGV[3]
if draft then redis.call('RENAME', draft, key) else redis.call('SET', key, ARGV[4]) end
redis.call('EXPIRE', key, ttl)
local total = redis.call('HINCRBY', sizes, 'total', size - (redis.call('HGET', sizes, key) or 0))
redis.call('HSET', sizes, key, size)
local now = redis.call('TIME')
redis.call('ZADD', last_use, now[1] + now[2] / 1e6, key)
while total > budget do
  local oldest = redis.call('ZPOPMIN', last_use)[1]
  if not oldest then redis.call('DEL', sizes) break end
  total = redis.call('HINCRBY', sizes, 'total', 0 - (redis.call('HGET', sizes, oldest) or 0))
  redis.call('HDEL', sizes, oldest)
  redis.call('UNLINK', oldest)
end
redis.call('EXPIRE', last_use, ttl)
redis.call('EXPIRE', sizes, ttl)
return redis.call('EXISTS', key)
"""


class Eviction:
    """The writes and reads that count as a use of a record."""

    def __init__(self, cache: CacheConnection, settings: Settings) -> None:
        self._cache = cache
        self._ttl = settings.cache_ttl_seconds
        self._budget = int(settings.cache_mb * 2**20)
        self._ledger = _LEDGER if settings.cache_url in (None, settings.redis_url) else []

    async def put(self, key: str, value: bytes) -> bool:
        """Whether the value was kept."""
        cache, keys, sizes = self._cache, [key, *self._ledger], (len(value), self._budget)
        if not self._ledger:
            await take_back(cache, len(value))
        if len(value) <= RANGE_BYTES:
            if not self._ledger:
                return bool(await cache.attempt(lambda: cache.redis.set(key, value, ex=self._ttl)))
            return bool(await cache.script(_PUT_WITHIN_BUDGET, keys, *sizes, self._ttl, value))
        if self._ledger and not await cache.script(f"{_FITS} return 1", [], *sizes):
            return False
        if not (draft := await write_draft(cache, key, value)):
            return False
        if not self._ledger:
            return bool(await cache.script(_PUBLISH, [key, draft], self._ttl))
        return bool(await cache.script(_PUT_WITHIN_BUDGET, [*keys, draft], *sizes, self._ttl))

    async def touch(self, keys: Sequence[str]) -> set[str]:
        """Renews those of the keys that are stored, and returns them."""
        if not keys:
            return set()
        pipeline = self._cache.redis.pipeline(transaction=False)
        for key in keys:
            pipeline.expire(key, self._ttl)
        if self._ledger:
            pipeline.zadd(self._ledger[0], dict.fromkeys(keys, time.time()), xx=True)
            for key in self._ledger:
                pipeline.expire(key, self._ttl)
        replies = await self._cache.attempt(lambda: pipeline.execute(raise_on_error=False)) or []
        return {key for key, reply in zip(keys, replies, strict=False) if reply == 1}

    async def read_layout(self, key: str) -> tuple[bytes | None, set[str] | None]:
        """Renews and returns a layout's value, and the keys of its stored pieces.

        On a cluster the pieces lie in other slots, so the second is None and the caller must `touch` them.
        """
        if self._cache.clustered:
            return await self._cache.attempt(lambda: self._cache.redis.getex(key, ex=self._ttl)), None
        value, *pieces = await self._cache.script(_LOOK_UP, [key, *self._ledger], self._ttl) or [None]
        return value, {piece.decode() for piece in pieces}
