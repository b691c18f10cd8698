"""A conversion for a caller that blocks, on the fleet that it names or on a stack of its own."""

import logging
from collections.abc import Generator
from contextlib import closing
from functools import partial

from intarsia.background import BackgroundLoop
from intarsia.settings import Settings
from intarsia_pipelines.documents.conversion import JOURNAL_NAME, Conversion, page_model
from intarsia_pipelines.documents.office.reader import DocumentReader
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options
from intarsia_pipelines.results import Converted, OnProgress
from intarsia_pipelines.runs.blocking import results_of, wait_for
from intarsia_pipelines.runs.fleets import names_fleet
from intarsia_pipelines.runs.journal import open_journal
from intarsia_pipelines.runs.own_stack import fleet_or_stack
from intarsia_pipelines.runs.weights import fingerprint_of, fleet_offers

log = logging.getLogger(__name__)


def convert_documents(
    options: Options, settings: Settings, on_progress: OnProgress | None
) -> Generator[Converted]:
    named = settings.model if "model" in settings.model_fields_set else ""
    model = named or DEFAULT_MODEL
    if names_fleet(settings):
        model = page_model(wait_for(fleet_offers(settings)), named)
        if not model and not options.reads_by_model:
            log.warning("the server has no model for pages, such as %s; hard parts are marked", DEFAULT_MODEL)
    settings = settings.model_copy(update={"model": model or DEFAULT_MODEL})
    options.out.mkdir(parents=True, exist_ok=True)
    with open_journal(options.out / JOURNAL_NAME) as journal, closing(DocumentReader(settings)) as reader:
        with closing(BackgroundLoop()) as loop:
            fingerprint = partial(fingerprint_of, settings)
            conversion = Conversion(
                journal, options, settings, fingerprint, lambda p: loop.call(reader.count(p))
            )
        work = partial(conversion.run, fleet_or_stack(settings) if model else None, reader)
        yield from results_of(work, conversion.progress, on_progress)
