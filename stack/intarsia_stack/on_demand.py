"""Decides which models are loaded: those that jobs wait for, as far as memory allows."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any, NoReturn

from redis.asyncio import Redis

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.telemetry.logs import size_text
from intarsia.transport.offers import needs_workers
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_runtime.checkpoints.peek import lacks_decoder
from intarsia_runtime.cpu import available_memory, memory_limit
from intarsia_stack.inspection import inspect_models
from intarsia_stack.managed_model import ManagedModel
from intarsia_stack.processes import Nursery
from intarsia_stack.service import keep_alive, workers_take_free_memory

log = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
DEFAULT_UNLOAD_SECONDS = 300
# How long a model waits for the memory of one that is busy. Then that one hands its jobs back.
TURN_SECONDS = 60.0
# The default KV pools are sized for this many models at once. More are loaded only if their pools fit too.
MODELS_TOGETHER = 3
PROCESS_BYTES = 100 << 20
_BYTES_PER_WEIGHT = {"fp32": 4, "fp16": 2, "bf16": 2, "int8": 1, "int6": 0.75, "int4": 0.5}


async def manage_models(
    nursery: Nursery, redis: Redis, settings: Settings, names: Sequence[str], until: AsyncExitStack
) -> "ModelKeeper":
    """Checks the models, and offers them to the fleet."""
    models: list[ManagedModel] = []
    each = (settings.model_copy(update={"model": name}) for name in names)
    num_decoders = len(names) - await asyncio.to_thread(sum, map(lacks_decoder, each))
    all_workers = settings.workers * min(num_decoders, MODELS_TOGETHER)
    found = await inspect_models(nursery, settings.model_copy(update={"workers": all_workers}), names)
    for name, (facts, pool_bytes) in zip(names, found, strict=True):
        own: dict[str, Any] = {"model": name}
        if not needs_workers(facts):
            own |= {"workers": 0, "encoders": max(1, settings.encoders)}
            if num_decoders and workers_take_free_memory(settings):  # or each turn of a chat would swap them
                own |= {"device": "cpu", "encoder": "auto", "precision": "auto"}
        elif facts.text_only:
            own["encoders"] = 0
        if any(model.settings.encoders for model in models):
            own["grpc_port"] = 0
        if settings.max_model_len and len(names) > 1:  # one flag serves them all
            own["max_model_len"] = min(settings.max_model_len, facts.max_positions)
        models.append(ManagedModel(nursery, redis, settings.model_copy(update=own), facts, len(models) + 1))
        models[-1].all_workers, models[-1].pool_bytes = all_workers, pool_bytes
        await until.enter_async_context(models[-1].announcer)
    return ModelKeeper(models, settings)


def needed_memory(settings: Settings, facts: ModelFacts) -> int:
    """The least that a model takes of the host's memory. The default KV pool fills only with use."""
    processes = PROCESS_BYTES * (settings.workers + settings.encoders)
    if workers_take_free_memory(settings.model_copy(update={"kv_cache_mb": None})):
        return processes  # the rest is on an accelerator, whose worker says if it does not fit
    pools = settings.workers * (settings.kv_cache_mb or 0) << 20
    return int(_weight_memory(settings, facts)) + pools + processes


def _weight_memory(settings: Settings, facts: ModelFacts) -> float:
    if settings.precision != "auto" or settings.backend in ("torch", "openvino"):
        precision = settings.precision.replace("auto", "fp32" if settings.backend == "torch" else "int8")
        return facts.parameters * _BYTES_PER_WEIGHT[precision]
    if 0 < facts.weight_bytes < facts.parameters:  # a quantised checkpoint runs as it is stored
        return facts.weight_bytes
    # Any other gets fewer bits rather than over half of the machine.
    return max(facts.parameters * _BYTES_PER_WEIGHT["int4"], min(facts.parameters, memory_limit() / 2))


