"""/api/chat and /api/generate."""

from starlette.requests import Request
from starlette.responses import Response

from intarsia.queue.demand import dismiss
from intarsia.wire import ignored_fields
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body
from intarsia_gateway.http.job_replies import StreamedReply, WholeReply
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.submitting import Accepted, submit
from intarsia_gateway.ollama.errors import error_body
from intarsia_gateway.ollama.replies import LineEncoder, Replies
from intarsia_gateway.ollama.request import FIELD_NAMES, AnswerRequest, ChatRequest, GenerateRequest


async def chat(gateway: Gateway, request: Request) -> Response:
    return await _answer(gateway, request, ChatRequest)


async def generate(gateway: Gateway, request: Request) -> Response:
    return await _answer(gateway, request, GenerateRequest)


async def _answer(gateway: Gateway, request: Request, schema: type[AnswerRequest]) -> Response:
    ignored_fields.use_names(request.scope, FIELD_NAMES)
    with gateway.bodies.body(request) as body:
        asked = await body.parse(schema)
        offer = await gateway.catalog.offer_for(asked.model)
        is_named = gateway.catalog.offers.named(asked.model) == offer.name
        replies = Replies(asked.model if is_named else offer.name, schema is ChatRequest, asked.turns())
        if asked.asks_to_unload:
            if not offer.facts.unload_seconds:
                ignored_fields.note(request.scope, ["keep_alive"])
            await dismiss(gateway.redis, offer.name)
            return json_response(replies.empty("unload"))
        if asked.is_empty:
            await gateway.catalog.refresh()
            if gateway.catalog.offers.models.get(offer.name, offer).is_loaded:
                return json_response(replies.empty("load"))
            # A waiting job is what loads a model, and its end shows that the model is ready.
            smallest = {"model": offer.name, "prompt": "Hi", "options": {"num_predict": 1}}
            job = await _submit(gateway, request, GenerateRequest.model_validate(smallest), body)
            return WholeReply(gateway, job, error_body, lambda _: replies.empty("load"))
        job = await _submit(gateway, request, asked, body)
    if asked.stream:
        return StreamedReply(gateway, job, error_body, LineEncoder(job.id, replies))
    return WholeReply(gateway, job, error_body, replies.whole)


async def _submit(gateway: Gateway, request: Request, asked: AnswerRequest, body: Body) -> Accepted:
    return await submit(
        gateway, request, body, asked.model, set(), lambda model, _: asked.submission(gateway.settings, model)
    )
