"""Our own /v1/jobs routes. They borrow OpenAI's shapes for a request, a choice and an error."""

from typing import Any

from google.protobuf.json_format import MessageToDict
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import IntarsiaError, InvalidRequest
from intarsia.jobs.results import Result
from intarsia.v1.jobs_pb2 import Event
from intarsia.wire import ignored_fields
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.completions import choice_json, usage_json
from intarsia.wire.openai.errors import error_body, error_json
from intarsia_gateway.catalog import no_worker
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.job_replies import DetachedStream
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.http.stream_formats import SseEncoder, sse_event
from intarsia_gateway.http.submitting import Accepted, last_event_id
from intarsia_gateway.openai.chat_routes import submit_chat


async def create_job(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        chat = await body.parse(ChatRequest)
        if chat.stream:
            raise InvalidRequest("`stream` does not apply here; read /v1/jobs/{id}/events instead", "stream")
        job = await submit_chat(gateway, request, chat, body)
    await gateway.queue.disk.sync()
    return json_response(await _describe(gateway, request, job.id), 202, {"location": f"jobs/{job.id}"})


async def get_job(gateway: Gateway, request: Request) -> Response:
    return json_response(await _describe(gateway, request, request.path_params["id"]))


async def cancel_job(gateway: Gateway, request: Request) -> Response:
    await gateway.queue.cancel(request.path_params["id"])
    return await get_job(gateway, request)


async def stream_events(gateway: Gateway, request: Request) -> Response:
    job_id, after = request.path_params["id"], last_event_id(request)
    status = await gateway.queue.status(job_id)
    if status.state == "finished" and after >= status.num_events:
        return Response(status_code=204)  # which tells an EventSource to stop reconnecting
    job = Accepted(job_id, "", int(status.created), resumable=True)
    return DetachedStream(gateway, job, error_body, _LogEncoder(), after)


async def _describe(gateway: Gateway, request: Request, job_id: str) -> dict[str, Any]:
    queue = gateway.queue
    status, job, events = await queue.status(job_id), await queue.job(job_id), await queue.read_log(job_id)
    result = Result.from_events(job_id, events)
    ignored_fields.note(request.scope, result.ignored_fields)
    is_stranded = status.state == "queued" and job.model not in gateway.catalog.offers.models
    timeline = MessageToDict(
        result.timeline, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return {
        "id": job_id,
        "object": "job",
        "created": int(status.created),
        "model": job.model,
        "status": status.state if result.status == "unfinished" else result.status,
        "waiting_because": no_worker(job.model).message if is_stranded else None,
        "last_event_id": len(events),
        "choices": [choice_json(choice) for choice in result.choices],
        "usage": usage_json(result.usage),
        "timeline": timeline if result.status == "completed" else None,
        "error": error_json(result.error) if result.error else None,
    }


class _LogEncoder(SseEncoder):
    """A job's log as it is stored."""

    def encode(self, number: int, event: Event) -> bytes:
        return sse_event(to_json(MessageToDict(event, preserving_proto_field_name=True)), number)

    def failure(self, error: IntarsiaError) -> bytes:
        return b""  # the job itself has not failed; a client that misses the final event asks again


TABLE = RouteTable(
    [
        ("POST", "/v1/jobs", create_job),
        ("GET", "/v1/jobs/{id}", get_job),
        ("GET", "/v1/jobs/{id}/events", stream_events),
        ("POST", "/v1/jobs/{id}/cancel", cancel_job),
    ],
    error_body,
)
