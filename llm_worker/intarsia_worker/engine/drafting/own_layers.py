"""Drafts with the layers that were trained beside the decoder. They never have a prompt to catch up on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from intarsia.tensors import FloatArray
from intarsia_worker.engine.drafting.base import Computed, Draft, Drafter, Guess
from intarsia_worker.engine.drafting.guessing import guess_from
from intarsia_worker.engine.generation import Generation
from intarsia_worker.runners.base import Runner, StepBatch

# The head is most of a guess's cost, so it is read only as far as the highest id among this many tokens.
# In any language, about one token in that many lies beyond.
RECENT_TOKENS = 64


@dataclass(frozen=True, slots=True)
class _Output:
    count: int  # of the tokens up to the one that gave it
    values: FloatArray


class OwnLayersDrafter(Drafter):
    def __init__(self, runner: Runner, num_words: int = 0) -> None:
        """`num_words`, if given, is how many ids come before the control tokens, the commonest first."""
        assert runner.draft_spec
        self._num_words = num_words
        self._runner, self._keeps_keys = runner, runner.draft_spec.keeps_keys
        self._decoders: dict[Generation, _Output] = {}  # the latest of each stream
        self._chains: dict[Generation, FloatArray] = {}  # what its draft's next guess starts from
        self._spare_blocks: dict[Generation, int] = {}  # for a draft's keys past the end of its own blocks

    def observe(self, batch: StepBatch, computed: list[Computed]) -> None:
        # Only a chunk that gave a token has an output: others may not have passed the last layers.
        sampled = set(batch.logit_rows.tolist())
        rows = {row: each for each in computed if (row := each.row + each.end - each.begin - 1) in sampled}
        for each, values in zip(rows.values(), self._runner.outputs_at(list(rows)), strict=True):
            self._decoders[each.generation] = _Output(each.end, values)

    def forget(self, generation: Generation) -> None:
        for held in (self._decoders, self._chains, self._spare_blocks):
            held.pop(generation, None)

    def prepare(self, drafts: list[Draft]) -> list[Draft]:
        ready = [draft for draft in drafts if self._is_current(draft.generation)]
        self._chains = {draft.generation: self._decoders[draft.generation].values for draft in ready}
        self._spare_blocks = dict(zip(self._chains, self._runner.spare_blocks, strict=False))
        return ready

    def guess(self, drafts: list[Draft]) -> list[list[Guess]]:
        guesses: dict[Draft, list[Guess]] = {draft: [] for draft in drafts}
        if short := [draft for draft in drafts if len(draft.token_ids) < self._runner.block_size]:
            generations = [draft.generation for draft in short]
            earlier = np.stack([self._chains[generation] for generation in generations])
            logits, outputs = self._runner.guess(self._batch(short), earlier, self._reach(generations))
            self._chains.update(zip(generations, outputs, strict=True))
            guesses |= {draft: guess_from(row, draft.draw) for draft, row in zip(short, logits, strict=True)}
        return list(guesses.values())

    def _reach(self, generations: list[Generation]) -> int | None:
        recent = chain(*(each.sequence.token_ids[-RECENT_TOKENS:] for each in generations))
        return max((each + 1 for each in recent if each < self._num_words), default=None)

    def _is_current(self, generation: Generation) -> bool:
        output = self._decoders.get(generation)
        return output is not None and output.count == len(generation.sequence.token_ids) - 1

    def _batch(self, drafts: list[Draft]) -> StepBatch:
        token_ids, indices, positions, tables = zip(*self._places(drafts), strict=True)
        frequencies = np.stack([draft.generation.prompt.rotary.frequencies for draft in drafts])
        turns, nothing = np.array(positions, np.int32), np.empty(0, np.int32)
        return StepBatch(
            token_ids=np.array(token_ids, np.int32),
            splice_rows=nothing,
            splice_values=np.empty((0, 0), np.float32),
            positions=turns[None],
            rope_angles=np.multiply(frequencies, turns[:, None], dtype=np.float32),
            query_scales=np.ones(len(drafts), np.float32),
            past_lens=np.array(indices, np.int32),
            token_starts=np.arange(len(drafts) + 1, dtype=np.int32),
            block_ids=np.fromiter(chain(*tables), np.int32),
            block_starts=np.fromiter(accumulate(map(len, tables), initial=0), np.int32),
            logit_rows=nothing,
        )

    def _places(self, drafts: list[Draft]) -> Iterator[tuple[int, int, int, list[int]]]:
        """Of each one's last token: its id, the last key that it sees, its rotary position and its blocks."""
        for draft in drafts:
            generation, sequence = draft.generation, draft.generation.sequence
            token_id = (draft.token_ids or sequence.token_ids)[-1]
            index, lag = len(sequence.token_ids) - 1, generation.prompt.position_lag
            if self._keeps_keys:
                index += len(draft.token_ids)
                yield token_id, index, index - lag, [*sequence.block_ids, self._spare_blocks[generation]]
            else:  # every guess stands where the first does, and sees what the decoder has computed
                yield token_id, index - 1, index - lag, sequence.block_ids
