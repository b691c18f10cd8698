"""Reading request bodies, within a limit for each and a budget for all."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from starlette.requests import Request

from intarsia.errors import QueueFull
from intarsia.jobs.request_validation import M, ignored_fields, validate
from intarsia.settings import Settings
from intarsia.wire.ignored_fields import note
from intarsia.wire.json_input import parse_object
from intarsia.wire.statuses import HttpError

# Work on less than this costs less than a trip to a thread, and such a body is never refused for room.
SMALL_BYTES = 2**16
STALL_SECONDS = 60

T = TypeVar("T")


async def off_loop_if_large(num_bytes: int, work: Callable[[], T]) -> T:
    return work() if num_bytes < SMALL_BYTES else await asyncio.to_thread(work)


class BodyBudget:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.capacity = int(settings.max_buffered_mb * 2**20)
        self.held = 0

    @contextmanager
    def body(self, request: Request) -> Iterator["Body"]:
        """What is read counts against the budget until the block ends."""
        body = Body(self, request)
        try:
            yield body
        finally:
            self.held -= body.size


class Body:
    def __init__(self, budget: BodyBudget, request: Request) -> None:
        self.size = 0
        self.leaves_no_prefix = False  # any dialect's request may ask for that, in OpenAI's words
        self._budget = budget
        self._request = request

    def reserve(self, num_bytes: int) -> None:
        self._check_room(num_bytes)
        self.size += num_bytes
        self._budget.held += num_bytes

    async def chunks(self, limit: int, flag: str) -> AsyncGenerator[bytes]:
        def check_size(size: int) -> None:
            if size > limit:
                message = f"the request has at least {size} bytes, and the limit is {limit} ({flag})"
                raise HttpError(413, "request_too_large", message)

        headers = self._request.headers
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise HttpError(415, "unsupported_encoding", "send the request uncompressed")
        declared = int(headers.get("content-length", 0))
        check_size(declared)
        # Room is taken as bytes arrive, so that declaring a size and stalling holds none.
        self._check_room(declared)
        stream = self._request.stream()
        while True:
            try:
                async with asyncio.timeout(STALL_SECONDS):
                    chunk = await anext(stream, None)
            except TimeoutError:
                raise HttpError(408, "request_timeout", f"the body stalled for {STALL_SECONDS} s") from None
            if chunk is None:
                return
            check_size(self.size + len(chunk))
            self.reserve(len(chunk))
            yield chunk

    async def parse(self, schema: type[M]) -> M:
        """The reply will name the fields that the schema does not use."""
        settings = self._budget.settings
        chunks = [chunk async for chunk in self.chunks(int(settings.max_body_mb * 2**20), "--max-body-mb")]

        def read() -> M:
            request = validate(schema, parse_object(b"".join(chunks), settings.max_json_depth))
            note(self._request.scope, ignored_fields(request))
            store, retention = (getattr(request, name, None) for name in ("store", "prompt_cache_retention"))
            self.leaves_no_prefix = store is False or retention in ("in_memory", "in-memory")
            return request

        return await off_loop_if_large(self.size, read)

    def _check_room(self, num_bytes: int) -> None:
        budget = self._budget
        is_alone, is_small = budget.held == self.size, self.size + num_bytes < SMALL_BYTES
        if budget.held + num_bytes > budget.capacity and not (is_alone or is_small):
            raise QueueFull("the gateway is reading too many large requests (--max-buffered-mb); try again")
