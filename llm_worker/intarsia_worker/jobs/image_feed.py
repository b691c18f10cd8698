"""Gets one job's layout and embeddings from the vision service, through failures of it and of the store."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from intarsia.errors import IntarsiaError, Unavailable
from intarsia.store.embeddings import EmbeddingStore
from intarsia.tensors import FloatArray, array_from_tensor
from intarsia.transport.vision_pool import VisionPool
from intarsia.v1.vision_pb2 import Layout, Piece, PieceReady, ResolveRequest
from intarsia_worker.jobs.held_embeddings import HeldEmbeddings

FIRST_RETRY_SECONDS = 0.02
MAX_RETRY_SECONDS = 0.5

# Given a call's failure, and the seconds waited since the last reply.
RetryPolicy = Callable[[Unavailable, float], bool]


@dataclass(frozen=True)
class ReadyPiece:
    index: int
    embedding: FloatArray
    was_cached: bool


class ImageFeed:
    """Its reader reserves room in `held` for the layout's pieces before it asks for the next reply."""

    def __init__(
        self,
        vision: VisionPool,
        store: EmbeddingStore,
        held: HeldEmbeddings,
        request: ResolveRequest,
        width: int,
    ) -> None:
        self._vision = vision
        self._store = store
        self._held = held
        self._keys: list[str] = []  # of the first layout's pieces
        self._request = request
        self._width = width
        self._layout: Layout | None = None
        self._missing: set[int] = set()

    async def replies(self, may_retry: RetryPolicy) -> AsyncGenerator[Layout | ReadyPiece]:
        """The layout, then each piece once. Raises Unavailable once `may_retry` says no."""
        waited, pause = 0.0, FIRST_RETRY_SECONDS
        while self._layout is None or self._missing:
            try:
                async with aclosing(self._call()) as replies:
                    async for reply in replies:
                        waited, pause = 0.0, FIRST_RETRY_SECONDS
                        yield reply
            except Unavailable as error:
                if not may_retry(error, waited):
                    raise
                await asyncio.sleep(pause)
                waited, pause = waited + pause, min(2 * pause, MAX_RETRY_SECONDS)

    async def _call(self) -> AsyncGenerator[Layout | ReadyPiece]:
        had_tensors = self._request.include_tensors
        async with self._vision.stub() as stub:
            call = stub.Resolve(self._request, metadata=self._vision.metadata)
            try:
                pieces: list[Piece] = []
                async for reply in call:
                    if reply.HasField("layout"):
                        pieces = [piece for image in reply.layout.images for piece in image.pieces]
                        if self._adopt(reply.layout, pieces):
                            yield reply.layout
                    elif (ready := reply.piece).index in self._missing:
                        load = partial(self._load, pieces[ready.index], ready)
                        if (embedding := await self._held.get(self._keys[ready.index], load)) is not None:
                            self._missing.remove(ready.index)
                            yield ReadyPiece(ready.index, embedding, ready.cached)
                        else:  # evicted or damaged since the service saw it
                            self._request.include_tensors = True
            finally:
                call.cancel()
        if self._layout is None or (self._missing and had_tensors == self._request.include_tensors):
            raise IntarsiaError(
                "the vision service's embeddings are missing or do not fit this worker's model"
            )

    async def _load(self, piece: Piece, ready: PieceReady) -> FloatArray | None:
        if ready.HasField("tensor"):
            embedding: FloatArray | None = array_from_tensor(ready.tensor)
        else:
            (embedding,) = await self._store.get([piece.key])
        return embedding if embedding is not None and embedding.shape == (piece.rows, self._width) else None

    def _adopt(self, layout: Layout, pieces: list[Piece]) -> bool:
        """Whether this is the first layout. Later calls must see the same files."""
        if self._layout is not None:
            if layout.token_ids != self._layout.token_ids:
                raise IntarsiaError(
                    "two vision services disagree on the prompt's layout; check their settings"
                )
            return False
        self._layout, self._missing = layout, set(range(len(pieces)))
        self._keys = [piece.key for piece in pieces]
        pin_content(self._request, content_hashes(layout))
        return True


def content_hashes(layout: Layout) -> list[str]:
    """One for each span."""
    return list({image.span: image.content_hash for image in layout.images}.values())


def pin_content(request: ResolveRequest, hashes: list[str]) -> None:
    for index, content_hash in enumerate(hashes):
        source = request.images[index] if index < len(request.images) else request.images.add()
        source.content_hash = content_hash
