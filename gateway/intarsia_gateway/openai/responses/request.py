"""The body of a request for a response."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from intarsia.errors import InvalidRequest
from intarsia.jobs.openai_tools import Function, FunctionName, FunctionTool, ReasoningEffort, ToolOptions
from intarsia.jobs.request_validation import MAX_MESSAGES, Schema, unsupported
from intarsia.jobs.template_options import template_options
from intarsia.v1.jobs_pb2 import Chat
from intarsia.wire.openai.response_format import GivenSchema
from intarsia.wire.sampling_fields import SamplingFields, TokenLimit
from intarsia_gateway.openai.responses.items import Item
from intarsia_gateway.openai.responses.output import Json

_LOGPROBS = "message.output_text.logprobs"

_ChoiceType = Literal["none", "auto", "required", "function", "allowed_tools"]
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
    return f"this server has no `{kind[:64]}` tool; only `function` tools work"


def _tool_tag(tool: Any) -> str:
    is_other = isinstance(tool, dict) and tool.get("type") not in (None, "function")
    return "<other>" if is_other else "<function>"


class OtherTool(Schema):
    """One that is no function, such as `web_search`. Apps attach them unasked."""

    type: str

    def unused_fields(self) -> Iterable[str]:
        return ()  # the request names it as a whole


class Tool(Function):
    type: Literal["function"] = "function"


class AllowedTool(FunctionName):
    type: Literal["function"] = "function"


_Other = Annotated[OtherTool, Tag("<other>")]
AnyTool = Annotated[Annotated[Tool, Tag("<function>")] | _Other, Discriminator(_tool_tag)]
AnyAllowedTool = Annotated[Annotated[AllowedTool, Tag("<function>")] | _Other, Discriminator(_tool_tag)]


class ToolChoice(Schema):
    """The three plain words are read as types."""

    type: _ChoiceType
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[AnyAllowedTool] = Field(default_factory=list)

    @property
    def allowed_names(self) -> list[str]:
        return [tool.name for tool in self.tools if isinstance(tool, AllowedTool)]

    def as_json(self) -> Json | str:
        if self.type == "allowed_tools":
            tools = [{"type": "function", "name": name} for name in self.allowed_names]
            return {"type": self.type, "mode": self.mode, "tools": tools}
        return {"type": self.type, "name": self.name} if self.type == "function" else self.type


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
        yield from (f"tools[{at}]" for at, tool in enumerate(self.tools) if isinstance(tool, OtherTool))

    @property
    def is_stored(self) -> bool:
        return self.store or self.background

    @property
    def num_logprobs(self) -> int | None:
        return self.top_logprobs if self.top_logprobs or _LOGPROBS in self.include else None

    @property
    def tool_places(self) -> list[int]:
        """Where each of the job's tools is in `tools`."""
        return list(self._offered_functions())

    def _offered_functions(self) -> dict[int, Tool]:
        is_narrowed, allowed = self.tool_choice.type == "allowed_tools", set(self.tool_choice.allowed_names)
        return {
            place: tool
            for place, tool in enumerate(self.tools)
            if isinstance(tool, Tool) and (not is_narrowed or tool.name in allowed)
        }

    def chat_options(self) -> Chat:
        choice, tools = self.tool_choice, self._offered_functions().values()
        others = [tool for tool in choice.tools or self.tools if isinstance(tool, OtherTool)]
        if choice.type == "allowed_tools":
            choice = ToolChoice(type=choice.mode)
        if choice.type == "required" and others and not tools:
            message = f"`tool_choice` demands a call, but {_no_such_tool(others[0].type)}"
            raise InvalidRequest(message, "tool_choice")
        as_in_chat = {
            "tools": [FunctionTool(function=tool) for tool in tools],
            "tool_choice": {"type": choice.type, "function": {"name": choice.name}},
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
            "tools": [
                tool.model_dump(include=set(Tool.model_fields))
                for tool in self.tools
                if isinstance(tool, Tool)
            ],
            "top_logprobs": self.top_logprobs,
            "top_p": self.top_p,
            "truncation": "disabled",
        }
