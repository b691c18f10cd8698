"""/v1/calls, by which the Python client and the commands use a server as they would its vision services.

A request and its reply are the gRPC call's own messages.
"""

from typing import TypeVar

from google.protobuf.message import DecodeError
from starlette.requests import Request
from starlette.responses import Response

from intarsia.client.gateway_requests import PROTOBUF
from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_RERANK
from intarsia.v1.vision_pb2 import RerankRequest, VectorsRequest
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body, off_loop_if_large
from intarsia_gateway.http.embedding import embed, rerank
from intarsia_gateway.http.route_table import RouteTable

Call = TypeVar("Call", VectorsRequest, RerankRequest)


async def call_vectors(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        call = await _read(gateway, body, VectorsRequest)
        offer = await gateway.catalog.offer_for(call.model, TASK_EMBED)
        await off_loop_if_large(body.size, lambda: _check(call, JobBuilder(gateway.settings, offer.name)))
        reply = await embed(gateway, request, offer, call)
    return Response(reply.SerializeToString(), media_type=PROTOBUF)


async def call_rerank(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        call = await _read(gateway, body, RerankRequest)
        reply = await rerank(gateway, request, await gateway.catalog.offer_for(call.model, TASK_RERANK), call)
    return Response(reply.SerializeToString(), media_type=PROTOBUF)


async def _read(gateway: Gateway, body: Body, kind: type[Call]) -> Call:
    limit = int(gateway.settings.max_body_mb * 2**20)
    chunks = [chunk async for chunk in body.chunks(limit, "--max-body-mb")]
    try:
        return await off_loop_if_large(body.size, lambda: kind.FromString(b"".join(chunks)))
    except DecodeError:
        raise InvalidRequest(f"the body is not a {kind.__name__} in protobuf's binary form") from None


def _check(call: VectorsRequest, builder: JobBuilder) -> None:
    """Through the builder, so that this server's limits hold and a caller gets no more than by any route."""
    for image in (each.image for each in call.inputs if each.HasField("image")):
        # A hash alone would open a cached image that the caller may never have had.
        if image.source.content_hash or (image.data and image.source.url):
            raise InvalidRequest("an image has its data or its URL, and no hash")
        builder.image(image.data or image.source.url, is_video=image.source.is_video)


TABLE = RouteTable(
    [("POST", "/v1/calls/vectors", call_vectors), ("POST", "/v1/calls/rerank", call_rerank)], error_body
)
