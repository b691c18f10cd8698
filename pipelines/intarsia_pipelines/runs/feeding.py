"""Runs a feeder on a fleet."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager

from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.feeder import Feeder
from intarsia_pipelines.runs.fleet_watch import require_fleet, while_served
from intarsia_pipelines.runs.fleets import Fleet, Queue
from intarsia_pipelines.runs.journal import Entry

# Given the queue, the model and its number of workers: a feeder, and how many rows it keeps in flight.
MakeFeeder = Callable[[Queue, Offer, int], tuple[Feeder, int]]
# Entered only if there is something to ask, since that may start a stack.
LazyFleet = AbstractAsyncContextManager[Fleet]


async def feed(
    lazy_fleet: LazyFleet,
    settings: Settings,
    make_feeder: MakeFeeder,
    entries: Iterable[Entry],
    emit: Emit[Entry],
    needs_encoder: bool,
) -> None:
    model, needs_encoder = settings.model, needs_encoder and not settings.vision_target
    async with lazy_fleet as fleet:
        offer = await require_fleet(fleet, model, needs_encoder)
        feeder, window = make_feeder(fleet.queue, offer, max(1, offer.num_workers))
        feeder.progress.started = time.monotonic()
        try:
            await while_served(feeder.run(entries, window, emit), fleet, model, needs_encoder)
        finally:
            await feeder.withdraw()
