"""The HTTP status, code and headers of each error. Each dialect chooses the shape of the body."""

import logging
from collections.abc import Callable
from typing import Any

from intarsia import errors
from intarsia.errors import IntarsiaError

log = logging.getLogger(__name__)

# Gives the JSON that a dialect's clients expect of an error.
ErrorBody = Callable[[IntarsiaError], dict[str, Any]]

CLIENT_LEFT = 499  # appears only in logs and metrics, since nobody is there to receive it
_STATUSES = {
    errors.InvalidRequest: 400,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.JobCancelled: 409,
    errors.QueueFull: 429,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}
# OpenAI's clients retry twice and wait this long each time, which is enough for a worker to restart.
_RETRY_SECONDS = {429: "1", 503: "5"}


class HttpError(errors.InvalidRequest):
    """A refusal that exists only over HTTP, so it has no class of its own among the shared errors."""

    def __init__(self, status: int, name: str, message: str, param: str = "") -> None:
        super().__init__(message, param)
        self.status = status
        self.name = name


def status_of(error: IntarsiaError) -> int:
    if isinstance(error, HttpError):
        return error.status
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def code_of(error: IntarsiaError) -> str:
    return error.name if isinstance(error, HttpError) else error.code


def headers_of(error: IntarsiaError) -> dict[str, str]:
    status, headers = status_of(error), {}
    if status in _RETRY_SECONDS:
        headers["retry-after"] = _RETRY_SECONDS[status]
    elif status != 408:
        headers["x-should-retry"] = "false"  # or OpenAI's clients would repeat a 409 or a crashing job
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    return headers


def as_public(error: BaseException) -> IntarsiaError:
    """An error fit to show. One that nobody foresaw is logged instead."""
    if isinstance(error, IntarsiaError):
        return error
    log.error("a request failed unexpectedly", exc_info=error)
    return IntarsiaError("the gateway failed unexpectedly; its log has the cause")
