"""Puts what the queue's Redis has written on the disk, for the callers that must wait for that.

Redis writes a change to its log before it replies, so syncing the log afterwards makes the change last.
Its own `appendfsync always` would make every token of every stream wait for the disk too.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from intarsia.errors import Unavailable
from intarsia.settings import Settings
from intarsia.transport.local_queue import files_link
from intarsia.transport.redis_url import parse_redis_url


class QueueDisk:
    def __init__(self, settings: Settings) -> None:
        self._folder = settings.queue_files
        self._socket = parse_redis_url(settings.redis_url).options.get("path") if settings.redis_url else None
        self._one_at_a_time = asyncio.Lock()
        self._begun = self._finished = 0

    async def sync(self) -> None:
        """Does nothing for a Redis whose files are elsewhere. Callers that wait together share a sync."""
        if not (self._folder or self._socket):
            return
        earlier = self._begun  # these may have missed the caller's change
        async with self._one_at_a_time:
            if self._finished <= earlier:
                self._begun += 1
                try:
                    await asyncio.to_thread(self._sync_logs)
                except OSError as error:
                    raise Unavailable(f"cannot write the queue to the disk: {error}") from None
                self._finished = self._begun

    def _sync_logs(self) -> None:
        folder = self._folder or files_link(Path(str(self._socket)).resolve())
        if not (self._folder or folder.is_symlink()):
            return
        # There are two logs during a rewrite. Redis removes the older only once it has synced its contents.
        for path in folder.iterdir():
            if path.name.endswith(".incr.aof"):
                with suppress(FileNotFoundError), path.open("rb") as log:
                    os.fsync(log)
