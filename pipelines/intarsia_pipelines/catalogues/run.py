"""A catalogue from start to end: read, reconcile, answer, write."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_pipelines.catalogues.defaults import with_defaults
from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.inputs import open_source
from intarsia_pipelines.catalogues.item_sheets import item_sheets, path_beside
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.outputs import MAX_XLSX_ROWS, WRITERS, open_text, write_csv, write_xlsx
from intarsia_pipelines.catalogues.questions import Questions, TableQuestions, error_of
from intarsia_pipelines.catalogues.resume import caption_prompt, note_finished, note_weights, reconcile
from intarsia_pipelines.catalogues.row_feeder import RowFeeder
from intarsia_pipelines.results import OnProgress, Progress, Record
from intarsia_pipelines.runs.arguments import hosts_of
from intarsia_pipelines.runs.blocking import Emit, results_of, wait_for
from intarsia_pipelines.runs.feeder import Feeder, count_row
from intarsia_pipelines.runs.feeding import LazyFleet, feed
from intarsia_pipelines.runs.fleet_watch import require_fleet, served_model
from intarsia_pipelines.runs.fleets import Queue, open_fleet
from intarsia_pipelines.runs.journal import Entry, Journal, journal_path, open_journal
from intarsia_pipelines.runs.own_stack import fleet_or_stack
from intarsia_pipelines.runs.replacing import claim, replacing
from intarsia_pipelines.runs.rows import Source

ROWS_PER_WORKER = 128
CHOICES_PER_WORKER = 256
DOCUMENTS_PER_WORKER = 4
_IMAGE_OPTIONS = ("detail", "max_pixels", "pages", "dpi", "per_page")
_QUESTION_OPTIONS = ("prompts", "schema", "per_field", "max_tokens", "temperature", "seed")


def make_catalogue(options: Options, settings: Settings, on_progress: OnProgress | None) -> Generator[Record]:
    _check_paths(options)
    # Only hosts that the user typed: a table may have come from anyone.
    settings = settings.model_copy(update={"allow_host": (*settings.allow_host, *hosts_of(options.inputs))})
    with open_journal(journal_path(options.out)) as journal:
        given, (options, suited) = options, with_defaults(options, journal)
        settings = _with_model(settings, suited)
        source = open_source(options, settings)
        if source.is_openai:
            _refuse_questions(given)
        digest = journal.stage(source.rows)
        if not journal.num_rows:
            raise InvalidRequest(f"{options.inputs[0]} has no images or rows")
        if options.out.suffix.lower() == ".xlsx" and journal.num_rows > MAX_XLSX_ROWS:
            raise InvalidRequest(f"a sheet holds {MAX_XLSX_ROWS:,} rows; write .csv or .jsonl")
        questions = _questions(source, options, settings, caption_prompt(journal, options))
        beside = (path_beside(options.out, sheet) for sheet in item_sheets(questions, journal.entries))
        for path in filter(None, (options.out, options.html, *(beside if _is_csv(options) else ()))):
            claim(path, journal, options.overwrite)
        reconcile(journal, source, digest, options, settings)
        catalogue = Catalogue(journal, questions, options, settings, source.is_openai)
        work = partial(catalogue.run, fleet_or_stack(settings))
        with closing(results_of(work, catalogue.progress, on_progress)) as entries:
            for entry in entries:
                label, cells = questions.label(entry.row), questions.cells(entry)
                yield Record(entry.position, label, cells, error_of(entry), questions.notes_column)
        catalogue.write()
        note_finished(journal)


class Catalogue:
    def __init__(
        self, journal: Journal, questions: Questions, options: Options, settings: Settings, is_openai: bool
    ) -> None:
        self._journal, self._questions, self._options, self._settings = journal, questions, options, settings
        self._is_openai = is_openai
        self.progress = Progress(journal.num_rows)
        for entry in self._finished():
            count_row(self.progress, entry)
        self.progress.resumed = self.progress.done

    async def run(self, fleet: LazyFleet, emit: Emit[Entry]) -> None:
        for entry in self._finished():
            await emit(entry)
        if self.progress.done < self.progress.total:
            has_images = any(
                not self._is_openai or '"image_url"' in entry.row.request or '"file"' in entry.row.request
                for entry in self._unfinished()
            )
            await feed(fleet, self._settings, self._feeder, self._unfinished(), emit, has_images)

    def write(self) -> None:
        options, entries = self._options, self._journal.entries
        suffix, sheets = options.out.suffix.lower(), item_sheets(self._questions, entries)
        columns, records = self._questions.columns, map(self._questions.cells, entries())
        for sheet in sheets if _is_csv(options) else ():
            with replacing(path_beside(options.out, sheet), self._journal) as path:
                write_csv(path, sheet.columns, sheet.records)
        with replacing(options.out, self._journal) as path:
            if self._is_openai and suffix == ".jsonl":
                with open_text(path) as file:
                    file.writelines(entry.answers[0].openai_line for entry in entries())
            elif suffix == ".xlsx":
                write_xlsx(path, columns, records, sheets)
            else:
                WRITERS[suffix](path, columns, records)
        if options.html:
            from intarsia_pipelines.catalogues.gallery import Gallery

            with replacing(options.html, self._journal) as path:
                gallery = Gallery(self._questions, options, self._settings)
                wait_for(gallery.write(path, entries(), self.progress))

    def _feeder(self, queue: Queue, offer: Offer, num_workers: int) -> tuple[Feeder, int]:
        # Only now is the fingerprint known of a model that had to be downloaded.
        note_weights(self._journal, offer.facts.fingerprint, self._options, self._settings)
        if isinstance(questions := self._questions, FieldQuestions):
            from intarsia_pipelines.catalogues.copying.copier import (
                Copier,
            )  # here, since it is slow to import
            from intarsia_pipelines.catalogues.field_feeder import FieldFeeder

            options, settings = self._options, self._settings
            num_rows = max(2, min(ROWS_PER_WORKER, CHOICES_PER_WORKER // questions.choices_per_row))
            copier = Copier(questions.fields, options, settings, offer.facts.max_model_len)
            at_once = options.window or DOCUMENTS_PER_WORKER * num_workers
            feeder = FieldFeeder(queue, self._journal, self.progress, questions, copier, settings, at_once)
            return feeder, options.window or num_rows * num_workers
        window = self._options.window or ROWS_PER_WORKER * num_workers
        return RowFeeder(queue, self._journal, self._questions, self.progress), window

    def _finished(self) -> Iterator[Entry]:
        entries = self._journal.entries() if self._journal.has_answers else ()
        return (entry for entry in entries if len(entry.answers) == self._questions.count)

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


def _is_csv(options: Options) -> bool:
    return options.out.suffix.lower() == ".csv"


def _with_model(settings: Settings, suited: str) -> Settings:
    """The model that the user named, or else the one that suits the job, if it can be had."""
    is_named = "model" in settings.model_fields_set
    if settings.server or (settings.redis_url and not is_named):
        suited = wait_for(_fleet_model(settings, "" if is_named else suited))
    elif is_named or not suited or settings.revision or settings.subfolder:
        return settings
    return settings.model_copy(update={"model": suited})


async def _fleet_model(settings: Settings, suited: str) -> str:
    async with open_fleet(settings) as fleet:
        model = (suited and (await fleet.offers()).named(suited)) or await served_model(fleet, settings)
        await require_fleet(fleet, model, needs_encoder=False)
        return model


def _questions(source: Source, options: Options, settings: Settings, caption: str) -> Questions:
    if not source.is_openai:
        if options.per_field:
            return FieldQuestions(source, options, settings)
        return TableQuestions(source, options, settings, caption)
    from intarsia_pipelines.catalogues.openai_lines import OpenAIQuestions

    return OpenAIQuestions(settings)


def _refuse_questions(options: Options) -> None:
    for name in (*_QUESTION_OPTIONS, *_IMAGE_OPTIONS):
        if getattr(options, name) not in (getattr(Options, name), "auto"):
            flag = "prompt" if name == "prompts" else name.replace("_", "-")
            raise InvalidRequest(
                f"--{flag} does not apply to an OpenAI batch file, whose lines say what to ask"
            )
