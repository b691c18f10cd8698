"""OpenAI's Completions API, which goes on from a prompt that no chat template touches."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictStr, model_validator
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import IntarsiaError
from intarsia.jobs.builder import MAX_CHOICES, JobBuilder, Submission
from intarsia.jobs.openai_messages import Count
from intarsia.jobs.request_validation import unsupported
from intarsia.jobs.results import Choice, Delta, Result
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Event, RawPrompt, Sampling, Usage
from intarsia.wire.logprobs import logprob_entries
from intarsia.wire.openai.chat_request import AnswerConstraints, StreamOptions
from intarsia.wire.openai.completions import usage_json
from intarsia.wire.openai.errors import error_body
from intarsia.wire.sampling_fields import SamplingFields, TokenId
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.job_replies import GroupReply, StreamedReply
from intarsia_gateway.http.stream_formats import SseEncoder, sse_event
from intarsia_gateway.http.submitting import Accepted, cancel_jobs, submit

Json = dict[str, Any]

DEFAULT_MAX_TOKENS = 16  # as OpenAI and vLLM have it


def _as_prompts(given: Any) -> Any:
    is_several = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if is_several else [given]


class CompletionRequest(SamplingFields, AnswerConstraints):
    model: str = Field(default="", max_length=1024)
    messages: Annotated[Any, unsupported([], advice="use /v1/chat/completions")] = None
    prompt: Annotated[list[StrictStr | list[TokenId]], BeforeValidator(_as_prompts)] = Field(
        max_length=MAX_CHOICES
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Count = 1
    best_of: Count = 1
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    suffix: Annotated[Any, unsupported("")] = None
    prompt_embeds: Annotated[Any, unsupported()] = None
    prompt_logprobs: Annotated[Any, unsupported()] = None
    multi_modal_data: Annotated[Any, unsupported({}, advice="use /v1/chat/completions")] = None
    image_data: Annotated[Any, unsupported([], advice="use /v1/chat/completions")] = None
    user: Any = None

    @model_validator(mode="after")
    def _can_be_answered(self) -> Self:
        if self.best_of > self.n:
            raise ValueError("this server does not support a `best_of` above `n`")
        if self.echo and (self.logprobs is not None or any(isinstance(each, list) for each in self.prompt)):
            raise ValueError("`echo` needs a prompt of text, and no `logprobs`: a prompt's tokens have none")
        return self

    def submission(self, settings: Settings, number: int, model: str, _: object) -> Submission:
        prompt, sampling = self.prompt[number], self.sampling(self.wanted_schema())
        sampling.MergeFrom(Sampling(n=self.n, logprobs=self.logprobs))
        if "max_tokens" not in self.model_fields_set:
            sampling.max_tokens = DEFAULT_MAX_TOKENS
        raw = RawPrompt(text=prompt) if isinstance(prompt, str) else RawPrompt(ids=prompt)
        return JobBuilder(settings, model).raw(raw, sampling)


async def complete_text(gateway: Gateway, request: Request) -> Response:
    """Each prompt is a job."""
    jobs: list[Accepted] = []
    with gateway.bodies.body(request) as body:
        asked = await body.parse(CompletionRequest)
        try:
            for number in range(len(asked.prompt)):
                build = partial(asked.submission, gateway.settings, number)
                jobs.append(await submit(gateway, request, body, asked.model, set(), build, number=number))
        except IntarsiaError:
            await cancel_jobs(gateway, [job.id for job in jobs if not job.resumable])
            raise
    job = replace(jobs[0], later_ids=tuple(later.id for later in jobs[1:]))
    replies = _Replies(job, asked.n, [str(prompt) if asked.echo else "" for prompt in asked.prompt])
    if asked.stream:
        return StreamedReply(gateway, job, error_body, _Encoder(replies, asked.stream_options.include_usage))
    return GroupReply(gateway, job, error_body, replies.whole)


@dataclass(frozen=True)
class _Replies:
    job: Accepted
    num_choices: int  # of each prompt
    echoes: list[str]  # for each prompt

    def whole(self, results: list[Result]) -> Json:
        choices = [
            self.choice(number, replace(choice, text=self.echoes[number] + choice.text))
            for number, result in enumerate(results)
            for choice in result.choices
        ]
        return self.completion(choices, results)

    def completion(self, choices: list[Json], counted: Iterable[Result] = ()) -> Json:
        usages = [result.usage for result in counted]
        total = Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
        )
        return {
            "id": self.job.id,
            "object": "text_completion",
            "created": self.job.created,
            "model": self.job.model,
            "choices": choices,
            "usage": usage_json(total) if usages else None,
        }

    def choice(self, prompt_number: int, choice: Choice, offset: int = 0) -> Json:
        """`offset` is the length of the choice's earlier tokens, in characters."""
        entries = logprob_entries(choice.logprobs)
        tokens = [entry["token"] for entry in entries]
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Of two tokens with one text, the likelier is kept.
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in [entry, *reversed(entry["top_logprobs"])]}
                for entry in entries
            ],
            "text_offset": [*accumulate(map(len, tokens), initial=offset)][:-1],
        }
        return {
            "index": prompt_number * self.num_choices + choice.index,
            "text": choice.text,
            "logprobs": logprobs if entries else None,
            "finish_reason": choice.finish_reason,
        }


class _Encoder(SseEncoder):
    def __init__(self, replies: _Replies, include_usage: bool) -> None:
        self._replies, self._include_usage = replies, include_usage
        self._results = [*map(Result, (replies.job.id, *replies.job.later_ids))]
        self._number = 0  # of the prompt that is being answered
        self._offsets: dict[tuple[int, int], int] = {}

    def encode(self, number: int, event: Event) -> bytes | None:
        (result := self._results[self._number]).add(event)
        if result.error:
            raise result.error
        self._number += event.HasField("final")
        if not event.HasField("tokens"):
            return None
        delta, key = Delta.from_tokens(event.tokens, number), (self._number, event.tokens.choice)
        if key not in self._offsets:
            delta.text = self._replies.echoes[self._number] + delta.text
        choice = self._replies.choice(self._number, delta, self._offsets.setdefault(key, 0))
        if logprobs := choice["logprobs"]:
            self._offsets[key] += sum(map(len, logprobs["tokens"]))
        return sse_event(to_json(self._replies.completion([choice])))

    def ending(self) -> bytes:
        usage = sse_event(to_json(self._replies.completion([], self._results)))
        return (usage if self._include_usage else b"") + sse_event(b"[DONE]")

    def failure(self, error: IntarsiaError) -> bytes:
        return sse_event(to_json(error_body(error)))
