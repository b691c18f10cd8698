"""The step: schedule, execute, update. It knows nothing of threads, Redis or gRPC."""

import time

from intarsia.errors import ConfigError, IntarsiaError
from intarsia.settings import Settings
from intarsia.telemetry.metrics import Metrics
from intarsia.tensors import FloatArray
from intarsia_runtime.models.base import DecoderSpec
from intarsia_worker.engine.block_pool import BlockPool
from intarsia_worker.engine.drafting.base import Computed, Draft
from intarsia_worker.engine.drafting.lookup import FROM_SOURCE
from intarsia_worker.engine.drafting.planner import Planner
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.pacing import Pacer
from intarsia_worker.engine.sampler import Draw, Sampled
from intarsia_worker.engine.scheduler import Chunk, Scheduler
from intarsia_worker.engine.sequence import Sequence
from intarsia_worker.engine.splice import build_batch
from intarsia_worker.runners.base import MAX_DRAFTING_SEQUENCES, Runner

# A CPU's pool takes memory as it is written, and without a limit finished jobs would come to hold all of it.
CPU_PREFIX_CACHE_TOKENS = 16384
CPU_SNAPSHOTS = 32  # of recurrent state; a chat's turn uses up to four


class Stepper:
    def __init__(self, runner: Runner, decoder: DecoderSpec, settings: Settings, metrics: Metrics) -> None:
        self.runner = runner
        grows_on_demand = runner.device == "cpu" and settings.kv_cache_mb is None
        max_evictable = CPU_PREFIX_CACHE_TOKENS // runner.block_size if grows_on_demand else None
        self.pool = BlockPool(runner.num_blocks, max_evictable)
        self.state_pool = BlockPool(runner.num_states, CPU_SNAPSHOTS if grows_on_demand else None)
        self.scheduler = Scheduler(
            self.pool,
            runner.block_size,
            settings.max_sequences,
            settings.max_step_tokens,
            settings.fair_share,
            self.state_pool if runner.num_states else None,
        )
        self.max_model_len = _max_model_len(settings, decoder, runner.num_blocks * runner.block_size)
        self.planner = Planner(settings.speculative_tokens, is_recurrent=bool(runner.num_states))
        self._decoder = decoder
        self._settings = settings
        self._metrics = metrics
        self._generations: dict[Sequence, Generation] = {}
        self._pacer = Pacer(settings.step_target_ms / 1000)

    def add(self, generation: Generation) -> None:
        self._generations[generation.sequence] = generation
        generation.sequence.request = generation.prompt
        generation.sequence.has_whole_slots = any(kind.sees_whole_images for kind in self._decoder.attentions)
        self.scheduler.add(generation.sequence)

    def remove(self, generation: Generation) -> None:
        if self._generations.pop(generation.sequence, None):
            self.scheduler.remove(generation.sequence)
            self.planner.forget(generation)

    def step(self) -> list[Generation] | None:
        """The generations that gained tokens or failed, or None if nothing could run."""
        drafts = self._plan_streams()
        started = time.monotonic()
        preemptions = self.scheduler.num_preemptions
        chunks = self.scheduler.schedule(self._prefill_budget())
        if self.scheduler.num_preemptions > preemptions:
            self._metrics.count("preemptions", self.scheduler.num_preemptions - preemptions)
        if not chunks:
            return None
        generations = [self._generations[chunk.sequence] for chunk in chunks]
        prompts = [generation.prompt for generation in generations]
        batch = build_batch(chunks, prompts, self.runner.block_size, self._decoder.embedding_width)
        if self._decoder.pools:
            return self._pool_states(chunks, self.runner.logits(batch))
        batch_draws: list[Draw] = []
        for chunk, generation in zip(chunks, generations, strict=True):
            if chunk.num_logits:
                draft = drafts.get(generation)
                batch_draws += draft.ahead.draws[: chunk.num_logits] if draft else [self._draw(generation)]

        num_prompt_tokens = sum(chunk.end - chunk.begin for chunk in chunks if not chunk.sequence.is_decoding)

        sampled = iter(self.runner.step(batch, batch_draws))

        changed, computed = [], []
        for chunk, generation, row in zip(chunks, generations, batch.token_starts.tolist(), strict=False):
            if chunk.num_logits:
                changed.append(generation)
            tokens = [next(sampled) for _ in range(chunk.num_logits)]
            self._update(generation, chunk, tokens, drafts.get(generation))
            if not generation.is_over:
                end = min(chunk.end, len(chunk.sequence.token_ids) - 1)
                computed.append(Computed(generation, chunk.begin, end, row))
        self.planner.observe(batch, computed)
        self._pacer.record(len(batch.token_ids), num_prompt_tokens, time.monotonic() - started)
        return changed

    def _pool_states(self, chunks: list[Chunk], states: FloatArray) -> list[Generation]:
        for chunk in chunks:
            self.scheduler.advance(chunk.sequence, chunk.end)
        ended = [self._generations[chunk.sequence] for chunk in chunks if chunk.num_logits]
        for generation, state in zip(ended, states, strict=True):
            generation.end_with(state.copy())
            self.remove(generation)
        return ended

    def _plan_streams(self) -> dict[Generation, Draft]:
        for sequence in self._generations:
            sequence.draft = []
        may_draft = self.runner.can_speculate and len(self._generations) <= MAX_DRAFTING_SEQUENCES
        streams = []
        if may_draft and self._settings.speculative_tokens:
            streams = [g for sequence, g in self._generations.items() if sequence.is_decoding]
        # A model takes time to draft, and no first token may wait for that.
        drafts = self.planner.plan(streams, may_ask_model=len(streams) == len(self._generations))
        for generation, draft in drafts.items():
            generation.sequence.draft = draft.token_ids
        return drafts

    @staticmethod
    def _draw(generation: Generation) -> Draw:
        try:
            return generation.draw()
        except IntarsiaError as error:
            generation.error = error
            return Draw()  # keeps its row in the batch; the token is dropped

    def _prefill_budget(self) -> int:
        is_streaming = any(s.is_live and s.has_sampled for s in self._generations)
        return self._pacer.prompt_tokens if is_streaming else self._settings.max_step_tokens

    def _update(
        self, generation: Generation, chunk: Chunk, sampled: list[Sampled], draft: Draft | None
    ) -> None:
        sequence = generation.sequence
        if not sampled:
            self.scheduler.advance(sequence, chunk.end)
            return
        guessed = sequence.draft[: len(sampled) - 1]
        previous_token_at, num_known = generation.last_token_at, len(sequence.token_ids)
        try:
            # Each draw used its own position's noise, so these are the tokens that single steps would give.
            for token, guess in zip(sampled, [*guessed, None], strict=True):
                if generation.is_over:
                    break
                generation.accept(token)
                if token.token_id != guess:
                    break
        except IntarsiaError as error:
            generation.error = error
        sequence.has_sampled = True
        if not generation.error:
            self.scheduler.advance(sequence, len(sequence.token_ids) - 1)
            num_new = len(sequence.token_ids) - num_known
            self._count(generation, num_new, len(guessed), previous_token_at)
            if draft and draft.hint and draft.hint[0].kind == FROM_SOURCE:
                # The source's first guess counts even if it got no row, or a model drafted in its place.
                generation.record_prediction(
                    [guess.token_id for guess in draft.hint[: len(guessed) or 1]], num_new
                )
        if generation.is_over:
            self.remove(generation)

    def _count(
        self, generation: Generation, num_new: int, num_drafted: int, previous_token_at: float
    ) -> None:
        self._metrics.count("generated_tokens", num_new)
        if previous_token_at:
            self._metrics.observe("token_gap_seconds", generation.last_token_at - previous_token_at)
        if num_drafted:
            self._metrics.count("draft_tokens", num_drafted)
            self._metrics.count("accepted_draft_tokens", num_new - 1)


def _max_model_len(settings: Settings, decoder: DecoderSpec, pool_tokens: int) -> int:
    wanted = settings.max_model_len
    if wanted is None:
        return min(decoder.max_positions, pool_tokens)
    if wanted > pool_tokens:
        raise ConfigError(
            f"--max-model-len is {wanted}, and the KV pool holds {pool_tokens} tokens: raise --kv-cache-mb"
        )
    return wanted
