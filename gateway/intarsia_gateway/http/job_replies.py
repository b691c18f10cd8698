"""Replies that follow a job to its end, whole or streamed. The dialect supplies what they say."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from intarsia.errors import IntarsiaError, NotFound, Unavailable
from intarsia.jobs.results import Result
from intarsia.v1.jobs_pb2 import Event
from intarsia.wire import ignored_fields
from intarsia.wire.statuses import CLIENT_LEFT, ErrorBody, as_public
from intarsia_gateway.catalog import no_worker
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import error_response, json_response
from intarsia_gateway.http.stream_formats import StreamEncoder
from intarsia_gateway.http.submitting import Accepted

log = logging.getLogger(__name__)

_UNBUFFERED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class JobReply(Response, ABC):
    """One task relays the events. Another watches the client and the clock, so an event costs no timer."""

    def __init__(self, gateway: Gateway, job: Accepted, error_body: ErrorBody) -> None:
        self.status_code = 200
        self._gateway = gateway
        self._job = job
        self._error_body = error_body
        self._first_event = 1
        self._started = False  # a worker has begun the job
        self._unended = [job.id, *job.later_ids]  # whose final events have not been seen

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asgi, self._send = (scope, receive, send), send
        relay, left = asyncio.create_task(self._relay()), asyncio.create_task(client_left(receive))
        try:
            try:
                await self._supervise(relay, left)
            finally:
                relay.cancel()
                left.cancel()
                if not self._job.resumable:
                    await self._let_go_of_job()
        except Exception as error:
            await self._fail(as_public(error))

    @abstractmethod
    async def _on_event(self, number: int, event: Event) -> None: ...

    @abstractmethod
    async def _finish(self) -> None: ...

    async def _tick(self) -> None:
        """Called about once a second, or once per keep-alive period after the job has started."""
        settings, model = self._gateway.settings, self._job.model
        if not self._started and self._gateway.catalog.seconds_missing(model) > settings.stranded_seconds:
            raise no_worker(model)

    async def _fail(self, error: IntarsiaError) -> None:
        await self._respond(error_response(error, self._error_body, {"x-request-id": self._job.id}))

    async def _respond(self, response: Response) -> None:
        self.status_code = response.status_code
        response.raw_headers += ignored_fields.header(self._asgi[0])
        await response(*self._asgi)

    async def _supervise(self, relay: asyncio.Task[None], left: asyncio.Task[None]) -> None:
        period = self._gateway.settings.keep_alive_seconds
        with self._gateway.open_reply() as cut_off:
            while True:
                timeout = period if self._started else min(period, 1)
                await asyncio.wait(
                    [relay, left, cut_off], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
                )
                if relay.done():
                    return relay.result()
                if left.done():
                    self.status_code = CLIENT_LEFT
                    return None
                if cut_off.done():
                    raise Unavailable("the gateway is shutting down")
                await self._tick()

    async def _relay(self) -> None:
        queue, job = self._gateway.queue, self._job
        for job_id in tuple(self._unended):
            self._started = False
            log_of_job = queue.follow(job_id, self._first_event - 1, job.resumable, is_new=not job.resumable)
            async with aclosing(log_of_job) as events:
                async for number, event in events:
                    self._started = True
                    if event.HasField("final"):
                        self._unended.remove(job_id)
                        if job.is_built_on:
                            await queue.disk.sync()
                    elif event.HasField("started"):
                        ignored_fields.note_from_worker(self._asgi[0], event.started.ignored_fields)
                    await self._on_event(number, event)
        await self._finish()

    async def _let_go_of_job(self) -> None:
        try:
            for job_id in (self._job.id, *self._job.later_ids):
                if not self._job.is_stored:
                    await self._gateway.queue.delete(job_id, durable=False)
                elif job_id in self._unended:
                    with suppress(NotFound):
                        await self._gateway.queue.cancel(job_id, durable=False)
        except Unavailable as error:
            log.warning("a job that nobody awaits is left: %s", error, extra={"job_id": self._job.id})


class WholeReply(JobReply):
    """Waits for the job to finish, and sends the JSON that `render` makes of its result."""

    def __init__(
        self, gateway: Gateway, job: Accepted, error_body: ErrorBody, render: Callable[[Result], Any]
    ) -> None:
        super().__init__(gateway, job, error_body)
        self._render = render
        self._result = Result(job.id)

    async def _on_event(self, number: int, event: Event) -> None:
        self._result.add(event)

    async def _finish(self) -> None:
        if self._result.error:
            raise self._result.error
        await self._respond(json_response(self._render(self._result), headers={"x-request-id": self._job.id}))


class GroupReply(JobReply):
    """As `WholeReply`, for all of a request's jobs. The first that fails ends the others."""

    def __init__(
        self, gateway: Gateway, job: Accepted, error_body: ErrorBody, render: Callable[[list[Result]], Any]
    ) -> None:
        super().__init__(gateway, job, error_body)
        self._render = render
        self._results = [*map(Result, (job.id, *job.later_ids))]
        self._place = 0

    async def _on_event(self, number: int, event: Event) -> None:
        (result := self._results[self._place]).add(event)
        if result.error:
            raise result.error
        self._place += event.HasField("final")

    async def _finish(self) -> None:
        await self._respond(
            json_response(self._render(self._results), headers={"x-request-id": self._job.id})
        )


class StreamedReply(JobReply):
    """The headers wait for the first write, so that an error before it still gets its proper status."""

    def __init__(
        self, gateway: Gateway, job: Accepted, error_body: ErrorBody, encoder: StreamEncoder
    ) -> None:
        super().__init__(gateway, job, error_body)
        self._encoder = encoder
        self._is_open = False
        self._open_by = time.monotonic() + gateway.settings.header_wait_seconds
        self._wrote_at = 0.0
        self._last_data = b""

    async def _on_event(self, number: int, event: Event) -> None:
        data = self._encoder.encode(number, event) or b""
        if not self._unended:
            self._last_data = data  # goes with the ending, since each write wakes the client
        elif data:
            await self._write(data)

    async def _finish(self) -> None:
        await self._write(self._last_data + self._encoder.ending(), more=False)

    async def _fail(self, error: IntarsiaError) -> None:
        if self._is_open:
            await self._write(self._encoder.failure(error), more=False)
        else:
            await super()._fail(error)

    async def _write(self, data: bytes, more: bool = True) -> None:
        if not self._is_open:
            self._is_open = True
            headers = [
                (b"content-type", self._encoder.content_type),
                *_UNBUFFERED,
                (b"x-request-id", self._job.id.encode()),
                *ignored_fields.header(self._asgi[0]),
            ]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._wrote_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": more})

    async def _tick(self) -> None:
        await super()._tick()
        await self._keep_alive()

    async def _keep_alive(self) -> None:
        due = (
            self._wrote_at + self._gateway.settings.keep_alive_seconds / 2 if self._is_open else self._open_by
        )
        if time.monotonic() >= due:
            await self._write(self._encoder.keep_alive)


class DetachedStream(StreamedReply):
    """For a job that nobody need await. It opens at once, and keeps waiting when the model has no worker."""

    def __init__(
        self, gateway: Gateway, job: Accepted, error_body: ErrorBody, encoder: StreamEncoder, after: int = 0
    ) -> None:
        super().__init__(gateway, job, error_body, encoder)
        self._first_event = after + 1

    async def _relay(self) -> None:
        await self._write(self._encoder.opening())
        await super()._relay()

    async def _tick(self) -> None:
        await self._keep_alive()


async def client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
