"""Apart from `fleets`, since the gateway may not load what a supervisor does."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from intarsia.settings import Settings
from intarsia_pipelines.runs.fleets import Fleet, names_fleet, open_fleet
from intarsia_stack.supervisor import local_stack


@asynccontextmanager
async def fleet_or_stack(settings: Settings) -> AsyncIterator[Fleet]:
    """The fleet that `settings` name, or else a stack that lasts as long as the block."""
    async with AsyncExitStack() as held:
        if not names_fleet(settings):
            # The journal is what lasts: this queue goes with the run, so its results need not linger.
            own = {"workers": max(1, settings.workers), "result_ttl_seconds": 60}
            settings = (await held.enter_async_context(local_stack(settings.model_copy(update=own)))).settings
        yield await held.enter_async_context(open_fleet(settings))
