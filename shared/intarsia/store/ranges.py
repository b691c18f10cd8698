"""Large values, written and read a range at a time.

Each command is then short: it holds up none of Redis's other clients, and ends within the store's time-out.
"""

import asyncio
import secrets
from functools import partial

from intarsia.store.connection import CacheConnection
from intarsia.transport.connections import KEY_PREFIX

RANGE_BYTES = 4 * 2**20
_DRAFT_SECONDS = 60  # how long a writer that died leaves its draft

# ARGV: the offset, the bytes, the draft's seconds, whether it is new. An evicted draft is not begun again.
_WRITE = """
if ARGV[4] == '0' and redis.call('EXISTS', KEYS[1]) == 0 then return 0 end
redis.call('SETRANGE', KEYS[1], ARGV[1], ARGV[2])
return redis.call('EXPIRE', KEYS[1], ARGV[3])
"""


async def write_draft(cache: CacheConnection, key: str, value: bytes | memoryview) -> str | None:
    """Stores the value under a key that no reader knows, in `key`'s cluster slot. None if it was not kept."""
    draft = f"{KEY_PREFIX}draft:{{{key}}}:{secrets.token_hex(8)}"
    # The end goes first, so that Redis allocates once, and refuses at once what is too long for it.
    for number, start in enumerate(reversed(range(0, len(value), RANGE_BYTES))):
        part = value[start : start + RANGE_BYTES]
        if not await cache.script(_WRITE, [draft], start, part, _DRAFT_SECONDS, int(number == 0)):
            await cache.attempt(partial(cache.redis.unlink, draft))
            return None
    return draft


async def read(cache: CacheConnection, key: str) -> bytes | None:
    """A value that is replaced or evicted meanwhile comes back torn, which its checksum shows."""
    parts: list[bytes] = []
    while not parts or len(parts[-1]) == RANGE_BYTES:
        start = len(parts) * RANGE_BYTES
        if (
            part := await cache.attempt(partial(cache.redis.getrange, key, start, start + RANGE_BYTES - 1))
        ) is None:
            return None
        parts.append(part)
    return parts[0] if len(parts) == 1 else await asyncio.to_thread(b"".join, parts)
