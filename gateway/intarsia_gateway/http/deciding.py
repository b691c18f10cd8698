"""Answers a request for decisions, each of whose questions is a job."""

from dataclasses import replace
from typing import Any, Protocol

from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import IntarsiaError, InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.decisions import Question, decision_jobs, probabilities
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Message, Usage
from intarsia.wire.statuses import ErrorBody
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body, off_loop_if_large
from intarsia_gateway.http.job_replies import GroupReply
from intarsia_gateway.http.submitting import Accepted, cancel_jobs, make_ready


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
        make_ready(gateway, request, body, submission)
    try:
        job_ids = await gateway.queue.submit_group(jobs)
    except IntarsiaError:  # a full queue may have taken some
        await cancel_jobs(gateway, [submission.job.id for submission in jobs])
        raise

    def render(results: list[Result]) -> dict[str, Any]:
        names = ("prompt_tokens", "cached_tokens", "completion_tokens")
        usage = Usage(**{name: sum(getattr(result.usage, name) for result in results) for name in names})
        return asked.reply(model, probabilities(questions, results), usage)

    job = Accepted(job_ids[0], model, created=0, resumable=False, later_ids=tuple(job_ids[1:]))
    return GroupReply(gateway, job, errors, render)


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
