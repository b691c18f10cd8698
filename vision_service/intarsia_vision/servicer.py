"""The Vision RPCs: from messages to files, and from pieces to messages."""

import hmac
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeAlias

import grpc

from intarsia.errors import (
    IntarsiaError,
    InvalidRequest,
    Unavailable,
    prompt_too_long,
    sees_no_images,
    wrong_task,
)
from intarsia.settings import Settings
from intarsia.spans import Span, find_spans
from intarsia.telemetry import tracing
from intarsia.tensors import tensor_from_array
from intarsia.transport import rpc
from intarsia.transport.fleet import machine_id
from intarsia.transport.vision_pool import EncoderLost, other_weights
from intarsia.v1 import vision_pb2 as pb
from intarsia.v1.common_pb2 import DETAIL_AUTO, PRIORITY_BATCH, ImageSource, Tensor
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_GENERATE, TASK_RERANK, Task
from intarsia_media.budget import MemoryBudget
from intarsia_runtime.models.base import DecoderFamily, Family, TowerFamily
from intarsia_runtime.models.embedders import EmbedderFamily
from intarsia_vision.batching.tower_thread import TowerThread
from intarsia_vision.embedding import Embedder
from intarsia_vision.resolving.files import File, explain_size
from intarsia_vision.resolving.resolution import Pipeline, Ready, Resolution

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Request: TypeAlias = pb.ResolveRequest | pb.EmbedRequest | pb.VectorsRequest | pb.RerankRequest


