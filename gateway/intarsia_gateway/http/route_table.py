"""How a dialect tells the application which routes it serves."""

from collections.abc import Awaitable, Callable, Iterable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from intarsia.wire.statuses import ErrorBody
from intarsia_gateway.context import Gateway

Handler = Callable[[Gateway, Request], Awaitable[Response]]


class RouteTable:
    """Routes, each as (method, path, handler), whose errors have one shape.

    They need the API key and are counted in the metrics, unless the table `is_open`.
    """

    def __init__(
        self, routes: Iterable[tuple[str, str, Handler]], error_body: ErrorBody, is_open: bool = False
    ) -> None:
        self.routes = [Route(path, handler, methods=[method]) for method, path, handler in routes]
        self.error_body = error_body
        self.is_open = is_open
