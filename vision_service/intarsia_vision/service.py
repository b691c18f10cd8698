"""The vision service's life: load the encoder, listen, join the fleet, and drain."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Sequence
from typing import Any, NoReturn

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health import aio as health_aio
from grpc_reflection.v1alpha import reflection

from intarsia.errors import ConfigError, Unavailable
from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.store.embeddings import EmbeddingStore
from intarsia.telemetry.metrics import Metrics
from intarsia.telemetry.totals import flush_metrics
from intarsia.transport import connections, rpc
from intarsia.transport.exposure import refuse_if_exposed
from intarsia.transport.fleet import Announcer
from intarsia.v1 import vision_pb2, vision_pb2_grpc
from intarsia.v1.common_pb2 import DETAIL_LOW
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_runtime.models import load_with_tower
from intarsia_runtime.models.base import Family, TowerFamily
from intarsia_runtime.models.text_tower import towers_of
from intarsia_vision.batching.batcher import Batcher
from intarsia_vision.batching.text_batcher import TextBatcher
from intarsia_vision.batching.tower_thread import TowerThread
from intarsia_vision.embedding import Embedder, embedder_of
from intarsia_vision.resolving.files import FileReader
from intarsia_vision.resolving.resolution import Pipeline
from intarsia_vision.servicer import VisionServicer

log = logging.getLogger(__name__)

_SERVICE = vision_pb2.DESCRIPTOR.services_by_name["Vision"].full_name


async def serve(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT. Raises Unavailable if the encoder hangs or dies."""
    refuse_if_exposed(settings, "grpc_token")
    _credentials(settings)  # a bad setting should not wait for the model
    async with connections.queue_redis(settings) as redis:
        await connections.check(redis)  # before minutes of downloading and building
    family = load_with_tower(settings)
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    towers = [TowerThread(each, settings) for each in towers_of(family)]

    async def open_towers() -> None:
        for tower in towers:
            await tower.open()

    opening, stopping = asyncio.create_task(open_towers()), asyncio.create_task(stop.wait())
    try:
        await asyncio.sleep(0)
        # These may load a tokenizer: better while the encoder opens than in the first call.
        embedder = embedder_of(family, towers, settings.cache_dir)
        if isinstance(family, TowerFamily):
            family.plan_image(1, 1, DETAIL_LOW, 0)
        await asyncio.wait([opening, stopping], return_when=asyncio.FIRST_COMPLETED)
        if not opening.done():
            _abandon_start()
        opening.result()
        await VisionService(family, settings, towers, embedder).run(stopping)
    finally:
        opening.cancel()
        stopping.cancel()
        for tower in towers:
            await tower.close()


