"""/v1/rerank, in the form that Cohere, Jina and vLLM share."""

import secrets
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.request_validation import Schema
from intarsia.jobs.vectors import MAX_INPUTS
from intarsia.v1.fleet_pb2 import TASK_RERANK
from intarsia.v1.vision_pb2 import RerankRequest
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.embedding import rerank
from intarsia_gateway.http.json_output import json_response


def _text(document: Any) -> Any:
    return document.get("text") if isinstance(document, dict) else document


class _Request(Schema):
    model: str = Field(default="", max_length=1024)
    query: str
    documents: list[Annotated[str, BeforeValidator(_text)]] = Field(max_length=MAX_INPUTS)
    top_n: int = Field(default=0, ge=0)  # 0 is all
    return_documents: bool = True
    truncate: bool = True


async def rank_documents(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(_Request)
        offer = await gateway.catalog.offer_for(asked.model, TASK_RERANK)
        call = RerankRequest(query=asked.query, documents=asked.documents, truncate=asked.truncate)
        scored = list((await rerank(gateway, request, offer, call)).results) if asked.documents else []
    best = sorted(range(len(scored)), key=lambda index: -scored[index].score)[: asked.top_n or None]
    results = [
        {"index": index, "relevance_score": scored[index].score}
        | ({"document": {"text": asked.documents[index]}} if asked.return_documents else {})
        for index in best
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(each.tokens for each in scored))
    name = f"rerank-{secrets.token_hex(16)}"
    return json_response({"id": name, "model": offer.name, "results": results, "usage": usage})
