"""OpenAI's Files and Batch APIs."""

from typing import Annotated, Literal
from urllib.parse import quote

from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from intarsia.errors import Conflict, InvalidRequest, NotFound
from intarsia.jobs.request_validation import Schema, validate
from intarsia.wire.statuses import HttpError
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response

FORM_OVERHEAD_BYTES = 2**14


class Upload(Schema):
    filename: str = Field(max_length=1024)
    purpose: Literal["batch", "user_data", "vision", "assistants"]
    anchor: Literal["created_at"] = Field(default="created_at", alias="expires_after[anchor]")
    seconds: int | None = Field(default=None, gt=0, alias="expires_after[seconds]")


class FilePage(Schema):
    after: str = ""
    limit: int = Field(default=10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: str | None = None


class Expiry(Schema):
    anchor: Literal["created_at"]
    seconds: int = Field(gt=0)


class NewBatch(Schema):
    input_file_id: str = Field(max_length=256)
    endpoint: Literal["/v1/chat/completions"]
    completion_window: Literal["24h"]
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = (
        Field(default=None, max_length=16)
    )
    output_expires_after: Expiry | None = None


class BatchPage(Schema):
    after: str = ""
    limit: int = Field(default=20, ge=1, le=100)


async def upload_file(gateway: Gateway, request: Request) -> Response:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest("send the file as multipart/form-data, with the fields `file` and `purpose`")
    limit = int(gateway.settings.max_file_mb * 2**20)
    with gateway.bodies.body(request) as body:
        chunks = body.chunks(limit + FORM_OVERHEAD_BYTES, "--max-file-mb")
        try:
            form = await MultiPartParser(request.headers, chunks, max_files=1, max_fields=8).parse()
        except MultiPartException as error:
            raise InvalidRequest(f"the form cannot be read: {error.message}") from None
        try:
            file = form.get("file")
            if not isinstance(file, UploadFile):
                raise InvalidRequest("`file` is required, as a form part with a file name", "file")
            fields = {name: value for name, value in form.items() if name != "file"}
            upload = validate(Upload, {**fields, "filename": file.filename})
            if not file.size:
                raise InvalidRequest("the file is empty", "file")
            if file.size > limit:
                message = f"the file has {file.size} bytes, and the limit is {limit} (--max-file-mb)"
                raise HttpError(413, "request_too_large", message, "file")
            seconds = _lifetime(gateway, upload.seconds)
            stored = await gateway.files.create(
                upload.filename, upload.purpose, file.size, file.read, seconds
            )
        finally:
            await form.close()
    return json_response(stored.as_json())


async def list_files(gateway: Gateway, request: Request) -> Response:
    page = validate(FilePage, _query(request, FilePage))
    return json_response(await gateway.files.page(page.purpose, page.after, page.limit, page.order == "asc"))


async def get_file(gateway: Gateway, request: Request) -> Response:
    return json_response((await gateway.files.get(request.path_params["id"])).as_json())


async def download_file(gateway: Gateway, request: Request) -> Response:
    file = await gateway.files.get(request.path_params["id"])
    headers = {
        "content-length": str(file.bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename, safe='')}",
        "x-content-type-options": "nosniff",
    }
    return StreamingResponse(gateway.files.chunks(file), 200, headers, "application/octet-stream")


async def delete_file(gateway: Gateway, request: Request) -> Response:
    await gateway.files.delete(request.path_params["id"])
    return json_response({"id": request.path_params["id"], "object": "file", "deleted": True})


async def create_batch(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        batch = await body.parse(NewBatch)
    try:
        purpose = (await gateway.files.get(batch.input_file_id)).purpose
    except NotFound as error:
        raise InvalidRequest(error.message, "input_file_id") from None
    if purpose != "batch":
        raise InvalidRequest(f"the file's purpose is `{purpose}`, and must be `batch`", "input_file_id")
    seconds = _lifetime(gateway, batch.output_expires_after.seconds if batch.output_expires_after else None)
    batch_id = await gateway.batches.create(batch.input_file_id, batch.metadata, seconds)
    created = await gateway.batches.describe(batch_id)
    gateway.batch_created.set()
    return json_response(created)


async def list_batches(gateway: Gateway, request: Request) -> Response:
    page = validate(BatchPage, _query(request, BatchPage))
    return json_response(await gateway.batches.page(page.after, page.limit))


async def get_batch(gateway: Gateway, request: Request) -> Response:
    return json_response(await gateway.batches.describe(request.path_params["id"]))


async def cancel_batch(gateway: Gateway, request: Request) -> Response:
    await gateway.batches.cancel(request.path_params["id"])
    batch = await gateway.batches.describe(request.path_params["id"])
    if batch["status"] not in ("cancelling", "cancelled"):
        raise Conflict(f"the batch cannot be cancelled, since its status is `{batch['status']}`")
    return json_response(batch)


def _lifetime(gateway: Gateway, seconds: int | None) -> int:
    longest = gateway.settings.file_ttl_seconds
    return min(seconds or longest, longest)


def _query(request: Request, schema: type[Schema]) -> dict[str, str]:
    """Clients and proxies add parameters of their own, such as `api-version`."""
    return {name: value for name, value in request.query_params.items() if name in schema.model_fields}
