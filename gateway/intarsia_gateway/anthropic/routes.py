"""The routes of Anthropic's API that we serve."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from intarsia.wire import ignored_fields
from intarsia_gateway.anthropic.errors import error_body
from intarsia_gateway.anthropic.replies import MessageEncoder, Replies
from intarsia_gateway.anthropic.request import MessageRequest
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.job_replies import StreamedReply, WholeReply
from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.http.submitting import submit, submit_count

PREFIX = "/v1/messages"


async def create_message(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(MessageRequest)
        build = partial(asked.submission, gateway.settings)
        job = await submit(gateway, request, body, asked.model, asked.file_ids, build)
    ignored_fields.use_names(request.scope, asked.field_names)
    replies = Replies(job, asked.max_tokens)
    if asked.stream:
        return StreamedReply(gateway, job, error_body, MessageEncoder(replies))
    return WholeReply(gateway, job, error_body, replies.whole)


async def count_tokens(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(MessageRequest)
        build = partial(asked.submission, gateway.settings)
        job = await submit_count(gateway, request, body, asked.model, asked.file_ids, build)
    return WholeReply(gateway, job, error_body, lambda result: {"input_tokens": result.usage.prompt_tokens})


TABLE = RouteTable(
    [("POST", "/v1/messages", create_message), ("POST", "/v1/messages/count_tokens", count_tokens)],
    error_body,
)


def hint_for(unknown_path: str) -> str:
    """What to add to a 404."""
    return "; use /v1/batches" if unknown_path.startswith(f"{PREFIX}/batches") else ""
