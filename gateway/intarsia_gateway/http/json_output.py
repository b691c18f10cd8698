"""Responses that hold one JSON value."""

from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from intarsia.errors import IntarsiaError
from intarsia.wire.statuses import ErrorBody, headers_of, status_of


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def error_response(error: IntarsiaError, body: ErrorBody, headers: dict[str, str] | None = None) -> Response:
    return json_response(body(error), status_of(error), (headers or {}) | headers_of(error))
