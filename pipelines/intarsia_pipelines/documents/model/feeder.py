"""Keeps a window of pages on the queue, stops the answers that loop, and journals each page as it is read."""

import asyncio
from collections.abc import Callable
from functools import partial
from pathlib import Path

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.v1.jobs_pb2 import Message, Part, Sampling
from intarsia_media.page_reader import PageReader
from intarsia_pipelines.documents.copying import words_of
from intarsia_pipelines.documents.model.hard_parts import HardParts, Question
from intarsia_pipelines.documents.model.loops import LoopWatch
from intarsia_pipelines.documents.model.pages import Page, encoded
from intarsia_pipelines.documents.model.recovery import Attempt, read_page
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.documents.reading import Reading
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
        options: Options,
        page_prompt: str,
        model: tuple[str, str],
        reader: PageReader,
        path_of: Callable[[Row], Path],
    ) -> None:
        super().__init__(queue, journal, progress)
        self._settings, self._options, self._model = settings, options, model
        self._page_prompt, self._reader, self._path_of = options.prompt or page_prompt, reader, path_of

    async def _finish_row(self, entry: Entry) -> None:
        try:
            reading = await (self._read_hard_parts(entry) if entry.answers else self._read_whole(entry))
            reading.model = self._model
            self._record(entry, 0, reading.as_answer())
        except InvalidRequest as error:
            if not entry.answers:  # or else its copy stands, and the next run tries again
                self._record(entry, 0, Answer(error=error.message.removeprefix("image 1: ")))

    async def _read_whole(self, entry: Entry) -> Reading:
        async with self._reading:
            words = await self._reader.read(path := self._path_of(entry.row), entry.row.page or 1)
            image = await self._reader.draw(path, words, self._options.dpi or self._settings.pdf_dpi)
        question = Question(self._page_prompt)
        reading = await read_page(Page.of(image, words), partial(self._ask, entry.key, question))
        return reading.note_page(words)

    async def _read_hard_parts(self, entry: Entry) -> Reading:
        reading = Reading.from_answer(entry.answers[0])
        words = await asyncio.to_thread(words_of, reading)
        draw = partial(self._reader.draw, self._path_of(entry.row), words)
        return await HardParts(words, draw, partial(self._ask, entry.key), self._page_prompt).read(reading)

    async def _ask(self, key: str, question: Question, page: Page, attempt: int = 1) -> Attempt:
        watch = LoopWatch(page)
        async with self._reading:
            job = await asyncio.to_thread(self._submission, question, page)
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
        return await self._ask(key, question, page, attempt + 1)

    def _submission(self, question: Question, page: Page) -> Submission:
        builder = JobBuilder(self._settings, self._settings.model)
        image = builder.image(encoded(page.image, "PNG", compress_level=1), max_pixels=question.max_pixels)
        message = Message(role="user", parts=[Part(image=image), Part(text=question.prompt)])
        max_tokens = min(self._options.max_tokens, question.max_tokens or self._options.max_tokens)
        sampling = Sampling(max_tokens=max_tokens, prediction=page.text, skip_special_tokens=True)
        return builder.chat([message], sampling, PRIORITY_BATCH)


def _has_looped(watch: LoopWatch, result: Result) -> bool:
    return watch.sees_loop(result.text)
