"""Calls on embedders and rerankers, for every dialect. They make no job, and end when their client leaves."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.jobs.builder import JobBuilder
from intarsia.transport.offers import Offer
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.vision_pb2 import EmbedInput, RerankReply, RerankRequest, VectorsReply, VectorsRequest
from intarsia.wire import ignored_fields
from intarsia_gateway.context import Gateway

T = TypeVar("T")


async def embed(gateway: Gateway, request: Request, offer: Offer, call: VectorsRequest) -> VectorsReply:
    call.model = offer.name
    if not offer.sees_images and any(each.HasField("image") for each in call.inputs):
        raise InvalidRequest(f"the model {offer.name!r} embeds only text, and the request has an image")
    reply = await _while_wanted(gateway, request, gateway.embedders.vectors(call))
    ignored_fields.note(request.scope, reply.ignored_fields)
    return reply


async def rerank(gateway: Gateway, request: Request, offer: Offer, call: RerankRequest) -> RerankReply:
    call.model = offer.name
    return await _while_wanted(gateway, request, gateway.embedders.rerank(call))


def image_input(builder: JobBuilder, source: ImageSource) -> EmbedInput:
    """`source` is the builder's. With no job to keep its file, the file goes in the call."""
    image = EmbedInput(source=source, data=builder.uploads.get(source.url, b""))
    if source.url in builder.uploads:
        image.source.url = ""
    return image


def rows_of(reply: VectorsReply) -> list[memoryview]:
    """Each vector's bytes, in float32."""
    data, size = memoryview(reply.vectors.data), 4 * reply.vectors.shape[1]
    return [data[start : start + size] for start in range(0, len(data), size)]


def floats_of(row: memoryview) -> list[float]:
    return list(row.cast("f"))


async def _while_wanted(gateway: Gateway, request: Request, call: Coroutine[Any, Any, T]) -> T:
    async def client_left() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work, left = asyncio.create_task(call), asyncio.create_task(client_left())
    try:
        with gateway.open_reply() as cut_off:
            ends: list[asyncio.Future[Any]] = [work, left, cut_off]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            return work.result()
        raise ClientDisconnect if left.done() else Unavailable("the gateway is shutting down")
    finally:
        work.cancel()
        left.cancel()