class ModelKeeper:
    def __init__(self, models: Sequence[ManagedModel], settings: Settings) -> None:
        self.models = models
        given = settings.unload_seconds
        seconds = DEFAULT_UNLOAD_SECONDS if given is None else given
        self._unload_seconds = seconds or float("inf")
        for model in models:
            model.facts.unload_seconds = seconds
        # Each of these fills the accelerator, so only one is loaded at a time.
        self._rivals = {m for m in models if m.settings.workers and workers_take_free_memory(settings)}
        self._needs = {model: needed_memory(model.settings, model.facts) for model in models}
        # Measured while no model is loaded: weights are mapped files, which the system counts as available.
        self._memory = 0
        self._resident: set[ManagedModel] = set()
        self._leaving: set[ManagedModel] = set()
        self._next_in_line = asyncio.Lock()

    async def load_only_model(self) -> None:
        """A single model is loaded at the start, and a failure then ends `serve`."""
        (model,) = self.models
        self._needs[model] = 0
        self._resident.add(model)
        await model.load(tries=1)

    async def run(self) -> None:
        """Until cancelled, which leaves the models' processes as they are."""
        async with asyncio.TaskGroup() as tasks:
            for model in self.models:
                tasks.create_task(self._manage(model))

    async def _manage(self, model: ManagedModel) -> NoReturn:
        while True:
            await model.look()
            try:
                if model in self._resident or (model.is_wanted and await self._make_room(model)):
                    await self._serve(model)
                    await self._unload(model)
            except ConfigError as error:
                await self._unload(model)
                await model.refuse_jobs(error.message)
            await asyncio.sleep(LOOK_SECONDS)

    async def _serve(self, model: ManagedModel) -> None:
        await model.load()
        async with asyncio.TaskGroup() as tasks:
            keepers = [tasks.create_task(keep_alive(service, model.name)) for service in model.services]
            await self._wait_until_it_should_leave(model)
            for keeper in keepers:
                keeper.cancel()

    async def _wait_until_it_should_leave(self, model: ManagedModel) -> None:
        while model not in self._leaving:
            await asyncio.sleep(LOOK_SECONDS)
            await model.look()
            if not model.is_wanted and time.monotonic() - model.used_at > self._unload_seconds:
                log.info("unloading %s, which has been idle for %g s", model.name, self._unload_seconds)
                return

    async def _unload(self, model: ManagedModel) -> None:
        self._leaving.add(model)
        await model.unload()
        self._resident.discard(model)
        self._leaving.discard(model)

    async def _make_room(self, model: ManagedModel) -> bool:
        """False if its jobs went away meanwhile. Raises ConfigError if it would not fit even alone."""
        await model.set_state("waiting")
        async with self._next_in_line:
            began = time.monotonic()
            while model.is_wanted and not self._fits(model):
                if any(other.facts.state == "loading" for other in self._resident):
                    began = time.monotonic()  # a turn does not count the time that loading takes
                if not self._leaving:
                    self._ask_one_to_leave(model, even_if_busy=time.monotonic() - began > TURN_SECONDS)
                await asyncio.sleep(LOOK_SECONDS)
                await model.look()
            if model.is_wanted:
                self._resident.add(model)
                return True
        await model.set_state("unloaded")
        return False

    def _fits(self, model: ManagedModel) -> bool:
        if not self._resident:
            self._memory = available_memory()
        if (needed := self._needs[model]) > self._memory:
            raise ConfigError(
                f"it does not fit in memory: it needs at least {size_text(needed)}, and "
                f"{size_text(self._memory)} is available; free memory, or lower --precision or --kv-cache-mb"
            )
        if self._rivals_of(model) or not self._resident:
            return not self._resident
        return sum(map(self._memory_when_busy, (model, *self._resident))) <= self._memory

    def _rivals_of(self, model: ManagedModel) -> set[ManagedModel]:
        return self._resident & self._rivals if model in self._rivals else set()

    def _memory_when_busy(self, model: ManagedModel) -> int:
        default_pools = 0 if model.settings.kv_cache_mb else model.settings.workers * model.pool_bytes
        return self._needs[model] + default_pools

    def _ask_one_to_leave(self, newcomer: ManagedModel, even_if_busy: bool) -> None:
        """The one that was used longest ago."""
        loaded = [m for m in self._rivals_of(newcomer) or self._resident if m.facts.state == "loaded"]
        if willing := [model for model in loaded if even_if_busy or not model.is_wanted]:
            leaver = min(willing, key=lambda model: model.used_at)
            log.info("unloading %s to make room for %s", leaver.name, newcomer.name)
            self._leaving.add(leaver)
