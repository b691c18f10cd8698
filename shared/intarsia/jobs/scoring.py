"""Scores a question's options by how likely each is as the model's whole answer.

The options are the choices of one job, so they share its prompt in the KV cache, and its log.
"""

import math
from collections.abc import Iterable, Sequence

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import MAX_CHOICES, JobBuilder, Submission
from intarsia.jobs.results import Choice, Result
from intarsia.v1.common_pb2 import Priority
from intarsia.v1.jobs_pb2 import Chat, Message, Sampling

YES, NO = "Yes", "No"
ASK_YES_OR_NO = "Answer yes or no."
ASK_BRIEFLY = "Give a very brief answer."


def scoring_jobs(
    builder: JobBuilder, messages: Sequence[Message], options: Sequence[str], priority: Priority.ValueType
) -> list[Submission]:
    """One job, unless there are more options than a job has choices."""
    parts = (options[start : start + MAX_CHOICES] for start in range(0, len(options), MAX_CHOICES))
    samplings = (Sampling(options=part, n=len(part), logprobs=0) for part in parts)
    return [builder.chat(messages, each, priority, Chat(reasoning_effort="none")) for each in samplings]


def log_likelihoods(results: Iterable[Result]) -> list[float]:
    """Of each option, from the results of `scoring_jobs` in their order. Raises what a job failed with."""
    scores: list[float] = []
    for result in results:
        if result.error:
            raise result.error
        if any(choice.finish_reason == "length" for choice in result.choices):
            raise InvalidRequest("the model's context has no room for the options (--max-model-len)")
        scores += map(log_likelihood, result.choices)
    return scores


def log_likelihood(choice: Choice) -> float:
    return sum(token.chosen.logprob for token in choice.logprobs)


def shares(scores: Sequence[float]) -> list[float]:
    """Log likelihoods as probabilities that add up to 1."""
    best = max(scores)
    weights = [math.exp(score - best) for score in scores]
    total = sum(weights)
    return [weight / total for weight in weights]


def as_answer(text: str) -> str:
    """A name such as `red_panda` as an answer would begin with it."""
    words = text.replace("_", " ").strip()
    words = words.lower() if "_" in text and words.isupper() else words
    return words[0].upper() + words[1:] if words.islower() else words
