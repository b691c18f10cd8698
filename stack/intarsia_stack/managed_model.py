"""The processes of one model that is loaded on demand."""

import asyncio
import logging
import math
import time
from collections import Counter
from contextlib import suppress

from redis.asyncio import Redis

from intarsia.errors import ConfigError, Unavailable
from intarsia.queue.demand import read_demand, refuse_unfinished
from intarsia.settings import Settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import REDIS_ERRORS
from intarsia.transport.fleet import MEMBERS_KEY, Announcer, members
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_stack.load_clock import LoadClock
from intarsia_stack.processes import Nursery
from intarsia_stack.progress import reporting_builds
from intarsia_stack.service import Service, drain_services, plan_services, start_order

log = logging.getLogger(__name__)

# A process that dies while it loads may only have been killed, and accepted jobs must survive that.
LOAD_TRIES = 3
JOIN_SECONDS = 0.05
# How long a model that failed to load here is left to other machines, and how often they are looked for.
RETRY_SECONDS, FLEET_LOOK_SECONDS = 30.0, 0.25


class ManagedModel:
    """`facts` are announced to the fleet, with the model's `state` and its failures to load."""

    def __init__(
        self, nursery: Nursery, redis: Redis, settings: Settings, facts: ModelFacts, number: int
    ) -> None:
        self.name, self.settings = settings.model, settings
        self.facts = facts
        facts.starts_encoder, facts.state = settings.encoders > 0, "unloaded"
        self.announcer = Announcer(redis, "supervisor", self.name, {}, Metrics(), f"/{number}", facts)
        self.services: list[Service] = []
        self.all_workers = settings.workers  # among which the memory is divided, other models' included
        self.pool_bytes = 0  # of each of its own
        self.is_wanted = False
        self.used_at = -math.inf
        self._nursery, self._redis = nursery, redis
        self._latest_jobs = b""

    async def look(self) -> None:
        """Renews `is_wanted` and `used_at`. While Redis is away, the model counts as in use."""
        with suppress(Unavailable):
            demand = await read_demand(self._redis, self.name)
            was_idle = not (self.is_wanted or demand.is_pending) and demand.latest_jobs == self._latest_jobs
            self.is_wanted, self._latest_jobs = demand.is_pending, demand.latest_jobs
            if demand.is_dismissed and not demand.is_pending:
                self.used_at = -math.inf
                return
            if was_idle:
                return
        self.used_at = time.monotonic()

    async def load(self, tries: int = LOAD_TRIES) -> None:
        """Starts its processes, and waits for them. Raises ConfigError if one will not start."""
        if self.services:
            return
        log.info("loading %s", self.name)
        for role, settings in plan_services(self.settings, with_gateway=False):
            number = 1 + sum(service.role == role for service in self.services)
            settings = settings.model_copy(update={"workers": self.all_workers})
            self.services.append(Service(self._nursery, role, number, settings))
        await self.set_state("loading")
        with reporting_builds(self.settings.cache_dir):
            for roles in start_order(self.settings):
                await self._bring_up([each for each in self.services if each.role in roles], tries)
        self.used_at = time.monotonic()
        self.facts.last_failure = ""
        await self.set_state("loaded")

    async def unload(self) -> None:
        """Jobs that are not finished within --drain-seconds go back to the queue."""
        await drain_services(self.services, self.settings.drain_seconds)
        await self._forget([service for service in self.services if service.exit_status is not None])
        self.services = []
        await self.set_state("unloaded")

    async def refuse_jobs(self, cause: str) -> None:
        """Fails the jobs that wait, once no other machine may take them. Returns when it may try again."""
        error = Unavailable(f"cannot load {self.name}: {cause}")
        log.error("%s", error.message)
        self.facts.gave_up, self.facts.last_failure = True, error.message.encode(errors="replace").decode()
        await self.set_state("unloaded")  # first, so that of two that fail at once, one sees the other
        retry_at = time.monotonic() + RETRY_SECONDS
        while True:
            with suppress(Unavailable):
                fleet = [member for member in await members(self._redis) if member.model == self.name]
                has_worker = any(member.role == "worker" for member in fleet)
                untried = (m for m in fleet if m.role == "supervisor" and not m.facts.gave_up)
                if not has_worker and all(member.id == self.announcer.member.id for member in untried):
                    await refuse_unfinished(self._redis, self.name, error)
                    self.facts.failures += 1
                    break
                # Not while jobs wait for a load, or two machines could take turns at failing for ever.
                if time.monotonic() > retry_at and (has_worker or not self.is_wanted):
                    break
            await asyncio.sleep(FLEET_LOOK_SECONDS)
            await self.look()
        self.facts.gave_up = False
        await self.set_state("unloaded")

    async def set_state(self, state: str) -> None:
        self.facts.state = state
        await self.announcer.beat()

    async def _bring_up(self, services: list[Service], tries: int) -> None:
        deaths: Counter[Service] = Counter()
        clock = LoadClock(self.settings.load_timeout_seconds)
        while True:
            try:
                joined = {member.id: member for member in await members(self._redis)}
            except Unavailable:  # a process that started now would fail for that reason alone
                await asyncio.sleep(JOIN_SECONDS)
                continue
            if all(service.running and service.member_id in joined for service in services):
                break
            clock.check(
                service for service in services if service.running and service.member_id not in joined
            )
            for service in services:
                if service.running:
                    continue
                if service.exit_status is not None:
                    deaths[service] += service.member_id not in joined
                    if deaths[service] >= tries:
                        raise ConfigError(service.cause_of_death())
                    log.warning("restarting %s of %s: %s", service.name, self.name, service.cause_of_death())
                    await self._forget([service])
                try:
                    service.start()
                except OSError as error:
                    raise ConfigError(f"cannot start {service.name}: {error}") from None
            await asyncio.sleep(JOIN_SECONDS)
        for service in services:
            if service.role == "worker":
                loaded = joined[service.member_id].facts
                self.facts.max_model_len, self.facts.fingerprint = loaded.max_model_len, loaded.fingerprint

    async def _forget(self, ended: list[Service]) -> None:
        """A killed process would otherwise stay in the fleet for some seconds."""
        for service in ended:
            with suppress(*REDIS_ERRORS):
                await self._redis.hdel(MEMBERS_KEY, service.member_id)
