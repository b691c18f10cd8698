"""What a job's penalties and biases do to the logits, kept up token by token."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from intarsia.tensors import FloatArray, IntArray
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_worker.engine.repeats import Repeats

# Enough that the token is never drawn at any temperature, yet finite, so that a schema may still force it.
BARRING_BIAS = -1e5


@dataclass(frozen=True, slots=True)
class Penalties:
    """Never changed in place, so that looking ahead through a draft leaves no trace."""

    repetition: float
    presence: float
    frequency: float
    repeated_ids: IntArray | None  # distinct, from the prompt and the answer
    window: int  # how many of the last tokens `repeated_ids` comes from, or 0 for all
    recent: tuple[int, ...]  # those tokens
    bias_ids: IntArray  # distinct
    bias_values: FloatArray
    is_used: np.ndarray  # for each of `bias_ids`, whether the answer has it
    ngram_size: int
    repeats: Repeats | None  # in the prompt and the answer, if runs of `ngram_size` may not repeat

    @classmethod
    def at_start(cls, sampling: Sampling, prompt_ids: list[int]) -> Self:
        repetition = sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0
        bias, ngram_size = dict(sampling.logit_bias), sampling.no_repeat_ngram_size
        window = sampling.repetition_window
        return cls(
            repetition,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            repeated_ids=None if repetition == 1 else np.fromiter(set(prompt_ids[-window:]), np.int32),
            window=window,
            recent=tuple(prompt_ids[-window:]) if window else (),
            bias_ids=np.fromiter(bias, np.int32),
            bias_values=np.fromiter(bias.values(), np.float32),
            is_used=np.zeros(len(bias), bool),
            ngram_size=ngram_size,
            repeats=Repeats.of(prompt_ids, ngram_size) if ngram_size else None,
        )

    def after(self, token_id: int) -> Self:
        """Once the answer has gained this token."""
        counted = self._counting(token_id) if self.presence or self.frequency else self
        if self.repeats:
            counted = replace(counted, repeats=self.repeats.after(token_id))
        if self.window and self.repeated_ids is not None:
            recent = (*self.recent, token_id)[-self.window :]
            return replace(counted, recent=recent, repeated_ids=np.fromiter(set(recent), np.int32))
        if self.repeated_ids is None or token_id in self.repeated_ids:
            return counted
        return replace(counted, repeated_ids=np.append(self.repeated_ids, np.int32(token_id)))

    def biases(self) -> tuple[IntArray, FloatArray]:
        """Distinct ids, and what to add to their logits."""
        if self.repeats is None or not len(barred := self.repeats.completing(self.ngram_size)):
            return self.bias_ids, self.bias_values
        is_free = ~np.isin(self.bias_ids, barred)
        values = self.bias_values[is_free], np.full(len(barred), BARRING_BIAS, np.float32)
        return np.concatenate((self.bias_ids[is_free], barred)), np.concatenate(values)

    def _counting(self, token_id: int) -> Self:
        ids, values, is_used = self.bias_ids, self.bias_values.copy(), self.is_used.copy()
        if token_id not in ids:
            ids = np.append(ids, np.int32(token_id))
            values, is_used = np.append(values, np.float32(0)), np.append(is_used, False)
        index = (ids == token_id).argmax()
        values[index] -= self.frequency + (0 if is_used[index] else self.presence)
        is_used[index] = True
        return replace(self, bias_ids=ids, bias_values=values, is_used=is_used)
