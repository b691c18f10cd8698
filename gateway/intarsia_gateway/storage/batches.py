"""Batches: their status, their lease, and which of their lines have a result."""

import json
from collections.abc import Callable
from typing import Any

from intarsia.errors import InvalidRequest, NotFound, QueueFull
from intarsia.v1.jobs_pb2 import Usage
from intarsia_gateway.storage.base import FORMAT_VERSION, PREFIX, Store, check_version, new_id

ENDPOINT = "/v1/chat/completions"
RUNNING = ("validating", "in_progress", "cancelling")

_STAGES = (
    "created",
    "in_progress",
    "finalizing",
    "completed",
    "failed",
    "expired",
    "cancelling",
    "cancelled",
)


class OpenAIBatchStore(Store):
    async def create(self, input_file_id: str, metadata: dict[str, str] | None, output_seconds: int) -> str:
        batch_id, settings = new_id("batch_"), self._settings
        outcome = await self._run(
            "create_batch",
            batch_id,
            input_file_id,
            round(settings.batch_deadline_seconds),
            settings.file_ttl_seconds,
            self._max_bytes,
            settings.max_files,
            settings.max_batches,
            version=FORMAT_VERSION,
            metadata=json.dumps(metadata),
            output_file_id=new_id("file-"),
            error_file_id=new_id("file-"),
            output_seconds=output_seconds,
        )
        match outcome:
            case b"no_file":
                raise InvalidRequest(f"no file has the id {input_file_id}", "input_file_id")
            case b"too_many":
                raise QueueFull(f"{settings.max_batches} batches are unfinished, the limit (--max-batches)")
            case b"full":
                raise QueueFull("no room for results (--max-stored-mb, --max-files); delete some files")
        return batch_id

    async def describe(self, batch_id: str) -> dict[str, Any]:
        """The OpenAI batch object."""
        stored: Any = await self._redis.hgetall(f"{PREFIX}batch:{batch_id}")
        if not stored:
            raise NotFound(f"no batch has the id {batch_id[:80]}; it may have expired")
        fields = {name.decode(): value.decode() for name, value in stored.items()}
        check_version(f"batch {batch_id}", fields)

        def count(name: str) -> int:
            return int(fields.get(name, 0))

        ended = fields["status"] not in RUNNING
        errors = json.loads(fields.get("errors", "[]"))
        return {
            "id": batch_id,
            "object": "batch",
            "endpoint": ENDPOINT,
            "completion_window": "24h",
            "status": fields["status"],
            "input_file_id": fields["input_file_id"],
            "output_file_id": fields["output_file_id"] if ended and count("completed") else None,
            "error_file_id": fields["error_file_id"] if ended and count("failed") else None,
            "errors": {"object": "list", "data": errors} if errors else None,
            "request_counts": {name: count(name) for name in ("total", "completed", "failed")},
            "usage": {
                "input_tokens": count("input_tokens"),
                "input_tokens_details": {"cached_tokens": count("cached_tokens")},
                "output_tokens": count("output_tokens"),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": count("input_tokens") + count("output_tokens"),
            },
            "metadata": json.loads(fields["metadata"]),
            "expires_at": count("expires_at"),
            **{f"{stage}_at": count(f"{stage}_at") or None for stage in _STAGES},
        }

    async def page(self, after: str, limit: int) -> dict[str, Any]:
        return await self._page("batches", self.describe, after, limit)

    async def unfinished(self) -> list[str]:
        return await self._ids("unfinished")

    async def lease(self, batch_id: str, token: str, seconds: float) -> str | None:
        """Takes or renews the lease. Returns the status, or None if the batch is another's or has ended."""
        status = await self._run("lease_batch", batch_id, token, int(seconds * 1000))
        return status.decode() if status else None

    async def release(self, batch_id: str, token: str) -> None:
        await self._run("release_batch", batch_id, token)

    async def start(self, batch_id: str, total: int) -> None:
        await self._run("start_batch", batch_id, total)

    async def cancel(self, batch_id: str) -> None:
        await self._run("cancel_batch", batch_id)

    async def lines_done(self, batch_id: str) -> Callable[[int], bool]:
        """Says whether the request at a position, counted from 0, had its result at the time of this call."""
        bits: Any = await self._redis.get(f"{PREFIX}done:{batch_id}") or b""
        return lambda position: position // 8 < len(bits) and bool(bits[position // 8] & 0x80 >> position % 8)

    async def record_output(self, batch_id: str, position: int, line: bytes, usage: Usage) -> None:
        # Results may take as much room again as uploads, so that a full store does not fail accepted batches.
        tokens = (usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        if not await self._run(
            "record_line", batch_id, position, "output", line, 2 * self._max_bytes, *tokens
        ):
            raise QueueFull("no room for this result: files take twice --max-stored-mb; delete some files")

    async def record_error(self, batch_id: str, position: int, line: bytes) -> None:
        await self._run("record_line", batch_id, position, "error", line, 0, 0, 0, 0)

    async def finish(self, batch_id: str, status: str, errors: list[dict[str, Any]] | None = None) -> None:
        await self._run("finish_batch", batch_id, status, json.dumps(errors or []))