class VisionServicer:
    def __init__(
        self,
        family: Family,
        settings: Settings,
        tower: TowerThread,
        pipeline: Pipeline | None,
        embedder: Embedder | None,
    ) -> None:
        """A model that sees no images has no `pipeline`."""
        self._family, self._settings, self._tower = family, settings, tower
        self._images, self._embedder = pipeline, embedder
        # Live, then batch: apart, so that batch work never fills what a live call needs.
        self.backlogs = [MemoryBudget(int(self._settings.encoder_backlog_mb * 2**20 / 2)) for _ in range(2)]
        self._open_calls = [0, 0]

    # Replies are written, not yielded: gRPC leaves a cancelled generator for the garbage collector to close.
    async def Resolve(self, request: pb.ResolveRequest, context: Context) -> None:
        async with self._resolution(request, context, request.job_id) as resolution:
            if not isinstance(self._family, DecoderFamily):
                raise InvalidRequest(f"{self._settings.model} has no decoder to prompt; call Embed", "model")
            token_ids = list(request.token_ids)
            spans = find_spans(token_ids, self._family.span_start_id)
            files = [self._file(n + 1, _source(request, n, span)) for n, span in enumerate(spans)]
            await resolution.survey(files, request.max_prompt_tokens)
            layout = _lay_out(token_ids, spans, files)
            if 0 < request.max_prompt_tokens < len(layout.token_ids):
                error = prompt_too_long(len(layout.token_ids), request.max_prompt_tokens)
                raise type(error)(error.message + explain_size(files), error.param)
            layout.encoder = self._tower.encoder.name
            self._acknowledge(files, layout)
            layout.cpu_machine = machine_id() if self._tower.encoder.on_cpu else ""
            await context.write(pb.ResolveReply(layout=layout))
            async with aclosing(resolution.pieces(request.include_tensors)) as pieces:
                index = 0
                async for ready in pieces:
                    tensor = _tensor(ready, request.include_tensors or not ready.stored)
                    piece = pb.PieceReady(index=index, cached=ready.cached, tensor=tensor)
                    await context.write(pb.ResolveReply(piece=piece))
                    index += 1

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedReply:
        async with self._resolution(request, context) as resolution:
            files = [
                self._file(n, item.source, item.data or None) for n, item in enumerate(request.inputs, 1)
            ]
            await resolution.survey(files)
            ready = {piece.key: piece async for piece in resolution.pieces(request.include_tensors)}
            # In a small cache, this call's later pieces may have pushed out its earlier ones.
            fresh = {key for key, piece in ready.items() if not piece.cached}
            lost = fresh - await self._pipeline.store.present(list(fresh))
        reply = pb.EmbedReply()
        self._acknowledge(files, reply)
        for index, file in enumerate(files):
            for page in file.pages:
                if page.page.slice_number <= 1:
                    image = reply.images.add(input=index, content_hash=file.content_hash)
                for key in page.keys:
                    tensor = _tensor(ready[key], request.include_tensors or key in lost)
                    image.pieces.add(key=key, shape=page.shapes[key], cached=ready[key].cached, tensor=tensor)
        return reply

    async def Vectors(self, request: pb.VectorsRequest, context: Context) -> pb.VectorsReply:
        async with self._admitted(request, context):
            embedder = self._embedder_for(TASK_EMBED)
            texts = await embedder.read_texts(request)
            images = [(n, each.image) for n, each in enumerate(request.inputs, 1) if each.HasField("image")]
            files, rows = [self._file(n, image.source, image.data or None) for n, image in images], []
            if files:
                with self._new_resolution(request) as resolution:
                    rows += await embedder.image_rows(files, resolution)
            if texts:
                rows += await embedder.text_rows(texts, request.priority == PRIORITY_BATCH)
            reply = embedder.reply(rows, request.dimensions)
            self._acknowledge(files, reply)
            return reply

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankReply:
        async with self._admitted(request, context):
            return await self._embedder_for(TASK_RERANK).rerank(request)

    async def Info(self, request: pb.InfoRequest, context: Context) -> pb.InfoReply:
        await self._authenticate(context)
        encoder = self._tower.encoder
        return pb.InfoReply(
            model=self._settings.model,
            encoder=encoder.name,
            device=encoder.device,
            precision=encoder.precision,
            passed_over={name: str(reason) for name, reason in self._tower.passed_over.items()},
            span_start_id=self._family.span_start_id if isinstance(self._family, DecoderFamily) else 0,
            embedding_width=self._family.embedding_width if isinstance(self._family, TowerFamily) else 0,
        )

    @property
    def _pipeline(self) -> Pipeline:
        if self._images is None:
            raise sees_no_images(self._settings.model)
        return self._images

    def _embedder_for(self, task: Task.ValueType) -> Embedder:
        own = self._family.task if isinstance(self._family, EmbedderFamily) else TASK_GENERATE
        if own != task:
            raise wrong_task(self._settings.model, own, task)
        if not self._embedder:
            raise InvalidRequest(f"the vectors of {self._settings.model} come from its workers", "model")
        return self._embedder

    def _file(self, number: int, source: ImageSource, data: bytes | None = None) -> File:
        if source.detail == DETAIL_AUTO and isinstance(self._family, TowerFamily):
            source.detail = self._family.default_detail
        return File(number, source, data)

    def _acknowledge(self, files: Sequence[File], reply: pb.Layout | pb.EmbedReply | pb.VectorsReply) -> None:
        reply.ignored_fields.extend(
            sorted({name for file in files for name in self._pipeline.reader.ignored_fields(file)})
        )

    @asynccontextmanager
    async def _resolution(
        self, request: pb.ResolveRequest | pb.EmbedRequest, context: Context, job_id: str = ""
    ) -> AsyncIterator[Resolution]:
        async with self._admitted(request, context, job_id):
            with self._new_resolution(request, job_id) as resolution:
                yield resolution

    def _new_resolution(self, request: Request, job_id: str = "") -> Resolution:
        is_background, precision = request.priority == PRIORITY_BATCH, self._tower.encoder.precision
        return Resolution(self._pipeline, self.backlogs[is_background], is_background, precision, job_id)

    @asynccontextmanager
    async def _admitted(self, request: Request, context: Context, job_id: str = "") -> AsyncIterator[None]:
        """Admit a call, and turn whatever goes wrong in it into a status."""
        await self._authenticate(context)
        is_background = request.priority == PRIORITY_BATCH
        self._open_calls[is_background] += 1
        try:
            if request.model not in ("", self._settings.model):
                ours, theirs = self._settings.model, request.model[:200]
                raise InvalidRequest(f"this vision service runs {ours}, not {theirs}", "model")
            if getattr(request, "tower_fingerprint", "") not in (
                "",
                self._family.checkpoint.tower_fingerprint,
            ):
                raise other_weights(self._settings.model)
            limit = self._settings.encoder_max_calls
            if sum(self._open_calls) > limit or (is_background and self._open_calls[True] > (limit + 1) // 2):
                raise Unavailable(f"the encoder is at its limit of {limit} calls (--encoder-max-calls)")
            method = request.DESCRIPTOR.name.removesuffix("Request")
            with tracing.operation(f"intarsia.v1.Vision/{method}", "SERVER", context.invocation_metadata()):
                yield
        except EncoderLost as error:
            # With no trailer, as if the process had died: workers count that as a strike.
            await context.abort(grpc.StatusCode.UNAVAILABLE, rpc.error_message(error).message)
        except IntarsiaError as error:
            await rpc.abort(context, error)
        except (grpc.aio.BaseError, grpc.RpcError):
            raise  # the caller has gone
        except Exception as error:
            log.exception("a call failed", extra={"job_id": job_id})
            await rpc.abort(context, IntarsiaError(f"the vision service failed with {type(error).__name__}"))
        finally:
            self._open_calls[is_background] -= 1

    async def _authenticate(self, context: Context) -> None:
        if token := self._settings.grpc_token:
            sent = dict(context.invocation_metadata() or ()).get("authorization", "")
            if not hmac.compare_digest(str(sent).encode(), f"Bearer {token}".encode()):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call lacks the right --grpc-token")


def _source(request: pb.ResolveRequest, index: int, span: Span) -> ImageSource:
    source = request.images[index] if index < len(request.images) else ImageSource()
    source.url = source.url or span.url
    return source


def _lay_out(token_ids: Sequence[int], spans: Sequence[Span], files: Sequence[File]) -> pb.Layout:
    layout, copied = pb.Layout(), 0
    for index, (span, file) in enumerate(zip(spans, files, strict=True)):
        layout.token_ids.extend(token_ids[copied : span.begin])
        copied = span.end
        for page in file.pages:
            rows, columns = page.plan.grid
            image = layout.images.add(
                span=index,
                content_hash=file.content_hash,
                grid_rows=rows,
                grid_columns=columns,
                time_offset=page.plan.time_offset,
            )
            image.text = page.page.text
            for key, piece in zip(page.keys, page.plan.pieces, strict=True):
                image.pieces.add(key=key, position=len(layout.token_ids) + piece.offset, rows=piece.rows)
            layout.token_ids.extend(page.plan.token_ids)
            image.end = len(layout.token_ids)
    layout.token_ids.extend(token_ids[copied:])
    return layout


def _tensor(ready: Ready, wanted: bool) -> Tensor | None:
    return tensor_from_array(ready.embedding) if wanted and ready.embedding is not None else None
