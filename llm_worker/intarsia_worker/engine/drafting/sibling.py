"""Brings in a known sibling while the worker serves. Neither the start nor a first token waits for it."""

import asyncio
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from intarsia.errors import ConfigError, describe
from intarsia.settings import Settings, load_settings
from intarsia_runtime.checkpoints.hub import cached_model, is_hub_id
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.engine.drafting.base import Drafter
from intarsia_worker.engine.drafting.choice import drafter_settings, open_other_model
from intarsia_worker.engine.sequence import Sequence
from intarsia_worker.runners.base import Runner

log = logging.getLogger(__name__)

# A command that starts a stack of its own has sent its request by then.
IDLE_SECONDS = 2.0
_LOOK_SECONDS = 0.05


async def bring_in(
    model: str,
    family: DecoderFamily,
    runner: Runner,
    settings: Settings,
    sequences: list[Sequence],
    use: Callable[[Drafter], None],
) -> None:
    """`sequences` is the scheduler's own list. Whatever fails, the worker goes on without the sibling."""
    own = drafter_settings(settings, model)

    def is_cached() -> bool:
        with suppress(ConfigError, OSError):
            return cached_model(own) is not None
        return False

    def load() -> None:
        if not is_cached():
            log.info("%s could draft for this model; `intarsia models pull %s` gets it", model, model)
            return
        try:
            use(open_other_model(load_family(own), family, runner, own))
        except Exception as error:
            log.warning("%s cannot draft: %s", model, describe(error))

    # One who serves from local files may not expect a download.
    if is_hub_id(settings.model) and not await asyncio.to_thread(is_cached):
        log.info("downloading %s to draft with; --draft-model none turns this off", model)
        if failure := await _download(model):
            log.info("going on without %s: %s", model, failure)
            return
    await _wait_for_a_lull(sequences)
    threading.Thread(target=load, name="sibling", daemon=True).start()  # so that no exit waits for it


async def _wait_for_a_lull(sequences: list[Sequence]) -> None:
    """Until no first token is awaited."""
    seconds = 0.0
    while not (all(each.has_sampled for each in sequences) if sequences else seconds >= IDLE_SECONDS):
        await asyncio.sleep(_LOOK_SECONDS)
        seconds += _LOOK_SECONDS


async def _download(model: str) -> str:
    """Returns why it failed, if it did. It takes a process, since the hub's threads cannot be stopped."""
    pipes = asyncio.subprocess
    try:
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, model, stdout=pipes.PIPE, stderr=pipes.DEVNULL
        )
    except OSError as error:
        return describe(error)
    try:
        output, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    return (output.decode(errors="replace").strip() or "its download crashed") if process.returncode else ""


if __name__ == "__main__":
    os.nice(10)
    try:
        load_family(drafter_settings(load_settings(), sys.argv[1]))
    except ConfigError as error:
        print(error.message)
        sys.exit(1)
