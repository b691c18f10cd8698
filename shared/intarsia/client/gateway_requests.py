"""Jobs as the body of `POST /v1/queue`, and a gateway's refusal as a typed error."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pybase64
from google.protobuf.json_format import MessageToDict

from intarsia.errors import (
    ConfigError,
    IntarsiaError,
    InvalidRequest,
    NotFound,
    QueueFull,
    Unavailable,
    error_from_code,
)
from intarsia.jobs.builder import Submission

PROTOBUF = "application/x-protobuf"

# For replies with no code of ours, such as a proxy's.
_ERRORS_BY_STATUS: dict[int, type[IntarsiaError]] = {
    400: InvalidRequest,
    401: ConfigError,
    403: ConfigError,
    404: NotFound,
    408: Unavailable,
    413: InvalidRequest,
    429: QueueFull,
    502: Unavailable,
    503: Unavailable,
    504: Unavailable,
}


def request_body(
    submissions: Sequence[Submission],
    keys: Sequence[str | None],
    files: Mapping[str, bytes],
    lenders: Mapping[str, str],
) -> bytes:
    jobs = [
        {
            "job": MessageToDict(each.job, preserving_proto_field_name=True),
            "idempotency_key": key and _sendable(key),
        }
        for each, key in zip(submissions, keys, strict=True)
    ]
    sent = [pybase64.b64encode_as_string(data) for handle, data in files.items() if handle not in lenders]
    body: dict[str, Any] = {"jobs": jobs, "files": sent, "files_of_jobs": lenders}
    return json.dumps(body).encode()


def _sendable(key: str) -> str:
    """The key itself where the route takes it, so that it names the same job as it does through Redis."""
    is_plain = key.isprintable() and len(key) <= 1024
    return key if is_plain else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def error_of_reply(status: int, body: bytes) -> IntarsiaError:
    try:
        stated = json.loads(body)["error"]
        error = error_from_code(stated["code"], str(stated["message"]), stated.get("param") or "")
    except (ValueError, KeyError, TypeError):
        error = IntarsiaError(f"the reply has the status {status}")
    if type(error) is IntarsiaError and status in _ERRORS_BY_STATUS:
        return _ERRORS_BY_STATUS[status](error.message, error.param)
    return error


def needs_redis(what: str) -> InvalidRequest:
    return InvalidRequest(f"{what} cannot go through a gateway; give the client the queue's Redis URL")
