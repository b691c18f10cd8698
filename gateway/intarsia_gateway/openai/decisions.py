"""OpenAI's Decisions API."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool, StrictStr, field_validator
from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.decisions import MAX_OPTIONS, MAX_QUESTIONS, Question, as_text, confidence, expected_level
from intarsia.jobs.openai_messages import DetailName
from intarsia.jobs.request_validation import Schema
from intarsia.v1.jobs_pb2 import Message, Part, Usage
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.deciding import decide


class _Part(Schema):
    prompt_cache_breakpoint: Any = None  # the prefix cache needs no hint


class TextPart(_Part):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JsonPart(_Part):
    type: Literal["input_json"]
    text: Annotated[str, BeforeValidator(as_text)] = Field(alias="data")


class ImagePart(_Part):
    type: Literal["input_image"]
    image_url: str = Field(min_length=1)
    detail: DetailName = "auto"


Content = Annotated[
    list[Annotated[TextPart | RefusalPart | JsonPart | ImagePart, Field(discriminator="type")]],
    BeforeValidator(
        lambda given: [{"type": "input_text", "text": given}] if isinstance(given, str) else given
    ),
    Field(min_length=1),
]


def _parts(content: Content, builder: JobBuilder) -> list[Part]:
    return [
        Part(image=builder.image(p.image_url, p.detail)) if isinstance(p, ImagePart) else Part(text=p.text)
        for p in content
    ]


class InputMessage(Schema):
    type: Literal["message"] = "message"
    role: Literal["user", "developer", "system", "assistant"]
    content: Content
    phase: Any = None

    def message(self, builder: JobBuilder) -> Message:
        return Message(
            role="system" if self.role == "developer" else self.role, parts=_parts(self.content, builder)
        )


class _ToolItem(Schema):
    """Evidence to judge, so it is told as text, which a model with no format for tools reads too."""

    call_id: str
    id: Any = None
    status: Any = None


class Call(_ToolItem):
    type: Literal["function_call", "custom_tool_call"]
    name: str
    namespace: Any = None
    arguments: str = ""
    input: str = ""

    def message(self, builder: JobBuilder) -> Message:
        text = f"Call {self.call_id}: {self.name}({self.arguments or self.input})"
        return Message(role="assistant", parts=[Part(text=text)])


class CallOutput(_ToolItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: Content

    def message(self, builder: JobBuilder) -> Message:
        parts = [Part(text=f"Result of call {self.call_id}: "), *_parts(self.output, builder)]
        return Message(role="user", parts=parts)


class _Question(Schema):
    name: str | None = None
    instructions: Content


class Predicate(_Question):
    type: Literal["predicate"]

    def typed(self, parts: list[Part]) -> Question:
        return Question.yes_or_no(parts)

    def answer(self, chances: list[float]) -> dict[str, Any]:
        return {"probability": chances[0]}


class Option(Schema):
    value: StrictStr | StrictBool
    description: str = ""


class Choice(_Question):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=2, max_length=MAX_OPTIONS)

    @field_validator("choices")
    @classmethod
    def _differ(cls, choices: list[Option]) -> list[Option]:
        if len({option.value for option in choices}) < len(choices):
            raise ValueError("two have the same value")
        return choices

    def typed(self, parts: list[Part]) -> Question:
        return Question.one_of(parts, [(option.value, option.description) for option in self.choices])

    def answer(self, chances: list[float]) -> dict[str, Any]:
        pairs = zip(self.choices, chances, strict=True)
        return {
            "choice": self.choices[chances.index(max(chances))].value,
            "confidence": confidence(chances),
            "probabilities": [{"value": option.value, "probability": chance} for option, chance in pairs],
        }


class Level(Schema):
    label: str
    description: str = ""


class Score(_Question):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, max_length=MAX_OPTIONS)

    def typed(self, parts: list[Part]) -> Question:
        return Question.one_of(parts, [(level.label, level.description) for level in self.levels])

    def answer(self, chances: list[float]) -> dict[str, Any]:
        return {
            "score": expected_level(chances),
            "confidence": confidence(chances),
            "probabilities": [
                {"value": number, "label": level.label, "probability": chances[number]}
                for number, level in enumerate(self.levels)
            ],
        }


def _items(given: Any) -> Iterable[Any]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        raise ValueError("must be a string or a list of items")
    return [{"type": "message", **item} if isinstance(item, dict) else item for item in given]


class DecisionRequest(Schema):
    model: str = Field(default="", max_length=1024)
    input: Annotated[
        list[Annotated[InputMessage | Call | CallOutput, Field(discriminator="type")]],
        BeforeValidator(_items),
    ]
    questions: list[Annotated[Predicate | Choice | Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    # Accepted, since they cannot change the answer.
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    safety_identifier: Any = None

    def context(self, builder: JobBuilder) -> list[Message]:
        return [item.message(builder) for item in self.input]

    def typed_questions(self, builder: JobBuilder) -> list[Question]:
        return [question.typed(_parts(question.instructions, builder)) for question in self.questions]

    def reply(self, model: str, chances: list[list[float]], usage: Usage) -> dict[str, Any]:
        pairs = zip(self.questions, chances, strict=True)
        return {
            "model": model,
            "answers": [
                {"type": asked.type, "name": asked.name, **asked.answer(own)} for asked, own in pairs
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


async def create_decision(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        return await decide(gateway, request, body, await body.parse(DecisionRequest), error_body)
