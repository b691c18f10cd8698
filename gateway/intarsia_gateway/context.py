"""What one gateway process holds. None of it outlasts a request or differs from what Redis says."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from redis.asyncio import Redis

from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.telemetry.metrics import Metrics
from intarsia_gateway.catalog import Catalog
from intarsia_gateway.http.bodies import BodyBudget
from intarsia_gateway.storage.batches import OpenAIBatchStore
from intarsia_gateway.storage.files import FileStore
from intarsia_gateway.storage.kept_uploads import KeptUploads

if TYPE_CHECKING:
    from intarsia.client.embedders import Embedders
    from intarsia_gateway.documents.converters import Converters


class Gateway:
    def __init__(self, redis: Redis, settings: Settings) -> None:
        self.redis = redis
        self.settings = settings
        self.queue = JobQueue(redis, settings)
        self.catalog = Catalog(redis, settings)
        self.files = FileStore(redis, settings)
        self.kept_uploads = KeptUploads(redis, settings)
        self.batches = OpenAIBatchStore(redis, settings)
        self.bodies = BodyBudget(settings)
        self.batch_created = asyncio.Event()
        self.metrics = Metrics()
        self.metrics.gauge("open_streams", 0)
        self._cut_offs: set[asyncio.Future[None]] = set()

    @cached_property
    def embedders(self) -> "Embedders":
        from intarsia.client.embedders import Embedders  # here, since it loads gRPC

        return Embedders(self.settings, self.redis, self.queue)

    @cached_property
    def converters(self) -> "Converters":
        from intarsia_gateway.documents.converters import Converters  # here, since it loads Pillow

        return Converters(self.settings)

    async def close(self) -> None:
        if "converters" in vars(self):
            self.converters.close()
        if "embedders" in vars(self):
            await self.embedders.aclose()
        await self.queue.close()

    @contextmanager
    def open_reply(self) -> Iterator[asyncio.Future[None]]:
        """Counts a reply that follows a job. The future is done when the gateway can wait no longer."""
        cut_off: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._cut_offs.add(cut_off)
        self.metrics.gauge("open_streams", len(self._cut_offs))
        try:
            yield cut_off
        finally:
            self._cut_offs.remove(cut_off)
            self.metrics.gauge("open_streams", len(self._cut_offs))

    def cut_off_replies(self) -> None:
        for cut_off in self._cut_offs:
            if not cut_off.done():
                cut_off.set_result(None)
