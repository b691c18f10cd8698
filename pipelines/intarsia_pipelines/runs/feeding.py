"""Runs a feeder on a fleet, or on a stack of its own, with progress and a clean stop."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from intarsia.errors import Unavailable
from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_cli.signals import run_until_signal
from intarsia_pipelines.runs.feeder import Feeder
from intarsia_pipelines.runs.fleet_watch import require_fleet, while_served
from intarsia_pipelines.runs.fleets import Queue, names_fleet, open_fleet
from intarsia_pipelines.runs.journal import Entry
from intarsia_pipelines.runs.progress import Tally, say, show_progress
from intarsia_stack.supervisor import local_stack

# Given the queue, the model and its number of workers: a feeder, and how many rows it keeps in flight.
MakeFeeder = Callable[[Queue, Offer, int], tuple[Feeder, int]]


def run_resumably(work: Coroutine[Any, Any, None], tally: Tally) -> None:
    """`tally` holds what earlier runs finished."""
    tally.resumed = tally.done
    if tally.resumed:
        say(f"Resuming: {tally.resumed:,} of {tally.total:,} {tally.unit} were finished before")
    try:
        run_until_signal(work)
    except SystemExit:
        say(f"Stopped at {tally.done:,} of {tally.total:,} {tally.unit}; the same command resumes")
        raise
    except Unavailable as error:
        raise Unavailable(error.message + (". The same command resumes" if tally.done else "")) from None


async def feed(
    settings: Settings, make_feeder: MakeFeeder, entries: Iterable[Entry], tally: Tally, needs_encoder: bool
) -> None:
    if names_fleet(settings):
        return await _feed_fleet(settings, make_feeder, entries, tally, needs_encoder)
    # The journal is what lasts: this queue goes with the run, so its results need not linger.
    own = {"workers": max(1, settings.workers), "result_ttl_seconds": 60}
    async with local_stack(settings.model_copy(update=own)) as stack:
        return await _feed_fleet(stack.settings, make_feeder, entries, tally, needs_encoder)


async def _feed_fleet(
    settings: Settings, make_feeder: MakeFeeder, entries: Iterable[Entry], tally: Tally, needs_encoder: bool
) -> None:
    model, needs_encoder = settings.model, needs_encoder and not settings.vision_target
    async with open_fleet(settings) as fleet:
        offer = await require_fleet(fleet, model, needs_encoder)
        feeder, window = make_feeder(fleet.queue, offer, max(1, offer.num_workers))
        progress = asyncio.create_task(show_progress(tally))
        try:
            await while_served(feeder.run(entries, window), fleet, model, needs_encoder)
        finally:
            progress.cancel()
            await feeder.withdraw()
            await asyncio.wait([progress])
