"""Answers one question, from a running fleet or from a stack of its own."""

import asyncio
import io
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from google.protobuf.message import Message

from intarsia.client.arguments import SubmitOptions, build_submission
from intarsia.errors import IntarsiaError
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.prefixes.shelf import LEAST_TOKENS
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Usage
from intarsia_pipelines.runs.arguments import hosts_of
from intarsia_pipelines.runs.fleet_watch import require_fleet, served_model, while_served
from intarsia_pipelines.runs.fleets import Queue, names_fleet, open_fleet
from intarsia_stack.supervisor import local_stack

log = logging.getLogger(__name__)

CANCEL_SECONDS = 2


@dataclass(frozen=True)
class Question:
    text: str
    images: Sequence[str]
    options: SubmitOptions

    def submission(self, settings: Settings, model: str) -> Submission:
        return build_submission(JobBuilder(settings, model), self.text, self.images, self.options)


async def answer(question: Question, settings: Settings, as_json: bool) -> None:
    has_images = bool(question.images)
    if names_fleet(settings):
        async with open_fleet(settings) as fleet:
            submission = question.submission(settings, await served_model(fleet, settings))
        await _print_answer(submission, settings, has_images, as_json)
        return
    submission = question.submission(settings, settings.model)  # bad input fails before anything starts
    allowed = (*settings.allow_host, *hosts_of(question.images))
    own = {"workers": 1, "encoders": int(has_images), "allow_host": allowed}
    async with local_stack(settings.model_copy(update=own)) as stack:
        usage = await _print_answer(submission, stack.settings, has_images, as_json)
        if usage.prompt_tokens > LEAST_TOKENS:
            await stack.let_workers_finish()


async def _print_answer(submission: Submission, settings: Settings, has_images: bool, as_json: bool) -> Usage:
    model, needs_encoder = submission.job.model, has_images and not settings.vision_target
    async with open_fleet(settings) as fleet:
        queue = fleet.queue
        await require_fleet(fleet, model, needs_encoder)
        result = Result((await queue.submit_group([submission], [None]))[0])
        try:
            await while_served(_follow(queue, result, echo=not as_json), fleet, model, needs_encoder)
        finally:
            if result.status == "unfinished":
                with suppress(IntarsiaError, TimeoutError):
                    async with asyncio.timeout(CANCEL_SECONDS):
                        await queue.cancel(result.id)
    if result.error:
        raise result.error
    if result.ignored_fields:
        names = (name.removeprefix("response_format.json_schema.") for name in result.ignored_fields)
        log.warning("ignored where it cannot apply: %s", ", ".join(names))
    finish_reason = result.choices[0].finish_reason
    if as_json:
        record = {
            "id": result.id,
            "model": model,
            "text": result.text.lstrip(),
            "finish_reason": finish_reason,
        }
        print(json.dumps({**record, "usage": _fields(result.usage), "timeline": _fields(result.timeline)}))
    elif finish_reason == "length":
        log.warning("the answer was cut after %d tokens (--max-tokens)", result.usage.completion_tokens)
    elif finish_reason == "repetition":
        log.warning("the answer was stopped, since the model kept repeating itself")
    return result.usage


async def _follow(queue: Queue, result: Result, echo: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    has_begun = False
    try:
        async with aclosing(queue.follow(result.id)) as events:
            async for _, event in events:
                result.add(event)
                # Templates leave the space after "Assistant:" for the model to write.
                if echo and (text := event.tokens.text if has_begun else event.tokens.text.lstrip()):
                    print(text, end="", flush=True)
                    has_begun = True
    finally:
        if has_begun or (echo and result.status == "completed"):
            print(flush=True)


def _fields(message: Message) -> dict[str, object]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
