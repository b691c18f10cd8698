"""Putting a request's job in the queue, with its idempotency key and its trace."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from starlette.requests import Request

from intarsia.errors import InvalidRequest, NotFound, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.telemetry import tracing
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body, off_loop_if_large

MAX_KEY_LENGTH = 256
_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(frozen=True)
class Accepted:
    """A job in the queue. It holds nothing of the request's body, which can be large."""

    id: str
    model: str
    created: int
    resumable: bool  # the client can come back for it, so it runs on when the client leaves
    is_stored: bool = True  # if not, and it is not resumable, it is deleted when its reply ends
    is_built_on: bool = False  # later requests may name its answer, which must so outlast a power cut
    later_ids: tuple[str, ...] = ()  # of the request's other jobs, which its reply follows in turn


async def submit(
    gateway: Gateway,
    request: Request,
    body: Body,
    model_name: str,
    file_ids: set[str],
    build: Callable[[str, dict[str, bytes]], Submission],
    must_exist: bool = False,
    number: int = 0,
) -> Accepted:
    """`build` makes the job, given the model that will answer and the contents of `file_ids`.

    `must_exist` is for a request that resumes a stream, which only its original job can continue.
    `number` tells apart the jobs of a request that has several.
    """
    key = request.headers.get("idempotency-key") or None
    if key and len(key) > MAX_KEY_LENGTH:
        raise InvalidRequest(f"Idempotency-Key has {len(key)} characters, and the limit is {MAX_KEY_LENGTH}")
    if must_exist and not key:
        raise InvalidRequest("Last-Event-ID needs the Idempotency-Key of the request that it resumes")
    key = f"{key}\n{number}" if key and number else key
    model = await gateway.catalog.resolve(model_name)
    files = await gateway.files.read_attachments(file_ids, body.reserve)
    submission = await off_loop_if_large(body.size, lambda: build(model, files))
    make_ready(gateway, request, body, submission)
    job_id = await gateway.queue.submit(submission, key, durable=key is not None)
    tracing.annotate({"intarsia.job_id": job_id})
    if must_exist and job_id == submission.job.id:
        await gateway.queue.cancel(job_id)  # its answer would not continue the text that the client has
        raise NotFound("the job to resume has expired; start again with a new Idempotency-Key")
    created = (await gateway.queue.status(job_id)).created if key else time.time()
    return Accepted(job_id, model, int(created), resumable=key is not None)


async def submit_count(
    gateway: Gateway,
    request: Request,
    body: Body,
    model_name: str,
    file_ids: set[str],
    build: Callable[[str, dict[str, bytes]], Submission],
) -> Accepted:
    """As `submit`, but the job only counts its prompt's tokens, and nothing of it is kept."""

    def build_count(model: str, files: dict[str, bytes]) -> Submission:
        submission = build(model, files)
        submission.job.only_counts = True
        submission.job.ClearField("note")
        return submission

    return replace(await submit(gateway, request, body, model_name, file_ids, build_count), is_stored=False)


async def cancel_jobs(gateway: Gateway, job_ids: Iterable[str]) -> None:
    """For those of a request that was accepted only in part."""
    with suppress(Unavailable):
        for job_id in job_ids:
            with suppress(NotFound):
                await gateway.queue.cancel(job_id, durable=False)


def make_ready(gateway: Gateway, request: Request, body: Body, submission: Submission) -> None:
    """What every job that a dialect has built needs before it is queued."""
    submission.job.leaves_no_prefix = body.leaves_no_prefix
    gateway.catalog.check_images(submission.job)
    join_trace(submission, request)


def join_trace(submission: Submission, request: Request) -> None:
    for name in _TRACE_HEADERS:
        if 0 < len(value := request.headers.get(name, "")) <= 512:
            submission.job.trace_context[name] = value
    submission.job.trace_context.update(tracing.headers())


def last_event_id(request: Request) -> int:
    text = request.headers.get("last-event-id") or "0"
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise InvalidRequest("Last-Event-ID must be the id of an event: a whole number")
    return int(text)
