"""Typed questions about a chat, as the decision routes of both dialects take them."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

from intarsia.jobs.builder import MAX_CHOICES, JobBuilder, Submission
from intarsia.jobs.results import Result
from intarsia.jobs.scoring import (
    ASK_BRIEFLY,
    ASK_YES_OR_NO,
    NO,
    YES,
    as_answer,
    log_likelihoods,
    scoring_jobs,
    shares,
)
from intarsia.v1.common_pb2 import PRIORITY_LIVE
from intarsia.v1.jobs_pb2 import Message, Part

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
_LONGEST_NAME = 200  # an option with a longer one is answered by its number


@dataclass(frozen=True)
class Question:
    parts: list[Part]
    options: list[str]  # as the model would answer

    @classmethod
    def yes_or_no(cls, parts: list[Part], if_true: str = "", if_false: str = "") -> Self:
        """Its options are yes, then no."""
        lines = [f"{word}: {meaning}" for word, meaning in ((YES, if_true), (NO, if_false)) if meaning]
        return cls([*parts, Part(text="\n".join(["", *lines, ASK_YES_OR_NO]))], [YES, NO])

    @classmethod
    def one_of(cls, parts: list[Part], described: Sequence[tuple[str | bool, str]]) -> Self:
        """`described` has each option's value, and what it means or else nothing."""
        names = [(YES if v else NO) if isinstance(v, bool) else as_answer(v) for v, _ in described]
        meanings = [meaning for _, meaning in described]
        if len(set(names)) < len(names) or not all(0 < len(name) <= _LONGEST_NAME for name in names):
            meanings = [f"{json.dumps(v, ensure_ascii=False)} {meaning}".strip() for v, meaning in described]
            names = [str(number) for number in range(1, len(names) + 1)]
        lines = [name + (meaning and f": {meaning}") for name, meaning in zip(names, meanings, strict=True)]
        return cls([*parts, Part(text="\n".join(["", "Options:", *lines, ASK_BRIEFLY]))], names)


def decision_jobs(
    builder: JobBuilder, context: Sequence[Message], questions: Sequence[Question]
) -> Iterator[Submission]:
    """Each question follows the context, so that all share its part of the KV cache."""
    earlier, lead = list(context), []
    if earlier and earlier[-1].role == "user":  # some templates refuse two turns of one role
        lead = [*earlier.pop().parts]
        lead += [Part(text="\n\n")] if lead[-1].text else []
    for question in questions:
        asking = Message(role="user", parts=[*lead, *question.parts])
        yield from scoring_jobs(builder, [*earlier, asking], question.options, PRIORITY_LIVE)


def probabilities(questions: Sequence[Question], results: Sequence[Result]) -> list[list[float]]:
    """Of each question's options, from the results of `decision_jobs`."""
    rest = iter(results)
    return [shares(log_likelihoods(islice(rest, -(-len(q.options) // MAX_CHOICES)))) for q in questions]


def expected_level(chances: Sequence[float]) -> float:
    return sum(level * chance for level, chance in enumerate(chances))


def as_text(content: Any) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def confidence(chances: Sequence[float]) -> float:
    """1 if one option has it all, and 0 if all are alike: 1 less the entropy's share of its greatest."""
    entropy = -sum(chance * math.log(chance) for chance in chances if chance)
    return max(0.0, 1 - entropy / math.log(len(chances)))
