"""What is asked of each row, and how the answers become columns."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from intarsia.errors import ImageError, IntarsiaError, InvalidRequest
from intarsia.jobs.builder import UPLOAD_SCHEME, JobBuilder, Submission, validate_sampling
from intarsia.jobs.results import Result
from intarsia.jobs.videos import is_video
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_BATCH, ImageSource
from intarsia.v1.jobs_pb2 import Message, Part, RepetitionDetection, Sampling
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.printed import Conventions
from intarsia_pipelines.catalogues.schema import Schema
from intarsia_pipelines.catalogues.values import Converter
from intarsia_pipelines.runs.files import read_picture, stamp_of
from intarsia_pipelines.runs.journal import Answer, Entry
from intarsia_pipelines.runs.loops import LOOP
from intarsia_pipelines.runs.rows import Row, Source, cell_text, plain_name

log = logging.getLogger(__name__)

DEFAULT_PROMPT = "Describe this image in one sentence."
DEFAULT_SCHEMA_PROMPT = "Extract the fields from this image as JSON."
FIELD_LABEL = "field "  # opens an error that names its own question

_NUMBER = re.compile("^(image|video) 1: ")
_PLACEHOLDER = re.compile(r"\{\{([^{}\"]+)\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Prepared:
    submissions: list[Submission]  # one for each question
    blank: Answer  # says which file was sent


class Questions(Protocol):
    count: int
    columns: list[str]
    notes_column: str | None  # says why a value is empty or cut

    def prepare(self, row: Row) -> Prepared:
        """Reads files, so it blocks. Raises InvalidRequest for a bad row."""

    def answer(self, row: Row, result: Result, blank: Answer) -> Answer: ...

    def failure(self, row: Row, error: IntarsiaError) -> Answer: ...

    def prompts(self, row: Row) -> list[str]: ...

    def label(self, row: Row) -> str: ...

    def image(self, row: Row) -> str | Path | None: ...

    def cells(self, entry: Entry) -> dict[str, Any]:
        """The output's row."""


def error_of(entry: Entry) -> str:
    errors = {number + 1: answer.error for number, answer in entry.answers.items() if answer.error}
    if len(errors) == len(entry.answers) and len(set(errors.values())) == 1:
        return errors[1]
    return "; ".join(
        error if error.startswith(FIELD_LABEL) else f"prompt {number}: {error}"
        for number, error in errors.items()
    )


def as_read(blank: Answer, result: Result) -> Answer:
    """Only the encoder knows which file a URL gave."""
    return replace(blank, file_hash=blank.file_hash or next(iter(result.content_hashes), ""))


