"""The gateway process."""

import asyncio
import gc
import logging
import math
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.transport.connections import check, queue_redis
from intarsia.transport.exposure import refuse_if_exposed
from intarsia.transport.fleet import Announcer
from intarsia_gateway.app import create_app
from intarsia_gateway.context import Gateway
from intarsia_gateway.openai.batch.runner import run_batches

log = logging.getLogger(__name__)

# Longer than the idle limit of common clients and load balancers, so that they close first.
IDLE_CONNECTION_SECONDS = 75
BACKLOG = 4096
TICK_SECONDS = 0.33


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers raise the signal again after the drain, which would skip the clean-up."""
        yield

    async def main_loop(self) -> None:
        """uvicorn's own ticks ten times a second, which is most of an idle gateway's work."""
        while not await self.on_tick(0):  # tick 0 also renews the Date header
            await asyncio.sleep(TICK_SECONDS)


async def serve(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT, then gives open requests `drain_seconds`. A second signal ends them."""
    refuse_if_exposed(settings, "api_key")
    _allow_many_connections()
    with _listen(settings) as listener:
        async with queue_redis(settings) as redis:
            await check(redis)
            gateway = Gateway(redis, settings)
            host, port = listener.getsockname()[:2]
            address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            info = {"address": address, "aliases": settings.aliases, "default_model": settings.default_model}
            announcer = Announcer(redis, "gateway", "", info, gateway.metrics)
            async with announcer, asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(gateway.catalog.watch())
                batches = tasks.create_task(run_batches(gateway))
                log.info("listening on %s", address)
                await _serve_http(gateway, listener, batches)
                watcher.cancel()
            await gateway.close()


async def _serve_http(gateway: Gateway, listener: socket.socket, batches: asyncio.Task[None]) -> None:
    loop, drain_seconds = asyncio.get_running_loop(), gateway.settings.drain_seconds
    config = uvicorn.Config(
        create_app(gateway),
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,  # its lines hold query strings
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=math.ceil(drain_seconds) + 2,  # for clients that have stopped reading
    )
    server = _Server(config)
    gc.freeze()  # a full collection over the libraries' objects would be a gap in every stream

    def stop() -> None:
        loop.call_later(0 if server.should_exit else drain_seconds, gateway.cut_off_replies)
        server.should_exit = True
        if not batches.cancelling():
            batches.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    await server.serve([listener])


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=BACKLOG)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(
            f"cannot listen on {settings.host}:{settings.port}: {reason} (--host, --port)"
        ) from None


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 descriptors is about a thousand streams."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
