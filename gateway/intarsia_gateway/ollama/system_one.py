"""/v1/systemone."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.decisions import MAX_OPTIONS, MAX_QUESTIONS, Question, as_text, confidence, expected_level
from intarsia.jobs.openai_messages import job_messages
from intarsia.jobs.request_validation import Schema
from intarsia.v1.jobs_pb2 import Message, Part, Usage
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.deciding import decide
from intarsia_gateway.ollama import request as chat
from intarsia_gateway.ollama.errors import error_body

Text = Annotated[str, BeforeValidator(as_text)]


class Noul(Schema):
    type: Literal["noul"]
    instructions: Text
    criteria: dict[Literal["true", "false"], str] = Field(default_factory=dict)

    def typed(self) -> Question:
        if_true, if_false = self.criteria.get("true", ""), self.criteria.get("false", "")
        return Question.yes_or_no([Part(text=self.instructions)], if_true, if_false)

    def answer(self, chances: list[float]) -> dict[str, Any]:
        return {"noul": chances[0]}


class Choice(Schema):
    type: Literal["choice"]
    instructions: Text
    criteria: dict[str, str | None] = Field(min_length=2, max_length=MAX_OPTIONS)

    def typed(self) -> Question:
        described = [(key, meaning or "") for key, meaning in self.criteria.items()]
        return Question.one_of([Part(text=self.instructions)], described)

    def answer(self, chances: list[float]) -> dict[str, Any]:
        by_key = dict(zip(self.criteria, chances, strict=True))
        best = max(by_key, key=by_key.__getitem__)
        return {"choice": best, "probabilities": by_key, "confidence": confidence(chances)}


class Score(Schema):
    type: Literal["score"]
    instructions: Text
    criteria: list[str] = Field(min_length=2, max_length=MAX_OPTIONS)

    def typed(self) -> Question:
        return Question.one_of([Part(text=self.instructions)], [(level, "") for level in self.criteria])

    def answer(self, chances: list[float]) -> dict[str, Any]:
        return {
            "score": expected_level(chances),
            "legend": {str(number): level for number, level in enumerate(self.criteria)},
            "probabilities": {str(number): chance for number, chance in enumerate(chances)},
            "confidence": confidence(chances),
        }


class SystemOneRequest(Schema):
    model: str = Field(default="", max_length=1024)
    state: Text
    images: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list)
    questions: dict[str, Annotated[Noul | Choice | Score, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    keep_alive: Any = None

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.keep_alive is not None:
            yield "keep_alive"

    def context(self, builder: JobBuilder) -> list[Message]:
        state = chat.Message(role="user", content=self.state, images=self.images)
        return job_messages(builder, [state.as_chat_message()], {})

    def typed_questions(self, builder: JobBuilder) -> list[Question]:
        return [question.typed() for question in self.questions.values()]

    def reply(self, model: str, chances: list[list[float]], usage: Usage) -> dict[str, Any]:
        pairs = zip(self.questions.items(), chances, strict=True)
        return {
            "model": model,
            "answers": {name: {"type": asked.type, **asked.answer(own)} for (name, asked), own in pairs},
            "usage": {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens},
        }


async def score_questions(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        return await decide(gateway, request, body, await body.parse(SystemOneRequest), error_body)
