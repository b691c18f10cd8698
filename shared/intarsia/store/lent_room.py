"""The room that embeddings lend to prefixes in the cache Redis, and how they take it back.

Prefixes stay only while that Redis is under three quarters full, so they never cost it an embedding.
The scripts reach keys that they do not declare, so a cluster holds no prefixes.
"""

from intarsia.store.connection import CacheConnection
from intarsia.transport.connections import KEY_PREFIX

PREFIX_KEYS = f"{KEY_PREFIX}prefix:"  # and then an entry's name
LEDGER = [f"{PREFIX_KEYS}stamps", f"{PREFIX_KEYS}sizes"]

# The start of a script whose first two KEYS are the LEDGER.
LEDGER_FUNCTIONS = f"""#!lua flags=allow-oom
local stamps, sizes = KEYS[1], KEYS[2]
local function drop(name)
  local size = tonumber(redis.call('HGET', sizes, name)) or 0
  if size > 0 then redis.call('HINCRBY', sizes, 'total', -size) end
  redis.call('HDEL', sizes, name)
  redis.call('ZREM', stamps, name)
  redis.call('UNLINK', '{PREFIX_KEYS}' .. name)
  return size
end

-- Drops entries that are older than `stamp` until `wanted` bytes fit. Returns how many do, up to that.
local function make_room(wanted, budget, stamp)
  local memory = redis.call('INFO', 'memory')
  local limit = tonumber(string.match(memory, 'maxmemory:(%d+)')) or 0
  local room = budget - (tonumber(redis.call('HGET', sizes, 'total')) or 0)
  if limit > 0 then room = math.min(room, limit * 0.75 - string.match(memory, 'used_memory:(%d+)')) end
  while room < wanted do
    local oldest = redis.call('ZRANGEBYSCORE', stamps, '-inf', stamp, 'LIMIT', 0, 1)[1]
    if not oldest then break end
    room = room + drop(oldest)
  end
  return math.max(0, math.min(room, wanted))
end
"""

_TAKE_BACK = f"""{LEDGER_FUNCTIONS}
if redis.call('EXISTS', stamps) == 1 then make_room(tonumber(ARGV[1]), math.huge, '+inf') end
"""


async def take_back(cache: CacheConnection, num_bytes: int) -> None:
    """Call before an embedding is written."""
    if not cache.clustered:
        await cache.script(_TAKE_BACK, LEDGER, num_bytes)
