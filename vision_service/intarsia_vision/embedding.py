"""What the Vectors and Rerank calls do once they are admitted."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from pathlib import Path

import numpy as np

from intarsia.errors import InvalidRequest
from intarsia.jobs.vectors import check_count, check_dimensions
from intarsia.tensors import FloatArray, tensor_from_array
from intarsia.v1 import vision_pb2 as pb
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia_runtime.models.base import Family
from intarsia_runtime.models.embedders import TextTowerFamily, TwoTowerFamily, unit_rows
from intarsia_runtime.models.text_tower import Text, TextTower
from intarsia_runtime.tokenizers.for_embedders import TextReader
from intarsia_vision.batching.text_batcher import TextBatcher
from intarsia_vision.batching.tower_thread import TowerThread
from intarsia_vision.resolving.files import File
from intarsia_vision.resolving.resolution import Resolution

Row = tuple[pb.VectorRow, FloatArray]


class Embedder:
    def __init__(self, family: TextTowerFamily, reader: TextReader, batcher: TextBatcher) -> None:
        self.family, self.batcher, self._reader = family, batcher, reader

    async def read_texts(self, request: pb.VectorsRequest) -> dict[int, Text]:
        """By their place among the inputs. It refuses a bad request before any tower runs."""
        check_count(len(request.inputs), "input")
        check_dimensions(request.dimensions, self.family.vector_width)
        for number, each in enumerate(request.inputs, 1):
            if each.HasField("image") and each.text:
                raise InvalidRequest(f"input {number} has a text and an image; this model takes one", "input")
        texts = [(n, each.text) for n, each in enumerate(request.inputs, 1) if not each.HasField("image")]
        read = await asyncio.to_thread(self._reader.texts, texts, request.purpose, request.truncate)
        return {number - 1: text for (number, _), text in zip(texts, read, strict=True)}

    async def text_rows(self, texts: dict[int, Text], is_background: bool) -> list[Row]:
        vectors = await self._outputs(list(texts.values()), is_background)
        return [
            (pb.VectorRow(input=index, tokens=text.num_read, truncated=text.is_truncated), vector)
            for (index, text), vector in zip(texts.items(), vectors, strict=True)
        ]

    async def image_rows(self, files: Sequence[File], resolution: Resolution) -> list[Row]:
        assert isinstance(self.family, TwoTowerFamily)
        await resolution.survey(files)
        async with aclosing(resolution.pieces(include_tensors=True)) as pieces:
            ready = {piece.key: piece async for piece in pieces}
        rows = []
        for file in files:
            for piece in map(ready.__getitem__, file.keys):
                assert piece.embedding is not None
                row = pb.VectorRow(
                    input=file.number - 1,
                    tokens=self.family.image_tokens,
                    content_hash=file.content_hash,
                    cached=piece.cached,
                )
                rows.append((row, piece.embedding[0].astype(np.float32)))
        return rows

    def reply(self, rows: list[Row], dimensions: int) -> pb.VectorsReply:
        rows.sort(key=lambda row: row[0].input)
        vectors = np.array([vector for _, vector in rows], np.float32).reshape(-1, self.family.vector_width)
        return pb.VectorsReply(
            vectors=tensor_from_array(unit_rows(vectors, dimensions)),
            rows=[row for row, _ in rows],
            fingerprint=self.family.fingerprint,
        )

    async def rerank(self, request: pb.RerankRequest) -> pb.RerankReply:
        check_count(len(request.documents), "documents")
        pairs = await asyncio.to_thread(
            self._reader.pairs, request.query, list(request.documents), request.truncate
        )
        reply = pb.RerankReply()
        for pair, (logit,) in zip(
            pairs, await self._outputs(pairs, request.priority == PRIORITY_BATCH), strict=True
        ):
            score = np.exp(-np.logaddexp(0, -float(logit)))
            reply.results.add(score=score, tokens=pair.num_read, truncated=pair.is_truncated)
        return reply

    async def _outputs(self, texts: Sequence[Text], is_background: bool) -> list[FloatArray]:
        pooled = await self.batcher.pooled(texts, is_background)
        return await asyncio.to_thread(list, map(self.family.finish, pooled)) if self.family.head else pooled


def embedder_of(family: Family, towers: Sequence[TowerThread], cache_dir: Path) -> Embedder | None:
    """It reads the tokenizer and the head. The towers need not be open yet."""
    if not (isinstance(family, TextTowerFamily) and isinstance(tower := towers[-1].family, TextTower)):
        return None
    family.facts()
    return Embedder(family, TextReader(family, cache_dir), TextBatcher(tower, towers[-1]))
