"""OpenAI batch files, read by the gateway's own code. They name URLs only, never local files."""

import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from intarsia.errors import IntarsiaError, InvalidRequest
from intarsia.jobs.openai_messages import ImagePart, TextPart
from intarsia.jobs.request_validation import ignored_fields
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.wire.model_names import is_another_checkpoint
from intarsia.wire.openai.batch_lines import RawLine, completed_line, failed_line
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.completions import completion_json
from intarsia.wire.openai.submissions import build_submission
from intarsia_pipelines.catalogues.questions import Prepared, error_of
from intarsia_pipelines.runs.journal import Answer, Entry
from intarsia_pipelines.runs.rows import Row


def request_rows(lines: Iterable[tuple[int, str]], settings: Settings) -> Iterator[Row]:
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER)")
        for number, text in lines:
            try:
                line = RawLine(number, text.encode()).parse(settings)
            except InvalidRequest as error:
                yield Row({"custom_id": f"line-{number}"}, error=f"line {number}: {error.message}")
                continue
            named = str(line.body.get("model") or settings.model)
            if named != settings.model and is_another_checkpoint(named, settings.model):
                raise InvalidRequest(
                    f"line {number} names the model {named[:80]!r}, but this run's is {settings.model}. "
                    "Choose that one with --model, or take the name out of the file"
                )
            seen.execute("INSERT OR IGNORE INTO ids VALUES (?, ?)", (line.custom_id, number))
            [(first,)] = seen.execute("SELECT line FROM ids WHERE id = ?", (line.custom_id,))
            problem = "" if first == number else f"line {number} has the same `custom_id` as line {first}"
            yield Row({"custom_id": line.custom_id}, request=text, error=problem)


class OpenAIQuestions:
    """Each line carries its own messages and sampling."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.count = 1
        self.notes_column: str | None = None
        self.columns = ["custom_id", "answer", "finish_reason", "error"]

    def prepare(self, row: Row) -> Prepared:
        request, settings = self._request(row), self._settings
        return Prepared(
            [build_submission(request, settings, settings.model, priority=PRIORITY_BATCH)], Answer()
        )

    def answer(self, row: Row, result: Result, blank: Answer) -> Answer:
        if result.error:
            return self.failure(row, result.error, result.id)
        completion = completion_json(result, self._settings.model, int(time.time()))
        ignored = [*ignored_fields(self._request(row)), *result.ignored_fields]
        line = completed_line(self.label(row), completion, ignored)
        finish_reason = result.choices[0].finish_reason or ""
        return replace(
            blank, text=result.text.strip(), finish_reason=finish_reason, openai_line=line.decode()
        )

    def failure(self, row: Row, error: IntarsiaError, job_id: str = "") -> Answer:
        return Answer(error=error.message, openai_line=failed_line(self.label(row), error, job_id).decode())

    def prompts(self, row: Row) -> list[str]:
        return [next((part.text for part in self._parts(row) if isinstance(part, TextPart)), "")]

    def label(self, row: Row) -> str:
        return str(row.cells["custom_id"])

    def image(self, row: Row) -> str | None:
        return next((part.image_url.url for part in self._parts(row) if isinstance(part, ImagePart)), None)

    def cells(self, entry: Entry) -> dict[str, Any]:
        answer = entry.answers[0]
        values = (self.label(entry.row), answer.text, answer.finish_reason, error_of(entry))
        return {column: value or None for column, value in zip(self.columns, values, strict=True)}

    def _request(self, row: Row) -> ChatRequest:
        return RawLine(0, row.request.encode()).parse(self._settings).request()

    def _parts(self, row: Row) -> Sequence[object]:
        """The last first."""
        with suppress(InvalidRequest):
            return [part for message in self._request(row).messages for part in message.content][::-1]
        return []
