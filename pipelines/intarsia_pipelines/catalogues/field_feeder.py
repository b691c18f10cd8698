"""Asks a row's fields, each of which may take several jobs."""

import asyncio
from collections.abc import Iterable

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.jobs.results import Result
from intarsia_pipelines.catalogues.field_questions import FieldQuestions, log_likelihood
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.feeder import MAX_DELAY, TRIES, Feeder
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal

GROUP_BYTES = 32 * 2**20  # each job carries the file, and a group is sent in one piece


class FieldFeeder(Feeder):
    def __init__(self, queue: Queue, journal: Journal, questions: FieldQuestions, progress: Progress) -> None:
        super().__init__(queue, journal, progress)
        self._questions = questions

    async def run(self, entries: Iterable[Entry], window: int, emit: Emit[Entry]) -> None:
        for number, jobs in self._questions.baseline_jobs().items():
            self._questions.baselines[number] = await self._baseline(jobs)
        self.progress.pieces = self.progress.cached_pieces = 0  # the blank image is none of the user's
        await super().run(entries, window, emit)

    async def _baseline(self, jobs: list[Submission]) -> list[float]:
        """No row can be answered without it, so its error ends the run."""
        job_ids = await self._submit(jobs, [each.job.id for each in jobs])
        results = await asyncio.gather(*map(self._follow, job_ids))
        if error := next((result.error for result in results if result.error), None):
            raise error
        return [*map(log_likelihood, results)]

    async def _finish_row(self, entry: Entry) -> None:
        for attempt in range(1, TRIES + 1):
            if len(entry.answers) < self._questions.count:
                await asyncio.sleep(MAX_DELAY * (attempt > 1))
                async with asyncio.TaskGroup() as tasks:
                    try:
                        await self._send(entry, attempt, tasks)
                    except InvalidRequest as error:
                        for number in self._unanswered(entry):
                            self._record(entry, number, self._questions.failure(entry.row, error))

    async def _send(self, entry: Entry, attempt: int, tasks: asyncio.TaskGroup) -> None:
        """Jobs are followed as soon as they are in, since a result can expire while the queue is full."""
        if entry.row.error:
            raise InvalidRequest(entry.row.error)
        async with self._reading:
            fields, blank = await asyncio.to_thread(self._questions.prepare_fields, entry.row)
            jobs = [(number, job) for number in self._unanswered(entry) for job in fields[number]]
            size = max(1, GROUP_BYTES // (1 + sum(map(len, jobs[0][1].uploads.values()))))
            followed: dict[int, list[asyncio.Task[Result]]] = {}
            for start in range(0, len(jobs), size):
                group = jobs[start : start + size]
                keys = [f"{self._round}:{entry.key}:{n}:{attempt}:{job.fingerprint()}" for n, job in group]
                job_ids = await self._submit([job for _, job in group], keys)
                for (number, _), job_id in zip(group, job_ids, strict=True):
                    (own := followed.setdefault(number, [])).append(tasks.create_task(self._follow(job_id)))
                    if len(own) == len(fields[number]):
                        tasks.create_task(self._collect(entry, number, own, blank, attempt == TRIES))

    async def _collect(
        self, entry: Entry, number: int, jobs: list[asyncio.Task[Result]], blank: Answer, is_last: bool
    ) -> None:
        results = [await job for job in jobs]
        if is_last or not any(isinstance(result.error, Unavailable) for result in results):
            self._record(entry, number, self._questions.field_answer(entry.row, number, results, blank))

    def _unanswered(self, entry: Entry) -> list[int]:
        return [number for number in range(self._questions.count) if number not in entry.answers]
