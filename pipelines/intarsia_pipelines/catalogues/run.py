"""A batch from start to end: read, reconcile, answer, write."""

import asyncio
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_cli.question import hosts_of
from intarsia_cli.signals import run_until_signal
from intarsia_pipelines.catalogues.field_feeder import FieldFeeder
from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.inputs import open_source
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.outputs import MAX_XLSX_ROWS, WRITERS, open_text
from intarsia_pipelines.catalogues.questions import Questions, TableQuestions, error_of
from intarsia_pipelines.runs.feeder import Feeder, RowFeeder
from intarsia_pipelines.runs.feeding import feed, run_resumably
from intarsia_pipelines.runs.fleet_watch import require_fleet, served_model
from intarsia_pipelines.runs.fleets import Queue, open_fleet
from intarsia_pipelines.runs.journal import Entry, Journal, journal_path, open_journal
from intarsia_pipelines.runs.progress import Tally, say
from intarsia_pipelines.runs.replacing import claim, replacing
from intarsia_pipelines.runs.resume import note_finished, note_weights, reconcile
from intarsia_pipelines.runs.rows import Source

ROWS_FAILED_STATUS = 3
ROWS_PER_WORKER = 128
FIELD_JOBS_PER_WORKER = 256
FAILURES_SHOWN = 5
_IMAGE_OPTIONS = ("detail", "max_pixels", "pages", "dpi", "per_page")
_QUESTION_OPTIONS = ("prompts", "schema", "per_field", "max_tokens", "temperature", "seed")


def run_batch(options: Options, settings: Settings) -> int:
    """The exit status."""
    _check_paths(options)
    # Only hosts that the user typed: a table may have come from anyone.
    settings = settings.model_copy(update={"allow_host": (*settings.allow_host, *hosts_of(options.inputs))})
    if settings.server or (settings.redis_url and "model" not in settings.model_fields_set):
        settings = settings.model_copy(update={"model": asyncio.run(_fleet_model(settings))})
    source = open_source(options, settings)
    with open_journal(journal_path(options.out)) as journal:
        digest = journal.stage(source.rows)
        if not journal.num_rows:
            raise InvalidRequest(f"{options.inputs[0]} has no images or rows")
        if options.out.suffix.lower() == ".xlsx" and journal.num_rows > MAX_XLSX_ROWS:
            raise InvalidRequest(f"a sheet holds {MAX_XLSX_ROWS:,} rows; write .csv or .jsonl")
        questions = _questions(source, options, settings)
        for path in filter(None, (options.out, options.html)):
            claim(path, journal, options.overwrite)
        reconcile(journal, source, digest, options, settings)
        batch = Batch(journal, questions, options, settings, source.is_openai)
        batch.answer()
        batch.write()
        note_finished(journal)
        batch.summarise()
    return ROWS_FAILED_STATUS if batch.tally.failed else 0


