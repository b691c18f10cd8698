"""The body of a chat completion request.

A field that is not listed is ignored and named in the reply.
Refuse one only if that would make the answer wrong.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from intarsia.errors import InvalidRequest
from intarsia.jobs.openai_messages import ChatMessage, Count, FilePart, TextPart, VideoPart
from intarsia.jobs.openai_tools import ReasoningEffort, ToolOptions
from intarsia.jobs.request_validation import Schema, unsupported
from intarsia.wire.openai.media_options import MediaOptions
from intarsia.wire.openai.response_format import GivenSchema, ResponseFormat
from intarsia.wire.sampling_fields import SamplingFields

# Other servers' ways to give the model input, or to constrain its answer.
_OtherInput = Annotated[Any, unsupported("", [], advice="put it in a message's `content`")]
_OtherConstraint = Annotated[Any, unsupported("", [], {}, advice="use a JSON schema in `response_format`")]


class RequestMessage(ChatMessage):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    name: str = ""
    function_call: Annotated[Any, unsupported(advice="use `tool_calls`")] = None
    audio: Annotated[Any, unsupported()] = None
    images: _OtherInput = None
    # Present when a client sends back the message object that it was given.
    annotations: Any = None
    parsed: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.content and self.role not in ("assistant", "tool"):
            raise ValueError("`content` is required")
        return self


class StructuredOutputs(Schema):
    """vLLM's."""

    json_: GivenSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: _OtherConstraint = None
    choice: _OtherConstraint = None
    grammar: _OtherConstraint = None
    structural_tag: _OtherConstraint = None


class Reasoning(Schema):
    """OpenRouter's."""

    effort: ReasoningEffort | None = None
    enabled: bool | None = None


class Prediction(Schema):
    type: Literal["content"] = "content"
    content: str | list[TextPart] = ""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"content": value} if isinstance(value, str) else value

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StreamOptions(Schema):
    include_usage: bool = False
    include_obfuscation: bool = False  # padding, which changes no answer; none is sent


class AnswerConstraints(Schema):
    """The ways in which servers let a request hold an answer to a form."""

    grammar: _OtherConstraint = None
    regex: _OtherConstraint = None
    ebnf: _OtherConstraint = None
    guided_regex: _OtherConstraint = None
    guided_choice: _OtherConstraint = None
    guided_grammar: _OtherConstraint = None
    structural_tag: _OtherConstraint = None
    allowed_token_ids: Annotated[Any, unsupported([], advice="use `logit_bias`")] = None
    bad_words: Annotated[Any, unsupported([], advice="use `logit_bias`")] = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: GivenSchema | None = Field(
        default=None, validation_alias=AliasChoices("guided_json", "json_schema")
    )

    def wanted_schema(self) -> dict[str, Any] | None:
        """From any of the places where servers take one."""
        outputs, any_object = self.structured_outputs, {"type": "object"}
        given = [
            self.response_format.wanted_schema() if self.response_format else None,
            self.guided_json,
            outputs.json_ if outputs else None,
            any_object if outputs and outputs.json_object else None,
        ]
        schemas = [schema for schema in given if schema is not None]
        if not schemas:
            return None
        first, *others = [schema for schema in schemas if schema != any_object] or schemas
        if any(other != first for other in others):
            raise InvalidRequest("the request gives two different JSON schemas; give one", "response_format")
        return first


class ChatRequest(SamplingFields, ToolOptions, MediaOptions, AnswerConstraints):
    model: str = Field(default="", max_length=1024)
    # These come before `messages`, so that a request for functions is refused for that reason.
    functions: Annotated[Any, unsupported([], advice="use `tools`")] = None
    function_call: Annotated[Any, unsupported("none", "auto", advice="use `tool_choice`")] = None
    audio: Annotated[Any, unsupported()] = None
    modalities: Annotated[Any, unsupported(["text"])] = None
    moderation: Annotated[Any, unsupported()] = None
    web_search_options: Annotated[Any, unsupported()] = None
    system: _OtherInput = None
    images: _OtherInput = None
    image_data: _OtherInput = None
    videos: _OtherInput = None
    multi_modal_data: _OtherInput = None
    documents: _OtherInput = None
    chat_template: Annotated[Any, unsupported("", advice="start it with --chat-template")] = None

    messages: list[RequestMessage] = Field(min_length=1)
    stream: bool = False
    stream_options: StreamOptions | None = None
    prediction: Prediction | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    enable_thinking: bool | None = Field(
        default=None, validation_alias=AliasChoices("enable_thinking", "think")
    )

    n: Count | None = None
    logprobs: bool | None = None
    top_logprobs: int = Field(default=0, ge=0, le=20)

    # Accepted, since they cannot change the answer.
    user: Any = None
    safety_identifier: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None

    @model_validator(mode="after")
    def _takes_other_switches_for_thinking(self) -> Self:
        is_on = self.reasoning.enabled if self.enable_thinking is None else self.enable_thinking
        switched: ReasoningEffort | None = None if is_on is None else "medium" if is_on else "none"
        self.reasoning_effort = self.reasoning_effort or self.reasoning.effort or switched
        return self

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.top_logprobs and self.logprobs is False:
            yield "top_logprobs"
        parts = (part for message in self.messages for part in message.content)
        if "video" in self.media_io_kwargs.model_fields_set and not any(
            isinstance(part, VideoPart | FilePart) for part in parts
        ):
            yield "media_io_kwargs.video"

    @property
    def num_logprobs(self) -> int | None:
        is_wanted = self.top_logprobs > 0 if self.logprobs is None else self.logprobs
        return self.top_logprobs if is_wanted else None

    @property
    def include_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def file_ids(self) -> set[str]:
        parts = (part for message in self.messages for part in message.content)
        return {part.file.file_id for part in parts if isinstance(part, FilePart) and part.file.file_id}
