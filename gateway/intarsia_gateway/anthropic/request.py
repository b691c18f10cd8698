"""The body of a request for a message, and the job that it asks for."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import Field

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.openai_messages import ChatMessage, job_messages
from intarsia.jobs.openai_tools import ReasoningEffort, ToolOptions
from intarsia.jobs.request_validation import Schema, unsupported, validate
from intarsia.jobs.template_options import template_options
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Chat
from intarsia.wire.openai.response_format import GivenSchema
from intarsia.wire.sampling_fields import SamplingFields
from intarsia_gateway.anthropic.blocks import AS_BLOCKS, AnyBlock, Json, Text, Thinking, ToolResult, ToolUse

# Claude Code opens its system prompt with this. It keeps changing, which would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], AS_BLOCKS]

    def chat_messages(self) -> Iterator[Json]:
        """Each result is a message of its own, before the rest."""
        results = [block.message() for block in self.content if isinstance(block, ToolResult)]
        parts = [part for block in self.content for part in block.parts()]
        yield from results
        if parts or not results:
            thoughts = (block.thinking for block in self.content if isinstance(block, Thinking))
            yield {
                "role": self.role,
                "content": parts,
                "reasoning_content": "\n".join(filter(None, thoughts)),
                "tool_calls": [block.call() for block in self.content if isinstance(block, ToolUse)],
            }


class Tool(Schema):
    """Any other `type` is one of Anthropic's own, such as a web search, which only its models know."""

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json | None = None
    strict: bool = False
    # Accepted, since they cannot change the answer.
    cache_control: Any = None
    eager_input_streaming: Any = None

    def unused_fields(self) -> Iterable[str]:
        return super().unused_fields() if self.type == "custom" else ()  # the request names it as a whole

    def as_in_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"function": function | {"parameters": self.input_schema}}


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_in_chat(self) -> Json:
        kind = {"any": "required", "tool": "function"}.get(self.type, self.type)
        return {"type": kind, "function": {"name": self.name}}


class ThinkingSwitch(Schema):
    type: str = "disabled"


class OutputFormat(Schema):
    type: Literal["json_schema"] = "json_schema"
    schema_: GivenSchema = Field(alias="schema")


class OutputConfig(Schema):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessageRequest(SamplingFields):
    model: str = Field(default="", max_length=1024)
    messages: list[Message] = Field(min_length=1)
    system: Annotated[list[Text], AS_BLOCKS] = Field(default_factory=list)
    stream: bool = False
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingSwitch = ThinkingSwitch()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # where older clients put it
    chat_template_kwargs: Json | None = None
    mcp_servers: Annotated[Any, unsupported([], advice="give their tools in `tools`")] = None
    container: Annotated[Any, unsupported()] = None

    # Accepted, since they cannot change the answer.
    metadata: Any = None
    service_tier: Any = None
    cache_control: Any = None

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        yield from (f"tools[{place}]" for place, tool in enumerate(self.tools) if tool.type != "custom")
        if self.output_config.effort and self.thinking.type == "disabled":
            yield "output_config.effort"

    @property
    def field_names(self) -> dict[str, str]:
        """This API's names for the fields of a chat completion that a worker may ignore."""
        return {
            "reasoning_effort": "thinking",
            "response_format.json_schema": "output_config.format",
            "response_format": "output_config.format",
            **{
                f"tools[{index}].function.parameters": f"tools[{place}].input_schema"
                for index, place in enumerate(self._own_tools)
            },
        }

    @property
    def file_ids(self) -> set[str]:
        parts = (part for message in self._chat_messages for part in message["content"])
        return {file_id for part in parts if (file_id := part.get("file", {}).get("file_id"))}

    def submission(self, settings: Settings, model: str, files: Mapping[str, bytes]) -> Submission:
        """Slow for large images."""
        builder, wanted = JobBuilder(settings, model), self.output_config.format or self.output_format
        try:
            messages = job_messages(builder, [validate(ChatMessage, m) for m in self._chat_messages], files)
        except InvalidRequest as error:
            raise type(error)(error.message, "messages") from None  # its place is not the request's
        sampling = self.sampling(wanted.schema_ if wanted else None)
        return builder.chat(messages, sampling, options=self._chat_options())

    @property
    def _own_tools(self) -> dict[int, Tool]:
        return {place: tool for place, tool in enumerate(self.tools) if tool.type == "custom"}

    @cached_property
    def _chat_messages(self) -> list[Json]:
        texts = (
            block.text.partition("\n")[2] if block.text.startswith(_BILLING_LINE) else block.text
            for block in self.system
        )
        system = "\n\n".join(filter(None, texts))
        opening = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
        return [*opening, *(each for message in self.messages for each in message.chat_messages())]

    def _chat_options(self) -> Chat:
        effort = "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"
        as_in_chat = {
            "tools": [tool.as_in_chat() for tool in self._own_tools.values()],
            "tool_choice": self.tool_choice.as_in_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": effort,
        }
        options, last = validate(ToolOptions, as_in_chat).chat_options(), self._chat_messages[-1]
        continues = last["role"] == "assistant" and not last["tool_calls"]
        options.MergeFrom(template_options(continues, None, self.chat_template_kwargs))
        return options
