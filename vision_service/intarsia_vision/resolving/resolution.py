"""One call's work: first what its files hold, then an embedding for each of their pieces.

Nothing reaches the tower until every file is known, so a request past a limit costs no tower pass.
Pieces are cut while their picture is at hand if the backlog has room. Otherwise the file is decoded
again once it has: nobody waits for the backlog while holding a picture, or the reverse.

A video's size is known before its frames are. It is checked then, and each frame goes to the tower at once.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from PIL import Image

from intarsia.errors import ImageError, IntarsiaError, Unavailable, prompt_too_long
from intarsia.settings import Settings
from intarsia.store.embeddings import EmbeddingStore
from intarsia.telemetry.metrics import Metrics
from intarsia_media.budget import MemoryBudget
from intarsia_runtime.models.base import Moment
from intarsia_vision.batching.batcher import Batcher, Caller, Encoded, Flight, Outcome
from intarsia_vision.encoders.base import Embeddings, Pixels
from intarsia_vision.resolving.files import VIDEO_ADVICE, Decoded, File, FileReader, PlannedPage, explain_size
from intarsia_vision.resolving.preprocess import cut_from_frames

_FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Pipeline:
    """What all calls share."""

    settings: Settings
    reader: FileReader
    store: EmbeddingStore
    batcher: Batcher
    metrics: Metrics


@dataclass(frozen=True)
class Ready:
    key: str
    cached: bool
    stored: bool
    embedding: Embeddings | None  # None only if it was cached and no tensors were asked for


class Resolution:
    def __init__(
        self, pipeline: Pipeline, backlog: MemoryBudget, is_background: bool, precision: str, job_id: str = ""
    ) -> None:
        self._settings, self._reader, self._metrics = pipeline.settings, pipeline.reader, pipeline.metrics
        self._store, self._batcher = pipeline.store, pipeline.batcher
        self._precision, self._job_id = precision, job_id
        self._caller = Caller(is_background)
        self._backlog = MemoryBudget(backlog.capacity // 2, backlog)  # one large call leaves room for others
        self._reserved = 0  # bytes of the backlog that no flight has taken over yet
        self._files: Sequence[File] = ()
        self._stored: set[str] = set()
        self._cut: dict[str, Pixels] = {}
        self._shapes: dict[str, tuple[int, int]] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._bytes_read = self._num_pages = self._max_tokens = 0
        self._video_tokens = self._video_tiles = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._batcher.leave(self._caller)
        self._cut.clear()
        self._release(self._reserved)

    async def survey(self, files: Sequence[File], max_tokens: int = 0) -> None:
        """Fill in each file's hash and pages. Videos that alone pass `max_tokens` are not decoded."""
        self._files, self._num_pages, self._max_tokens = files, len(files), max_tokens
        self._check_pages()
        slots = asyncio.Semaphore(_FILES_AT_ONCE)

        async def survey_one(file: File) -> None:
            async with slots:
                try:
                    await self._survey(file)
                except IntarsiaError as error:
                    raise file.blame(error) from None

        try:
            async with asyncio.TaskGroup() as group:
                for file in files:
                    group.create_task(survey_one(file))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if (tiles := sum(len(file.keys) for file in files)) > (limit := self._settings.max_tiles):
            raise ImageError(
                f"the request's images make {tiles} tiles, and the limit is {limit} (--max-tiles); "
                f"send fewer, or lower their detail{explain_size(files)}"
            )

    async def pieces(self, include_tensors: bool) -> AsyncGenerator[Ready, None]:
        """Every piece of the surveyed files, in order, each as soon as it and those before it are ready."""
        keys = dict.fromkeys(key for file in self._files for key in file.keys)
        keys = {key: None for key in keys if key not in self._outcomes}  # frames are under way already
        cached: dict[str, Embeddings | None] = {key: None for key in keys if key in self._stored}
        if include_tensors:
            values = zip(cached, await self._store.get(list(cached), self._shapes), strict=True)
            cached = {key: embedding for key, embedding in values if embedding is not None}
        self._metrics.count("tile_cache_hits", len(cached))
        loop = asyncio.get_running_loop()
        unfed = {key: None for key in keys if key not in cached}
        self._outcomes |= {key: loop.create_future() for key in unfed}
        feeder = asyncio.create_task(self._feed(unfed))
        try:
            for file in self._files:
                for key in file.keys:
                    if key in cached:
                        yield Ready(key, True, True, cached[key])
                        continue
                    outcome = self._outcomes[key]
                    while not outcome.done():
                        if feeder.done():
                            feeder.result()
                        waited: list[asyncio.Future[Any]] = [outcome] if feeder.done() else [outcome, feeder]
                        await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
                    if isinstance(result := outcome.result(), IntarsiaError):
                        raise file.blame(result)
                    yield Ready(key, False, result.stored, result.embedding)
        finally:
            feeder.cancel()
            await asyncio.gather(feeder, return_exceptions=True)

    async def _survey(self, file: File) -> None:
        file.validate()
        recalled: dict[str, list[PlannedPage]] = {}

        async def have(content_hash: str) -> bool:
            """Whether every piece can be had without the file's bytes."""
            if content_hash not in recalled:
                recalled[content_hash] = await self._recall(content_hash, file)
            pages = recalled[content_hash]
            return bool(pages) and all(self._is_provided(key) for page in pages for key in page.keys)

        if file.data is not None or not file.content_hash or not await have(file.content_hash):
            await self._reader.read(file, self._job_id, have)
            self._count_bytes(len(file.data or b""))
        if not (pages := recalled.get(file.content_hash, [])):
            async with self._reader.turn(file, self._precision):
                if not (pages := await self._recall(file.content_hash, file)):
                    await self._decode(file)
        for page in pages:
            self._add_page(file, page)

    async def _recall(self, content_hash: str, file: File) -> list[PlannedPage]:
        pages, stored = await self._reader.recall(content_hash, file.source, self._precision)
        self._stored |= stored
        return pages

    async def _decode(self, file: File) -> None:
        async with aclosing(self._pictures(file, self._admit)) as pictures:
            async for page, images in pictures:
                self._add_page(file, page)
                self._stored |= await self._store.present(page.keys)
                sizes = {key: size for key, size in page.sizes.items() if not self._is_provided(key)}
                if sizes and self._backlog.try_reserve(sum(sizes.values())):
                    self._reserved += sum(sizes.values())
                    await self._cut_from(images, page, sizes)
                    if page.frames:
                        self._send_ahead(page, sizes)
                del images  # the decoder stops counting it when the next is asked for
        await self._reader.remember(file, self._precision)

    def _pictures(
        self, file: File, select: Callable[[list[Moment]], list[Moment]]
    ) -> AsyncGenerator[Decoded, None]:
        if file.source.is_video:
            return self._reader.decode_video(file, self._precision, select)
        return self._reader.decode(file, self._precision)

    def _admit(self, moments: list[Moment]) -> list[Moment]:
        self._video_tokens += sum(len(moment.plan.token_ids) for moment in moments)
        self._video_tiles += sum(len(moment.plan.pieces) for moment in moments)
        if 0 < self._max_tokens < self._video_tokens:
            error = prompt_too_long(self._video_tokens, self._max_tokens)
            raise type(error)(f"{error.message}; {VIDEO_ADVICE}", error.param)
        if self._video_tiles > (limit := self._settings.max_tiles):
            raise ImageError(
                f"the request's frames make {self._video_tiles} tiles, and the limit is {limit} "
                f"(--max-tiles); {VIDEO_ADVICE}"
            )
        return moments

    def _send_ahead(self, page: PlannedPage, keys: Collection[str]) -> None:
        for key in keys:
            if key not in self._outcomes:  # another of the call's videos may have the same frame
                self._outcomes[key] = asyncio.get_running_loop().create_future()
                self._board(page, key)
            self._cut.pop(key, None)

    def _is_provided(self, key: str) -> bool:
        return key in self._stored or key in self._cut or key in self._outcomes or self._batcher.has(key)

    async def _cut_from(
        self, images: Sequence[Image.Image], page: PlannedPage, keys: Collection[str]
    ) -> None:
        pieces = {key: piece for key, piece in zip(page.keys, page.plan.pieces, strict=True) if key in keys}
        cut = await asyncio.to_thread(cut_from_frames, images, list(pieces.values()))
        self._cut.update(zip(pieces, cut, strict=True))

    async def _feed(self, unfed: dict[str, None]) -> None:
        """Get every missing piece into the batcher."""
        self._hand_over(unfed)
        for file in self._files:
            if file.is_upload or unfed.keys().isdisjoint(file.keys):
                file.data = None
        for file in self._files:
            try:
                while keys := [key for key in file.keys if key in unfed]:
                    await self._feed_from(file, keys, unfed)
            except IntarsiaError as error:
                raise file.blame(error) from None
            file.data = None

    async def _feed_from(self, file: File, keys: Sequence[str], unfed: dict[str, None]) -> None:
        """Feed the first of `keys`, as many as the backlog can hold."""
        sizes, total = {key: size for page in file.pages for key, size in page.sizes.items()}, 0
        chunk: list[str] = []
        for key in dict.fromkeys(keys):
            if chunk and total + sizes[key] > self._backlog.capacity:
                break
            chunk.append(key)
            total += sizes[key]
        await self._backlog.reserve(total)
        self._reserved += total
        # Someone else may have made them meanwhile.
        for key, embedding in zip(chunk, await self._store.get(chunk, self._shapes), strict=True):
            if embedding is not None:
                self._outcomes[key].set_result(Encoded(embedding, stored=True))
                del unfed[key]
        if wanted := {key for key in chunk if key in unfed and not self._batcher.has(key)}:
            if file.data is None:
                await self._reader.read(file, self._job_id)
            await self._cut_again(file, wanted)
        self._hand_over(unfed)

    async def _cut_again(self, file: File, wanted: set[str]) -> None:
        pages = [page for page in file.pages if not (page.frames and wanted.isdisjoint(page.keys))]
        planned, frames = iter(pages), {page.frames for page in pages}
        pictures = self._pictures(file, lambda moments: [each for each in moments if each.frames in frames])
        async with aclosing(pictures):
            async for page, images in pictures:
                if page != next(planned, None):
                    break
                await self._cut_from(images, page, wanted)
                del images
                if wanted <= self._cut.keys():
                    return
        # Another machine's decoder, or a PDF that draws the date, gave the layout that was recalled.
        await self._reader.forget(file, self._precision)
        raise Unavailable("it decoded to other pixels than before; try again")

    def _hand_over(self, unfed: dict[str, None]) -> None:
        """Join the flights that exist, and start one for each piece that is cut."""
        for page in (page for file in self._files for page in file.pages):
            for key in page.keys:
                if key in unfed and (self._batcher.has(key) or key in self._cut):
                    self._board(page, key)
                    del unfed[key]
        self._cut.clear()
        self._release(self._reserved)

    def _board(self, page: PlannedPage, key: str) -> None:
        if self._batcher.has(key):
            self._batcher.join(key, self._caller, self._outcomes[key])
            return
        size = page.sizes[key]
        self._reserved -= size
        flight = Flight(key, self._cut[key], page.shapes[key], partial(self._backlog.release, size))
        self._batcher.submit(flight, self._caller, self._outcomes[key])

    def _release(self, size: int) -> None:
        self._reserved -= size
        self._backlog.release(size)

    def _add_page(self, file: File, page: PlannedPage) -> None:
        # Each file's first page is counted from the start, and a video or a page's slices count as one.
        self._num_pages += bool(file.pages) and page.page.slice_number <= 1 and not page.frames
        self._check_pages()
        file.pages.append(page)
        self._shapes |= page.shapes

    def _check_pages(self) -> None:
        if self._num_pages > (limit := self._settings.max_images):
            raise ImageError(
                f"the request has {self._num_pages} images or more, pages included, "
                f"and the limit is {limit} (--max-images)"
            )

    def _count_bytes(self, size: int) -> None:
        self._bytes_read += size
        if self._bytes_read > (limit := int(self._settings.max_request_mb * 2**20)):
            raise ImageError(
                f"it brings the request's files to {self._bytes_read:,} bytes, "
                f"and the limit is {limit:,} (--max-request-mb)"
            )
