"""`--per-field`: each field is a question of its own, and a choice among values goes by their likelihood."""

import io
import json
import math
import re
from dataclasses import replace
from typing import Any

from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH, ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Sampling
from intarsia_pipelines.catalogues.fields import Field, fields_of
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.questions import FIELD_LABEL, TableQuestions, checked_json, question_about
from intarsia_pipelines.runs.journal import Answer
from intarsia_pipelines.runs.rows import Row, Source

BLANK_SIDE = 224
# The default model gave 0.1 or more to dates and totals that it read, and under 0.002 to those it made up.
MADE_UP_PROBABILITY = 0.01


class FieldQuestions(TableQuestions):
    """An answer's text is a JSON object with the field's `value`, and for some its `probability`."""

    def __init__(self, source: Source, options: Options, settings: Settings) -> None:
        if not options.schema:
            raise InvalidRequest("--per-field needs --schema")
        if len(options.prompts) > 1:
            raise InvalidRequest("--per-field takes one --prompt at most, which goes before each question")
        super().__init__(source, options, settings)
        self.count = len(self._fields)
        self.jobs_per_row = sum(len(field.choices) or 1 for field in self._fields)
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
            number: self._jobs(field, builder, image, [])
            for number, field in enumerate(self._fields)
            if field.choices and not field.is_yes_or_no  # a blank image is a sure "No", and no baseline
        }

    def prepare_fields(self, row: Row) -> tuple[list[list[Submission]], Answer]:
        """Each field's jobs, and the blank answer. Reads a file, so it blocks."""
        builder, image, blank = self._open_image(row)
        return [self._jobs(field, builder, image, self.prompts(row)) for field in self._fields], blank

    def field_answer(self, row: Row, number: int, results: list[Result], blank: Answer) -> Answer:
        field = self._fields[number]
        if error := next((result.error for result in results if result.error), None):
            answer = self.failure(row, error)
            if isinstance(error, ImageError):  # every field has it
                return answer
        elif field.choices and any(result.choices[0].finish_reason == "length" for result in results):
            answer = Answer(error="the model's context has no room for its values (--max-model-len)")
        elif field.choices:
            baseline = self.baselines.get(number, [0.0] * len(results))
            scores = [log_likelihood(result) - usual for result, usual in zip(results, baseline, strict=True)]
            best = max(scores)
            chosen = {
                "value": list(field.choices.values())[scores.index(best)],
                "probability": round(1 / sum(math.exp(score - best) for score in scores), 4),
            }
            answer = replace(blank, text=json.dumps(chosen), finish_reason="stop")
        else:
            reason = results[0].choices[0].finish_reason or ""
            answer = replace(blank, text='{"value":' + field.opening + results[0].text, finish_reason=reason)
            answer = checked_json(answer, results[0])
            if field.is_printed and not answer.error:
                found = json.loads(answer.text) | {"probability": round(_probability_of_print(results[0]), 4)}
                answer = replace(answer, text=json.dumps(found))
        self._report_ignored(row, results[0])
        return replace(answer, error=answer.error and f"{FIELD_LABEL}{field.name}: {answer.error}")

    def _jobs(
        self, field: Field, builder: JobBuilder, image: ImageSource, lead: list[str]
    ) -> list[Submission]:
        question = question_about(image, "\n".join([*lead, field.question]))
        if field.choices:
            # The full stop tells "Red" from the start of "Red panda".
            samplings = (Sampling(forced_text=f"{word}.", logprobs=0) for word in field.choices)
            chat = Chat(reasoning_effort="none")
            return [builder.chat([question], sampling, PRIORITY_BATCH, chat) for sampling in samplings]
        sampling = Sampling()
        sampling.CopyFrom(self._sampling)
        sampling.json_schema = field.schema
        if field.is_printed:
            sampling.logprobs = 0
        opening = f"{{{json.dumps(field.path[-1], ensure_ascii=False)}:{field.opening}"
        messages = [question, Message(role="assistant", parts=[Part(text=opening)])]
        chat = Chat(reasoning_effort="none", continue_final_message=True)
        return [builder.chat(messages, sampling, PRIORITY_BATCH, chat)]

    def _default_prompt(self) -> str:
        return ""

    def _add_answer_columns(self) -> None:
        assert self._schema
        self._fields = fields_of(self._schema.root)
        self._value_columns: dict[str, str] = {}  # by top-level field
        self._probability_columns: dict[int, str] = {}
        for name in dict.fromkeys(field.path[0] for field in self._fields):
            self._value_columns[name] = self._add_column(name)
        for number, field in enumerate(self._fields):
            if field.choices or field.is_printed:
                self._probability_columns[number] = self._add_column(f"{field.name}_probability")

    def _answer_cells(self, answers: dict[int, Answer], notes: list[str]) -> dict[str, Any]:
        whole: dict[str, Any] = {}
        cells = {}
        for number, answer in sorted(answers.items()):
            field, found, holder = self._fields[number], json.loads(answer.text), whole
            value, probability = found["value"], found.get("probability")
            if field.is_printed and value is None:
                probability = None
            elif field.is_printed and field.is_nullable and probability < MADE_UP_PROBABILITY:
                notes.append(f"{field.name}: {json.dumps(value, ensure_ascii=False)} is probably made up")
                value = None
            for parent in field.path[:-1]:
                holder = holder.setdefault(parent, {})
            holder[field.path[-1]] = value
            if column := self._probability_columns.get(number):
                cells[column] = probability
        return cells | {
            self._value_columns[name]: value for name, value in self._converted(whole, notes).items()
        }


def log_likelihood(result: Result) -> float:
    return sum(token.chosen.logprob for token in result.choices[0].logprobs)


def _probability_of_print(result: Result) -> float:
    """Of its letters and digits. The grammar chooses the quotes and braces, however unlikely they are."""
    tokens = (token.chosen for token in result.choices[0].logprobs)
    return math.exp(sum(token.logprob for token in tokens if re.search(rb"\w", token.token_bytes)))
