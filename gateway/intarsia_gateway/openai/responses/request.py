"""The body of a request for a response."""

from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from intarsia.errors import InvalidRequest
from intarsia.jobs.openai_tools import FunctionTool, ReasoningEffort, ToolOptions
from intarsia.jobs.request_validation import MAX_MESSAGES, Schema, unsupported
from intarsia.jobs.template_options import template_options
from intarsia.jobs.tools import MAX_TOOLS
from intarsia.v1.jobs_pb2 import Chat
from intarsia.wire.openai.response_format import GivenSchema
from intarsia.wire.sampling_fields import SamplingFields, TokenLimit
from intarsia_gateway.openai.responses.items import AdditionalTools, Item
from intarsia_gateway.openai.responses.output import Json
from intarsia_gateway.openai.responses.tools import (
    AnyTool,
    Offered,
    offered_functions,
    other_tools,
    tools_json,
)

_LOGPROBS = "message.output_text.logprobs"
_CALLABLE = ("function", "custom")

_ChoiceType = Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


def field_names(tool_places: Iterable[int]) -> dict[str, str]:
    """This API's names for the fields of a chat completion that a worker may ignore."""
    return {
        "reasoning_effort": "reasoning.effort",
        "response_format.json_schema": "text.format",
        "response_format": "text.format",
        **{f"tools[{index}].function": f"tools[{place}]" for index, place in enumerate(tool_places)},
    }


def _no_such_tool(kind: str) -> str:
    return f"this server has no `{kind[:64]}` tool; only `function`, `custom` and `namespace` tools work"


class NamedTool(Schema):
    type: str = "function"
    name: str = ""
    namespace: str = ""

    def unused_fields(self) -> Iterable[str]:
        return super().unused_fields() if self.type in get_args(_ChoiceType) else ()

    def names(self, tool: Offered) -> bool:
        if self.type == "namespace":
            return self.name == tool.namespace
        is_named = self.name == tool.own_name and self.namespace in ("", tool.namespace)
        return is_named and self.type in _CALLABLE

    def as_json(self) -> Json | str:
        return {"type": self.type} | self.model_dump(include={"name", "namespace"}, exclude_defaults=True)


class ToolChoice(NamedTool):
    """The three plain words are read as types."""

    type: _ChoiceType
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(default_factory=list, max_length=MAX_TOOLS)

    def as_json(self) -> Json | str:
        if self.type == "allowed_tools":
            tools = [tool.as_json() for tool in self.tools if tool.type in (*_CALLABLE, "namespace")]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return super().as_json() if self.type in _CALLABLE else self.type


class TextFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str = ""
    strict: bool = False
    schema_: GivenSchema = Field(default={"type": "object"}, alias="schema")

    @model_validator(mode="after")
    def _schema_is_in_place(self) -> Self:
        if "json_schema" in (self.model_extra or ()):
            raise ValueError("put `schema` here, and not inside `json_schema`")
        return self

    def as_json(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.schema_, "strict": self.strict}


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class Reasoning(Schema):
    effort: ReasoningEffort | None = None


class ResponseRequest(SamplingFields):
    model: str = Field(default="", max_length=1024)
    input: Annotated[
        list[Item],
        BeforeValidator(
            lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given
        ),
    ] = Field(default_factory=list, max_length=MAX_MESSAGES)
    instructions: str = ""
    previous_response_id: str = Field(default="", max_length=256)
    stream: bool = False
    background: bool = False
    store: bool = True
    metadata: Metadata = Field(default_factory=dict, max_length=16)

    max_tokens: TokenLimit = Field(
        default=None, validation_alias=AliasChoices("max_output_tokens", "max_tokens")
    )
    text: TextOptions = TextOptions()
    include: list[str] = Field(default_factory=list)
    top_logprobs: int = Field(default=0, ge=0, le=20)
    tools: list[AnyTool] = Field(default_factory=list)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    truncation: Literal["auto", "disabled"] = "disabled"

    conversation: Annotated[Any, unsupported(advice="use `previous_response_id`")] = None
    prompt: Annotated[Any, unsupported(advice="use `instructions` and `input`")] = None
    moderation: Annotated[Any, unsupported()] = None
    messages: Annotated[Any, unsupported([], advice="use `input`")] = None
    response_format: Annotated[Any, unsupported(advice="use `text.format`")] = None

    # Accepted, since they cannot change the answer.
    user: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    stream_options: Any = None
    client_metadata: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _demands_no_other_tool(cls, choice: Any) -> Any:
        kind = choice.get("type") if isinstance(choice, dict) else None
        if isinstance(kind, str) and kind not in get_args(_ChoiceType):
            raise ValueError(_no_such_tool(kind))
        return choice

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if not (self.input or self.previous_response_id or self.instructions):
            raise ValueError("`input` is required")
        return self

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if set(self.include) - {_LOGPROBS}:
            yield "include"
        if self.truncation == "auto":
            yield "truncation"
        yield from other_tools(self.tools)

    @property
    def is_stored(self) -> bool:
        return self.store or self.background

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None

    @property
    def tool_places(self) -> list[int]:
        """Where each of the job's tools is in `tools`."""
        return [tool.place for tool in self._offered]

    @cached_property
    def _all_tools(self) -> list[AnyTool]:
        added = (tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools)
        return [*self.tools, *added]

    @cached_property
    def _offered(self) -> list[Offered]:
        choice, tools = self.tool_choice, list(islice(offered_functions(self._all_tools), MAX_TOOLS + 1))
        if len(tools) > MAX_TOOLS:
            raise InvalidRequest(f"there are more tools than the limit of {MAX_TOOLS}", "tools")
        if choice.type == "allowed_tools":
            return [tool for tool in tools if any(allowed.names(tool) for allowed in choice.tools)]
        return tools

    def chat_options(self) -> Chat:
        choice, tools = self.tool_choice, self._offered
        kind = choice.mode if choice.type == "allowed_tools" else choice.type
        asked_types = (tool.type for tool in (*choice.tools, *self._all_tools))
        other = next((each for each in asked_types if each not in (*_CALLABLE, "namespace")), None)
        if kind == "required" and other and not tools:
            raise InvalidRequest(f"`tool_choice` demands a call, but {_no_such_tool(other)}", "tool_choice")
        # A tool outside any namespace goes first.
        named = sorted(filter(choice.names, tools), key=lambda tool: bool(tool.namespace))
        as_in_chat = {
            "tools": [FunctionTool(function=tool.function) for tool in tools],
            "tool_choice": {
                "type": "function" if kind in _CALLABLE else kind,
                "function": {"name": named[0].function.name if named else choice.name},
            },
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
        }
        options = ToolOptions.model_validate(as_in_chat).chat_options()
        options.MergeFrom(template_options(self.continue_final_message, None, self.chat_template_kwargs))
        return options

    def echo(self) -> Json:
        """The settings that a response repeats."""
        return {
            "background": self.background,
            "instructions": self.instructions or None,
            "max_output_tokens": self.max_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "previous_response_id": self.previous_response_id or None,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "store": self.is_stored,
            "temperature": self.temperature if "temperature" in self.model_fields_set else None,
            "text": {"format": self.text.format.as_json()},
            "tool_choice": self.tool_choice.as_json(),
            "tools": tools_json(self._all_tools),
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
            "truncation": "disabled",
        }
