"""A conversion for a caller that blocks, on the fleet that it names or on a stack of its own."""

from collections.abc import Generator
from functools import partial

from intarsia.settings import Settings
from intarsia_pipelines.documents.conversion import Conversion
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options
from intarsia_pipelines.results import Converted, OnProgress
from intarsia_pipelines.runs.blocking import results_of, wait_for
from intarsia_pipelines.runs.fleets import names_fleet
from intarsia_pipelines.runs.journal import open_journal
from intarsia_pipelines.runs.own_stack import fleet_or_stack
from intarsia_pipelines.runs.weights import fingerprint_of, fleet_offers

JOURNAL_NAME = ".convert.journal"


def convert_documents(
    options: Options, settings: Settings, on_progress: OnProgress | None
) -> Generator[Converted]:
    model = settings.model if "model" in settings.model_fields_set else ""
    model = wait_for(_fleet_model(settings, model)) if names_fleet(settings) else model or DEFAULT_MODEL
    settings = settings.model_copy(update={"model": model})
    options.out.mkdir(parents=True, exist_ok=True)
    with open_journal(options.out / JOURNAL_NAME) as journal:
        conversion = Conversion(journal, options, settings, partial(fingerprint_of, settings))
        work = partial(conversion.run, fleet_or_stack(settings))
        yield from results_of(work, conversion.progress, on_progress)


async def _fleet_model(settings: Settings, named: str) -> str:
    """The one that was named, or else the default, or else the fleet's own."""
    offers = await fleet_offers(settings)
    return offers.named(named or DEFAULT_MODEL) or named or offers.fallback or DEFAULT_MODEL
