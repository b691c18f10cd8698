"""/api/embed, and the older /api/embeddings."""

import time
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.request_validation import Schema
from intarsia.jobs.vectors import MAX_INPUTS
from intarsia.v1.fleet_pb2 import TASK_EMBED
from intarsia.v1.vision_pb2 import VectorInput, VectorsRequest
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import off_loop_if_large
from intarsia_gateway.http.embedding import embed, floats_of, rows_of
from intarsia_gateway.http.json_output import json_response


def _listed(given: Any) -> Any:
    return [given] * bool(given) if isinstance(given, str) else given


class _EmbedRequest(Schema):
    model: str = Field(default="", max_length=1024)
    input: Annotated[list[str], BeforeValidator(_listed)] = Field([], max_length=MAX_INPUTS)
    truncate: bool = True
    dimensions: int = Field(default=0, ge=0, lt=2**32)


class _PromptRequest(Schema):
    model: str = Field(default="", max_length=1024)
    prompt: str = ""


async def embed_texts(gateway: Gateway, request: Request) -> Response:
    began = time.monotonic_ns()
    with gateway.bodies.body(request) as body:
        asked = await body.parse(_EmbedRequest)
        offer = await gateway.catalog.offer_for(asked.model, TASK_EMBED)
        # A request with no input only loads the model.
        inputs = [VectorInput(text=text) for text in asked.input or [""]]
        call = VectorsRequest(inputs=inputs, truncate=asked.truncate, dimensions=asked.dimensions)
        reply = await embed(gateway, request, offer, call)
    count, is_named = len(asked.input), gateway.catalog.offers.named(asked.model) == offer.name

    def respond() -> Response:
        fields = {
            "model": asked.model if is_named else offer.name,
            "embeddings": [floats_of(row) for row in rows_of(reply)[:count]],
            "prompt_eval_count": sum(row.tokens for row in reply.rows[:count]),
        }
        return json_response(fields | {"total_duration": time.monotonic_ns() - began})

    return await off_loop_if_large(count * reply.vectors.shape[1], respond)


async def embed_prompt(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(_PromptRequest)
        offer = await gateway.catalog.offer_for(asked.model, TASK_EMBED)
        reply = await embed(gateway, request, offer, VectorsRequest(inputs=[VectorInput(text=asked.prompt)]))
    return json_response({"embedding": floats_of(rows_of(reply)[0]) if asked.prompt else []})
