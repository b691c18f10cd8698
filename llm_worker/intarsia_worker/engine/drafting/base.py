"""What the engine asks of a drafter. It only guesses: the `Planner` says when, and for how long."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from intarsia_worker.engine.generation import Generation, Lookahead
from intarsia_worker.engine.sampler import Draw
from intarsia_worker.runners.base import StepBatch


@dataclass(frozen=True, slots=True)
class Guess:
    token_id: int
    confidence: float  # from 0 to 1; how often it really comes true is learnt for each `kind`
    kind: str = "model"


class Draft:
    """One stream's guesses for the next step."""

    def __init__(self, generation: Generation, limit: int) -> None:
        self.generation = generation
        self.limit = limit
        self.hint: list[Guess] = []  # from the text alone, which a model may check in one call
        self.guesses: list[Guess] = []  # the last may be one that was not worth a row
        self.chance = 1.0  # that all of `token_ids` are right
        self.ahead = Lookahead(generation)

    @property
    def token_ids(self) -> list[int]:
        """Those that the step will check. They follow `generation.sequence.token_ids`."""
        return self.ahead.token_ids

    @property
    def draw(self) -> Draw:
        """How the decoder will draw the token after them: with which grammar, penalties and noise."""
        return self.ahead.draws[-1]


@dataclass(frozen=True, slots=True)
class Computed:
    """The tokens of one chunk that turned out right: `sequence.token_ids[begin:end]`.

    The sequence has the token that follows them too. After a prefix hit `begin` skips tokens, and after a
    preemption, or a draft with recurrent state, it goes back.
    """

    generation: Generation
    begin: int
    end: int
    row: int  # of the token at `begin`, in the step's batch


class Drafter(ABC):
    """Only the engine's thread calls it."""

    def prepare(self, drafts: list[Draft]) -> list[Draft]:
        """Before a step's first `guess`: may read a bounded part of what it lacks. Returns the ready ones."""
        return drafts

    @abstractmethod
    def guess(self, drafts: list[Draft]) -> Iterable[Iterable[Guess]]:
        """For each draft, one more token, or several, or none. A step's later calls get fewer drafts.

        Each guess is added to its draft before the next is taken, so a generator sees the new `draw`.
        """

    def observe(self, batch: StepBatch, computed: list[Computed]) -> None:  # noqa: B027
        """After every step, before its tokens are sent, so it must be quick."""

    def forget(self, generation: Generation) -> None:  # noqa: B027
        """It has ended. The drafter may never have seen it."""
