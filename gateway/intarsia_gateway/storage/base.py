"""What stored files and batches share: the script, ids, the format version and paging."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from importlib.resources import files
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError

from intarsia.errors import NotFound, QueueFull, UnknownFormat
from intarsia.queue.durability import QueueDisk
from intarsia.settings import Settings
from intarsia.transport.connections import KEY_PREFIX

FORMAT_VERSION = "1"
PREFIX = f"{KEY_PREFIX}{{files}}:"
# A full Redis refuses these and runs the rest, so that files can be deleted and accepted batches finish.
_ADMISSIONS = ("begin_file", "write_chunk", "create_batch")
# A caller is told that these are done, so they must outlast a power cut.
_ACKNOWLEDGED = ("finish_file", "delete_file", "create_batch", "cancel_batch")


def new_id(kind: str) -> str:
    """Ids sort by age, so a list can go on after one that was deleted, and cannot be guessed."""
    return f"{kind}{time.time_ns() // 1000:014x}{secrets.token_hex(16)}"


def check_version(name: str, fields: Mapping[str, str]) -> None:
    if (version := fields.get("version")) != FORMAT_VERSION:
        raise UnknownFormat(f"{name} has format version {version}, and this release reads {FORMAT_VERSION}")


class Store:
    """Methods raise Redis's own errors when it is down."""

    def __init__(self, redis: Redis, settings: Settings) -> None:
        self._redis = redis
        self._settings = settings
        self._disk = QueueDisk(settings)
        self._max_bytes = int(settings.max_stored_mb * 2**20)
        source = files(__package__).joinpath("storage.lua").read_text()
        self._admit = redis.register_script(f"#!lua\n{source}")
        self._change = redis.register_script(f"#!lua flags=allow-oom\n{source}")

    async def _run(self, operation: str, *arguments: str | bytes | int, **fields: str | int) -> Any:
        pairs = [item for pair in fields.items() for item in pair]
        script = self._admit if operation in _ADMISSIONS else self._change
        try:
            outcome = await script([PREFIX], [operation, *arguments, *pairs])
        except OutOfMemoryError:
            raise QueueFull("the queue's Redis is out of memory; delete some files") from None
        if operation in _ACKNOWLEDGED:
            await self._disk.sync()
        return outcome

    async def _ids(self, index: str) -> list[str]:
        members: Any = await self._redis.zrangebyscore(PREFIX + index, time.time(), "+inf")
        return sorted(member.decode() for member in members)

    async def _page(
        self,
        index: str,
        describe: Callable[[str], Awaitable[dict[str, Any] | None]],
        after: str,
        limit: int,
        oldest_first: bool = False,
    ) -> dict[str, Any]:
        """An OpenAI list of the items that `describe` keeps."""
        ids = await self._ids(index)
        if oldest_first:
            ids = [item_id for item_id in ids if item_id > after]
        else:
            ids = [item_id for item_id in reversed(ids) if not after or item_id < after]
        items: list[dict[str, Any]] = []
        for item_id in ids:
            if len(items) > limit:
                break
            try:
                item = await describe(item_id)
            except (NotFound, UnknownFormat):
                continue  # unfinished, just deleted, or written by a later release
            if item is not None:
                items.append(item)
        data = items[:limit]
        return {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": len(items) > limit,
        }
