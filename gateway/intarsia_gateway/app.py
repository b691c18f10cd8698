"""The ASGI application, which hands each request to the handler of its route."""

import logging

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from intarsia.errors import NotFound
from intarsia.telemetry import tracing
from intarsia.transport.connections import reaching
from intarsia.wire import ignored_fields
from intarsia.wire.statuses import CLIENT_LEFT, HttpError, as_public
from intarsia_gateway import call_routes, job_routes, operations, queue_routes
from intarsia_gateway.anthropic import routes as anthropic_routes
from intarsia_gateway.context import Gateway
from intarsia_gateway.documents import routes as document_routes
from intarsia_gateway.http.authentication import Callers
from intarsia_gateway.http.job_replies import JobReply
from intarsia_gateway.http.json_output import error_response
from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.http.traced_app import traced
from intarsia_gateway.ollama import routes as ollama_routes
from intarsia_gateway.openai import routes as openai_routes
from intarsia_gateway.playground import routes as playground_routes

log = logging.getLogger(__name__)

TABLES = [
    openai_routes.TABLE,
    ollama_routes.TABLE,
    anthropic_routes.TABLE,
    document_routes.TABLE,
    job_routes.TABLE,
    queue_routes.TABLE,
    call_routes.TABLE,
    operations.TABLE,
    playground_routes.TABLE,
]


def create_app(gateway: Gateway) -> ASGIApp:
    routed = _App(gateway, Callers(gateway.settings))
    app = traced(routed) if tracing.is_on() else routed
    # `Callers` decides which pages are served. CORS lets any of them read the reply, which may be a refusal.
    exposed = ["retry-after", "x-request-id", "x-should-retry", ignored_fields.HEADER]
    for_pages = CORSMiddleware(app, (), ["*"], ["*"], allow_origin_regex=".*", expose_headers=exposed)

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        is_from_page = any(name == b"origin" for name, _ in scope["headers"])
        await (for_pages if is_from_page else app)(scope, receive, send)

    return dispatch


class _App:
    """Nothing here wraps `send`, so a streamed event goes straight to the server."""

    def __init__(self, gateway: Gateway, callers: Callers) -> None:
        self._gateway = gateway
        self._callers = callers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for table in TABLES:
            for route in table.routes:
                match, found = route.matches(scope)
                if match == Match.FULL:
                    scope.update(found, route=route)
                    return await self._serve(table, route, Request(scope, receive), send)
        return await self._no_route(Request(scope))(scope, receive, send)

    async def _serve(self, table: RouteTable, route: Route, request: Request, send: Send) -> None:
        try:
            self._callers.check_page(request)
            if not table.is_open:
                self._callers.check_key(request)
            with reaching(self._gateway.redis):
                response = await route.endpoint(self._gateway, request)
        except ClientDisconnect:
            response = Response(status_code=CLIENT_LEFT)
        except Exception as error:
            response = error_response(as_public(error), table.error_body)
        if not isinstance(response, JobReply):  # which first waits to hear what its worker ignored
            response.raw_headers += ignored_fields.header(request.scope)
        await response(request.scope, request.receive, send)
        if not table.is_open:
            self._gateway.metrics.count("http_requests", status=str(response.status_code))
            # The route's pattern and not the path, since whoever knows a job's id can read the job.
            log.debug("%s %s %d", request.method, route.path, response.status_code)

    def _no_route(self, request: Request) -> Response:
        """Only what an open table lists is open, so a caller with no key learns nothing of other paths."""
        path = request.scope["path"][:200]
        prefixed = (each for each in (ollama_routes, anthropic_routes) if path.startswith(each.PREFIX))
        dialect = next(prefixed, openai_routes)
        error_body = dialect.TABLE.error_body
        try:
            self._callers.check_page(request)
            self._callers.check_key(request)
        except HttpError as refusal:
            return error_response(refusal, error_body)
        routes = (route for table in TABLES for route in table.routes)
        near = [route for route in routes if route.matches(request.scope)[0] == Match.PARTIAL]
        if methods := ", ".join(sorted({method for route in near for method in route.methods or ()})):
            error = HttpError(405, "bad_method", f"{path} takes {methods}")
            return error_response(error, error_body, {"allow": methods})
        return error_response(NotFound(f"there is no route {path}{dialect.hint_for(path)}"), error_body)
