"""The lines of OpenAI's batch files, in and out. Needs no server and no Redis."""

import codecs
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, field_validator
from pydantic_core import to_json

from intarsia.errors import IntarsiaError, InvalidRequest
from intarsia.jobs.request_validation import Schema, validate
from intarsia.settings import Settings
from intarsia.wire.ignored_fields import HEADER, header_value
from intarsia.wire.json_input import parse_object
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.errors import error_body
from intarsia.wire.statuses import status_of


class OpenAIBatchLine(Schema):
    custom_id: str = Field(min_length=1, max_length=512)
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions"] = "/v1/chat/completions"
    body: dict[str, Any]

    @field_validator("method", mode="before")
    @classmethod
    def _in_upper_case(cls, method: Any) -> Any:
        return method.upper() if isinstance(method, str) else method

    def request(self) -> ChatRequest:
        """Checked apart from the line, since a bad body fails only itself."""
        request = validate(ChatRequest, self.body)
        if request.stream:
            raise InvalidRequest("a request in a batch cannot be streamed", "stream")
        return request


@dataclass(frozen=True)
class RawLine:
    number: int  # in the file, from 1
    data: bytes

    def parse(self, settings: Settings) -> OpenAIBatchLine:
        return validate(OpenAIBatchLine, parse_object(self.data, settings.max_json_depth))


class LineSplitter:
    """Splits a file that arrives in chunks. Skips blank lines, and gives the rest as UTF-8."""

    def __init__(self) -> None:
        self._decoder: codecs.IncrementalDecoder | None = None
        self._is_first = True
        self._unfinished: list[bytes] = []
        self._number = 0

    def feed(self, chunk: bytes) -> list[RawLine]:
        """The lines that `chunk` completes. The first chunk must hold the whole byte-order mark."""
        # UTF-8 passes through as it is, so that the JSON parser can name the line with a bad byte.
        if self._is_first and not (encoding := json.detect_encoding(chunk)).startswith("utf-8"):
            self._decoder = codecs.getincrementaldecoder(encoding)("replace")
        self._is_first = False
        return self._split(self._decoder.decode(chunk).encode() if self._decoder else chunk)

    def finish(self) -> list[RawLine]:
        return self._split(b"\n")

    def _split(self, text: bytes) -> list[RawLine]:
        *ended, rest = text.split(b"\n")
        if ended:
            ended[0] = b"".join([*self._unfinished, ended[0]])
            self._unfinished.clear()
        self._unfinished.append(rest)
        numbered = enumerate(ended, self._number + 1)
        self._number += len(ended)
        return [
            RawLine(number, data) for number, data in numbered if data.removeprefix(codecs.BOM_UTF8).strip()
        ]


def completed_line(custom_id: str, completion: dict[str, Any], ignored_fields: Iterable[str] = ()) -> bytes:
    response = {"status_code": 200, "request_id": completion["id"], "body": completion}
    if names := header_value(ignored_fields):
        response["headers"] = {HEADER: names}
    return _line(custom_id, response, None)


def failed_line(custom_id: str, error: IntarsiaError, job_id: str = "") -> bytes:
    """For a request that got the error that it would get over HTTP."""
    body = error_body(error)
    return _line(custom_id, {"status_code": status_of(error), "request_id": job_id, "body": body}, None)


def unanswered_line(custom_id: str, status: str) -> bytes:
    """For a request whose batch was "cancelled" or "expired" first."""
    message = f"the batch ended as {status} before this request was answered"
    return _line(custom_id, None, {"code": f"batch_{status}", "message": message})


def _line(custom_id: str, response: dict[str, Any] | None, error: dict[str, str] | None) -> bytes:
    line = {
        "id": f"batch_req_{secrets.token_hex(16)}",
        "custom_id": custom_id,
        "response": response,
        "error": error,
    }
    # In ASCII, since Python's splitlines also breaks at characters that JSON leaves bare.
    return to_json(line, ensure_ascii=True) + b"\n"
