"""Keeps a window of pages on the queue, stops the answers that loop, and journals each page as it is read."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.v1.jobs_pb2 import Message, Part, Sampling
from intarsia_pipelines.documents.loops import LoopWatch
from intarsia_pipelines.documents.pages import Page, encoded
from intarsia_pipelines.documents.recovery import Attempt, read_page
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.feeder import MAX_DELAY, TRIES, Feeder
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal
from intarsia_pipelines.runs.rows import Row


class PageFeeder(Feeder):
    def __init__(
        self,
        queue: Queue,
        journal: Journal,
        progress: Progress,
        *,
        settings: Settings,
        prompt: str,
        max_tokens: int,
        draw: Callable[[Row], Awaitable[Page]],
    ) -> None:
        super().__init__(queue, journal, progress)
        self._settings, self._prompt, self._max_tokens = settings, prompt, max_tokens
        self._draw = draw

    async def _finish_row(self, entry: Entry) -> None:
        try:
            async with self._reading:
                page = await self._draw(entry.row)
            answer = (await read_page(page, partial(self._ask, entry.key))).as_answer()
        except InvalidRequest as error:
            answer = Answer(error=error.message.removeprefix("image 1: "))
        self._record(entry, 0, answer)

    async def _ask(self, key: str, page: Page, attempt: int = 1) -> Attempt:
        watch = LoopWatch(page)
        async with self._reading:
            job = await asyncio.to_thread(self._submission, page)
            [job_id] = await self._submit([job], [f"{self._round}:{key}:{attempt}:{job.fingerprint()}"])
            del job  # and its picture
        result = await self._follow(job_id, partial(_has_looped, watch))
        if watch.end is not None:
            return Attempt(result.text[: watch.end], "looped")
        if not result.error:
            return Attempt(result.text, "cut" if result.choices[0].finish_reason == "length" else "")
        if not isinstance(result.error, Unavailable) or attempt == TRIES:
            return Attempt("", "failed", result.error.message.removeprefix("image 1: "))
        await asyncio.sleep(MAX_DELAY)
        return await self._ask(key, page, attempt + 1)

    def _submission(self, page: Page) -> Submission:
        builder = JobBuilder(self._settings, self._settings.model)
        image = builder.image(encoded(page.image, "PNG", compress_level=1))
        message = Message(role="user", parts=[Part(image=image), Part(text=self._prompt)])
        sampling = Sampling(max_tokens=self._max_tokens, prediction=page.text, skip_special_tokens=True)
        return builder.chat([message], sampling, PRIORITY_BATCH)


def _has_looped(watch: LoopWatch, result: Result) -> bool:
    return watch.sees_loop(result.text)
