"""Answers a request for decisions, each of whose questions is a job."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import IntarsiaError, InvalidRequest, NotFound, Unavailable
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.decisions import Question, decision_jobs, probabilities
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Event, Message, Usage
from intarsia.wire.statuses import ErrorBody
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body, off_loop_if_large
from intarsia_gateway.http.job_replies import JobReply
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.submitting import Accepted, join_trace


class Asked(Protocol):
    model: str

    def context(self, builder: JobBuilder) -> list[Message]: ...

    def typed_questions(self, builder: JobBuilder) -> list[Question]: ...

    def reply(self, model: str, chances: list[list[float]], usage: Usage) -> dict[str, Any]: ...


async def decide(gateway: Gateway, request: Request, body: Body, asked: Asked, errors: ErrorBody) -> Response:
    model = await gateway.catalog.resolve(asked.model)
    work = body.size * 16  # each question repeats the context
    questions, jobs, size = await off_loop_if_large(work, lambda: _jobs(asked, gateway.settings, model))
    body.reserve(size)
    for submission in jobs:
        gateway.catalog.check_images(submission.job)
        join_trace(submission, request)
    try:
        job_ids = await gateway.queue.submit_group(jobs)
    except IntarsiaError:  # a full queue may have taken some
        await _cancel(gateway, [submission.job.id for submission in jobs])
        raise

    def render(results: list[Result]) -> dict[str, Any]:
        names = ("prompt_tokens", "cached_tokens", "completion_tokens")
        usage = Usage(**{name: sum(getattr(result.usage, name) for result in results) for name in names})  # type: ignore[arg-type]
        return asked.reply(model, probabilities(questions, results), usage)

    return _GroupReply(gateway, model, job_ids, errors, render)


def _jobs(asked: Asked, settings: Settings, model: str) -> tuple[list[Question], list[Submission], int]:
    builder, jobs, size = JobBuilder(settings, model), [], 0
    context, questions = asked.context(builder), asked.typed_questions(builder)
    for submission in decision_jobs(builder, context, questions):
        urls = {part.image.url for message in submission.job.chat.messages for part in message.parts}
        uploads = {url: data for url, data in submission.uploads.items() if url in urls}
        size += submission.job.ByteSize() + sum(map(len, uploads.values()))
        if size > settings.max_request_mb * 2**20:
            raise InvalidRequest(
                f"the input, counted once for each question, is over {settings.max_request_mb:g} MiB "
                "(--max-request-mb); ask fewer questions at once",
                "questions",
            )
        jobs.append(replace(submission, uploads=uploads))
    return questions, jobs, size


async def _cancel(gateway: Gateway, job_ids: Sequence[str]) -> None:
    with suppress(Unavailable):
        for job_id in job_ids:
            with suppress(NotFound):
                await gateway.queue.cancel(job_id)


class _GroupReply(JobReply):
    """Waits for every job. The first that fails ends the others."""

    def __init__(
        self,
        gateway: Gateway,
        model: str,
        job_ids: list[str],
        error_body: ErrorBody,
        render: Callable[[list[Result]], Any],
    ) -> None:
        super().__init__(gateway, Accepted(job_ids[0], model, created=0, resumable=False), error_body)
        self._job_ids, self._render = job_ids, render
        self._results: list[Result] = []

    async def _relay(self) -> None:
        for job_id in self._job_ids:
            self._results.append(result := Result(job_id))
            self._started = False
            async with aclosing(self._gateway.queue.follow(job_id)) as events:
                async for number, event in events:
                    await self._on_event(number, event)
            if result.error:
                raise result.error
        self._ended = True
        await self._finish()

    async def _on_event(self, number: int, event: Event) -> None:
        self._started = True
        self._results[-1].add(event)

    async def _finish(self) -> None:
        await self._respond(
            json_response(self._render(self._results), headers={"x-request-id": self._job.id})
        )

    async def _cancel_job(self) -> None:
        await _cancel(self._gateway, self._job_ids)
