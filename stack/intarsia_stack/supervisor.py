"""Runs a stack on this machine, and restarts any part of it that dies."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING

from intarsia.errors import ConfigError, Unavailable
from intarsia.settings import Settings
from intarsia.transport.exposure import refuse_if_exposed
from intarsia.transport.local_queue import files_link
from intarsia_stack.append_only_file import LOGS_FOLDER
from intarsia_stack.data_dir import publish_queue, try_lock
from intarsia_stack.load_clock import LoadClock
from intarsia_stack.models_in_use import using_models
from intarsia_stack.processes import Nursery, free_port
from intarsia_stack.progress import reporting_builds
from intarsia_stack.redis_binary import ensure_redis
from intarsia_stack.redis_server import EmbeddedRedis, cache_options, queue_options
from intarsia_stack.service import (
    Service,
    drain_services,
    keep_alive,
    plan_services,
    start_order,
    terminate,
    workers_take_free_memory,
)

if TYPE_CHECKING:
    from intarsia.prefixes.upkeep import Sweeper
    from intarsia.transport.fleet import Member
    from intarsia_stack.managed_model import ManagedModel
    from intarsia_stack.scrubbing import Scrubber

REDIS_EXIT_SECONDS = 60.0  # to write its files
LAST_SWEEP_SECONDS = 2.0
# One-off commands load and save their cache on every run, so it is kept small.
ONE_OFF_CACHE_MB = 128


class LocalStack:
    """`settings` reach the running stack, and `members` are its services. Made by `local_stack`."""

    def __init__(self, settings: Settings, serving: bool, cleanup: ExitStack) -> None:
        self.settings = settings
        self.members: list[Member] = []
        self.queue_url: str | None = None  # of its own Redis, for showing to the user
        self._serving = serving
        self._cleanup = cleanup
        self._nursery = Nursery()
        cleanup.callback(self._nursery.close)
        self._redises: list[EmbeddedRedis] = []
        self._services: list[Service] = []
        self._managed: Sequence[ManagedModel] = ()
        self._offers = AsyncExitStack()
        self._scrubber: Scrubber | None = None
        self._sweeper: Sweeper | None = None
        self._keepers: list[asyncio.Task[None]] = []

    async def start(self, on_demand: Sequence[str]) -> None:
        if self.settings.workers > 1 and workers_take_free_memory(self.settings):
            raise ConfigError(
                "on an accelerator one worker takes all free memory; set --kv-cache-mb to share it"
            )
        if self.settings.workers or self.settings.encoders:
            self._cleanup.enter_context(
                using_models(self.settings.cache_dir, on_demand or [self.settings.model])
            )
        if not self.settings.redis_url:
            await self._start_redises()
        with reporting_builds(self.settings.cache_dir):
            for number, roles in enumerate(start_order(self.settings)):
                await self._start_services([role for role in roles if role == "gateway" or not on_demand])
                await self._wait_for_services(clear_fleet=number == 0 and bool(self._redises))
        if on_demand:
            await self._offer(on_demand)
        if self.queue_url:
            self._tend_queue(list(on_demand) or [self.settings.model])
        if self._serving:
            await self._sweep_prefixes()
        self._keepers += [asyncio.create_task(keep_alive(child)) for child in self._redises + self._services]

    async def supervise(self) -> None:
        """Until cancelled. A fault of the supervisor's own is raised, since the stack would not heal."""
        done, _ = await asyncio.wait(self._keepers, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def drain(self) -> None:
        """Let the services finish or hand over their work."""
        self._stop_restarting()
        await drain_services(self._all_services(), self.settings.drain_seconds)

    async def let_workers_finish(self) -> None:
        """They save the prefixes that they have begun to."""
        self._stop_restarting()
        await drain_services([each for each in self._services if each.role == "worker"], 0)

    async def stop(self) -> None:
        self._stop_restarting()
        for service in self._all_services():
            service.kill()
        try:
            if self._sweeper:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._sweeper.look(), LAST_SWEEP_SECONDS)
            await self._offers.aclose()
            if self._scrubber and self._redises[0].running:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._scrubber.scrub(), REDIS_EXIT_SECONDS)
        finally:
            await terminate(self._redises, REDIS_EXIT_SECONDS)

    def _tend_queue(self, models: list[str]) -> None:
        from intarsia_stack.dropped_models import refuse_jobs_of_dropped_models
        from intarsia_stack.scrubbing import Scrubber

        self._scrubber = scrubber = Scrubber(self._redises[0].url)

        async def tend() -> None:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(scrubber.run())
                if self.settings.workers:  # with none, the user starts them, for any model
                    tasks.create_task(refuse_jobs_of_dropped_models(self.settings, models))

        self._keepers.append(asyncio.create_task(tend()))

    async def _sweep_prefixes(self) -> None:
        """Workers do so too, but an unloaded model has none."""
        from intarsia.prefixes.folder import PrefixFolder
        from intarsia.prefixes.upkeep import Sweeper
        from intarsia.transport.connections import queue_redis

        redis = await self._offers.enter_async_context(queue_redis(self.settings))
        self._sweeper = Sweeper(redis, [PrefixFolder(self.settings)])
        self._keepers.append(asyncio.create_task(self._sweeper.run()))

    def _all_services(self) -> list[Service]:
        return [*self._services, *(service for model in self._managed for service in model.services)]

    async def _start_services(self, roles: Sequence[str]) -> None:
        from intarsia_runtime.checkpoints.peek import is_text_only, lacks_decoder

        plan = [each for each in plan_services(self.settings, self._serving) if each[0] in roles]
        for role, settings in plan:
            # With no encoder either, the worker is left to say why the model cannot run.
            if role == "worker" and settings.encoders and await asyncio.to_thread(lacks_decoder, settings):
                continue
            if role == "vision" and await asyncio.to_thread(is_text_only, settings):
                continue
            number = 1 + sum(service.role == role for service in self._services)
            self._services.append(Service(self._nursery, role, number, settings))
            self._services[-1].start()

    async def _offer(self, models: Sequence[str]) -> None:
        from intarsia.transport.connections import queue_redis
        from intarsia.transport.fleet import members
        from intarsia_stack.on_demand import manage_models

        redis = await self._offers.enter_async_context(queue_redis(self.settings))
        keeper = await manage_models(self._nursery, redis, self.settings, models, self._offers)
        self._managed = keeper.models
        if len(models) == 1:
            await keeper.load_only_model()
            own_ids = {service.member_id for service in self._all_services()}
            self.members = [member for member in await members(redis) if member.id in own_ids]
        self._keepers.append(asyncio.create_task(keeper.run()))

    def _stop_restarting(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()

    async def _start_redises(self) -> None:
        settings, scratch = self.settings, self._nursery.folder
        queue_config, cache_mb = queue_options(settings), settings.cache_mb
        if self._serving:
            if not try_lock(settings.data_dir, self._nursery, self._cleanup):
                raise ConfigError(
                    f"another `intarsia serve` is using {settings.data_dir}; pass another --data-dir"
                )
            queue_folder, cache_folder = settings.data_dir / "queue", settings.data_dir / "cache"
        else:
            queue_folder, cache_folder = scratch / "queue", scratch / "cache"
            cache_mb = min(cache_mb, ONE_OFF_CACHE_MB)
            with suppress(OSError, ConfigError):  # a cache between runs is optional
                if try_lock(kept := settings.data_dir / "one-off-cache", self._nursery, self._cleanup):
                    cache_folder = kept
        program = ensure_redis(settings.cache_dir)
        self._redises.append(
            queue := EmbeddedRedis(self._nursery, "queue", program, queue_folder, queue_config)
        )
        own: dict[str, object] = {"redis_url": queue.url}
        if not settings.cache_url and settings.encoders:
            cache = EmbeddedRedis(self._nursery, "cache", program, cache_folder, cache_options(cache_mb))
            self._redises.append(cache)
            own |= {"cache_url": cache.url, "prefix_shared_mb": 0}  # no other machine can reach it
        self.settings = settings.model_copy(update=own)
        for server in self._redises:
            server.start()
        for server in self._redises:
            # A second try starts the cache without a snapshot that it could not read.
            if not await _loads(server):
                server.start()
                if not await _loads(server):
                    raise ConfigError(server.cause_of_death())
        if self._serving:
            files_link(queue.socket).symlink_to(queue.folder / LOGS_FOLDER)
            self.queue_url = publish_queue(settings.data_dir, queue.socket, self._cleanup)

    async def _wait_for_services(self, clear_fleet: bool) -> None:
        # Imported after the children were started, so that it overlaps with their own start.
        from intarsia.telemetry import totals
        from intarsia.transport import fleet
        from intarsia.transport.connections import check, queue_redis

        own_ids = {service.member_id for service in self._services}
        clock = LoadClock(self.settings.load_timeout_seconds)
        async with queue_redis(self.settings) as redis:
            await check(redis)
            if clear_fleet:
                await redis.delete(fleet.MEMBERS_KEY, fleet.KNOWN_MODELS_KEY, totals.METRICS_KEY)
            while True:
                for child in self._redises + self._services:
                    if not child.running:
                        raise ConfigError(child.cause_of_death())
                with suppress(Unavailable):
                    members = await fleet.members(redis)
                    self.members = [member for member in members if member.id in own_ids]
                if len(self.members) == len(self._services):
                    return
                joined = {member.id for member in self.members}
                clock.check(service for service in self._services if service.member_id not in joined)
                await asyncio.sleep(0.03)


@asynccontextmanager
async def local_stack(
    settings: Settings, serving: bool = False, on_demand: Sequence[str] = ()
) -> AsyncIterator[LocalStack]:
    """A stack that is ready for jobs. Raises a child's own error if one fails to start.

    A serving stack has a gateway, and keeps its queue in `data_dir`. Any other is a one-off: it takes
    no fixed port, so any number can run at once. Leaving the block kills what `drain` has not stopped.
    The models of `on_demand` take the place of `settings.model`, and are loaded while jobs need them.
    """
    if not serving:
        settings = settings.model_copy(update={"host": "127.0.0.1", "grpc_port": 0})
    refuse_if_exposed(settings, "api_key")
    if settings.encoders and (settings.redis_url or settings.advertise_host):  # other machines will call
        refuse_if_exposed(settings, "grpc_token")
    if serving and settings.port == 0:  # chosen here, so that a restarted gateway keeps its address
        settings = settings.model_copy(update={"port": free_port(settings.host)})
    with ExitStack() as cleanup:
        stack = LocalStack(settings, serving, cleanup)
        try:
            await stack.start(on_demand)
            yield stack
        finally:
            await stack.stop()


async def _loads(server: EmbeddedRedis) -> bool:
    while server.running:
        if server.answers():
            return True
        await asyncio.sleep(0.003)
    return False
