"""Field by field: what the model is asked about a picture, and how what was found becomes columns."""

import io
import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.jobs.scoring import log_likelihoods, scoring_jobs, shares
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH, ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Sampling
from intarsia_pipelines.catalogues.fields import Field, fields_of
from intarsia_pipelines.catalogues.found import Found
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.questions import (
    FIELD_LABEL,
    TableQuestions,
    as_read,
    checked_json,
    question_about,
)
from intarsia_pipelines.runs.journal import Answer, Entry
from intarsia_pipelines.runs.rows import Row, Source

BLANK_SIDE = 224
# SmolVLM-256M gave 0.1 or more to dates and totals that it read, and under 0.002 to those it made up.
MADE_UP_PROBABILITY = 0.01


class FieldQuestions(TableQuestions):
    """An answer's text is a `Found`."""

    def __init__(self, source: Source, options: Options, settings: Settings) -> None:
        if not options.schema:
            raise InvalidRequest("--per-field needs --schema")
        if len(options.prompts) > 1:
            raise InvalidRequest("--per-field takes one --prompt at most, which goes before each question")
        super().__init__(source, options, settings)
        self.count = len(self.fields)
        self.choices_per_row = sum(len(field.choices) or 1 for field in self.fields)
        self.baselines: dict[int, list[float]] = {}  # by field: each value's log likelihood for a blank image

    def prompts(self, row: Row) -> list[str]:
        return list(filter(None, super().prompts(row)))

    def baseline_jobs(self) -> dict[int, list[Submission]]:
        """A long or rare value is unlikely whatever the image shows. These measure that, to take it out."""
        from PIL import Image

        Image.new("RGB", (BLANK_SIDE, BLANK_SIDE), "grey").save(file := io.BytesIO(), "PNG")
        builder = JobBuilder(self._settings, self._settings.model)
        image = builder.image(file.getvalue(), "low")
        return {
            number: [self._job(field, builder, image, [])]
            for number, field in enumerate(self.fields)
            if field.choices and not field.is_yes_or_no  # a blank image is a sure "No", and no baseline
        }

    def prepare_fields(self, row: Row, is_plain_photo: bool = False) -> tuple[list[Submission], Answer]:
        """Each field's job, and the blank answer. Reads a file, so it blocks."""
        builder, image, blank = self._open_image(row, "low" if is_plain_photo else "auto")
        return [self._job(field, builder, image, self.prompts(row)) for field in self.fields], blank

    def field_answer(self, row: Row, number: int, result: Result, blank: Answer) -> Answer:
        field = self.fields[number]
        if isinstance(result.error, ImageError):  # every field has it
            return self.failure(row, result.error)
        if result.error:
            return self.field_failure(number, result.error.message)
        self._report_ignored(row, result)
        blank = as_read(blank, result)
        if field.choices:
            try:
                return self.answer_of(self._chosen(number, log_likelihoods([result])), blank)
            except InvalidRequest as error:
                return self.field_failure(number, error.message)
        reason = result.choices[0].finish_reason or ""
        answer = replace(blank, text='{"value":' + field.opening + result.text, finish_reason=reason)
        if (answer := checked_json(answer, result)).error:
            return replace(answer, error=self.field_failure(number, answer.error).error)
        probability = round(_probability_of_writing(result, field), 4)
        least = MADE_UP_PROBABILITY if field.is_printed else None
        return self.answer_of(Found(json.loads(answer.text)["value"], probability, least), blank)

    def answer_of(self, found: Found, blank: Answer) -> Answer:
        return replace(blank, text=found.as_json(), finish_reason="stop")

    def field_failure(self, number: int, problem: str) -> Answer:
        return Answer(error=f"{FIELD_LABEL}{self.fields[number].name}: {problem}")

    def places(self, entry: Entry) -> Iterator[tuple[str, int, list[float]]]:
        """The column, the page and the box of each value that was copied, or of its best guess."""
        for number, answer in sorted(entry.answers.items()):
            if not answer.error and (found := Found.from_json(answer.text)).page and found.box:
                yield self._value_columns[self.fields[number].path[0]], found.page, found.box

    def items(self, field: Field, entry: Entry) -> list[dict[str, Any]]:
        """Of a list of objects."""
        value: Any = self.cells(entry)[self._value_columns[field.path[0]]]
        for name in field.path[1:]:
            value = (value or {}).get(name)
        return [item for item in value or () if isinstance(item, dict)]

    def _chosen(self, number: int, scores: list[float]) -> Found:
        baseline = self.baselines.get(number, [0.0] * len(scores))
        chances = shares([score - usual for score, usual in zip(scores, baseline, strict=True)])
        return Found(
            [*self.fields[number].choices.values()][chances.index(max(chances))], round(max(chances), 4)
        )

    def _job(self, field: Field, builder: JobBuilder, image: ImageSource, lead: list[str]) -> Submission:
        question = question_about(image, "\n".join([*lead, field.question]))
        if field.choices:
            [job] = scoring_jobs(builder, [question], [*field.choices], PRIORITY_BATCH)
            return job
        sampling = Sampling()
        sampling.CopyFrom(self._sampling)
        sampling.json_schema, sampling.logprobs = field.schema, 0
        opening = f"{{{json.dumps(field.path[-1], ensure_ascii=False)}:{field.opening}"
        messages = [question, Message(role="assistant", parts=[Part(text=opening)])]
        chat = Chat(reasoning_effort="none", continue_final_message=True)
        return builder.chat(messages, sampling, PRIORITY_BATCH, chat)

    def _default_prompt(self) -> str:
        return ""

    def _may_leave_notes(self) -> bool:
        return super()._may_leave_notes() or any(field.can_be_copied for field in self.fields)

    def _add_answer_columns(self) -> None:
        assert self._schema
        self.fields = fields_of(self._schema.root)
        tops = dict.fromkeys(field.path[0] for field in self.fields)
        self._value_columns = {name: self._add_column(name) for name in tops}
        self._probability_columns = [self._add_column(f"{field.name}_probability") for field in self.fields]
        self.place_columns = {
            number: (self._add_column(f"{field.name}_page"), self._add_column(f"{field.name}_box"))
            for number, field in enumerate(self.fields)
            if field.can_be_copied
        }

    def _answer_cells(self, answers: dict[int, Answer], notes: list[str]) -> dict[str, Any]:
        whole: dict[str, Any] = {}
        cells: dict[str, Any] = {}
        conventions = self._conventions
        for number, answer in sorted(answers.items()):
            field, found, holder = self.fields[number], Found.from_json(answer.text), whole
            for parent in field.path[:-1]:
                holder = holder.setdefault(parent, {})
            holder[field.path[-1]] = _unless_doubtful(field, found, notes)
            is_rated = found.value is not None or bool(field.choices)
            cells[self._probability_columns[number]] = found.probability if is_rated else None
            if found.page:
                cells |= zip(self.place_columns[number], (found.page, found.box), strict=True)
                conventions = found.conventions(self._conventions)
        values = self._converted(whole, notes, conventions)
        return cells | {self._value_columns[name]: value for name, value in values.items()}


def _unless_doubtful(field: Field, found: Found, notes: list[str]) -> Any:
    least = found.least
    if least is None and field.is_printed and field.is_nullable:  # as stored journals have it
        least = MADE_UP_PROBABILITY
    if found.note:
        notes.append(f"{field.name}: {found.note}")
    if found.value is None or (found.probability or 0) >= (least or 0):
        return found.value
    doubt = "is only a guess" if found.page else "is probably made up"
    notes.append(f"{field.name}: {json.dumps(found.value, ensure_ascii=False)} {doubt}")
    return None


def _probability_of_writing(result: Result, field: Field) -> float:
    """Of its letters and digits. The grammar chooses the quotes and braces, however unlikely they are.

    Any long text is unlikely as a whole, so it gets the mean of its tokens.
    """
    tokens = (token.chosen for token in result.choices[0].logprobs)
    scores = [token.logprob for token in tokens if re.search(rb"[\w\x80-\xff]", token.token_bytes)]
    return math.exp(sum(scores) / (1 if field.is_printed else max(len(scores), 1)))
