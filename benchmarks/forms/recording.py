"""A model whose answers are kept in a file, so that trying a rule costs only the questions that are new."""

import asyncio
import json
import shelve
from contextlib import AsyncExitStack, asynccontextmanager

from intarsia.jobs.results import Result
from intarsia_pipelines.catalogues.copying.asking import Asker
from intarsia_pipelines.runs.own_stack import fleet_or_stack


class RecordedAsker(Asker):
    def __init__(self, settings, run, kept):
        super().__init__(settings, run)
        self._kept = kept

    async def write(self, turns):
        if (key := json.dumps(turns)) not in self._kept:
            self._kept[key] = await super().write(turns)
        return self._kept[key]

    async def score(self, turns, options):
        keys = {option: json.dumps([turns, option]) for option in options}
        new = [option for option, key in keys.items() if key not in self._kept]
        for option, score in (await super().score(turns, new)).items():
            self._kept[keys[option]] = score
        return {option: self._kept[key] for option, key in keys.items()}


@asynccontextmanager
async def recorded_asker(settings, path):
    """It starts a stack at the first question that the file lacks."""
    fleets, starting = [], asyncio.Lock()

    async def run(jobs):
        async with starting:
            fleets[:] = fleets or [await held.enter_async_context(fleet_or_stack(settings))]
        queue = fleets[0].queue
        job_ids = await queue.submit_group(jobs, [None] * len(jobs))
        return [
            Result.from_events(each, [event async for _, event in queue.follow(each)]) for each in job_ids
        ]

    with shelve.open(path) as kept:
        async with AsyncExitStack() as held:
            yield RecordedAsker(settings, run, kept)
