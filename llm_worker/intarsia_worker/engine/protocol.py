"""All that jobs know of an engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Protocol

from intarsia.errors import IntarsiaError
from intarsia.tensors import FloatArray
from intarsia.v1.jobs_pb2 import Sampling, Tokens
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.text.answer_shape import AnswerShape
from intarsia_worker.text.grammar import Constraint


@dataclass(frozen=True)
class Limits:
    """What an engine runs on and can take. The worker announces these to the fleet."""

    backend: str
    device: str
    precision: str
    max_model_len: int  # tokens of a prompt and its answer together


@dataclass(frozen=True)
class Progress:
    """What one choice has gained since the last report. Its first and last tokens are reported at once."""

    tokens: Tokens
    error: IntarsiaError | None = None  # Unavailable hands the job back to the queue, and any other ends it
    cached_tokens: int = 0  # of the request's prompt, served by the prefix cache
    lost_server: bool = False  # it died or hung while it had the request, which may be the cause
    state: FloatArray | None = None  # of the prompt's last token, from a decoder that `pools`


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Prompt  # its embeddings may still be arriving
    sampling: Sampling  # with a seed
    grammar: Constraint | None  # at its start, for each choice to copy
    choices: Mapping[int, Sequence[int]]  # those to generate, each with the tokens that it has already
    is_live: bool
    on_progress: Callable[[Progress], None]
    strips_first_space: bool = False  # from each choice's text
    shape: AnswerShape | None = None  # if set, each choice's tokens go through an AnswerParser
    own_grammars: Sequence[Constraint] = ()  # if set, each choice copies its own instead of `grammar`
    answer_recurs: bool = False  # a later prompt may well hold this prompt and its answer, token for token
    stored_at: float | None = None  # when its job was accepted, if its prefix may outlive the worker


class Engine(Protocol):
    """Its methods are for the event loop, which is also where it reports progress."""

    limits: Limits

    async def add(self, request: Request) -> None:
        """Raises IntarsiaError for a request that it cannot serve. No progress comes before it returns."""

    def abort(self, request: Request) -> None:
        """Forget the request, finished or not."""

    def expect(self, prompt: Prompt, token_ids: list[int]) -> None:
        """A later prompt will probably begin so. It has the images of `prompt`, and then only text."""

    def has_capacity(self, is_live: bool) -> bool:
        """False while another request of this priority would only wait."""

    async def run(self) -> NoReturn:
        """Serve until cancelled. Raises ConfigError if it can serve no more, which stops the worker."""
