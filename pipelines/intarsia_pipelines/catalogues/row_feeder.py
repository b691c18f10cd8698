"""Asks a row's questions together."""

import asyncio

from intarsia.errors import InvalidRequest, Unavailable
from intarsia_pipelines.catalogues.questions import Questions
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.feeder import MAX_DELAY, TRIES, Feeder
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal


class RowFeeder(Feeder):
    def __init__(self, queue: Queue, journal: Journal, questions: Questions, progress: Progress) -> None:
        super().__init__(queue, journal, progress)
        self._questions = questions

    async def _finish_row(self, entry: Entry) -> None:
        for attempt in range(1, TRIES + 1):
            if not (numbers := [n for n in range(self._questions.count) if n not in entry.answers]):
                break
            try:
                job_ids, blank = await self._send(entry, numbers, attempt)
            except InvalidRequest as error:
                for number in numbers:
                    self._record(entry, number, self._questions.failure(entry.row, error))
                break
            async with asyncio.TaskGroup() as tasks:
                for number, job_id in zip(numbers, job_ids, strict=True):
                    tasks.create_task(self._collect(entry, number, job_id, blank, is_last=attempt == TRIES))

    async def _send(self, entry: Entry, numbers: list[int], attempt: int) -> tuple[list[str], Answer]:
        if entry.row.error:
            raise InvalidRequest(entry.row.error)
        async with self._reading:
            prepared = await asyncio.to_thread(self._questions.prepare, entry.row)
            group = {number: prepared.submissions[number] for number in numbers}
            keys = [
                f"{self._round}:{entry.key}:{n}:{attempt}:{job.fingerprint()}" for n, job in group.items()
            ]
            return await self._submit(list(group.values()), keys), prepared.blank

    async def _collect(self, entry: Entry, number: int, job_id: str, blank: Answer, is_last: bool) -> None:
        result = await self._follow(job_id)
        if isinstance(result.error, Unavailable) and not is_last:
            return await asyncio.sleep(MAX_DELAY)
        return self._record(entry, number, self._questions.answer(entry.row, result, blank))
