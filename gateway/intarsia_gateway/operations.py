"""The routes that need no key: health, metrics and the playground's files."""

import asyncio
from functools import cache
from importlib.resources import files
from pathlib import PurePath

from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import NotFound, Unavailable
from intarsia.telemetry.totals import flush_metrics
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable

READY_TIMEOUT_SECONDS = 2

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; "
    "connect-src 'self' data:; frame-ancestors 'self'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def report_health(gateway: Gateway, request: Request) -> Response:
    return json_response({"alive": True})


async def report_readiness(gateway: Gateway, request: Request) -> Response:
    missing = await _missing_parts(gateway)
    return json_response({"ready": not missing, "missing": missing}, 503 if missing else 200)


async def report_status(gateway: Gateway, request: Request) -> Response:
    """Readiness, as the clients of vLLM and llama.cpp ask for it."""
    if missing := await _missing_parts(gateway):
        raise Unavailable(f"the server is not ready; it has no {' and no '.join(missing)}")
    return json_response({"status": "ok"})


async def _missing_parts(gateway: Gateway) -> list[str]:
    catalog = gateway.catalog
    try:
        await asyncio.wait_for(catalog.refresh(), READY_TIMEOUT_SECONDS)
    except (Unavailable, TimeoutError):
        return ["redis"]
    offers = catalog.offers.models.values()
    lacks_encoder = all(each.lacks_encoder for each in offers) if offers else not catalog.has_encoder
    return [name for name, lacks in (("encoder", lacks_encoder), ("worker", not offers)) if lacks]


async def report_metrics(gateway: Gateway, request: Request) -> Response:
    # Imported here, since prometheus-client adds to the start and many gateways are never scraped.
    from intarsia.telemetry.exposition import exposition

    await flush_metrics(gateway.metrics, gateway.redis)
    return Response(await exposition(gateway.redis, gateway.queue), media_type="text/plain; version=0.0.4")


async def serve_playground(gateway: Gateway, request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in _assets():
        raise NotFound("the playground has no such file")
    return Response(_assets()[name], 200, _PAGE_HEADERS, _MEDIA_TYPES[PurePath(name).suffix])


@cache
def _assets() -> dict[str, bytes]:
    folder = files("intarsia_gateway") / "playground"
    return {f.name: f.read_bytes() for f in folder.iterdir() if PurePath(f.name).suffix in _MEDIA_TYPES}


TABLE = RouteTable(
    [
        ("GET", "/healthz", report_health),
        ("GET", "/readyz", report_readiness),
        ("GET", "/health", report_status),
        ("GET", "/v1/health", report_status),
        ("GET", "/metrics", report_metrics),
        ("GET", "/", serve_playground),
        ("GET", "/playground/{name}", serve_playground),
    ],
    error_body,
    is_open=True,
)
