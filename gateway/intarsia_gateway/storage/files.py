"""Files, kept in chunks so that no Redis command and no gateway holds a whole one."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from intarsia.errors import InvalidRequest, NotFound, QueueFull, Unavailable
from intarsia.prefixes.upkeep import note_deletion
from intarsia_gateway.storage.base import FORMAT_VERSION, PREFIX, Store, check_version, new_id

CHUNK_BYTES = 2**20
# How long the part of a file that a dying gateway wrote keeps its room.
UPLOAD_SECONDS = 600

_FIELDS = ("version", "filename", "purpose", "bytes", "created_at", "expires_at", "chunks")


@dataclass(frozen=True)
class StoredFile:
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int
    chunks: int

    def as_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["chunks"]
        return {**fields, "object": "file", "status": "processed"}


class FileStore(Store):
    async def create(
        self, filename: str, purpose: str, size: int, read: Callable[[int], Awaitable[bytes]], seconds: int
    ) -> StoredFile:
        file_id, settings = new_id("file-"), self._settings
        limits = (self._max_bytes, settings.max_files, UPLOAD_SECONDS)
        fields = {"version": FORMAT_VERSION, "filename": filename, "purpose": purpose}
        if used := await self._run("begin_file", file_id, size, *limits, **fields):
            raise QueueFull(
                f"no room for {size} more bytes: {used[1]} of {settings.max_files} files (--max-files) hold "
                f"{used[0]} of {self._max_bytes} bytes (--max-stored-mb); delete some files"
            )
        position = 0
        try:
            while chunk := await read(CHUNK_BYTES):
                await self._run("write_chunk", file_id, position, chunk)
                position += 1
        except QueueFull:
            await self._run("delete_file", file_id)
            raise
        if not await self._run("finish_file", file_id, seconds):
            raise Unavailable("Redis lost the file while it was being stored; upload it again")
        return await self.get(file_id)

    async def get(self, file_id: str, pinned: bool = False) -> StoredFile:
        """`pinned` is for a batch, which keeps its input readable after the file is deleted or expires."""
        values: Any = await self._redis.hmget(f"{PREFIX}file:{file_id}", _FIELDS)
        fields = {
            name: value.decode() for name, value in zip(_FIELDS, values, strict=True) if value is not None
        }
        if "expires_at" not in fields or (int(fields["expires_at"]) <= time.time() and not pinned):
            raise NotFound(f"no file has the id {file_id[:80]}; it may have expired")
        check_version(f"file {file_id}", fields)
        numbers = {name: int(fields.get(name, 0)) for name in ("bytes", "created_at", "expires_at", "chunks")}
        return StoredFile(file_id, fields["filename"], fields["purpose"], **numbers)

    async def chunks(self, file: StoredFile) -> AsyncIterator[bytes]:
        # A batch's results have a chunk for each line, and are read many at a time.
        step = max(1, min(1024, CHUNK_BYTES * file.chunks // max(file.bytes, 1)))
        for first in range(0, file.chunks, step):
            positions = [str(position) for position in range(first, min(first + step, file.chunks))]
            values: Any = await self._redis.hmget(f"{PREFIX}file:{file.id}", positions)
            if None in values:
                raise NotFound(f"file {file.id} was deleted while it was being read")
            yield b"".join(values)

    async def read_attachments(
        self, file_ids: set[str], reserve: Callable[[int], None] = lambda _: None
    ) -> dict[str, bytes]:
        """The files that a chat request names. `reserve` is told their size first, and may refuse."""
        try:
            stored = [await self.get(file_id) for file_id in file_ids]
            total, limit = sum(file.bytes for file in stored), int(self._settings.max_request_mb * 2**20)
            if total > limit:
                raise InvalidRequest(
                    f"the request's files have {total} bytes, and the limit is {limit} (--max-request-mb)",
                    "messages",
                )
            reserve(total)
            return {file.id: b"".join([chunk async for chunk in self.chunks(file)]) for file in stored}
        except NotFound as error:
            raise InvalidRequest(error.message, "messages") from None

    async def delete(self, file_id: str) -> None:
        await self.get(file_id)
        await note_deletion(self._redis)
        await self._run("delete_file", file_id)

    async def page(self, purpose: str | None, after: str, limit: int, oldest_first: bool) -> dict[str, Any]:
        async def describe(file_id: str) -> dict[str, Any] | None:
            file = await self.get(file_id)
            return file.as_json() if purpose in (None, file.purpose) else None

        return await self._page("files", describe, after, limit, oldest_first)