class Batch:
    def __init__(
        self, journal: Journal, questions: Questions, options: Options, settings: Settings, is_openai: bool
    ) -> None:
        self._journal, self._questions, self._options, self._settings = journal, questions, options, settings
        self._is_openai = is_openai
        self._num_noted = 0
        self.tally = Tally(journal.num_rows)

    def answer(self) -> None:
        tally = self.tally
        for entry in self._journal.entries() if self._journal.has_answers else ():
            if len(entry.answers) == self._questions.count:
                tally.add_row(entry.answers.values())
        run_resumably(self._feed(), tally)

    def write(self) -> None:
        options, entries = self._options, self._journal.entries
        suffix = options.out.suffix.lower()
        with replacing(options.out, self._journal) as partial:
            if self._is_openai and suffix == ".jsonl":
                with open_text(partial) as file:
                    file.writelines(entry.answers[0].openai_line for entry in entries())
            else:
                WRITERS[suffix](partial, self._questions.columns, map(self._cells, entries()))
        if options.html:
            from intarsia_pipelines.catalogues.gallery import Gallery

            with replacing(options.html, self._journal) as partial:
                gallery = Gallery(self._questions, options, self._settings)
                run_until_signal(gallery.write(partial, entries(), self.tally))

    def summarise(self) -> None:
        tally, options = self.tally, self._options
        for entry in islice(filter(error_of, self._journal.entries()), min(tally.failed, FAILURES_SHOWN)):
            label = self._questions.label(entry.row)
            say(f"Row {entry.position}{f' ({label})' if label else ''}: {error_of(entry)}")
        written = " and ".join(map(str, filter(None, (options.out, options.html))))
        say(f"Wrote {written}: {tally.total - tally.failed:,} rows answered, {tally.failed:,} failed")
        if tally.cut:
            say(f"Rows with an answer cut at the token limit (finish_reason is length): {tally.cut:,}")
        if self._num_noted:
            column = self._questions.notes_column
            say(f"Rows with a value that was left empty or cut (see {column}): {self._num_noted:,}")
        if tally.failed:
            say("The output has each error; --retry-failed asks those rows again")

    def _cells(self, entry: Entry) -> dict[str, Any]:
        cells, column = self._questions.cells(entry), self._questions.notes_column
        self._num_noted += bool(column and cells[column])
        return cells

    async def _feed(self) -> None:
        if self.tally.done < self.tally.total:
            has_images = any(
                not self._is_openai or '"image_url"' in entry.row.request or '"file"' in entry.row.request
                for entry in self._unfinished()
            )
            await feed(self._settings, self._feeder, self._unfinished(), self.tally, has_images)

    def _feeder(self, queue: Queue, offer: Offer, num_workers: int) -> tuple[Feeder, int]:
        # Only now is the fingerprint known of a model that had to be downloaded.
        note_weights(self._journal, offer.facts.fingerprint, self._options, self._settings)
        if isinstance(questions := self._questions, FieldQuestions):
            num_rows = max(2, min(ROWS_PER_WORKER, FIELD_JOBS_PER_WORKER // questions.jobs_per_row))
            window = self._options.window or num_rows * num_workers
            return FieldFeeder(queue, self._journal, questions, self.tally), window
        window = self._options.window or ROWS_PER_WORKER * num_workers
        return RowFeeder(queue, self._journal, self._questions, self.tally), window

    def _unfinished(self) -> Iterator[Entry]:
        return (entry for entry in self._journal.entries() if len(entry.answers) < self._questions.count)


def _check_paths(options: Options) -> None:
    if options.out.suffix.lower() not in WRITERS:
        raise ConfigError(f"--out must end in one of {', '.join(WRITERS)}")
    if options.html and options.html.suffix.lower() not in (".html", ".htm"):
        raise ConfigError("--html must end in .html")
    for path in filter(None, (options.out, options.html)):
        if path.exists() and any(path.resolve() == Path(name).resolve() for name in options.inputs):
            raise ConfigError(f"{path} is the input; give another --out")
        path.parent.mkdir(parents=True, exist_ok=True)


async def _fleet_model(settings: Settings) -> str:
    async with open_fleet(settings) as fleet:
        model = await served_model(fleet, settings)
        await require_fleet(fleet, model, needs_encoder=False)
        return model


def _questions(source: Source, options: Options, settings: Settings) -> Questions:
    if not source.is_openai:
        return (FieldQuestions if options.per_field else TableQuestions)(source, options, settings)
    for name in (*_QUESTION_OPTIONS, *_IMAGE_OPTIONS):
        if getattr(options, name) != getattr(Options, name):
            flag = "prompt" if name == "prompts" else name.replace("_", "-")
            raise InvalidRequest(
                f"--{flag} does not apply to an OpenAI batch file, whose lines say what to ask"
            )
    from intarsia_pipelines.catalogues.openai_lines import OpenAIQuestions

    return OpenAIQuestions(settings)
