"""Holds an answer to a text that is given, so that the log has the likelihood of each of its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from intarsia.tensors import IntArray
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.text.grammar import grammar_tokenizer

_ENDINGS = (".", "\n")


@dataclass
class GivenAnswer:
    """A `Constraint` that needs no parser."""

    steps: Sequence[Sequence[int]]  # the tokens that are allowed at each place
    vocab_size: int
    source: str = ""

    def copy(self) -> Self:
        return replace(self)

    @property
    def is_complete(self) -> bool:
        return not self.steps

    def accept(self, token_id: int) -> None:
        self.steps = self.steps[1:]

    def mask(self) -> IntArray:
        mask = np.zeros(-(-self.vocab_size // 32), np.uint32)
        for token_id in self.steps[0]:
            mask[token_id // 32] |= 1 << token_id % 32
        return mask.view(np.int32)


def given_answers(sampling: Sampling, tokenizer: Tokenizer, opens_with_space: bool) -> list[GivenAnswer]:
    """One for each choice."""
    vocabulary = grammar_tokenizer(tokenizer)

    def steps(text: str) -> list[list[int]]:
        return [[token_id] for token_id in vocabulary.tokenize_str(" " * opens_with_space + text)]

    if sampling.forced_text:
        return [GivenAnswer(steps(sampling.forced_text), vocabulary.vocab_size)] * (sampling.n or 1)
    endings = [*vocabulary.eos_tokens, *(vocabulary.tokenize_str(ending)[-1] for ending in _ENDINGS)]
    return [GivenAnswer([*steps(option), endings], vocabulary.vocab_size) for option in sampling.options]
