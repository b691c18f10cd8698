"""Our own engine. It steps in a thread of its own, so that it never waits for the network."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import NoReturn

from intarsia.errors import IntarsiaError
from intarsia.prefixes.shelf import Shelf
from intarsia.settings import Settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Tokens
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.drafting.base import Drafter
from intarsia_worker.engine.drafting.choice import open_drafter, wanted_sibling
from intarsia_worker.engine.drafting.sibling import bring_in
from intarsia_worker.engine.drafting.source_text import SourceText
from intarsia_worker.engine.forecasts import Forecasts, forecast_of
from intarsia_worker.engine.generation import Generation, generations_of
from intarsia_worker.engine.prefixes.keeper import PrefixKeeper
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Limits, Progress, Request
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner

log = logging.getLogger(__name__)

# An event costs Redis and the gateway about the same whatever it holds, so tokens that come faster
# than a reader can see are sent together. First and last tokens never wait.
BASE_INTERVAL_SECONDS = 0.025
INTERVAL_SECONDS_PER_STREAM = 0.003
MAX_INTERVAL_SECONDS = 0.15

# While a live job's images are in a tower that shares these cores, batch work gets this share of time.
BACKGROUND_SHARE = 0.05
WATCH_SECONDS = 0.5
MAX_INLINE_CHOICES = 8
LAST_SAVE_SECONDS = 4.0  # that a stop waits for prefixes to be saved


class PagedEngine:
    def __init__(
        self,
        family: DecoderFamily,
        tokenizer: Tokenizer,
        settings: Settings,
        metrics: Metrics,
        shelves: Sequence[Shelf] = (),
    ) -> None:
        runner = open_runner(family, settings)
        self._stepper = Stepper(runner, family.decoder, settings, metrics)
        self._stepper.planner.model = open_drafter(family, tokenizer, runner, settings)
        self.limits = Limits(runner.name, runner.device, runner.precision, self._stepper.max_model_len)
        self._family, self._tokenizer, self._settings, self._metrics = family, tokenizer, settings, metrics
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._generations: dict[Request, list[Generation]] = {}
        self._requests: dict[Generation, Request] = {}
        self._unsent: dict[Generation, None] = {}
        self._forecasts = Forecasts(self._stepper, metrics)
        self._prefixes: PrefixKeeper | None = None
        if runner.pool and any(shelf.max_bytes for shelf in shelves) and not family.decoder.pools:
            command = self._commands.put
            self._prefixes = PrefixKeeper(family, self._stepper, runner.pool, shelves, command, metrics)
        self._sent_at = 0.0
        self._num_steps = 0
        self._is_stepping = False

    async def add(self, request: Request) -> None:
        # Replaying a long answer, or setting up many choices, must not hold up streams and lease renewal.
        if (
            any(request.choices.values())
            or len(request.choices) > MAX_INLINE_CHOICES
            or _source_text(request)
        ):
            generations = await asyncio.to_thread(self._generations_of, request)
        else:
            generations = self._generations_of(request)
        self._generations[request] = generations
        request.prompt.on_fill = partial(self._commands.put, lambda: None)  # any command wakes the thread
        for generation in generations:
            generation.sequence.keeps_answer = request.answer_recurs
            self._requests[generation] = request
        if not (self._prefixes and self._prefixes.take(request, generations)):
            for generation in generations:
                self._commands.put(partial(self._stepper.add, generation))

    def abort(self, request: Request) -> None:
        if self._prefixes:
            self._prefixes.forget(request)
        for generation in self._generations.pop(request, ()):
            del self._requests[generation]
            self._commands.put(partial(self._stepper.remove, generation))

    def expect(self, prompt: Prompt, token_ids: list[int]) -> None:
        if self._stepper.runner.block_size < len(token_ids) < self.limits.max_model_len:
            self._commands.put(partial(self._forecasts.add, forecast_of(prompt, token_ids, self._tokenizer)))

    def has_capacity(self, is_live: bool) -> bool:
        return self._stepper.scheduler.has_room(is_live)

    async def run(self) -> NoReturn:
        thread = threading.Thread(target=self._keep_stepping, name="engine", daemon=True)
        thread.start()
        sibling = asyncio.create_task(self._add_sibling())
        try:
            await self._watch()
        finally:
            sibling.cancel()
            if self._prefixes and self._prefixes.saver.task:
                await asyncio.wait([self._prefixes.saver.task], timeout=LAST_SAVE_SECONDS)
            self._commands.put(None)
            await asyncio.to_thread(thread.join)

    async def _add_sibling(self) -> None:
        stepper, family, settings = self._stepper, self._family, self._settings

        def use(drafter: Drafter) -> None:
            self._commands.put(partial(setattr, stepper.planner, "model", drafter))

        if not stepper.planner.model and (
            name := wanted_sibling(family, self._tokenizer, stepper.runner, settings)
        ):
            await bring_in(name, family, stepper.runner, settings, stepper.scheduler.sequences, use)

    def _generations_of(self, request: Request) -> list[Generation]:
        source = SourceText(text) if (text := _source_text(request)) else None
        limit, stop_token_ids = self.limits.max_model_len, self._family.stop_token_ids
        return generations_of(request, self._tokenizer, limit, stop_token_ids, source)

    async def _watch(self) -> NoReturn:
        """Keeps the gauges, and ends the process, and so its leases, if one step hangs."""
        # Ticks are counted instead of time, so that a pause of the whole process is not taken for a hang.
        ticks, seen, timeout_seconds = 0, -1, self._settings.engine_timeout_seconds
        while ticks * WATCH_SECONDS < timeout_seconds:
            self._metrics.gauge("kv_blocks", self._stepper.pool.num_blocks)
            self._metrics.gauge("kv_blocks_free", self._stepper.pool.num_free)
            await asyncio.sleep(WATCH_SECONDS)
            ticks = ticks + 1 if self._is_stepping and self._num_steps == seen else 0
            seen = self._num_steps
        log.critical("one step has taken over %g s (--engine-timeout-seconds); exiting", timeout_seconds)
        os._exit(1)

    def _keep_stepping(self) -> None:
        try:
            pause: float | None = None
            while self._obey_commands(pause):
                pause = self._prefixes.around(self._step) if self._prefixes else self._step()
        except BaseException:
            # The KV pool's state is unknown. The queue finds the job at fault by retrying suspects alone.
            log.critical("the engine failed; exiting", exc_info=True)
            os._exit(1)

    def _obey_commands(self, pause: float | None) -> bool:
        """Waits up to `pause` for the first, or for ever if it is None. Returns False when told to stop."""
        try:
            command = self._commands.get(block=pause != 0, timeout=pause)
            while command is not None:
                command()
                command = self._commands.get_nowait()
        except Empty:
            return True
        return False

    def _step(self) -> float | None:
        started = time.monotonic()
        self._is_stepping = True
        changed = self._stepper.step()
        is_idle = changed is None and not (self._generations or self._stepper.scheduler.sequences)
        idle_pause = self._forecasts.step() if is_idle else None
        self._is_stepping = False
        self._num_steps += 1
        now = time.monotonic()
        self._unsent.update(dict.fromkeys(changed or ()))
        interval = BASE_INTERVAL_SECONDS + INTERVAL_SECONDS_PER_STREAM * len(self._unsent)
        if changed is None or now - self._sent_at >= min(interval, MAX_INTERVAL_SECONDS):
            self._send(list(self._unsent))
            self._sent_at = now
        else:
            self._send([g for g in changed if g.is_over or g.first_token_at >= started])
        if changed is None:
            return idle_pause
        self._forecasts.busy_at = now
        return (now - started) / BACKGROUND_SHARE if self._should_yield_to_tower() else 0

    def _should_yield_to_tower(self) -> bool:
        """Whether all live sequences await images, and a tower here is making one."""
        live = [sequence for sequence in self._stepper.scheduler.sequences if sequence.is_live]
        return (
            self.limits.device == "cpu"
            and all(s.ready_end() < len(s.token_ids) for s in live)
            and any(slot.shares_cores and not slot.is_ready for s in live for slot in s.slots)
        )

    def _send(self, generations: list[Generation]) -> None:
        if generations:
            updates = [(g, g.take_unsent(), g.error) for g in generations]
            for generation in generations:
                del self._unsent[generation]
            self._loop.call_soon_threadsafe(self._report, updates)

    def _report(self, updates: list[tuple[Generation, Tokens, IntarsiaError | None]]) -> None:
        for generation, tokens, error in updates:
            if request := self._requests.get(generation):
                if self._prefixes:
                    self._prefixes.save(request)
                # Later choices find the first one's blocks, which is no saving to report.
                cached_tokens = self._generations[request][0].sequence.num_cached_tokens
                request.on_progress(Progress(tokens, error, cached_tokens, state=generation.state))


def _source_text(request: Request) -> str:
    return "\n".join(filter(None, (request.sampling.prediction, request.prompt.text_layer)))
