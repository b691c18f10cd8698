"""`POST /v1/documents`, and `PUT /process`, which Open WebUI calls as its external document loader."""

import asyncio
from typing import Any, Literal
from urllib.parse import unquote

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from intarsia.errors import InvalidRequest, Unavailable
from intarsia.jobs.request_validation import Schema, ignored_fields, validate
from intarsia.wire.ignored_fields import note
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.job_replies import client_left
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable

_FORM_BYTES = 2**14  # around the file


class Choices(Schema):
    pages: str = ""
    read: Literal["auto", "model"] = "auto"


async def convert_document(gateway: Gateway, request: Request) -> Response:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("send the file as multipart/form-data, in the field `file`")
    with gateway.bodies.body(request) as body:
        chunks = body.chunks(*_limit(gateway, _FORM_BYTES))
        try:
            form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=8).parse()
        except MultiPartException as error:
            raise InvalidRequest(f"the form cannot be read: {error.message}") from None
        try:
            if not isinstance(file := form.get("file"), UploadFile):
                raise InvalidRequest("`file` is required, as a form part with a file name", "file")
            choices = validate(Choices, {name: value for name, value in form.items() if name != "file"})
            data, name = await file.read(), file.filename or ""
        finally:
            await form.close()
        note(request.scope, ignored_fields(choices))
        found = await _convert(gateway, request, data, name, file.content_type or "", choices)
    return json_response({"object": "document", "filename": name, **found})


async def load_document(gateway: Gateway, request: Request) -> Response:
    name, media_type = unquote(request.headers.get("x-filename", "")), request.headers.get("content-type", "")
    with gateway.bodies.body(request) as body:
        data = b"".join([chunk async for chunk in body.chunks(*_limit(gateway))])
        found = await _convert(gateway, request, data, name, media_type, Choices())
    # Its vector stores take only plain values.
    metadata = {"pages": found["pages"], "pages_in_doubt": len({*found["faults"], *found["doubts"]})}
    return json_response({"page_content": found["markdown"], "metadata": metadata})


def _limit(gateway: Gateway, extra: int = 0) -> tuple[int, str]:
    settings = gateway.settings
    return min(
        (int(settings.max_image_mb * 2**20) + extra, "--max-image-mb"),
        (int(settings.max_body_mb * 2**20), "--max-body-mb"),
    )


async def _convert(
    gateway: Gateway, request: Request, data: bytes, name: str, media_type: str, choices: Choices
) -> dict[str, Any]:
    """It ends when its caller leaves."""
    if not data:
        raise InvalidRequest("the file is empty", "file")
    asked = {"name": name, "media_type": media_type, "pages": choices.pages, "read": choices.read}
    work = asyncio.create_task(gateway.converters.convert(data, **asked))
    left = asyncio.create_task(client_left(request.receive))
    try:
        with gateway.open_reply() as cut_off:
            ends: list[asyncio.Future[Any]] = [work, left, cut_off]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect() if left.done() else Unavailable("the gateway is shutting down")
        return work.result()
    finally:
        left.cancel()
        work.cancel()
        await asyncio.wait([work])


TABLE = RouteTable(
    [("POST", "/v1/documents", convert_document), ("PUT", "/process", load_document)], error_body
)
