"""The files that a call names: their bytes, their pages, and the keys of their pieces."""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from weakref import WeakValueDictionary

from PIL import Image

from intarsia.clips import Clip
from intarsia.errors import ImageError, IntarsiaError, InvalidRequest, NotFound
from intarsia.jobs.builder import MAX_FPS, noun_of
from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.store.codec import Page, embedding_key, layout_key
from intarsia.store.embeddings import EmbeddingStore
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.common_pb2 import Detail, ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_media.fetching.urls import redact
from intarsia_runtime.models.base import ImagePlan, Moment, TowerFamily
from intarsia_vision.resolving.planning import Planner, slicing_advice
from intarsia_vision.resolving.preprocess import cut_slice, hash_pixels, piece_bytes
from intarsia_vision.resolving.video_planning import VideoPlanner

_UPLOAD = "upload:"
VIDEO_ADVICE = "a lower `num_frames` or `fps` makes a video take less"
_SHA256 = re.compile("[0-9a-f]{64}")


@dataclass(frozen=True)
class PlannedPage:
    page: Page
    plan: ImagePlan
    keys: list[str]  # of the plan's pieces
    shapes: dict[str, tuple[int, int]]  # of their embeddings
    frames: tuple[int, ...] = ()  # of a video

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes in each piece's pixels."""
        pieces = zip(self.keys, self.plan.pieces, strict=True)
        return {key: piece_bytes(piece) * max(1, len(self.frames)) for key, piece in pieces}


# A page with its picture, or with its frames.
Decoded = tuple[PlannedPage, Sequence[Image.Image]]


@dataclass(eq=False)
class File:
    number: int  # in its call, counted from 1
    source: ImageSource
    data: bytes | None = None
    content_hash: str = ""  # once it is known, no other content is accepted
    pages: list[PlannedPage] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return [key for page in self.pages for key in page.keys]

    @property
    def is_upload(self) -> bool:
        return self.source.url.startswith(_UPLOAD)

    def blame(self, error: IntarsiaError) -> IntarsiaError:
        is_remote = self.source.url[:8].lower().startswith(("http://", "https://"))
        where = f" ({redact(self.source.url)})" if is_remote else ""
        return type(error)(f"{noun_of(self.source)} {self.number}{where}: {error.message}", error.param)

    def validate(self) -> None:
        """Also takes the content's hash from the request, where that gives it."""
        source = self.source
        if source.detail not in Detail.values():
            raise InvalidRequest(f"its detail is {source.detail}, which names no level")
        if 0 < source.max_pixels < source.min_pixels:
            raise InvalidRequest("its min_pixels is above its max_pixels", "min_pixels")
        if not 0 <= source.fps <= MAX_FPS:
            raise InvalidRequest(f"its fps is {source.fps}, and must be from 0 to {MAX_FPS}", "fps")
        if self.data is None and not source.url:
            raise ImageError("it has neither a URL nor data")
        if self.data is not None and source.url:
            raise ImageError("it has both a URL and data; give one")
        self.content_hash = source.content_hash.lower()
        if self.content_hash and not _SHA256.fullmatch(self.content_hash):
            raise ImageError("its content_hash is not a SHA-256 in hex")
        if self.is_upload:
            if not _SHA256.fullmatch(named := source.url.removeprefix(_UPLOAD)):
                raise ImageError("its upload handle does not hold a SHA-256 in hex")
            self.accept(named)

    def accept(self, content_hash: str) -> None:
        if self.content_hash not in ("", content_hash):
            raise ImageError(
                f"its content has changed: the bytes have the SHA-256 {content_hash}, "
                f"and the request needs {self.content_hash}"
            )
        self.content_hash = content_hash


def explain_size(files: Sequence[File]) -> str:
    """An ending for the message that a request is too large."""
    if any(file.source.is_video for file in files):
        return f"; {VIDEO_ADVICE}"
    sliced = ((file, size) for file in files for page in file.pages if (size := page.page.whole_size))
    return next((f"; image {file.number} {slicing_advice(size)}" for file, size in sliced), "")


