"""OpenAI's fields for tools and reasoning as a job's, for the gateway and the Python client alike."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic_core import from_json

from intarsia.jobs.request_validation import Schema
from intarsia.jobs.surrogates import mended_json
from intarsia.v1.jobs_pb2 import Chat, Tool, ToolCall

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _as_json(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value


class FunctionName(Schema):
    name: str


class Function(FunctionName):
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Schema):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Any = None  # a hint for a provider's prompt cache

    def for_job(self) -> Tool:
        given = self.function
        parameters = _as_json(given.parameters)
        return Tool(
            name=given.name, description=given.description, parameters=parameters, is_strict=given.strict
        )


class CalledFunction(FunctionName):
    arguments: Annotated[str, BeforeValidator(_as_json), AfterValidator(mended_json)] = ""
    parsed_arguments: Any = None  # present when a client sends back the object that it was given

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.closed_arguments() != self.arguments:
            yield "arguments"

    def closed_arguments(self) -> str:
        """An object that breaks off, as in a streamed call that met `max_tokens`, is closed there."""
        try:
            from_json(self.arguments)
        except ValueError:
            with suppress(ValueError):  # any other fault is refused when the job is checked
                if isinstance(begun := from_json(self.arguments, allow_partial="trailing-strings"), dict):
                    return json.dumps(begun, ensure_ascii=False)
        return self.arguments


class EarlierCall(Schema):
    """A call in an assistant's message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: Any = None  # present when a client has joined a stream's deltas

    def for_job(self) -> ToolCall:
        return ToolCall(id=self.id, name=self.function.name, arguments=self.function.closed_arguments())


class _AllowedTool(Schema):
    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: list[_AllowedTool] = Field(default_factory=list)


class ToolChoice(Schema):
    """OpenAI's object for a named function. Its three plain words are read as types."""

    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    function: FunctionName | None = None
    allowed_tools: AllowedTools = Field(default_factory=AllowedTools)


class ToolOptions(Schema):
    tools: list[FunctionTool] = Field(default_factory=list)
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None

    def chat_options(self) -> Chat:
        """A chat without messages. A field that asks for nothing stays unset, so that it is no need."""
        choice, tools = self.tool_choice, self.tools
        if choice.type == "allowed_tools":
            names = {tool.function.name for tool in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool.function.name in names]
            choice = ToolChoice(type=choice.allowed_tools.mode)
        chat = Chat(tools=[tool.for_job() for tool in tools], reasoning_effort=self.reasoning_effort or "")
        if choice.type in ("required", "function") or (chat.tools and choice.type == "none"):
            chat.tool_choice = choice.type
        if choice.type == "function" and choice.function:
            chat.chosen_function = choice.function.name
        chat.forbids_parallel_calls = bool(chat.tools) and not self.parallel_tool_calls
        return chat
