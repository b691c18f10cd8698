"""OpenAI's Embeddings API, with the fields for images that vLLM and Infinity add."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import pybase64
from pydantic import BeforeValidator, Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.openai_messages import ChatMessage, Count, job_messages
from intarsia.jobs.request_validation import Schema
from intarsia.jobs.vectors import MAX_INPUTS
from intarsia.v1.common_pb2 import PURPOSE_DOCUMENT, PURPOSE_QUERY, PURPOSE_UNSTATED
from intarsia.v1.fleet_pb2 import TASK_EMBED
from intarsia.v1.vision_pb2 import VectorInput, VectorsReply, VectorsRequest
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import off_loop_if_large
from intarsia_gateway.http.embedding import embed, floats_of, image_input, rows_of
from intarsia_gateway.http.json_output import json_response

_PURPOSES = {
    None: PURPOSE_UNSTATED,
    "query": PURPOSE_QUERY,
    "document": PURPOSE_DOCUMENT,
    "passage": PURPOSE_DOCUMENT,
}


def _texts(given: Any) -> Any:
    """Nothing says whose vocabulary token ids are of, and those of another would give a plausible vector."""
    if isinstance(given, list) and any(isinstance(each, int | list) for each in given):
        raise ValueError(
            "must be text, since token ids may be of another model's vocabulary. "
            "In LangChain, give OpenAIEmbeddings the argument check_embedding_ctx_length=False"
        )
    return [given] if isinstance(given, str) else given


class EmbeddingRequest(Schema):
    model: str = Field(default="", max_length=1024)
    input: Annotated[list[str], BeforeValidator(_texts)] = Field([], min_length=1, max_length=MAX_INPUTS)
    messages: list[ChatMessage] = Field([], min_length=1)
    modality: Literal["text", "image"] = "text"
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    input_type: Literal["query", "document", "passage"] | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if bool(self.input) == bool(self.messages):
            raise ValueError("give either `input` or `messages`")
        return self

    def unused_fields(self) -> Iterable[str]:
        return (name for name in super().unused_fields() if name != "user")

    def call(self, builder: JobBuilder, max_tokens: int) -> VectorsRequest:
        if self.truncate_prompt_tokens not in (None, -1, max_tokens):
            message = f"`truncate_prompt_tokens` must be -1 or {max_tokens}, which is the model's limit"
            raise InvalidRequest(message, "truncate_prompt_tokens")
        return VectorsRequest(
            inputs=self._inputs(builder),
            purpose=_PURPOSES[self.input_type],
            truncate=self.truncate or self.truncate_prompt_tokens is not None,
            dimensions=self.dimensions or 0,
        )

    def _inputs(self, builder: JobBuilder) -> list[VectorInput]:
        if self.input and self.modality == "image":
            return [VectorInput(image=image_input(builder, builder.image(url))) for url in self.input]
        if self.input:
            return [VectorInput(text=text) for text in self.input]
        parts = [part for message in job_messages(builder, self.messages, {}) for part in message.parts]
        images = [image_input(builder, part.image) for part in parts if part.HasField("image")]
        if len(images) > 1:
            raise InvalidRequest(
                "`messages` make one vector, so they may have one image; "
                'for several, list their URLs in `input`, with `"modality": "image"`',
                "messages",
            )
        text = "\n".join(part.text for part in parts if part.text)
        return [VectorInput(text=text, image=images[0] if images else None)]


async def create_embeddings(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        asked = await body.parse(EmbeddingRequest)
        offer = await gateway.catalog.offer_for(asked.model, TASK_EMBED)
        builder = JobBuilder(gateway.settings, offer.name)
        call = await off_loop_if_large(body.size, lambda: asked.call(builder, offer.facts.max_model_len))
        reply = await embed(gateway, request, offer, call)
    if asked.input and len(reply.rows) != len(asked.input):
        raise InvalidRequest("a file of several pages makes several vectors; send it in `messages`", "input")
    is_base64 = asked.encoding_format == "base64"
    work = len(reply.rows) * reply.vectors.shape[1] // (16 if is_base64 else 1)
    return await off_loop_if_large(work, lambda: _response(reply, offer.name, is_base64))


def _response(reply: VectorsReply, model: str, is_base64: bool) -> Response:
    encode = pybase64.b64encode_as_string if is_base64 else floats_of
    data = [
        {"object": "embedding", "index": index, "embedding": encode(row)}
        for index, row in enumerate(rows_of(reply))
    ]
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(row.tokens for row in reply.rows))
    return json_response({"object": "list", "data": data, "model": model, "usage": usage})
