"""Which slot holds each sequence's recurrent state, and where snapshots of it are kept.

Such state cannot be cut back, so cached blocks serve a prompt only as far as a snapshot. A snapshot is a slot
that is cached under the key of the block at whose end it was taken. Nothing is copied: a step reads a
sequence's state from any slot, and writes it to any others on its way.
"""

from intarsia_worker.engine.block_pool import BlockPool
from intarsia_worker.engine.sequence import Sequence

# The next turn of a chat lacks the last few tokens of this prompt, with which a template opens a thought.
TURN_TOKENS = 8
# Another question about a long text is likely to differ only this near to the end.
QUESTION_TOKENS = 256
# Where a prompt parts from a cached one, a snapshot must save this many blocks to be taken.
LEAST_FORK_BLOCKS = 4


class StateSlots:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._block_size = block_size
        self._forks: dict[Sequence, int] = {}  # how many tokens it has in common with a cached prompt

    def latest_snapshot(self, sequence: Sequence, cached_end: int) -> int:
        """In blocks, up to `cached_end`. With none ahead, that is where the sequence stands."""
        size = self._block_size
        first = sequence.num_computed_tokens // size
        ends = range(cached_end, first, -1)
        return next((end for end in ends if self._pool.is_cached(self._key(sequence, end * size))), first)

    def restore(self, sequence: Sequence, cached_end: int) -> int:
        """Gives the sequence its `latest_snapshot`, and returns that."""
        end, size = self.latest_snapshot(sequence, cached_end), self._block_size
        if end * size > sequence.num_computed_tokens:
            snapshot = self._pool.take_cached(self._key(sequence, end * size))
            self.release(sequence)
            sequence.state_slot = snapshot
            # A chat falls back on this one when its template drops the thoughts of a run of tool calls.
            if sequence.slots and sequence.slots[-1].end >= size:
                self._pool.refresh(self._key(sequence, sequence.slots[-1].end))
        if cached_end - end >= LEAST_FORK_BLOCKS:
            self._forks[sequence] = cached_end * size
        return end

    def has_room(self, sequence: Sequence) -> bool:
        slot = sequence.state_slot
        return self._pool.num_free > 0 or (slot is not None and not self._pool.is_shared(slot))

    def reserve(self, sequence: Sequence, end: int) -> None:
        """A slot for the state after the step's known tokens. Drafted ones stay out, as they may be wrong."""
        slot = sequence.state_slot
        if slot is None or not self._pool.is_private(slot):
            if slot is None or self._pool.num_free:
                (slot,) = self._pool.allocate(1)
            else:
                self._pool.uncache(slot)
        sequence.state_saves = {min(end, len(sequence.token_ids)): slot}

    def snapshots_due(self, sequence: Sequence) -> dict[int, bytes]:
        """The keys of those that the reserved step passes and the cache lacks, by their count of tokens."""
        begin, end, size = sequence.num_computed_tokens, max(sequence.state_saves), self._block_size
        images_end = sequence.slots[-1].end if sequence.slots else 0
        question = sequence.num_prompt_tokens - QUESTION_TOKENS
        places = [images_end, sequence.num_prompt_tokens - TURN_TOKENS, self._forks.get(sequence, 0)]
        places += [question] if question > images_end else []
        places += [end] if self._is_in_kept_answer(sequence, end // size * size) else []
        counts = (place // size * size for place in places)
        keys = {count: self._key(sequence, count) for count in counts if begin < count <= end}
        return {count: key for count, key in keys.items() if not self._pool.is_cached(key)}

    def add_snapshots(self, sequence: Sequence) -> None:
        """As many as there are slots for. One at the step's end needs none of its own."""
        for count in self.snapshots_due(sequence):
            if count not in sequence.state_saves and self._pool.num_free:
                (sequence.state_saves[count],) = self._pool.allocate(1)

    def settle(self, sequence: Sequence, num_checked_tokens: int) -> int:
        """After a step. Returns how many tokens the state has taken in."""
        saves, end = sequence.state_saves, max(sequence.state_saves)
        taken = {count: key for count, key in self.snapshots_due(sequence).items() if count in saves}
        for count, key in taken.items():
            self._pool.cache(saves[count], key)
        num_checked = max(num_checked_tokens, sequence.num_computed_tokens + sequence.num_unsettled_tokens)
        sequence.num_unsettled_tokens = num_checked - end
        self._pool.release(slot for slot in self._held(sequence) if slot != saves[end])
        sequence.state_slot, sequence.state_saves = saves[end], {}
        if taken and self._is_in_kept_answer(sequence, last := max(taken)):
            self._pool.forget(sequence.answer_snapshot)
            sequence.answer_snapshot = taken[last]
        return end

    def release(self, sequence: Sequence) -> None:
        self._pool.release(self._held(sequence))
        sequence.state_slot, sequence.state_saves = None, {}
        self._forks.pop(sequence, None)

    @staticmethod
    def _is_in_kept_answer(sequence: Sequence, num_tokens: int) -> bool:
        """An answer may end at any token, so one snapshot moves on to each end of a block."""
        return sequence.keeps_answer and num_tokens > sequence.num_prompt_tokens

    @staticmethod
    def _held(sequence: Sequence) -> list[int]:
        slots = dict.fromkeys((sequence.state_slot, *sequence.state_saves.values()))
        return [slot for slot in slots if slot is not None]

    def _key(self, sequence: Sequence, num_tokens: int) -> bytes:
        return sequence.block_key(num_tokens // self._block_size - 1, self._block_size)
