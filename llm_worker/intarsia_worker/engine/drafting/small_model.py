"""A second, smaller model as a drafter. It sees only text, and only so much of it.

Each stream has a lane: a fixed stretch of the small model's own KV pool. A lane keeps its tokens when its
answer ends, so that the next turn of a chat is not read again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, chain

import numpy as np

from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.engine.drafting.base import Draft, Drafter, Guess
from intarsia_worker.engine.drafting.guessing import guess_from
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.sequence import common_length
from intarsia_worker.runners.base import NO_SLOT, Runner, StateMoves, StepBatch

LANES = 8
# Of a longer text it sees the beginning and the end. The gap grows by strides, and each costs a new reading.
WINDOW_TOKENS, FIRST_TOKENS, STRIDE_TOKENS = 1536, 128, 768
LANE_TOKENS = WINDOW_TOKENS + 128  # with a draft and a hint
READ_TOKENS = 96  # in one step, so that no stream stalls
_NEAR_TOKENS = 16  # so few are read in the call that guesses
_READ_FOR_EACH_LEFT = 16  # to read more for each token that an answer may still have would not pay
_HINT_TOKENS = 4


@dataclass(eq=False)
class _Lane:
    number: int
    held: list[int] = field(default_factory=list)  # whose keys and values it has
    text: list[int] = field(default_factory=list)  # its stream's tokens, less images
    num_taken: int = 0  # of its stream's tokens
    window: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Reading:
    lane: _Lane
    token_ids: list[int]  # from the lane's start
    begin: int
    num_logits: int


class SmallModel(Drafter):
    def __init__(self, family: DecoderFamily, runner: Runner, vocab_size: int) -> None:
        """`vocab_size` is that of the decoder that it drafts for."""
        self._runner, self._spec, self._vocab_size = runner, family.decoder, vocab_size
        self._lane_blocks = -(-LANE_TOKENS // runner.block_size)
        count = min(LANES, runner.num_blocks // self._lane_blocks, runner.num_states or LANES)
        self._free = [_Lane(number) for number in range(count)]
        self._lanes: dict[Generation, _Lane] = {}
        self._frequencies = family.rotary(LANE_TOKENS, []).frequencies

    def prepare(self, drafts: list[Draft]) -> list[Draft]:
        ready, budget = [], READ_TOKENS
        for draft in drafts:
            if not (lane := self._lane_of(draft.generation)) or not lane.window:
                continue
            begin, last = self._begin(lane, lane.window, 1), len(lane.window) - 1
            if last - begin > _NEAR_TOKENS:
                if not budget or last - begin > _READ_FOR_EACH_LEFT * draft.generation.num_tokens_left:
                    continue
                end = min(last, begin + budget)
                self._read([_Reading(lane, lane.window[:end], begin, 0)])
                budget, begin = budget - (end - begin), end
            if last - begin <= _NEAR_TOKENS:
                ready.append(draft)
        return ready

    def guess(self, drafts: list[Draft]) -> list[Iterator[Guess]]:
        """A draft's first call checks its hint too, and so may give several tokens."""
        readings, hints = [], []
        for draft in drafts:
            lane = self._lanes[draft.generation]
            hint = [] if draft.token_ids else [guess.token_id for guess in draft.hint[:_HINT_TOKENS]]
            token_ids = lane.window + draft.token_ids + hint
            num_logits = 1 + len(hint)
            readings.append(_Reading(lane, token_ids, self._begin(lane, token_ids, num_logits), num_logits))
            hints.append(hint)
        logits = self._fitted(self._read(readings))
        starts = accumulate((reading.num_logits for reading in readings), initial=0)
        return [
            _guesses(draft, hint, logits[start:])
            for draft, hint, start in zip(drafts, hints, starts, strict=False)
        ]

    def forget(self, generation: Generation) -> None:
        if lane := self._lanes.pop(generation, None):
            self._free.append(_Lane(lane.number, lane.held))

    def _lane_of(self, generation: Generation) -> _Lane | None:
        """With its window brought up to date."""
        sequence, lane = generation.sequence, self._lanes.get(generation)
        if not (lane or self._free):
            return None
        text, at = (lane.text, lane.num_taken) if lane else ([], 0)
        for slot in sequence.slots_between(at, len(sequence.token_ids)):
            text += self._known(sequence.token_ids[at : slot.position])
            at = slot.end
        text += self._known(sequence.token_ids[at:])
        gap = max(0, -(-(len(text) - WINDOW_TOKENS) // STRIDE_TOKENS)) * STRIDE_TOKENS
        window = text[:FIRST_TOKENS] + text[FIRST_TOKENS + gap :]
        if not lane:
            lane = max(self._free, key=lambda free: (common_length(free.held, window), -free.number))
            self._free.remove(lane)
            self._lanes[generation] = lane
        lane.text, lane.num_taken, lane.window = text, len(sequence.token_ids), window
        return lane

    def _known(self, token_ids: list[int]) -> list[int]:
        vocab_size = self._spec.vocab_size
        return [token_id for token_id in token_ids if token_id < vocab_size]

    def _begin(self, lane: _Lane, token_ids: list[int], num_logits: int) -> int:
        begin = min(common_length(lane.held, token_ids), len(token_ids) - num_logits)
        # Recurrent state cannot be cut back.
        return 0 if self._runner.num_states and begin < len(lane.held) else begin

    def _read(self, readings: list[_Reading]) -> FloatArray:
        size, blocks = self._runner.block_size, self._lane_blocks
        token_ids = [reading.token_ids[reading.begin :] for reading in readings]
        starts = list(accumulate(map(len, token_ids), initial=0))
        tables = [
            range(first := reading.lane.number * blocks, first - (-len(reading.token_ids) // size))
            for reading in readings
        ]
        positions = _ints(chain(*(range(reading.begin, len(reading.token_ids)) for reading in readings)))
        picks = (range(end - each.num_logits, end) for each, end in zip(readings, starts[1:], strict=True))
        batch = StepBatch(
            token_ids=_ints(chain(*token_ids)),
            splice_rows=_ints(()),
            splice_values=np.empty((0, self._spec.embedding_width), np.float32),
            positions=positions[None],
            rope_angles=np.multiply(positions[:, None], self._frequencies, dtype=np.float32),
            query_scales=np.ones(len(positions), np.float32),
            past_lens=_ints(reading.begin for reading in readings),
            token_starts=_ints(starts),
            block_ids=_ints(chain(*tables)),
            block_starts=_ints(accumulate(map(len, tables), initial=0)),
            logit_rows=_ints(chain(*picks)),
            states=self._keep_states(readings, starts) if self._runner.num_states else None,
        )
        if not self._runner.num_states:
            for reading in readings:
                reading.lane.held = reading.token_ids
        return self._runner.logits(batch)

    @staticmethod
    def _keep_states(readings: list[_Reading], starts: list[int]) -> StateMoves:
        """A state takes in only tokens that are certain, so each call repeats the draft so far."""
        saves = np.full(starts[-1], NO_SLOT, np.int32)
        for reading, start in zip(readings, starts, strict=False):
            lane = reading.lane
            lane.held = reading.token_ids[: len(lane.window)]
            if len(lane.held) > reading.begin:
                saves[start + len(lane.held) - reading.begin - 1] = lane.number
        return StateMoves(_ints(each.lane.number if each.begin else NO_SLOT for each in readings), saves)

    def _fitted(self, logits: FloatArray) -> FloatArray:
        """The sizes of one family pad their vocabularies differently, and a VLM adds tokens."""
        if logits.shape[1] >= self._vocab_size:
            return logits[:, : self._vocab_size]
        fitted = np.empty((len(logits), self._vocab_size), np.float32)
        fitted[:, : logits.shape[1]], fitted[:, logits.shape[1] :] = logits, -np.inf
        return fitted


def _guesses(draft: Draft, hint: list[int], logits: FloatArray) -> Iterator[Guess]:
    for row, hinted in zip(logits, [*hint, None], strict=False):
        if not (guesses := guess_from(row, draft.draw)):
            return
        (guess,) = guesses
        if guess.token_id != hinted:
            yield guess
            return
        yield Guess(guess.token_id, guess.confidence, f"hinted {guess.kind}")


def _ints(values: Iterable[int]) -> IntArray:
    return np.fromiter(values, np.int32)
