"""A search's calls on its embedder, wherever that runs."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from intarsia.errors import ConfigError, ImageError, InvalidRequest, Unavailable, wrong_task
from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.transport.offers import Offers
from intarsia.v1.common_pb2 import PRIORITY_BATCH, PURPOSE_DOCUMENT, PURPOSE_QUERY, ImageSource
from intarsia.v1.fleet_pb2 import TASK_EMBED
from intarsia.v1.vision_pb2 import EmbedInput, VectorInput, VectorsReply, VectorsRequest
from intarsia_media.budget import MemoryBudget
from intarsia_pipelines.runs.own_stack import fleet_or_stack
from intarsia_pipelines.searching.index import Content
from intarsia_pipelines.searching.indexing import FILES_AT_ONCE
from intarsia_pipelines.searching.options import DEFAULT_MODEL

log = logging.getLogger(__name__)

PAGES_AT_ONCE = 16
CACHE_MB = 16

Send = Callable[[VectorsRequest], Awaitable[VectorsReply]]


def fleet_model(offers: Offers, named: str) -> str:
    """The one that was named, or else the default, or else the only one that embeds images."""
    able = [n for n, offer in offers.models.items() if offer.facts.task == TASK_EMBED and offer.sees_images]
    model = offers.named(named or DEFAULT_MODEL) or (able[0] if len(able) == 1 and not named else "")
    if model not in offers.models:
        hint = f"--model can be {', '.join(able)}" if able else "serve it with --model"
        raise Unavailable(f"{named or DEFAULT_MODEL} is not served; {hint}")
    return model


class Embedder:
    def __init__(self, send: Send, settings: Settings) -> None:
        self._send, self._settings = send, settings
        self._counting = asyncio.Semaphore(2)  # a PDF's pages are counted by a process
        self._calls = MemoryBudget(FILES_AT_ONCE)
        self.fingerprint = ""  # from the first reply

    async def of_words(self, words: str) -> VectorsReply:
        request = VectorsRequest(inputs=[VectorInput(text=words)], purpose=PURPOSE_QUERY, truncate=True)
        if (reply := await self._call(request)).rows[0].truncated:
            log.warning("the model reads only the first %d tokens of the query", reply.rows[0].tokens)
        return reply

    async def of_example(self, data: bytes) -> VectorsReply:
        return await self._call(_picture_request(data, "1"))

    async def content_of(self, data: bytes) -> Content:
        from intarsia_media.pages import count_pages  # here, since most searches find nothing new

        if not data:
            return Content(error="the file is empty")
        try:
            async with self._counting:
                num_pages = await asyncio.to_thread(count_pages, data, self._settings)
        except ImageError as error:
            return Content(error=error.message)
        pages = range(1, num_pages + 1) if num_pages else range(1)
        parts = [
            await self._of(data, pages[at : at + PAGES_AT_ONCE]) for at in range(0, len(pages), PAGES_AT_ONCE)
        ]
        return _joined(parts)

    async def _of(self, data: bytes, pages: range) -> Content:
        from intarsia_pipelines.searching.ranking import stored_vectors

        request = _picture_request(data, f"{pages[0]}-{pages[-1]}" if pages[0] else "")
        request.priority = PRIORITY_BATCH
        try:
            return Content(dict(zip(pages, stored_vectors(await self._call_or_blame(request)), strict=True)))
        except InvalidRequest as error:
            if len(pages) > 1:  # one bad page should not cost the others
                return _joined([await self._of(data, range(page, page + 1)) for page in pages])
            if not isinstance(error, ImageError):
                raise
            return Content(error=cause_of(error))

    async def _call_or_blame(self, request: VectorsRequest) -> VectorsReply:
        """A call that saw encoders die goes again alone, so that one file cannot stop every run."""
        from intarsia.transport.vision_pool import EncoderLost

        for share in (1, self._calls.capacity):
            with suppress(EncoderLost):
                async with self._calls.hold(share):
                    return await self._call(request)
        raise ImageError("the encoder died each time that it read this")

    async def _call(self, request: VectorsRequest) -> VectorsReply:
        request.model = self._settings.model
        reply = await self._send(request)
        self.fingerprint = self.fingerprint or reply.fingerprint
        if reply.fingerprint != self.fingerprint:
            raise ConfigError(f"the fleet runs {request.model} with two different sets of weights")
        return reply


@asynccontextmanager
async def open_embedder(settings: Settings) -> AsyncIterator[Embedder]:
    # The index is a search's cache. A stack of its own leaves alone the one that other commands keep.
    own = {"data_dir": settings.data_dir / "search", "cache_mb": CACHE_MB, "encoders": settings.encoders or 1}
    if "encoder_nice" not in settings.model_fields_set:  # there is no stream to give way to
        own["encoder_nice"] = 0
    async with fleet_or_stack(settings.model_copy(update=own)) as fleet:
        if offer := (await fleet.offers()).models.get(settings.model):
            if offer.facts.task != TASK_EMBED:
                raise wrong_task(offer.name, offer.facts.task, TASK_EMBED)
            if not offer.sees_images:
                raise InvalidRequest(f"{offer.name} embeds only text; {DEFAULT_MODEL} embeds pictures too")
        if not isinstance(fleet.queue, JobQueue):
            yield Embedder(fleet.queue.vectors, settings)  # type: ignore[attr-defined]
            return
        from intarsia.client.embedders import Embedders

        async with aclosing(Embedders(settings, fleet.redis, fleet.queue)) as embedders:
            yield Embedder(embedders.vectors, settings)


def cause_of(error: ImageError) -> str:
    return error.message.removeprefix("image 1: ")


def _picture_request(data: bytes, pages: str) -> VectorsRequest:
    image = EmbedInput(source=ImageSource(pages=pages), data=data)
    return VectorsRequest(inputs=[VectorInput(image=image)], purpose=PURPOSE_DOCUMENT)


def _joined(parts: list[Content]) -> Content:
    items = {page: data for part in parts for page, data in part.items.items()}
    error = next((part.error for part in parts if part.error), "")
    return Content(items, f"{error} (its other pages are searched)" if error and items else error)