class VisionService:
    def __init__(
        self, family: Family, settings: Settings, towers: Sequence[TowerThread], embedder: Embedder | None
    ) -> None:
        """`towers` are open, and in the order of `towers_of`."""
        credentials = _credentials(settings)
        self._settings, self._towers, self.embedder = settings, towers, embedder
        self._queue_redis, self._cache_redis = (
            connections.queue_redis(settings),
            connections.cache_redis(settings),
        )
        self._queue, self.metrics = JobQueue(self._queue_redis, settings), Metrics()
        self._pipeline: Pipeline | None = None
        self._batchers: list[Batcher | TextBatcher] = [embedder.batcher] if embedder else []
        if isinstance(family, TowerFamily):
            store = EmbeddingStore(self._cache_redis, settings)
            reader = FileReader(family, settings, store, self._queue, self.metrics)
            batcher = Batcher(family, settings, towers[0], store, self.metrics, self._queue_redis)
            self._pipeline = Pipeline(settings, reader, store, batcher, self.metrics)
            self._batchers.append(batcher)
        self.servicer = VisionServicer(family, settings, towers[0], self._pipeline, embedder)

        # No message may be much larger than a request's files.
        message_limit = min(int(settings.max_request_mb * 2**20 * 1.5) + 2**24, rpc.MAX_MESSAGE_BYTES)
        options = {**dict(rpc.SERVER_OPTIONS), "grpc.max_receive_message_length": message_limit}
        self._server = grpc.aio.server(options=list(options.items()))
        self._health = health_aio.HealthServicer()
        servicer: Any = self.servicer  # the generated base class has no form for a handler that writes
        vision_pb2_grpc.add_VisionServicer_to_server(servicer, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = (
            _SERVICE,
            health_pb2.DESCRIPTOR.services_by_name["Health"].full_name,
            reflection.SERVICE_NAME,
        )
        reflection.enable_server_reflection(names, self._server)
        self.address = _join(_reachable_host(settings), self._listen(credentials))
        self._info: dict[str, Any] = {"address": self.address}
        self._facts = embedder.family.facts() if embedder else ModelFacts()
        self._facts.tower_fingerprint = family.checkpoint.tower_fingerprint
        self._reported: set[str] = set()

    async def run(self, stop: asyncio.Future[Any]) -> None:
        for tower in self._towers:
            tower.on_fallback = self._report_encoder
        self._report_encoder()
        for batcher in self._batchers:
            batcher.start()
        await self._health.set(_SERVICE, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        breaks = [tower.broken for tower in self._towers]
        try:
            async with Announcer(
                self._queue_redis,
                "encoder",
                self._settings.model,
                self._info,
                self.metrics,
                facts=self._facts,
            ):
                log.info("the vision service listens on %s", self.address)
                await asyncio.wait([stop, *breaks], return_when=asyncio.FIRST_COMPLETED)
                await self._health.enter_graceful_shutdown()
        finally:
            causes = [each.result() for each in breaks if each.done()]
            # A call that outlasts the drain ends as UNAVAILABLE, and its worker takes it to another encoder.
            await self._server.stop(
                min(1, self._settings.drain_seconds) if causes else self._settings.drain_seconds
            )
            for batcher in self._batchers:
                await batcher.stop()
            await flush_metrics(self.metrics, self._queue_redis)
            if self._pipeline:
                await self._pipeline.reader.close()
            await self._queue.close()
            await self._cache_redis.aclose()
            await self._queue_redis.aclose()
        if causes := [each.result() for each in breaks if each.done()]:
            raise Unavailable(f"the encoder has stopped: {causes[0]}")

    def _listen(self, credentials: grpc.ServerCredentials | None) -> int:
        settings = self._settings
        address = _join(settings.host, settings.grpc_port)
        try:
            if credentials:
                return self._server.add_secure_port(address, credentials)
            return self._server.add_insecure_port(address)
        except RuntimeError:
            causes = "the port is taken (--grpc-port), or the address is not this machine's (--host)"
            if credentials:
                causes += ", or the TLS certificate and key are not a pair in PEM"
            raise ConfigError(f"cannot listen on {address}: {causes}") from None

    def _report_encoder(self) -> None:
        encoder = self._towers[0].encoder
        passed_over = {name: why for tower in self._towers for name, why in tower.passed_over.items()}
        if self.embedder:
            self._facts.MergeFrom(
                ModelFacts(backend=encoder.name, device=encoder.device, precision=encoder.precision)
            )
        self._info.update(encoder=encoder.name, device=encoder.device, precision=encoder.precision)
        log.info("encoding with %s on %s in %s", encoder.name, encoder.device, encoder.precision)
        for name in passed_over.keys() - self._reported:
            self.metrics.count("encoder_fallbacks", encoder=name, reason=passed_over[name].reason[:120])
        self._reported.update(passed_over)


def _abandon_start() -> NoReturn:
    """Exit at once: the opening thread cannot be interrupted, and would go on to build the next encoder."""
    for builder in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            builder.kill()
    os._exit(0)


def _credentials(settings: Settings) -> grpc.ServerCredentials | None:
    certificate, key = settings.grpc_tls_cert, settings.grpc_tls_key
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise ConfigError("TLS needs both --grpc-tls-cert and --grpc-tls-key")
    try:
        return grpc.ssl_server_credentials([(key.read_bytes(), certificate.read_bytes())])
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename} for TLS: {error.strerror}") from None


def _reachable_host(settings: Settings) -> str:
    if settings.advertise_host or settings.host.strip("[]") not in ("0.0.0.0", "::", ""):
        return settings.advertise_host or settings.host
    # An address where there is one: other pods cannot resolve a pod's name.
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        log.warning("this machine's name has no address, so only it can find this encoder (--advertise-host)")
        return "127.0.0.1"


def _join(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
