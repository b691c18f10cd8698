"""Which models are served, and which of them a request means."""

import asyncio
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from redis.asyncio import Redis

from intarsia.errors import TASK_NOUNS, InvalidRequest, Unavailable, sees_no_images, wrong_task
from intarsia.settings import Settings
from intarsia.transport.connections import reaching
from intarsia.transport.fleet import KNOWN_MODELS_KEY, members
from intarsia.transport.offers import Offer, Offers
from intarsia.v1.fleet_pb2 import TASK_GENERATE, Task
from intarsia.v1.jobs_pb2 import Job
from intarsia.wire.model_names import is_another_checkpoint
from intarsia.wire.statuses import HttpError

KNOWN_SECONDS = 86400
WATCH_SECONDS = 2
RETRY_SECONDS = 0.2


class Catalog:
    def __init__(self, redis: Redis, settings: Settings) -> None:
        self.offers = Offers({}, settings.aliases, settings.default_model)  # as of the last look
        self.has_encoder = False
        self._redis = redis
        self._grace_seconds = settings.worker_grace_seconds
        self._known: set[str] = set()
        self._tasks: dict[str, Task.ValueType] = {}  # of the known models that this gateway has seen
        self._missing_since: dict[str, float] = {}
        self._shared_at = -math.inf
        self._look: asyncio.Task[None] | None = None

    async def watch(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.refresh()
            await asyncio.sleep(WATCH_SECONDS)

    async def refresh(self) -> None:
        """Callers that overlap share one look at the fleet."""
        if self._look is None or self._look.done():
            self._look = asyncio.create_task(self._read_fleet())
        await asyncio.shield(self._look)

    async def listing(self) -> dict[str, Offer]:
        """The models on offer now, loaded or not, by name. Their aliases follow them."""
        await self.refresh()
        offers = self.offers
        names = {name: offers.named(name) for name in (*offers.models, *sorted(offers.aliases))}
        return {
            name: offers.models[model] for name, model in names.items() if model and model in offers.models
        }

    async def resolve(self, name: str) -> str:
        """The name of the chat model that answers for `name`."""
        return (await self.offer_for(name)).name

    async def offer_for(self, name: str, task: Task.ValueType | None = TASK_GENERATE) -> Offer:
        """The model that answers for `name` and does `task`, or with None any task.

        Waits a moment for one that has only just gone.
        """
        if self._meant(name, task) not in self.offers.models:
            await self.refresh()
        while not (model := self._meant(name, task)) or model not in self.offers.models:
            if able := [] if model else self.offers.able_to(task):
                message = (
                    f"the model {name[:200]!r} is not served; these are: {', '.join(able)}. "
                    "Name one of them, or give the server --model, --alias or --default-model"
                )
                raise HttpError(404, "model_not_found", message, "model")
            awaited = self._known & {model} if model else self._known_to_do(task)
            if task is not None and self.offers.models and not (model or awaited):
                served = ", ".join(self.offers.models)
                message = f"this needs {TASK_NOUNS[task]}; give the server one with --model, beside {served}"
                raise InvalidRequest(message, "model")
            if all(self.seconds_missing(other) >= self._grace_seconds for other in awaited):
                raise no_worker(model or name)
            await asyncio.sleep(RETRY_SECONDS)
            await self.refresh()
        offer = self.offers.models[model]
        if task is not None and offer.facts.task != task:
            raise wrong_task(model, offer.facts.task, task)
        return offer

    def check_images(self, job: Job) -> None:
        """The worker would refuse it too, but the model may have to be loaded first."""
        offer, parts = self.offers.models.get(job.model), (p for m in job.chat.messages for p in m.parts)
        if offer and not offer.sees_images and any(part.HasField("image") for part in parts):
            raise sees_no_images(job.model)

    def seconds_missing(self, model: str) -> float:
        """For how long this gateway has seen the model with no worker, and nobody to start one."""
        now = time.monotonic()
        return now - self._missing_since.get(model, now)

    def _known_to_do(self, task: Task.ValueType | None) -> set[str]:
        return {model for model in self._known if task in (None, self._tasks.get(model, TASK_GENERATE))}

    def _meant(self, name: str, task: Task.ValueType | None) -> str | None:
        if model := self.offers.named(name) or (name if name in self._known else None):
            return model
        model = self.offers.fallback if task is None else self.offers.fallback_for(task)
        is_default = self.offers.default_model if task is None else self.offers.default_for(task)
        return None if model and not is_default and is_another_checkpoint(name, model) else model

    async def _read_fleet(self) -> None:
        fleet = await members(self._redis)
        present, now = {member.model for member in fleet if member.model}, time.monotonic()
        if not present <= self._known or now - self._shared_at > 60:
            self._known = await self._share(present)
            self._shared_at = now
        self.offers = replace(self.offers, models=Offers.of(fleet).models)
        self.has_encoder = any(member.role == "encoder" for member in fleet)
        tasks = self._tasks | {name: offer.facts.task for name, offer in self.offers.models.items()}
        self._tasks = {model: task for model, task in tasks.items() if model in self._known}
        missing = self._known - self.offers.models.keys()
        self._missing_since = {model: self._missing_since.get(model, now) for model in missing}

    async def _share(self, models: set[str]) -> set[str]:
        with reaching(self._redis):
            known: Any = await self._redis.eval(_SHARE, 1, KNOWN_MODELS_KEY, KNOWN_SECONDS, *models)
        return {model.decode() for model in known}


_SHARE = """#!lua flags=allow-oom
local now = redis.call('TIME')[1]
for index = 2, #ARGV do redis.call('ZADD', KEYS[1], now, ARGV[index]) end
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - ARGV[1])
redis.call('EXPIRE', KEYS[1], ARGV[1])
return redis.call('ZRANGE', KEYS[1], 0, -1)
"""


def no_worker(model: str) -> Unavailable:
    return Unavailable(f"no worker is running for the model {model!r}" if model else "no worker is running")
