"""Spreads calls over the vision services of one model."""

import asyncio
import logging
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
from redis.asyncio import Redis

from intarsia.errors import IntarsiaError, QueueFull, Unavailable
from intarsia.settings import Settings
from intarsia.telemetry import tracing
from intarsia.transport.fleet import members, same_tower
from intarsia.transport.rpc import ERROR_TRAILER, call_metadata, error_from_rpc, open_channel
from intarsia.v1.vision_pb2_grpc import VisionStub

if TYPE_CHECKING:
    from intarsia.v1.vision_pb2_grpc import VisionAsyncStub

log = logging.getLogger(__name__)

REFRESH_SECONDS = 1.0
AVOID_SECONDS = 5.0  # a service that failed is the last choice for this long


class EncoderLost(Unavailable):
    """The service died or froze during the call, so the call may be the cause."""


def other_weights(model: str) -> Unavailable:
    return Unavailable(f"the vision service has other weights for {model} than the worker")


@dataclass
class _Service:
    channel: grpc.aio.Channel
    stub: "VisionAsyncStub"
    calls: int = 0
    failed_at: float = -math.inf


class VisionPool:
    """Uses `--vision-target`, or else the services that announce themselves in `redis`.

    It passes over any whose tower has another `fingerprint`.
    """

    def __init__(self, redis: Redis | None, settings: Settings, model: str, fingerprint: str = "") -> None:
        self.fingerprint = fingerprint
        self.is_down = False  # the last call found no service to connect to
        self._redis = None if settings.vision_target else redis
        self._settings = settings
        self._model = model
        self._targets = dict.fromkeys(settings.vision_target, "")  # with their towers' fingerprints
        self._warned: set[str] = set()
        self._services: dict[str, _Service] = {}
        self._refreshed_at = -math.inf
        self._refreshing = asyncio.Lock()

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """For each call."""
        return (*call_metadata(self._settings), *tracing.headers().items())

    @asynccontextmanager
    async def stub(self) -> AsyncIterator["VisionAsyncStub"]:
        """The least busy service. A failed call raises a typed error: Unavailable if another try may work."""
        service, is_connected = await self._connect()
        self.is_down = not is_connected
        service.calls += 1
        try:
            yield service.stub
        except grpc.aio.AioRpcError as rpc_error:
            error = error_from_rpc(rpc_error)
            if isinstance(error, Unavailable | QueueFull):
                service.failed_at, self._refreshed_at = time.monotonic(), -math.inf
                is_lost = is_connected and rpc_error.trailing_metadata().get(ERROR_TRAILER) is None
                error = EncoderLost(error.message) if is_lost else Unavailable(error.message)
            if error.message == other_weights(self._model).message:
                self._warn_once(error)
            raise error from None
        finally:
            service.calls -= 1

    async def aclose(self) -> None:
        for service in self._services.values():
            await service.channel.close()

    async def _connect(self) -> tuple[_Service, bool]:
        """A service, and whether it connected. A dead one stays announced for a while, so each gets a try."""
        tries = 0
        while True:
            service = await self._choose()
            service.calls += 1  # so that no refresh closes its channel
            try:
                is_connected = await _connects(service.channel)
            finally:
                service.calls -= 1
            tries += 1
            if is_connected or tries >= len(self._targets):
                return service, is_connected
            service.failed_at = time.monotonic()

    async def _choose(self) -> _Service:
        async with self._refreshing:
            await self._refresh()
        targets = self._suitable()
        for target in targets:
            if target not in self._services:
                channel = open_channel(target, self._settings)
                self._services[target] = _Service(channel, VisionStub(channel))
        long_ago = time.monotonic() - AVOID_SECONDS
        return min(
            (self._services[target] for target in targets),
            key=lambda service: (max(service.failed_at, long_ago), service.calls, random.random()),
        )

    def _suitable(self) -> list[str]:
        if not self._targets:
            self.is_down = True
            raise Unavailable(f"no vision service is running for {self._model}")
        ours = [target for target, tower in self._targets.items() if same_tower(tower, self.fingerprint)]
        if len(ours) < len(self._targets):
            self._warn_once(other_weights(self._model))
        if not ours:
            self.is_down = True
            raise other_weights(self._model)
        return ours

    def _warn_once(self, error: IntarsiaError) -> None:
        """Jobs wait for a suitable service, so only the log tells why."""
        if error.message not in self._warned:
            self._warned.add(error.message)
            log.warning("%s", error)

    async def _refresh(self) -> None:
        is_fresh = self._targets and time.monotonic() - self._refreshed_at < REFRESH_SECONDS
        if self._redis is None or is_fresh:
            return
        self._targets = {
            member.info["address"]: member.facts.tower_fingerprint
            for member in await members(self._redis)
            if member.role == "encoder" and member.model == self._model
        }
        self._refreshed_at = time.monotonic()
        for target, service in list(self._services.items()):
            if target not in self._targets and service.calls == 0:
                await self._services.pop(target).channel.close()


async def _connects(channel: grpc.aio.Channel) -> bool:
    states = grpc.ChannelConnectivity
    while (state := channel.get_state(try_to_connect=True)) in (states.IDLE, states.CONNECTING):
        await channel.wait_for_state_change(state)
    return state == states.READY
