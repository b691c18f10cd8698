"""Gets one choice's tokens from vLLM, from any point of its answer.

vLLM keeps nothing between requests: it starts a grammar at its beginning, and counts penalties from the first
token that it makes. So an answer that has begun goes in the prompt, with its penalties as biases and with no
grammar. Each token is checked here, and one that is not allowed is drawn again from those that are.
"""

import hashlib
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import IntarsiaError
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.penalties import BARRING_BIAS
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.sampler import Sampled
from intarsia_worker.vllm.model import Reply, ServedModel, one_of
from intarsia_worker.vllm.server import Json

MAX_BIASES = 1024  # vLLM's limit


class ChoiceRun:
    def __init__(
        self,
        model: ServedModel,
        request: Request,
        generation: Generation,
        vocab_size: int,
        end_ids: frozenset[int],
        accept: Callable[["ChoiceRun", Sampled], None],
    ) -> None:
        self.request, self.generation = request, generation
        self.cached_tokens = 0
        self._model, self._sampling = model, request.sampling
        self._vocab_size, self._end_ids, self._accept = vocab_size, end_ids, accept
        self._wants_logprobs = request.sampling.HasField("logprobs")

    async def run(self) -> None:
        while not self.generation.is_over:
            if (allowed := await self._run_ahead()) is not None:
                self._accept(self, await self._draw_from(np.flatnonzero(allowed)))

    @property
    def _answer(self) -> list[int]:
        return self.generation.sequence.token_ids[len(self.request.prompt.token_ids) :]

    async def _run_ahead(self) -> NDArray[np.bool_] | None:
        """Takes one request's tokens. If it stops at one that is not allowed, returns which are."""
        allowed, earlier, grammar = self._allowed(), set(self._answer), self._grammar_for_vllm()
        if not grammar and allowed is not None and np.count_nonzero(allowed) == 1:
            return allowed
        async with aclosing(self._ask(self.generation.num_tokens_left, grammar)) as replies:
            async for reply in replies:
                if not earlier:
                    self.cached_tokens = reply.cached_tokens
                for sampled in reply.tokens:
                    if allowed is not None and not allowed[sampled.token_id]:
                        return allowed
                    self._accept(self, sampled)
                    # From here on, vLLM would add its own presence penalty to the one in the biases.
                    is_penalised_twice = self._sampling.presence_penalty and sampled.token_id in earlier
                    if self.generation.is_over or is_penalised_twice:
                        return None
                    allowed = self._allowed()
                    # vLLM's grammar allows its tokenizer's end token alone, and a model may use another.
                    if grammar and allowed is not None and allowed[list(self._end_ids)].any():
                        return None
        return None

    async def _draw_from(self, token_ids: NDArray[np.intp]) -> Sampled:
        sampled = Sampled(int(token_ids[0]))
        if len(token_ids) > 1:
            sampled = await self._ask_for_one(one_of(token_ids))
            if sampled.token_id not in token_ids:  # vLLM writes an end token when its grammar fails
                raise IntarsiaError("vLLM drew a token that its grammar does not allow; see its log")
        if not self._wants_logprobs:
            return sampled
        # vLLM reports probabilities after a grammar's mask, but before this one.
        scored = await self._ask_for_one(allowed_token_ids=[sampled.token_id])
        return replace(scored, token_id=sampled.token_id)

    def _grammar_for_vllm(self) -> str:
        """Only where the model needs steering. Calls that it makes of its own accord are seldom malformed."""
        grammar, shape, schema = self.request.grammar, self.request.shape, self._sampling.json_schema
        if not (grammar and grammar.source) or self._answer or self._wants_logprobs:
            return ""
        return grammar.source if schema or (shape and shape.must_call) else ""

    def _allowed(self) -> NDArray[np.bool_] | None:
        """For each token, whether it may come next. None if all may."""
        if not (self.request.grammar or self._sampling.no_repeat_ngram_size):
            return None
        draw = self.generation.draw()
        allowed = np.ones(self._vocab_size, bool)
        if draw.allowed is not None:
            bits = np.unpackbits(draw.allowed.view(np.uint8), count=self._vocab_size, bitorder="little")
            allowed = bits.view(bool)
        if draw.bias_ids is None or draw.bias_values is None:
            return allowed
        unrepeated = allowed.copy()
        unrepeated[draw.bias_ids[draw.bias_values <= BARRING_BIAS]] = False
        return unrepeated if unrepeated.any() else allowed  # a schema may force a repeat

    async def _ask_for_one(self, grammar: str = "", **more: object) -> Sampled:
        (sampled,) = [each async for reply in self._ask(1, grammar, **more) for each in reply.tokens]
        return sampled

    def _ask(self, max_tokens: int, grammar: str, **more: object) -> AsyncGenerator[Reply]:
        """Sets every parameter, since vLLM would take the checkpoint's value for one that is left out."""
        sampling, answer = self._sampling, self._answer
        parameters: Json = {
            "max_tokens": max_tokens,
            "temperature": sampling.temperature,
            "top_p": max(sampling.top_p, 1e-6) if sampling.HasField("top_p") else 1,  # it refuses 0
            "top_k": min(sampling.top_k, self._vocab_size),
            "min_p": sampling.min_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "repetition_penalty": sampling.repetition_penalty
            if sampling.HasField("repetition_penalty")
            else 1,
            "logit_bias": self._biases(answer) or None,
            "logprobs": sampling.logprobs if self._wants_logprobs else None,
            "ignore_eos": True,
            "stop_token_ids": [] if sampling.ignore_eos else sorted(self._end_ids),
            "structured_outputs": {"grammar": grammar} if grammar else None,
        }
        if sampling.temperature:  # each request needs its own noise, or a rejected draw would bias the next
            key = f"{sampling.seed} {self.generation.choice} {len(answer)} {bool(grammar)}"
            parameters["seed"] = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])
        return self._model.stream(self.request.prompt, answer, parameters | more)

    def _biases(self, answer: list[int]) -> dict[str, float]:
        sampling, biases = self._sampling, dict(self._sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token_id, count in Counter(answer).most_common():
                if token_id in biases or len(biases) < MAX_BIASES:
                    penalty = sampling.presence_penalty + count * sampling.frequency_penalty
                    biases[token_id] = biases.get(token_id, 0) - penalty
        return {str(token_id): bias for token_id, bias in biases.items()}
