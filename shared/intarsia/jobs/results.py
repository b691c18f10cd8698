"""A job's log, folded into what a caller wants."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, Self

from intarsia.errors import IntarsiaError, JobCancelled, error_from_code
from intarsia.v1.jobs_pb2 import Event, Final, Logprobs, Timeline, Tokens, ToolCall, Usage


@dataclass
class Choice:
    """One answer, or in a stream the next part of it."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length", "tool_calls" or "repetition", once it has ended
    _: KW_ONLY
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # complete calls; in a Delta, pieces of calls
    unfinished_call: ToolCall | None = None  # still being written, or cut off; never set in a Delta
    stop_string: str = ""  # that ended it

    def add_call_piece(self, piece: ToolCall) -> None:
        call = self.unfinished_call or ToolCall(id=piece.id, name=piece.name, index=piece.index)
        call.arguments += piece.arguments
        call.is_complete = piece.is_complete
        self.unfinished_call = None if call.is_complete else call
        if call.is_complete:
            self.tool_calls.append(call)


@dataclass
class Delta(Choice):
    event: int = 0  # pass it as `after` to go on from here

    @classmethod
    def from_tokens(cls, tokens: Tokens, event: int) -> Self:
        return cls(
            tokens.choice,
            tokens.text,
            list(tokens.token_ids),
            list(tokens.logprobs),
            tokens.finish_reason or None,
            event,
            reasoning=tokens.reasoning,
            tool_calls=list(tokens.tool_calls),
        )


@dataclass
class Result:
    id: str
    status: Literal["unfinished", "completed", "failed", "cancelled"] = "unfinished"
    choices: list[Choice] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    timeline: Timeline = field(default_factory=Timeline)
    error: IntarsiaError | None = None
    ignored_fields: list[str] = field(default_factory=list)  # what the worker could not honour
    content_hashes: list[str] = field(default_factory=list)  # the SHA-256 of each image's file, in hex

    @property
    def text(self) -> str:
        """The first choice's text."""
        return self.choices[0].text if self.choices else ""

    @property
    def reasoning(self) -> str:
        """The first choice's reasoning."""
        return self.choices[0].reasoning if self.choices else ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The first choice's complete calls."""
        return self.choices[0].tool_calls if self.choices else []

    @classmethod
    def from_events(cls, job_id: str, events: Iterable[Event]) -> Self:
        result = cls(job_id)
        for event in events:
            result.add(event)
        return result

    def add(self, event: Event) -> None:
        if event.HasField("tokens"):
            self._add_tokens(event.tokens)
        elif event.HasField("started"):
            self.usage.prompt_tokens = event.started.prompt_tokens
            self.usage.image_tokens = event.started.image_tokens
            self.ignored_fields = list(event.started.ignored_fields)
            self.content_hashes = list(event.started.content_hashes)
        elif event.HasField("final"):
            settle_usage(self.usage, event.final)
            self.timeline = event.final.timeline
            self.error = error_of(event.final)
            if self.error is None:
                self.status = "completed"
            else:
                self.status = "cancelled" if isinstance(self.error, JobCancelled) else "failed"

    def _add_tokens(self, tokens: Tokens) -> None:
        while len(self.choices) <= tokens.choice:
            self.choices.append(Choice(len(self.choices)))
        choice = self.choices[tokens.choice]
        choice.text += tokens.text
        choice.reasoning += tokens.reasoning
        for piece in tokens.tool_calls:
            choice.add_call_piece(piece)
        choice.token_ids += tokens.token_ids
        choice.logprobs += tokens.logprobs
        choice.finish_reason, choice.stop_string = tokens.finish_reason or None, tokens.stop_string
        count_tokens(self.usage, tokens)


def count_tokens(usage: Usage, tokens: Tokens) -> None:
    usage.completion_tokens += len(tokens.token_ids)
    usage.reasoning_tokens += tokens.reasoning_tokens
    usage.accepted_prediction_tokens += tokens.accepted_prediction_tokens
    usage.rejected_prediction_tokens += tokens.rejected_prediction_tokens


def settle_usage(usage: Usage, final: Final) -> None:
    """A worker that took the job over before its first token may have given the prompt another length."""
    usage.cached_tokens = final.usage.cached_tokens
    if final.usage.prompt_tokens:
        usage.prompt_tokens, usage.image_tokens = final.usage.prompt_tokens, final.usage.image_tokens


def error_of(final: Final) -> IntarsiaError | None:
    if not final.HasField("error"):
        return None
    return error_from_code(final.error.code, final.error.message, final.error.param)
