"""The shape of an error in OpenAI's API."""

from typing import Any

from intarsia.errors import IntarsiaError
from intarsia.wire.statuses import code_of, status_of

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: IntarsiaError) -> dict[str, Any]:
    return {"error": error_json(error)}


def error_json(error: IntarsiaError) -> dict[str, Any]:
    status = status_of(error)
    return {
        "message": error.message,
        "type": _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": error.param or None,
        "code": code_of(error),
    }
