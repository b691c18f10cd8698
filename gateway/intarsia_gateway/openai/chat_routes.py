"""OpenAI's Chat Completions API."""

from dataclasses import replace

from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.builder import Submission
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.completions import completion_json
from intarsia.wire.openai.errors import error_body
from intarsia.wire.openai.submissions import build_submission
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body
from intarsia_gateway.http.job_replies import StreamedReply, WholeReply
from intarsia_gateway.http.submitting import Accepted, last_event_id, submit
from intarsia_gateway.openai.chunks import ChunkEncoder


async def complete_chat(gateway: Gateway, request: Request) -> Response:
    after = last_event_id(request)
    with gateway.bodies.body(request) as body:
        chat = await body.parse(ChatRequest)
        job = await submit_chat(gateway, request, chat, body, must_exist=after > 0)
    job = replace(job, is_stored=chat.store is not False)
    if chat.stream:
        return StreamedReply(
            gateway, job, error_body, ChunkEncoder(job, chat.n or 1, chat.include_usage, after)
        )
    return WholeReply(
        gateway, job, error_body, lambda result: completion_json(result, job.model, job.created)
    )


async def submit_chat(
    gateway: Gateway, request: Request, chat: ChatRequest, body: Body, must_exist: bool = False
) -> Accepted:
    def build(model: str, files: dict[str, bytes]) -> Submission:
        return build_submission(chat, gateway.settings, model, files)

    return await submit(gateway, request, body, chat.model, chat.file_ids, build, must_exist)
