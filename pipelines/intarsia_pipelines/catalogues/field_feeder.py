"""Copies a row's printed fields from its words, and asks the model about the others."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

from intarsia.errors import ConfigError, IntarsiaError, InvalidRequest, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.jobs.results import Result
from intarsia.jobs.scoring import log_likelihoods
from intarsia.settings import Settings
from intarsia_pipelines.catalogues.copying.asking import Asker
from intarsia_pipelines.catalogues.copying.copier import Copier, Sight
from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.feeder import MAX_DELAY, TRIES, Feeder
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal

log = logging.getLogger(__name__)

GROUP_BYTES = 32 * 2**20  # each job carries the file, and a group is sent in one piece


class FieldFeeder(Feeder):
    def __init__(
        self,
        queue: Queue,
        journal: Journal,
        progress: Progress,
        questions: FieldQuestions,
        copier: Copier,
        settings: Settings,
        num_documents: int,
    ) -> None:
        """Only `num_documents` are copied at once, so that a text is still cached for its later questions."""
        super().__init__(queue, journal, progress)
        self._questions, self._copier, self._settings = questions, copier, settings
        self._copying = asyncio.Semaphore(num_documents)

    async def run(self, entries: Iterable[Entry], window: int, emit: Emit[Entry]) -> None:
        try:
            # No row can be answered without these, so their errors end the run.
            for number, jobs in self._questions.baseline_jobs().items():
                self._questions.baselines[number] = log_likelihoods(await self._results("blank", jobs))
            await self._copier.prepare(Asker(self._settings, partial(self._results, "fields")))
            self.progress.pieces = self.progress.cached_pieces = 0  # the blank image is none of the user's
            await super().run(entries, window, emit)
        finally:
            await self._copier.close()

    async def _finish_row(self, entry: Entry) -> None:
        try:
            if entry.row.error or (place := self._questions.image(entry.row)) is None:
                raise InvalidRequest(entry.row.error)
            async with self._copying:
                sight = await self._copier.look(place, entry.row.page)
                await self._copy(entry, sight)
        except InvalidRequest as error:
            return self._fail(entry, error)
        except (ArithmeticError, LookupError, ValueError):  # no page, however odd, may end a run
            log.debug("cannot copy from %s", entry.row.image, exc_info=True)
            return self._fail(entry, InvalidRequest("its words could not be laid out; try --one-answer"))
        is_plain_photo = sight.is_plain_photo
        del sight  # a window of rows must not hold their words
        for attempt in range(1, TRIES + 1):
            if self._unanswered(entry):
                await asyncio.sleep(MAX_DELAY * (attempt > 1))
                async with asyncio.TaskGroup() as tasks:
                    try:
                        await self._send(entry, is_plain_photo, attempt, tasks)
                    except InvalidRequest as error:
                        self._fail(entry, error)
        return None

    async def _copy(self, entry: Entry, sight: Sight) -> None:
        if not (document := sight.document):
            return
        if numbers := [number for number in self._copier.copied(document) if number not in entry.answers]:
            asker = Asker(self._settings, partial(self._results, entry.key))
            try:
                found = await self._copier.copy(document, self._questions.prompts(entry.row), asker)
                answers = {
                    number: self._questions.answer_of(found[number], sight.blank) for number in numbers
                }
            except ConfigError:
                raise
            except IntarsiaError as error:
                answers = {number: self._questions.field_failure(number, error.message) for number in numbers}
            for number, answer in answers.items():
                self._record(entry, number, answer)

    async def _results(self, owner: str, jobs: list[Submission]) -> list[Result]:
        for attempt in range(1, TRIES + 1):
            keys = [f"{self._round}:{owner}:{attempt}:{job.fingerprint()}" for job in jobs]
            results = await asyncio.gather(*map(self._follow, await self._submit(jobs, keys)))
            if attempt == TRIES or not any(isinstance(result.error, Unavailable) for result in results):
                break
            await asyncio.sleep(MAX_DELAY)
        return results

    async def _send(self, entry: Entry, is_plain_photo: bool, attempt: int, tasks: asyncio.TaskGroup) -> None:
        """Jobs are followed as soon as they are in, since a result can expire while the queue is full."""
        async with self._reading:
            fields, blank = await asyncio.to_thread(self._questions.prepare_fields, entry.row, is_plain_photo)
            jobs = [(number, fields[number]) for number in self._unanswered(entry)]
            size = max(1, GROUP_BYTES // (1 + sum(map(len, jobs[0][1].uploads.values()))))
            for start in range(0, len(jobs), size):
                group = jobs[start : start + size]
                keys = [f"{self._round}:{entry.key}:{n}:{attempt}:{job.fingerprint()}" for n, job in group]
                job_ids = await self._submit([job for _, job in group], keys)
                for (number, _), job_id in zip(group, job_ids, strict=True):
                    tasks.create_task(self._collect(entry, number, job_id, blank, attempt == TRIES))

    async def _collect(self, entry: Entry, number: int, job_id: str, blank: Answer, is_last: bool) -> None:
        result = await self._follow(job_id)
        if is_last or not isinstance(result.error, Unavailable):
            self._record(entry, number, self._questions.field_answer(entry.row, number, result, blank))

    def _fail(self, entry: Entry, error: InvalidRequest) -> None:
        for number in self._unanswered(entry):
            self._record(entry, number, self._questions.failure(entry.row, error))

    def _unanswered(self, entry: Entry) -> list[int]:
        return [number for number in range(self._questions.count) if number not in entry.answers]
