"""Each request's prefix: loaded before its sequences start, and saved once its first token has come."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from intarsia.prefixes.shelf import LEAST_TOKENS, Shelf
from intarsia.telemetry.metrics import Metrics
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prefixes.chores import Chores
from intarsia_worker.engine.prefixes.copying import Cache, Intake
from intarsia_worker.engine.prefixes.entries import Entries
from intarsia_worker.engine.prefixes.loading import Loader
from intarsia_worker.engine.prefixes.saving import Save, Saver
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners.pools import Pool

log = logging.getLogger(__name__)

_TELLING_TOKENS = 32  # a step with fewer of prompts' tokens overstates their cost


class PrefixKeeper:
    """`command` has the engine's thread run something before its next step."""

    def __init__(
        self,
        family: DecoderFamily,
        stepper: Stepper,
        pool: Pool,
        shelves: Sequence[Shelf],
        command: Callable[[Callable[[], None]], None],
        metrics: Metrics,
    ) -> None:
        self.chores = Chores(partial(command, lambda: None))
        self._cache = Cache(stepper.pool, stepper.state_pool, pool)
        parts = (self._cache, Entries(family, stepper.runner, pool), self.chores, shelves, metrics)
        self.loader, self.saver = Loader(*parts), Saver(*parts)
        self._stepper, self._command = stepper, command
        self._loads: dict[Request, asyncio.Task[None]] = {}
        self._saves: dict[Request, Save] = {}

    def take(self, request: Request, generations: list[Generation]) -> bool:
        """If it does, it hands the generations to the stepper itself."""
        if is_long := len(request.prompt.token_ids) > LEAST_TOKENS:
            self._loads[request] = asyncio.create_task(self._load(request, generations))
        return is_long

    def save(self, request: Request) -> None:
        """Its prompt has been computed."""
        if save := self._saves.pop(request, None):
            save.token_seconds = self.loader.token_seconds
            self.saver.add(save).add_done_callback(lambda _: self._spare_unsaved_blocks())

    def forget(self, request: Request) -> None:
        self._saves.pop(request, None)
        if load := self._loads.pop(request, None):
            load.cancel()
            self._spare_unsaved_blocks()

    def around(self, step: Callable[[], float | None]) -> float | None:
        """For the engine's thread: a chore and then `step`, which like this returns how long to pause."""
        scheduler, pause = self._stepper.scheduler, None
        self.chores.do_one()
        # A step with no stream is long, and a load that waited for each could be slower than computing.
        if not self.loader.is_loading or any(s.is_live and s.has_sampled for s in scheduler.sequences):
            started, pause = time.monotonic(), step()
            if scheduler.num_prompt_tokens >= _TELLING_TOKENS:
                self.loader.token_seconds = (time.monotonic() - started) / scheduler.num_prompt_tokens
        return 0 if self.chores else pause

    async def _load(self, request: Request, generations: list[Generation]) -> None:
        prompt, sequence, size = request.prompt, generations[0].sequence, self._stepper.runner.block_size
        indexes = range((len(prompt.token_ids) - 1) // size)  # the last token is always computed
        keys = await asyncio.to_thread(lambda: [sequence.block_key(index, size) for index in indexes])
        intake = Intake(self._cache, keys)
        try:
            try:
                await self.loader.load(keys, intake)
            except Exception:
                log.exception("a prefix could not be loaded, so it is computed")
            if request.stored_at is not None:
                text_keys = keys[: prompt.slots[0].position // size] if prompt.slots else keys
                self._saves[request] = Save(keys, self.loader.num_cached_blocks(text_keys), request.stored_at)
                self._spare_unsaved_blocks()
            self._command(partial(self._start, generations, intake))
        finally:
            self._command(intake.close)

    def _spare_unsaved_blocks(self) -> None:
        """A CPU's cache may be shorter than a prompt, whose end would then go before it is saved."""
        blocks = self._cache.blocks
        for_saving = blocks.min_evictable if self.saver.task else 0
        blocks.min_evictable = max([for_saving, *(2 * len(save.keys) for save in self._saves.values())])

    def _start(self, generations: list[Generation], intake: Intake) -> None:
        for generation in generations:
            self._stepper.add(generation)
        if intake.holds_blocks:
            self._stepper.scheduler.take_cached(generations[0].sequence)