class FileReader:
    """Serves all calls. `precision` is the encoder's, and goes into every key."""

    def __init__(
        self,
        family: TowerFamily,
        settings: Settings,
        store: EmbeddingStore,
        queue: JobQueue,
        metrics: Metrics,
    ) -> None:
        self._settings = settings
        self._family, self._store, self._queue, self._metrics = family, store, queue, metrics
        self._model = family.tower_key
        self._planner = Planner(family, settings)
        self._fetcher, self._decoder = Fetcher(settings), ImageDecoder(settings)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @cached_property
    def _video_planner(self) -> VideoPlanner:
        return VideoPlanner(self._family, self._settings, self._planner.pixels_per_token)

    async def close(self) -> None:
        await self._fetcher.close()

    async def read(
        self, file: File, job_id: str, have: Callable[[str], Awaitable[bool]] | None = None
    ) -> None:
        """Set the file's hash, and its data unless `have` says of the hash that none is needed."""
        started = time.perf_counter()
        if file.is_upload:
            with suppress(NotFound):
                file.data = await self._queue.read_upload(job_id, file.source.url)
            if file.data is None:
                raise ImageError("its upload is not stored with an unfinished job of this call's job_id")
        if file.data is None:
            fetched = await self._fetcher.fetch(file.source.url, have, file.source.is_video)
            file.data, content_hash = fetched.data, fetched.content_hash
        else:  # an upload's handle is checked too, or one job could poison the cache for all
            content_hash = (await asyncio.to_thread(hashlib.sha256, file.data)).hexdigest()
        file.accept(content_hash)
        self._metrics.observe("fetch_seconds", time.perf_counter() - started)

    async def decode(self, file: File, precision: str) -> AsyncGenerator[Decoded, None]:
        assert file.data is not None
        pictures = self._decoder.decode(
            file.data, file.source, partial(self._planner.needed_size, file.source)
        )
        async with aclosing(pictures):
            async for picture in pictures:
                self._metrics.count("images_decoded")
                size = picture.width, picture.height
                boxes = self._planner.slices(*size, file.source)
                for index, box in enumerate(boxes):
                    image, is_slice = picture.image, len(boxes) > 1
                    if is_slice:
                        image = await asyncio.to_thread(cut_slice, image, box, *size)
                    page = Page(
                        box.right - box.left,
                        box.bottom - box.top,
                        await asyncio.to_thread(hash_pixels, image),
                        text="" if index else picture.text,
                        is_drawn=picture.is_drawn,
                        slice_number=index + is_slice,
                        whole_size=f"{picture.width}x{picture.height}" if is_slice else "",
                    )
                    yield self._plan(page, file.source, precision), [image]

    async def decode_video(
        self, file: File, precision: str, select: Callable[[list[Moment]], Iterable[Moment]]
    ) -> AsyncGenerator[Decoded, None]:
        """`select` sees the whole plan before a frame is decoded, and says which of it is wanted."""
        assert file.data is not None
        async with self._decoder.open_video(file.data) as (clip, frame_at):
            for moment in select(self._video_planner.plan(clip, file.source)):
                frames = [await frame_at(number) for number in moment.frames]
                self._metrics.count("images_decoded", len(frames))
                hashes = [await asyncio.to_thread(hash_pixels, frame) for frame in frames]
                page = Page(
                    clip.width,
                    clip.height,
                    "+".join(hashes),
                    num_frames=clip.num_frames,
                    frame_rate=clip.frame_rate,
                )
                yield self._with_keys(page, moment.plan, precision, moment.frames), frames

    async def recall(
        self, content_hash: str, source: ImageSource, precision: str
    ) -> tuple[list[PlannedPage], set[str]]:
        """The file's pages if it was decoded before, and those of its keys that are stored."""
        if not (found := await self._store.get_layout(self._layout_key(content_hash, source, precision))):
            return [], set()
        pages, stored = found
        if not source.is_video:
            return [self._plan(page, source, precision) for page in pages], stored
        clip = Clip(pages[0].width, pages[0].height, pages[0].num_frames, pages[0].frame_rate)
        moments = zip(pages, self._video_planner.plan(clip, source), strict=True)
        return [self._with_keys(page, each.plan, precision, each.frames) for page, each in moments], stored

    def ignored_fields(self, file: File) -> list[str]:
        """Those of a surveyed file's options that cannot apply, though the model sees the right picture."""
        is_one_size = not self._planner.pixels_per_token or (
            file.source.is_video and self._family.frames_have_one_size
        )
        names = ["max_pixels", "min_pixels"] if is_one_size else []
        names += ["pages"] if file.source.is_video else ["fps", "num_frames"]
        names += [] if file.pages[0].page.is_drawn else ["dpi"]
        return [name for name in names if getattr(file.source, name)]

    def turn(self, file: File, precision: str) -> asyncio.Lock:
        """Held while a file is first decoded, so that calls which bring it at once decode it once."""
        return self._turns.setdefault(
            self._layout_key(file.content_hash, file.source, precision), asyncio.Lock()
        )

    async def remember(self, file: File, precision: str) -> None:
        key = self._layout_key(file.content_hash, file.source, precision)
        await self._store.put_layout(key, [page.page for page in file.pages], file.keys)

    async def forget(self, file: File, precision: str) -> None:
        await self._store.delete(self._layout_key(file.content_hash, file.source, precision))

    def _layout_key(self, content_hash: str, source: ImageSource, precision: str) -> str:
        options = (source.detail, source.max_pixels, source.min_pixels, source.pages, source.dpi)
        rules = (self._decoder.fingerprint, self._planner.fingerprint)
        if source.is_video:
            choice = (source.fps, source.num_frames, self._video_planner.fingerprint)
            return layout_key(content_hash, options, rules, choice, self._model, precision)
        return layout_key(content_hash, options, rules, self._model, precision)

    def _plan(self, page: Page, source: ImageSource, precision: str) -> PlannedPage:
        return self._with_keys(page, self._planner.plan(page.width, page.height, source), precision)

    def _with_keys(
        self, page: Page, plan: ImagePlan, precision: str, frames: tuple[int, ...] = ()
    ) -> PlannedPage:
        keys = [embedding_key(page.pixel_hash, piece.steps, self._model, precision) for piece in plan.pieces]
        width = self._family.embedding_width
        shapes = {key: (piece.rows, width) for key, piece in zip(keys, plan.pieces, strict=True)}
        return PlannedPage(page, plan, keys, shapes, frames)
