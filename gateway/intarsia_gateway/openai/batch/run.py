"""One batch, from wherever Redis says that it stands.

Any step may run twice: a line's job has an idempotency key, and only a line's first result is kept.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from intarsia.errors import Conflict, IntarsiaError, InvalidRequest, NotFound, QueueFull, Unavailable
from intarsia.jobs.request_validation import ignored_fields
from intarsia.jobs.results import Result
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.wire.openai.batch_lines import (
    LineSplitter,
    OpenAIBatchLine,
    RawLine,
    completed_line,
    failed_line,
    unanswered_line,
)
from intarsia.wire.openai.completions import completion_json
from intarsia.wire.openai.submissions import build_submission
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import off_loop_if_large

MAX_VALIDATION_ERRORS = 100
RETRY_SECONDS = 1


class OpenAIBatchRun:
    def __init__(self, gateway: Gateway, batch_id: str, input_file_id: str) -> None:
        self._gateway = gateway
        self._store = gateway.batches
        self._id = batch_id
        self._input_file_id = input_file_id
        self._jobs_in_flight: set[str] = set()

    async def bring_to(self, status: str) -> None:
        """Ends the batch as "completed", "cancelled" or "expired", unless its file makes it fail."""
        try:
            if status != "completed":
                await self._abandon(status)
            elif errors := await self._validate():
                return await self._store.finish(self._id, "failed", errors)
            else:
                await self._answer_lines()
        except NotFound as error:
            return await self._store.finish(self._id, "failed", [_problem("input_lost", error.message)])
        return await self._store.finish(self._id, status)

    async def _validate(self) -> list[dict[str, Any]]:
        if await self._has_started():
            return []
        limit = self._gateway.settings.max_batch_lines
        errors: list[dict[str, Any]] = []
        first_lines: dict[str, int] = {}
        async for raw in self._raw_lines():
            if len(first_lines) == limit:
                message = f"the file has more than {limit} requests (--max-batch-lines)"
                return [*errors, _problem("too_many_requests", message, raw.number)]
            try:
                custom_id = (await self._parse(raw)).custom_id
            except InvalidRequest as error:
                code = "invalid_request" if error.param else "invalid_json_line"
                errors.append(_problem(code, error.message, raw.number, error.param))
            else:
                if (first := first_lines.setdefault(custom_id, raw.number)) != raw.number:
                    message = f"line {first} has the same `custom_id`"
                    errors.append(_problem("duplicate_custom_id", message, raw.number, "custom_id"))
            if len(errors) == MAX_VALIDATION_ERRORS:
                break
        if not errors and not first_lines:
            errors.append(_problem("empty_file", "the file has no requests"))
        if not errors:
            await self._store.start(self._id, len(first_lines))
        return errors

    async def _answer_lines(self) -> None:
        window = asyncio.Semaphore(self._gateway.settings.batch_window)
        try:
            async with asyncio.TaskGroup() as tasks:
                async for position, raw in self._unanswered():
                    await window.acquire()
                    line = await self._parse(raw)
                    try:
                        job_id, model, ignored = await self._submit(position, line, len(raw.data))
                    except (InvalidRequest, Conflict) as error:
                        await self._store.record_error(self._id, position, failed_line(line.custom_id, error))
                        window.release()
                    else:
                        task = tasks.create_task(
                            self._record(position, line.custom_id, job_id, model, ignored)
                        )
                        task.add_done_callback(lambda _: window.release())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _submit(
        self, position: int, line: OpenAIBatchLine, num_bytes: int
    ) -> tuple[str, str, list[str]]:
        """The job's id, its model, and the fields that it leaves out."""
        gateway = self._gateway
        request = await off_loop_if_large(num_bytes, line.request)
        files = await gateway.files.read_attachments(request.file_ids)
        num_bytes += sum(map(len, files.values()))
        while True:
            # A batch has hours, so it waits out a missing worker and a full queue.
            with suppress(Unavailable, QueueFull):
                model = await gateway.catalog.resolve(request.model)
                build = partial(build_submission, request, gateway.settings, model, files, PRIORITY_BATCH)
                submission = await off_loop_if_large(num_bytes, build)
                job_id = await gateway.queue.submit(submission, f"{self._id}:{position}", durable=False)
                self._jobs_in_flight.add(job_id)
                return job_id, model, await off_loop_if_large(num_bytes, partial(ignored_fields, request))
            await asyncio.sleep(RETRY_SECONDS)

    async def _record(
        self, position: int, custom_id: str, job_id: str, model: str, ignored: list[str]
    ) -> None:
        result = Result(job_id)
        try:
            async with aclosing(self._gateway.queue.follow(job_id)) as events:
                async for _, event in events:
                    result.add(event)
        except NotFound:
            raise Unavailable("Redis lost a job of the batch, which will be submitted again") from None
        error: IntarsiaError | None = result.error
        if error is None:
            completion = completion_json(result, model, int(time.time()))
            line = completed_line(custom_id, completion, [*ignored, *result.ignored_fields])
            try:
                await self._store.record_output(self._id, position, line, result.usage)
            except QueueFull as no_room:
                error = no_room
        if error is not None:
            await self._store.record_error(self._id, position, failed_line(custom_id, error, job_id))
        self._jobs_in_flight.discard(job_id)

    async def _abandon(self, status: str) -> None:
        for job_id in self._jobs_in_flight:
            with suppress(NotFound):
                await self._gateway.queue.cancel(job_id, durable=False)
        if await self._has_started():
            async for position, raw in self._unanswered():
                line = unanswered_line((await self._parse(raw)).custom_id, status)
                await self._store.record_error(self._id, position, line)

    async def _has_started(self) -> bool:
        return (await self._store.describe(self._id))["in_progress_at"] is not None

    async def _parse(self, raw: RawLine) -> OpenAIBatchLine:
        await asyncio.sleep(0)  # a chunk holds thousands of lines, and streams must go on between them
        return await off_loop_if_large(len(raw.data), partial(raw.parse, self._gateway.settings))

    async def _unanswered(self) -> AsyncIterator[tuple[int, RawLine]]:
        is_done, position = await self._store.lines_done(self._id), 0
        async for raw in self._raw_lines():
            if not is_done(position):
                yield position, raw
            position += 1

    async def _raw_lines(self) -> AsyncIterator[RawLine]:
        files, splitter = self._gateway.files, LineSplitter()
        async for chunk in files.chunks(await files.get(self._input_file_id, pinned=True)):
            for raw in splitter.feed(chunk):
                yield raw
        for raw in splitter.finish():
            yield raw


def _problem(code: str, message: str, line: int | None = None, param: str = "") -> dict[str, Any]:
    return {"code": code, "message": message, "line": line, "param": param or None}
