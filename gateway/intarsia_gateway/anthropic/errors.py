"""The shape of an error in Anthropic's API."""

from typing import Any

from intarsia.errors import IntarsiaError, PromptTooLong
from intarsia.wire.statuses import status_of

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(error: IntarsiaError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # Agents look for these words, and then shorten their history.
    opening = "prompt is too long: " if isinstance(error, PromptTooLong) else ""
    return {"type": "error", "error": {"type": kind, "message": opening + error.message}}
