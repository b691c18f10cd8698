"""Prefixes in the cache Redis, from which workers on other machines load them.

Stamps travel as ages, and are kept by Redis's clock, so machines' clocks need not agree.
"""

import time
from collections.abc import Sequence
from typing import Any

from redis.asyncio import Redis

from intarsia.settings import Settings
from intarsia.store import ranges
from intarsia.store.connection import CacheConnection
from intarsia.store.lent_room import LEDGER, LEDGER_FUNCTIONS, PREFIX_KEYS

_NAMES_PER_CALL = 256  # so that no script runs long

# ARGV: the budget, the seconds to live, and then each script's own.
_START = f"""{LEDGER_FUNCTIONS}
local budget, ttl, clock = tonumber(ARGV[1]), tonumber(ARGV[2]), redis.call('TIME')
local function stamp_of(age) return string.format('%.6f', clock[1] + clock[2] / 1e6 - age) end
local function key_of(name) return '{PREFIX_KEYS}' .. name end
local function keep(name, age)
  redis.call('ZADD', stamps, 'GT', stamp_of(age), name)
  redis.call('EXPIREAT', key_of(name), math.floor(redis.call('ZSCORE', stamps, name) + ttl))
  for _, key in ipairs({{stamps, sizes}}) do
    redis.call('EXPIRE', key, ttl, 'NX')
    redis.call('EXPIRE', key, ttl, 'GT')
  end
end
"""
# Names, each followed by its new age, or by nothing to leave it as it is.
_FIND = f"""{_START}
local found = {{}}
for index = 3, #ARGV, 2 do
  if redis.call('ZSCORE', stamps, ARGV[index]) and redis.call('EXISTS', key_of(ARGV[index])) == 1 then
    table.insert(found, ARGV[index])
    if ARGV[index + 1] ~= '' then keep(ARGV[index], ARGV[index + 1]) end
  end
end
return found
"""
# The bytes, the age. An append-only file would grow by every prefix, so such a Redis has no room.
_MAKE_ROOM = f"""{_START}
if string.find(redis.call('INFO', 'persistence'), 'aof_enabled:1') then return 0 end
return make_room(tonumber(ARGV[3]), budget, stamp_of(ARGV[4]))
"""
# The name, the bytes, the age. KEYS[3] is the draft.
_PUBLISH = f"""{_START}
drop(ARGV[3])
redis.call('RENAME', KEYS[3], key_of(ARGV[3]))
redis.call('HSET', sizes, ARGV[3], ARGV[4])
redis.call('HINCRBY', sizes, 'total', ARGV[4])
keep(ARGV[3], ARGV[5])
make_room(0, budget, '+inf')  -- others may have written meanwhile
return redis.call('EXISTS', key_of(ARGV[3]))
"""
_DISCARD = f"{_START} return drop(ARGV[3])"
# The age. Returns how many it dropped.
_SWEEP = f"""{_START}
local names = redis.call('ZRANGEBYSCORE', stamps, '-inf', stamp_of(math.min(ARGV[3], ttl)), 'LIMIT', 0, 16)
for _, name in ipairs(names) do drop(name) end
return #names
"""


class SharedPrefixes:
    name = "redis"
    deleted_at = 0.0

    def __init__(self, redis: Redis, settings: Settings) -> None:
        self.max_bytes = int(settings.prefix_shared_mb * 2**20)
        self._cache = CacheConnection(redis, consequence="prefixes are not shared")
        self._ttl = settings.prefix_ttl_seconds

    async def present(self, names: Sequence[str]) -> set[str]:
        return await self._find([(name, "") for name in names])

    async def read(self, name: str) -> bytes | None:
        return await ranges.read(self._cache, PREFIX_KEYS + name) or None

    async def renew(self, stamps: dict[str, float]) -> set[str]:
        now = time.time()
        return await self._find([(name, now - stamp) for name, stamp in stamps.items()])

    async def make_room(self, num_bytes: int, stamp: float) -> int:
        return int(await self._run(_MAKE_ROOM, num_bytes, time.time() - stamp))

    async def write(self, name: str, value: memoryview, stamp: float) -> bool:
        if await self.make_room(len(value), stamp=0) < len(value):  # embeddings may have come since
            return False
        draft = await ranges.write_draft(self._cache, PREFIX_KEYS + name, value)
        return bool(draft and await self._run(_PUBLISH, name, len(value), time.time() - stamp, keys=[draft]))

    async def discard(self, name: str) -> None:
        await self._run(_DISCARD, name)

    async def sweep(self, before: float) -> None:
        while await self._run(_SWEEP, time.time() - before):
            pass

    async def _find(self, pairs: Sequence[tuple[str, object]]) -> set[str]:
        found: list[bytes] = []
        for start in range(0, len(pairs), _NAMES_PER_CALL):
            found += await self._run(
                _FIND, *(x for pair in pairs[start : start + _NAMES_PER_CALL] for x in pair)
            )
        return {name.decode() for name in found}

    async def _run(self, script: str, *arguments: object, keys: Sequence[str] = ()) -> Any:
        reply = await self._cache.script(script, [*LEDGER, *keys], self.max_bytes, self._ttl, *arguments)
        if reply is None:
            raise OSError("the cache Redis failed")
        return reply
