"""Creating, reading, cancelling and deleting responses."""

import logging
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.builder import Submission
from intarsia.jobs.request_validation import Schema, validate
from intarsia.prefixes.upkeep import note_deletion
from intarsia.transport.connections import REDIS_ERRORS
from intarsia.v1.jobs_pb2 import Event
from intarsia.wire import ignored_fields
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body
from intarsia_gateway.http.job_replies import DetachedStream, StreamedReply, WholeReply
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.submitting import Accepted, submit, submit_count
from intarsia_gateway.openai.responses.conversation import Conversation
from intarsia_gateway.openai.responses.ids import response_id_of
from intarsia_gateway.openai.responses.input_items import PageQuery, page_of_input
from intarsia_gateway.openai.responses.request import ResponseRequest, field_names
from intarsia_gateway.openai.responses.stored import find_response
from intarsia_gateway.openai.responses.view import ResponseEncoder, ResponseView

log = logging.getLogger(__name__)


class _Query(Schema):
    stream: bool = False
    starting_after: int = -1


async def create_response(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(ResponseRequest)
        job = await _submit(gateway, request, asked, body)
    ignored_fields.use_names(request.scope, field_names(asked.tool_places))
    view = ResponseView(job, asked.echo())
    if asked.background and asked.stream:
        return DetachedStream(gateway, replace(job, resumable=True), error_body, ResponseEncoder(view))
    if asked.background:
        return await _describe(gateway, request, response_id_of(job.id))
    if asked.stream:
        return StreamedReply(gateway, job, error_body, ResponseEncoder(view))
    return _WholeResponse(gateway, view)


async def get_response(gateway: Gateway, request: Request) -> Response:
    query, response_id = validate(_Query, dict(request.query_params)), request.path_params["id"]
    if not query.stream:
        return await _describe(gateway, request, response_id)
    view = (await find_response(gateway.queue, response_id, with_output=False)).view
    return DetachedStream(gateway, view.job, error_body, ResponseEncoder(view, query.starting_after))


async def list_input_items(gateway: Gateway, request: Request) -> Response:
    query = validate(PageQuery, dict(request.query_params))
    stored = await find_response(gateway.queue, request.path_params["id"], with_output=False)
    return json_response(page_of_input(stored, query))


async def count_input_tokens(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        found = await Conversation.gather(gateway, await body.parse(ResponseRequest), body)
        build = partial(found.submission, gateway.settings)
        job = await submit_count(gateway, request, body, found.model_name, found.file_ids, build)
    kind = {"object": "response.input_tokens"}
    return WholeReply(
        gateway, job, error_body, lambda result: {**kind, "input_tokens": result.usage.prompt_tokens}
    )


async def cancel_response(gateway: Gateway, request: Request) -> Response:
    stored = await find_response(gateway.queue, request.path_params["id"], with_output=False)
    await gateway.queue.cancel(stored.job.id)
    return await _describe(gateway, request, request.path_params["id"])


async def delete_response(gateway: Gateway, request: Request) -> Response:
    stored = await find_response(gateway.queue, request.path_params["id"], with_output=False)
    await note_deletion(gateway.redis)
    await gateway.kept_uploads.release(stored.job.id, stored.handles)
    await gateway.queue.delete(stored.job.id)
    return json_response({"id": response_id_of(stored.job.id), "object": "response", "deleted": True})


async def _submit(gateway: Gateway, request: Request, asked: ResponseRequest, body: Body) -> Accepted:
    conversation = await Conversation.gather(gateway, asked, body)
    uploads: dict[str, bytes] = {}

    def build(model: str, files: dict[str, bytes]) -> Submission:
        submission = conversation.submission(gateway.settings, model, files)
        uploads.update(submission.uploads)
        return submission

    job = await submit(gateway, request, body, conversation.model_name, conversation.file_ids, build)
    if asked.is_stored:
        try:
            await gateway.kept_uploads.hold(job.id, uploads)
        except REDIS_ERRORS as error:  # the job has its own copies, so only a follow-up will be refused
            log.warning("a response's files were not kept: %s", error, extra={"job_id": job.id})
    if asked.background:
        await gateway.queue.disk.sync()
    return replace(job, is_stored=asked.is_stored, is_built_on=asked.is_stored)


async def _describe(gateway: Gateway, request: Request, response_id: str) -> Response:
    stored = await find_response(gateway.queue, response_id)
    ignored_fields.use_names(request.scope, field_names(stored.tool_places))
    ignored_fields.note_from_worker(request.scope, stored.view.output.result.ignored_fields)
    return json_response(stored.view.as_json("queued" if stored.is_queued else "in_progress"))


class _WholeResponse(WholeReply):
    def __init__(self, gateway: Gateway, view: ResponseView) -> None:
        super().__init__(gateway, view.job, error_body, lambda _: view.as_json())
        self._output, self._result = view.output, view.output.result

    async def _on_event(self, number: int, event: Event) -> None:
        self._output.add(event)