class TableQuestions:
    """The same prompts for every row, filled in from its cells."""

    def __init__(
        self, source: Source, options: Options, settings: Settings, caption_prompt: str = DEFAULT_PROMPT
    ) -> None:
        self._source, self._options, self._settings = source, options, settings
        self._caption_prompt = caption_prompt
        self._conventions = Conventions(options.date_order, options.decimal_mark)
        self._schema = Schema.parse(options.schema) if options.schema else None
        is_begun_by_0_2 = caption_prompt != DEFAULT_PROMPT  # such a run ends with the prompts that it had
        self._sampling = Sampling(
            max_tokens=options.max_tokens,
            temperature=options.temperature,
            seed=options.seed,
            json_schema=json.dumps(self._schema.asked, ensure_ascii=False) if self._schema else "",
            shows_schema=bool(self._schema) and not (options.per_field or is_begun_by_0_2),
            repetition_detection=None if self._schema else RepetitionDetection(**LOOP),
        )
        validate_sampling(self._sampling)
        self._templates = options.prompts or (self._default_prompt(),)
        self.count = len(self._templates)
        self._ignored_fields: set[str] = set()
        self._id_column = self._named_column(options.id_column, "id")
        self._placeholders = self._find_placeholders()
        self._prompt_column = self._choose_prompt_column()

        self.columns = list(source.columns)
        self._page_column = self._add_column("page") if options.per_page else None
        self._add_answer_columns()
        self._finish_column = None if self._schema else self._add_column("finish_reason")
        self.notes_column = self._add_column("notes") if self._may_leave_notes() else None
        self._error_column = self._add_column("error")

    def prepare(self, row: Row) -> Prepared:
        builder, source, blank = self._open_image(row)
        jobs = [
            builder.chat([question_about(source, prompt)], self._sampling_for(prompt), PRIORITY_BATCH)
            for prompt in self.prompts(row)
        ]
        return Prepared(jobs, blank)

    def answer(self, row: Row, result: Result, blank: Answer) -> Answer:
        if result.error:
            return self.failure(row, result.error)
        self._report_ignored(row, result)
        reason = result.choices[0].finish_reason or ""
        answer = replace(as_read(blank, result), text=result.text.strip(), finish_reason=reason)
        return checked_json(answer, result) if self._schema else answer

    def failure(self, row: Row, error: IntarsiaError) -> Answer:
        is_numbered = isinstance(error, ImageError)
        return Answer(error=_NUMBER.sub("", error.message) if is_numbered else error.message)

    def prompts(self, row: Row) -> list[str]:
        if self._prompt_column and (own := cell_text(row.cells.get(self._prompt_column)).strip()):
            return [own]

        def fill(match: re.Match[str]) -> str:
            if match[1]:
                return f"{{{match[1]}}}"
            if match[2] not in self._placeholders:
                return match[0]
            column = self._placeholders[match[2]]
            return cell_text(row.page or None if column is None else row.cells.get(column))

        return [_PLACEHOLDER.sub(fill, template) for template in self._templates]

    def label(self, row: Row) -> str:
        name = cell_text(row.cells.get(self._id_column)) if self._id_column else ""
        return (name or row.image)[:200] + (f", page {row.page}" if row.page else "")

    def image(self, row: Row) -> str | Path | None:
        return self._source.locate(row.image) if row.image else None

    def cells(self, entry: Entry) -> dict[str, Any]:
        cells = dict.fromkeys(self.columns) | entry.row.cells
        if self._page_column:
            cells[self._page_column] = entry.row.page or None
        good = {number: answer for number, answer in entry.answers.items() if not answer.error}
        notes: list[str] = []
        cells |= self._answer_cells(good, notes)
        if self.notes_column:
            cells[self.notes_column] = "; ".join(notes) or None
        if self._finish_column and good:
            reasons = {answer.finish_reason for answer in good.values()}
            cells[self._finish_column] = min(reasons & {"length", "repetition"}, default="stop")
        cells[self._error_column] = error_of(entry) or None
        return cells

    def _sampling_for(self, prompt: str) -> Sampling:
        """A small model may go on from its one sentence to a report, so a caption is one paragraph."""
        if prompt != DEFAULT_PROMPT or self._options.prompts or self._schema:
            return self._sampling
        sampling = Sampling(stop=[".\n"], include_stop_str_in_output=True)
        sampling.MergeFrom(self._sampling)
        return sampling

    def _open_image(self, row: Row, detail: str = "auto") -> tuple[JobBuilder, ImageSource, Answer]:
        options, place, stamp = self._options, self._source.locate(row.image), ""
        if isinstance(place, Path):
            stamp = stamp_of(place)
        elif place != _encodable(place):
            raise ImageError("the URL is not valid Unicode")
        builder = JobBuilder(self._settings, self._settings.model)
        as_video = is_video(place, bool(options.fps or options.num_frames))
        image = read_picture(place, self._settings, as_video) if isinstance(place, Path) else place
        pages = str(row.page) if row.page else options.pages
        fps, num_frames = (options.fps, options.num_frames) if as_video else (0, 0)
        source = builder.image(
            image,
            options.detail or detail,
            options.max_pixels,
            pages,
            options.dpi,
            0,
            fps,
            num_frames,
            as_video,
        )
        blank = Answer(file_stamp=stamp, file_hash=source.url.removeprefix(UPLOAD_SCHEME) if stamp else "")
        return builder, source, blank

    def _report_ignored(self, row: Row, result: Result) -> None:
        for name in set(result.ignored_fields) - self._ignored_fields:
            self._ignored_fields.add(name)
            log.warning("%s is ignored where it cannot apply, as for %s", name, self.label(row))

    def _default_prompt(self) -> str:
        return DEFAULT_SCHEMA_PROMPT if self._schema else self._caption_prompt

    def _may_leave_notes(self) -> bool:
        return bool(self._schema and self._schema.asked != self._schema.root)

    def _add_answer_columns(self) -> None:
        # For each question, the column of each field; None stands for the whole answer.
        fields: list[str | None] = [*self._schema.fields] if self._schema else []
        fields += [] if self._schema and self._schema.is_closed else [None]
        endings = [f"_{number + 1}" for number in range(self.count)] if self.count > 1 else [""]
        self._answer_columns = [
            {field: self._add_column((field or "answer") + ending) for field in fields} for ending in endings
        ]

    def _answer_cells(self, answers: dict[int, Answer], notes: list[str]) -> dict[str, Any]:
        cells = {}
        for number, answer in answers.items():
            own_notes: list[str] = []
            value = self._converted(json.loads(answer.text), own_notes) if self._schema else answer.text
            notes += (f"prompt {number + 1}: {note}" if self.count > 1 else note for note in own_notes)
            fields: Mapping[str, Any] = value if isinstance(value, dict) else {}
            for field, column in self._answer_columns[number].items():
                cells[column] = value if field is None else fields.get(field)
        return cells

    def _converted(self, value: Any, notes: list[str], conventions: Conventions | None = None) -> Any:
        assert self._schema
        root = self._schema.root
        return Converter(root, conventions or self._conventions, notes).convert(value, [root], "")

    def _named_column(self, given: str | None, default: str) -> str | None:
        column = self._source.column(given or default)
        if given and column is None:
            raise InvalidRequest(f"the input has no column {given!r} (--{default}-column); {self._choices()}")
        return column

    def _find_placeholders(self) -> dict[str, str | None]:
        """The column of each; None for the page. Other braces, as in an example of JSON, are text."""
        found: dict[str, str | None] = {}
        for template in self._templates:
            for name in filter(None, (match[2] for match in _PLACEHOLDER.finditer(template))):
                if (column := self._source.column(name)) or (name == "page" and self._options.per_page):
                    found[name] = column
                elif re.fullmatch(r"\w[\w -]*", name):
                    raise InvalidRequest(
                        f"--prompt uses {{{name}}}, which is no column; {self._choices()}. "
                        f"Write {{{{{name}}}}} for the braces themselves"
                    )
        return found

    def _choose_prompt_column(self) -> str | None:
        column = self._named_column(self._options.prompt_column, "prompt")
        if column is None or column in self._placeholders.values():
            return None
        if self.count > 1:
            log.warning(
                "the column %r is not asked, since there are several --prompt; use {%s}", column, column
            )
            return None
        if self._options.prompts:
            log.warning("--prompt is asked only where the column %r is empty", column)
        return column

    def _add_column(self, name: str) -> str:
        taken = set(map(plain_name, self.columns))
        while plain_name(name) in taken:
            name = f"result_{name}"
        self.columns.append(name)
        return name

    def _choices(self) -> str:
        return f"the input has {', '.join(map(repr, list(self._source.columns)[:20]))}"


def question_about(image: ImageSource, text: str) -> Message:
    """The image comes first, so that questions share its part of the KV cache."""
    return Message(role="user", parts=[Part(image=image), Part(text=_encodable(text))])


def checked_json(answer: Answer, result: Result) -> Answer:
    if answer.finish_reason == "length":
        count = result.usage.completion_tokens
        return replace(answer, error=f"the answer was cut after {count} tokens (--max-tokens)")
    try:
        json.dumps(json.loads(answer.text), allow_nan=False)
    except (ValueError, RecursionError) as error:  # a number past a float's range
        return replace(answer, error=f"the answer is not usable JSON: {error}")
    return answer


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
