"""`response_format`, as OpenAI defines it and as clients really send it."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from intarsia.jobs.request_validation import Schema
from intarsia.jobs.surrogates import mended_json
from intarsia.schemas.nodes import looks_like_schema

GivenSchema = Annotated[
    dict[str, Any],
    BeforeValidator(
        lambda value: from_json(mended_json(value), allow_inf_nan=False) if isinstance(value, str) else value
    ),
]


def described(schema: dict[str, Any] | None, description: str) -> dict[str, Any] | None:
    """With the description that stands beside it, which is meant for the model too."""
    if schema is None or description in (own := str(schema.get("description", ""))):
        return schema
    return schema | {"description": f"{description}\n{own}".strip()}


class JsonSchema(Schema):
    name: str = ""
    description: str = ""
    strict: bool = False
    schema_: GivenSchema | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_schema(cls, value: Any) -> Any:
        if isinstance(value, dict) and "schema" not in value and looks_like_schema(value):
            own = {name: value[name] for name in ("name", "strict") if name in value}
            return own | {"schema": {name: item for name, item in value.items() if name not in own}}
        return value


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchema | None = None
    schema_: GivenSchema | None = Field(default=None, alias="schema")  # where llama.cpp takes it

    def wanted_schema(self) -> dict[str, Any] | None:
        """None for text. A request for JSON that gives no schema gets any object."""
        if self.type == "text" or not self.model_fields_set:
            return None
        wrapped = self.json_schema
        given = (described(wrapped.schema_, wrapped.description) if wrapped else None, self.schema_)
        return next((schema for schema in given if schema is not None), {"type": "object"})

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.json_schema and self.type == "text":
            yield "json_schema"
        if self.schema_ is not None and self.schema_ != self.wanted_schema():
            yield "schema"
