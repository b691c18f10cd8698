"""The bodies of /api/chat and /api/generate, and the jobs that they ask for."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, PlainValidator, model_validator

from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.openai_messages import ChatMessage, job_messages
from intarsia.jobs.openai_tools import EarlierCall, FunctionTool, ReasoningEffort, ToolOptions
from intarsia.jobs.request_validation import MAX_MESSAGES, Schema, unsupported, validate
from intarsia.schemas.functions import from_ollama
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Chat, RawPrompt, Sampling
from intarsia.wire.sampling_fields import SamplingFields, TokenLimit
from intarsia_gateway.ollama.history import Turn, turns_of

MAX_CALLS = 512  # in one message, since each result is matched against them

# Ollama's names for the fields of a chat completion that a worker may ignore.
FIELD_NAMES = {
    "reasoning_effort": "think",
    "response_format.json_schema.schema": "format",
    "ignore_eos": "options.ignore_eos",
}


def _unset_by(*values: object) -> BeforeValidator:
    return BeforeValidator(lambda value: None if value in values else value)


def _limit(given: Any) -> Any:
    return None if isinstance(given, int | float) and given <= 0 else given


def _format(given: Any) -> Any:
    if not isinstance(given, dict) and given not in ("", "json"):
        raise ValueError('must be "json" or a JSON schema')
    return {"type": "object"} if given == "json" else given or None


def _tool(given: Any) -> Any:
    if isinstance(given, dict) and isinstance(function := given.get("function"), dict):
        function = {**function, "parameters": from_ollama(function.get("parameters"))}
        return {**given, "type": given.get("type") or "function", "function": function}  # Go's unset is ""
    return given


class Options(SamplingFields):
    """With Ollama's defaults, and its ways of saying "none"."""

    max_tokens: Annotated[TokenLimit, BeforeValidator(_limit)] = Field(
        default=None, validation_alias=AliasChoices("num_predict", "max_tokens")
    )
    temperature: float = 0.8
    top_k: int = Field(default=40, ge=-1, lt=2**32)
    top_p: float | None = 0.9
    repetition_penalty: Annotated[float | None, _unset_by(0)] = Field(
        default=None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    seed: Annotated[Annotated[int, Field(ge=-(2**63), lt=2**63)] | None, _unset_by(-1)] = None
    repeat_last_n: int = Field(default=64, ge=-1, lt=2**32)  # -1 counts every token, and 0 none

    def sampling(self, json_schema: dict[str, Any] | None = None) -> Sampling:
        sampling = super().sampling(json_schema)
        if not self.repeat_last_n:
            sampling.repetition_penalty = 1
            sampling.from_checkpoint[:] = [n for n in sampling.from_checkpoint if n != "repetition_penalty"]
        elif self.model_fields_set & {"repetition_penalty", "repeat_last_n"}:
            sampling.repetition_window = max(self.repeat_last_n, 0)
        return sampling


class Message(Schema):
    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    tool_calls: list[EarlierCall] = Field(default_factory=list, max_length=MAX_CALLS)
    tool_name: str = ""
    tool_call_id: str = ""

    def as_chat_message(self) -> ChatMessage:
        """Its images go before its text, as Ollama puts them."""
        images = [{"type": "file", "file": {"file_data": image}} for image in self.images]
        text = [{"type": "text", "text": self.content}] if self.content else []
        fields = {"role": self.role, "content": images + text, "reasoning_content": self.thinking}
        return validate(
            ChatMessage, {**fields, "tool_calls": self.tool_calls, "tool_call_id": self.tool_call_id}
        )


class AnswerRequest(Schema):
    """What the two routes share."""

    model: str = Field(default="", max_length=1024)
    stream: bool = True
    format: Annotated[dict[str, Any] | None, BeforeValidator(_format)] = None
    options: Options = Options()
    think: Annotated[
        ReasoningEffort | None,
        BeforeValidator(lambda think: ("medium" if think else "none") if isinstance(think, bool) else think),
    ] = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    keep_alive: Any = None

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.keep_alive is not None and not self.asks_to_unload:
            yield "keep_alive"

    @property
    def asks_to_unload(self) -> bool:
        """A duration of zero is a number, or text such as "0s" or "0h0m"."""
        return self.is_empty and set(str(self.keep_alive)) - set(".hmsnuµ") == {"0"}

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Such a request only asks for the model to be loaded or unloaded."""

    @abstractmethod
    def _chat_messages(self) -> list[Message]: ...

    def submission(self, settings: Settings, model: str) -> Submission:
        """Slow for large images."""
        builder = JobBuilder(settings, model)
        messages = job_messages(builder, [message.as_chat_message() for message in self._chat_messages()], {})
        return builder.chat(messages, self._sampling(), options=self._chat_options())

    def turns(self) -> list[Turn] | None:
        """What the reply's `context` holds before the answer, if it has one."""
        return None

    def _sampling(self) -> Sampling:
        sampling = self.options.sampling(self.format)
        if self.logprobs or self.top_logprobs:
            sampling.MergeFrom(Sampling(logprobs=self.top_logprobs))
        return sampling

    def _chat_options(self) -> Chat:
        return Chat(reasoning_effort=self.think or "")


class ChatRequest(AnswerRequest):
    messages: list[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    tools: list[Annotated[FunctionTool, BeforeValidator(_tool)]] = Field(default_factory=list)
    prompt: Annotated[Any, unsupported("", advice="use `messages`, or /api/generate")] = None
    system: Annotated[Any, unsupported("", advice="use a message with the role `system`")] = None
    images: Annotated[Any, unsupported([], advice="put them in a message")] = None

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def _chat_messages(self) -> list[Message]:
        """Ollama's clients mostly send no ids, so a result gets that of the first call that it fits."""
        waiting: list[EarlierCall] = []
        for index, message in enumerate(self.messages):
            for number, call in enumerate(message.tool_calls):
                call.id = call.id or f"call_{index}_{number}"
            waiting = list(message.tool_calls) or waiting
            if message.role == "tool" and not message.tool_call_id:
                fitting = [call for call in waiting if message.tool_name in ("", call.function.name)]
                message.tool_call_id = fitting[0].id if fitting else ""
            if message.role == "tool":
                waiting = [call for call in waiting if call.id != message.tool_call_id]
        return self.messages

    def _chat_options(self) -> Chat:
        options, last = (
            ToolOptions(tools=self.tools, reasoning_effort=self.think).chat_options(),
            self.messages[-1],
        )
        options.continue_final_message = (
            last.role == "assistant" and bool(last.content) and not last.tool_calls
        )
        return options


class GenerateRequest(AnswerRequest):
    prompt: str = ""
    system: str = ""
    images: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    raw: bool = False
    template: Annotated[Any, unsupported("", advice="start the server with --chat-template")] = None
    suffix: Annotated[Any, unsupported("")] = None
    context: Annotated[list[Turn], PlainValidator(turns_of)] = Field(default_factory=list)
    messages: Annotated[Any, unsupported([], advice="use /api/chat")] = None

    @model_validator(mode="after")
    def _raw_prompt_stands_alone(self) -> Self:
        if self.raw and (self.system or self.images or self.context):
            raise ValueError("a `raw` prompt can have no `system`, `images` or `context`")
        return self

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.raw and self.think:
            yield "think"
        if any(turn.had_images for turn in self.context):
            yield "context.images"

    def submission(self, settings: Settings, model: str) -> Submission:
        if self.raw:
            return JobBuilder(settings, model).raw(RawPrompt(text=self.prompt), self._sampling())
        return super().submission(settings, model)

    def turns(self) -> list[Turn] | None:
        if self.raw:
            return None
        system = [Turn("system", self.system)] if self.system else []
        earlier = [turn for turn in self.context if not (system and turn.role == "system")]
        return [*system, *earlier, Turn("user", self.prompt, bool(self.images))]

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.images)

    def _chat_messages(self) -> list[Message]:
        messages = [Message(role=turn.role, content=turn.text) for turn in self.turns() or ()]
        messages[-1].images = self.images
        return messages
