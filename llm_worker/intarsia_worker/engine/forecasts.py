"""Prompts that are expected to come, whose beginnings are computed while the engine is idle."""

import time
from collections import deque
from dataclasses import replace

from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.stepper import Stepper

MAX_FORECASTS = 8
# A client that sends one request after another would otherwise wait for a forecast's step each time.
QUIET_SECONDS = 0.2


def forecast_of(prompt: Prompt, token_ids: list[int], tokenizer: Tokenizer) -> Generation:
    """`token_ids` follow the prompt up to its last image at least, and are text from there on."""
    # Its job has ended, so it keeps only the piece in which a snapshot may fall. The rest must be cached.
    slots = [*(replace(slot, is_ready=False) for slot in prompt.slots[:-1]), *prompt.slots[-1:]]
    embeddings = {slot: prompt.embeddings[slot] for slot in slots if slot.is_ready}
    kept = Prompt(prompt.token_ids, slots, prompt.rotary, embeddings)
    generation = Generation(kept, Sampling(), tokenizer, max_total_tokens=len(token_ids), is_live=False)
    sequence = generation.sequence
    sequence.token_ids, sequence.num_prompt_tokens = token_ids, 0
    sequence.is_forecast = sequence.keeps_answer = True
    return generation


class Forecasts:
    """For the engine's thread. Between its steps a forecast holds nothing: its progress is in the cache."""

    def __init__(self, stepper: Stepper, metrics: Metrics) -> None:
        self.busy_at = 0.0  # when the engine last had other work
        self._metrics = metrics
        self._stepper = stepper
        self._waiting: deque[Generation] = deque(maxlen=MAX_FORECASTS)

    def add(self, forecast: Generation) -> None:
        self._waiting.append(forecast)

    def step(self) -> float | None:
        """For an engine with no sequences. Returns how soon to call again, or None if none is left."""
        if not self._waiting:
            return None
        if (early := self.busy_at + QUIET_SECONDS - time.monotonic()) > 0:
            return early
        stepper, sequence = self._stepper, (forecast := self._waiting[-1]).sequence
        size = stepper.runner.block_size
        if stepper.pool.is_cached(sequence.block_key((len(sequence.token_ids) - 1) // size - 1, size)):
            self._waiting.pop()  # it is done, or its prompt has come meanwhile
            return 0
        reached, sequence.num_computed_tokens = sequence.num_computed_tokens, 0
        stepper.add(forecast)
        stepper.scheduler.take_cached(sequence)
        if stepper.step() is None or sequence.num_computed_tokens <= reached:
            self._waiting.pop()
        self._metrics.count("forecast_tokens", stepper.scheduler.num_prompt_tokens)
        stepper.remove(forecast)
        return 0
