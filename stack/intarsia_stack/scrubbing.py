"""Rewrites the queue's files, which otherwise keep what was deleted or has expired."""

import asyncio
import logging
from typing import Any, NoReturn

from intarsia.transport.connections import REDIS_ERRORS, connect

log = logging.getLogger(__name__)

SCRUB_SECONDS = 300.0
_LOOK_SECONDS = 0.02


class Scrubber:
    def __init__(self, url: str) -> None:
        self._url = url
        self._scrubbed: list[Any] = []

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(SCRUB_SECONDS)
            await self.scrub()

    async def scrub(self) -> None:
        """An idle queue's files are left alone, since they can hold gigabytes."""
        try:
            async with connect(self._url) as redis:
                async for _ in redis.scan_iter(count=1000):
                    pass  # Redis keeps an expired key, and would write it again, until something looks at it
                removals = _removals(await _after_rewrites(redis))
                if removals != self._scrubbed:
                    await redis.bgrewriteaof()
                    if (await _after_rewrites(redis))["aof_last_bgrewrite_status"] != "ok":
                        raise OSError("the rewrite failed; is the disk full?")
                    self._scrubbed = removals
        except REDIS_ERRORS as error:
            log.error("deleted prompts and files may still be in the queue's files: %s", error)


def _removals(info: dict[str, Any]) -> list[Any]:
    """Changes when users' data goes: a job's by UNLINK or expiry, and a file's by an EXPIREAT in the past."""
    calls = (info.get(f"cmdstat_{name}", {}).get("calls") for name in ("unlink", "expireat"))
    return [info["run_id"], info["expired_keys"], *calls]


async def _after_rewrites(redis: Any) -> dict[str, Any]:
    while True:
        info: dict[str, Any] = await redis.info("server", "persistence", "stats", "commandstats")
        if not (info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]):
            return info
        await asyncio.sleep(_LOOK_SECONDS)
