"""Decides which tokens each step computes, and which sequences hold KV blocks and state slots.

Sequences are served in order of rank: live before batch, then by arrival. One can take blocks only from
those that rank after it or that await an image, so the first always advances and none starves. Until all
of its images have come it takes only free blocks, since it might lose them again before they are of use.

Two rules keep one request from holding up the rest. A live request's choices past its share rank after all
other live work, and a prompt may pass one that has over twice as much left, with up to half of the budget.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, filterfalse
from operator import attrgetter

from intarsia_worker.engine.block_pool import BlockPool
from intarsia_worker.engine.sequence import Sequence
from intarsia_worker.engine.state_slots import StateSlots

LIVE, SPARE, BATCH = range(3)

# After this many steps with no turn, the oldest batch sequence ranks as a live one that just arrived.
BACKGROUND_PATIENCE_STEPS = 32
# A request that arrives during a forecast's step waits for it, so that is short.
FORECAST_BLOCKS = 2


@dataclass(frozen=True, slots=True)
class Chunk:
    sequence: Sequence
    begin: int
    end: int  # past the known tokens where the chunk includes a draft
    num_logits: int  # one for the last known token, if the chunk reaches it, and one for each drafted


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        max_sequences: int,
        max_step_tokens: int,
        share: int,
        state_pool: BlockPool | None = None,  # for a decoder with recurrent state
    ) -> None:
        self.sequences: list[Sequence] = []  # by rank
        self.num_preemptions = 0
        self.num_prompt_tokens = 0  # in the latest step
        self.first_without_room: Sequence | None = None  # in the latest step
        self._pool = pool
        self._states = state_pool and StateSlots(state_pool, block_size)
        self._block_size = block_size
        self._max_sequences = min(max_sequences, max_step_tokens)
        self._max_step_tokens = max_step_tokens
        self._share = share
        self._choices: dict[object, list[Sequence]] = {}  # of each live request, by rank
        self._arrivals = count()
        self._step = 0

    def add(self, sequence: Sequence) -> None:
        sequence.last_step = self._step
        level = BATCH
        if sequence.is_live:
            choices = self._choices.setdefault(sequence.request or sequence, [])
            choices.append(sequence)
            level = LIVE if len(choices) <= self._share else SPARE
        self._insert(sequence, (level, next(self._arrivals)))

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self._release(sequence)
        if sequence.is_live:
            self._pass_on_rank(sequence)

    def take_cached(self, sequence: Sequence) -> None:
        """Gives it what the cache has now, and not at its first turn."""
        self._skip_cached_blocks(sequence)

    def has_room(self, is_live: bool) -> bool:
        """False if the latest step had no blocks for a sequence that would go before a new one."""
        waiting = self.first_without_room
        return waiting is None or (is_live and not (waiting.is_live and waiting.rank[0] == LIVE))

    def schedule(self, max_prefill_tokens: int) -> list[Chunk]:
        """The next step's chunks: one token for each stream, and prompts in what is left of the budget."""
        self._step += 1
        self.num_prompt_tokens = 0
        self._promote_starved_background_work()
        without_room: Sequence | None = None
        chunks: list[Chunk] = []
        filling: set[bytes] = set()  # keys of the blocks and snapshots that this step adds to the cache
        prompts = [sequence for sequence in self.sequences if not sequence.is_decoding]
        num_streams = min(self._max_sequences, len(self.sequences) - len(prompts))
        spare_tokens = max(1, self._max_step_tokens - num_streams)
        set_aside: dict[Sequence, int] = {}
        if len(prompts) > 1:
            set_aside = self._set_aside_for_short_prompts(prompts, min(spare_tokens, max_prefill_tokens) // 2)
        for index, sequence in enumerate(self.sequences):
            if len(chunks) == self._max_sequences:
                break
            if without_room and not sequence.block_ids:
                continue
            if sequence.is_decoding:
                begin = sequence.num_computed_tokens
                # A guess is not worth another sequence's blocks.
                room = (len(sequence.block_ids) + self._pool.num_free) * self._block_size - begin
                wanted = len(sequence.token_ids) - begin + len(sequence.draft)
                end = begin + max(1, min(wanted, spare_tokens, room))
                cost = end - begin - 1
            else:
                set_aside.pop(sequence, None)
                budget = min(spare_tokens, max_prefill_tokens) - sum(set_aside.values())
                begin, end = self._prefill_range(sequence, budget, filling)
                cost = end - begin
                if cost == 0 or self._lacks_images_and_room(sequence):
                    continue
            if not self._reserve(index, end):
                without_room = without_room or sequence
                continue
            spare_tokens -= cost
            if not sequence.is_decoding:
                max_prefill_tokens -= cost
                self.num_prompt_tokens += cost
                filling.update(self._keys_added(sequence, begin, end))
            sequence.last_step = self._step
            chunks.append(Chunk(sequence, begin, end, max(0, end - len(sequence.token_ids) + 1)))
        if self._states:
            for chunk in chunks:  # last, since a snapshot is not worth another sequence's slot
                self._states.add_snapshots(chunk.sequence)
        self.first_without_room = without_room  # set once, since the event loop reads it
        return chunks

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Record a step's work. Only now are its blocks shared, and never with rejected drafts in them."""
        if self._states:
            num_computed_tokens = self._states.settle(sequence, num_computed_tokens)
        first_block = sequence.num_computed_tokens // self._block_size
        keys = self._keys_completed(sequence, sequence.num_computed_tokens, num_computed_tokens)
        for index, key in enumerate(keys, first_block):
            self._pool.cache(sequence.block_ids[index], key)
        sequence.num_computed_tokens = num_computed_tokens

    def _insert(self, sequence: Sequence, rank: tuple[int, int]) -> None:
        sequence.rank = rank
        insort(self.sequences, sequence, key=attrgetter("rank"))

    def _pass_on_rank(self, sequence: Sequence) -> None:
        """The request keeps its share: its first spare choice takes the place of one that has ended."""
        choices = self._choices[sequence.request or sequence]
        choices.remove(sequence)
        if not choices:
            del self._choices[sequence.request or sequence]
        elif sequence.rank[0] == LIVE and len(choices) >= self._share:
            self.sequences.remove(heir := choices[self._share - 1])
            self._insert(heir, sequence.rank)

    def _set_aside_for_short_prompts(self, prompts: list[Sequence], budget: int) -> dict[Sequence, int]:
        """Tokens that earlier prompts must leave. Prompts of like length finish soonest one after another."""
        ready = [s for s in prompts if not self._awaits_image(s)]
        lengths = {s: self._tokens_left(s) for s in ready if s.rank[0] == ready[0].rank[0]}
        set_aside = {}
        for sequence in sorted(lengths, key=lengths.__getitem__):
            if not budget or 2 * lengths[sequence] >= lengths[ready[0]]:
                break
            set_aside[sequence] = min(lengths[sequence], budget)
            budget -= set_aside[sequence]
        return set_aside

    def _tokens_left(self, sequence: Sequence) -> int:
        """Past what the prefix cache holds. It loses a prefix from the end, so a bisection finds that."""
        size, length = self._block_size, len(sequence.token_ids)

        def is_missing(index: int) -> bool:
            return not self._pool.is_cached(sequence.block_key(index, size))

        first, last = sequence.num_computed_tokens // size, (length - 1) // size
        if first >= last or is_missing(first):
            return length - sequence.num_computed_tokens
        end = bisect_left(range(last), True, first, key=is_missing)
        if self._states:
            end = self._states.latest_snapshot(sequence, end)
        return length - max(sequence.num_computed_tokens, end * size)

    def _promote_starved_background_work(self) -> None:
        oldest = next((s for s in self.sequences if not s.is_live and not self._awaits_image(s)), None)
        if oldest and oldest.rank[0] == BATCH and self._step - oldest.last_step > BACKGROUND_PATIENCE_STEPS:
            self.sequences.remove(oldest)
            self._insert(oldest, (LIVE, next(self._arrivals)))

    def _awaits_image(self, sequence: Sequence) -> bool:
        # Less than a block ahead of a missing piece is not worth a step.
        ready_end = sequence.ready_end()
        return ready_end < min(len(sequence.token_ids), sequence.num_computed_tokens + self._block_size)

    def _lacks_images_and_room(self, sequence: Sequence) -> bool:
        is_short = not self._fits(sequence, self._blocks_needed(sequence, 0))
        return is_short and sequence.ready_end() < len(sequence.token_ids)

    def _prefill_range(self, sequence: Sequence, budget: int, filling: set[bytes]) -> tuple[int, int]:
        if budget <= 0 or self._awaits_image(sequence):
            return 0, 0
        wanted_keys = self._skip_cached_blocks(sequence)
        # A prefix that another sequence computes in this step is a hit in the next.
        if not filling.isdisjoint(wanted_keys) or self._awaits_image(sequence):
            return 0, 0
        begin, size = sequence.num_computed_tokens, self._block_size
        end = min(sequence.ready_end(), begin + budget)
        if sequence.is_forecast:  # whole blocks, short of the last token, which would be sampled from
            end = min(end, begin + FORECAST_BLOCKS * size, len(sequence.token_ids) - 1) // size * size
        return begin, sequence.chunk_end(end)

    def _skip_cached_blocks(self, sequence: Sequence) -> list[bytes]:
        """Returns the keys that would take it further: any that lack a snapshot, and the first that missed.

        The last token is always computed, since no logits are cached.
        """
        size = self._block_size
        first, last = sequence.num_computed_tokens // size, (len(sequence.token_ids) - 1) // size
        missing = (i for i in range(first, last) if not self._pool.is_cached(sequence.block_key(i, size)))
        cached_end = next(missing, last)
        end = self._states.restore(sequence, cached_end) if self._states else cached_end
        for index in range(first, end):
            block = self._pool.take_cached(sequence.block_key(index, size))
            assert block is not None
            self._pool.release(sequence.block_ids[index : index + 1])
            sequence.block_ids[index : index + 1] = [block]
            if not sequence.has_sampled:
                sequence.num_cached_tokens += (index + 1) * size - sequence.num_computed_tokens
            sequence.num_computed_tokens = (index + 1) * size
        return [sequence.block_key(index, size) for index in range(end, min(cached_end + 1, last))]

    def _blocks_needed(self, sequence: Sequence, end: int) -> int:
        """For every known token too, so that a prompt is not begun unless all of it fits."""
        return -(-max(end, len(sequence.token_ids)) // self._block_size) - len(sequence.block_ids)

    def _fits(self, sequence: Sequence, num_blocks: int) -> bool:
        return num_blocks <= self._pool.num_free and (not self._states or self._states.has_room(sequence))

    def _reserve(self, index: int, end: int) -> bool:
        sequence = self.sequences[index]
        needed = self._blocks_needed(sequence, end)
        if not self._fits(sequence, needed):
            earlier = [s for s in self.sequences[:index] if s.last_step < self._step]
            holders = [s for s in (*earlier, *self.sequences[index + 1 :]) if s.block_ids]
            waiting = {s: None for s in holders if s.ready_end() < len(s.token_ids)}
            victims = [s for s in holders if s.rank > sequence.rank and s not in waiting]
            victims += waiting
            if needed > self._pool.num_free + sum(len(victim.block_ids) for victim in victims):
                return False
            while victims and not self._fits(sequence, needed):
                self._preempt(victims.pop())
            if not self._fits(sequence, needed):  # what the victims held was shared
                return False
        if needed > 0:
            sequence.block_ids += self._pool.allocate(needed)
        if self._states:
            self._states.reserve(sequence, end)
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        sequence.num_computed_tokens = sequence.num_unsettled_tokens = 0
        if not sequence.has_sampled:
            sequence.num_cached_tokens = 0
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        # The tail goes first, so that prefixes stay cached longest.
        self._pool.release(reversed(sequence.block_ids))
        sequence.block_ids = []
        if self._states:
            self._states.release(sequence)

    def _keys_added(self, sequence: Sequence, begin: int, end: int) -> Iterator[bytes]:
        yield from filterfalse(self._pool.is_cached, self._keys_completed(sequence, begin, end))
        if self._states:
            yield from self._states.snapshots_due(sequence).values()

    def _keys_completed(self, sequence: Sequence, begin: int, end: int) -> Iterable[bytes]:
        size = self._block_size
        if self._states and not sequence.keeps_answer:  # with no snapshot, they would only push out others
            end = min(end, sequence.num_prompt_tokens)
        return (sequence.block_key(index, size) for index in range(begin // size, end // size))
