"""One choice of one job, as the scheduler sees it."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field

_TAIL_TOKENS = 16


@dataclass(eq=False)
class Slot:
    """Prompt tokens whose embeddings are spliced in. A job's choices share their slots."""

    position: int
    rows: int
    content_key: str
    is_ready: bool = False
    shares_cores: bool = False  # the tower that makes it runs on this machine's CPU

    @property
    def end(self) -> int:
        return self.position + self.rows


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # the prompt, then the answer so far
    slots: list[Slot] = field(default_factory=list)  # by position
    salt: bytes = b""  # whatever else changes the keys and values
    is_live: bool = True
    request: object = None  # the same for all choices of one request
    has_whole_slots: bool = False  # a slot's tokens see each other, so a chunk never ends among them
    keeps_answer: bool = False  # a later prompt may go on from it, so recurrent state is kept after it too
    is_forecast: bool = False  # it only fills the cache, and draws no token

    draft: list[int] = field(default_factory=list)  # guesses at the tokens that follow
    num_computed_tokens: int = 0
    num_unsettled_tokens: int = 0  # accepted drafts that recurrent state lacks; the next step repeats them
    num_cached_tokens: int = 0  # that the prefix cache saved before the first new token
    has_sampled: bool = False
    block_ids: list[int] = field(default_factory=list)
    state_slot: int | None = None  # has the recurrent state after the computed tokens
    state_saves: dict[int, int] = field(default_factory=dict)  # the step's: by a count of tokens, a slot
    answer_snapshot: bytes = b""  # the key of the one that moves on with the answer
    rank: tuple[int, int] = (0, 0)  # the lowest is served first
    last_step: int = 0
    _block_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        num_checked = self.num_computed_tokens + self.num_unsettled_tokens
        return self.has_sampled and num_checked == len(self.token_ids) - 1

    def slots_between(self, begin: int, end: int) -> Iterator[Slot]:
        for index in range(bisect_right(self.slots, begin, key=lambda slot: slot.end), len(self.slots)):
            if self.slots[index].position >= end:
                return
            yield self.slots[index]

    def ready_end(self) -> int:
        """How far the sequence can be computed with the embeddings that have arrived."""
        for slot in self.slots_between(self.num_computed_tokens, len(self.token_ids)):
            if not slot.is_ready:
                return max(slot.position, self.num_computed_tokens)
        return len(self.token_ids)

    def chunk_end(self, wanted: int) -> int:
        """Where the next chunk can end: at `wanted`, before it, or else as soon after it as it may."""
        slot = next(self.slots_between(wanted, wanted), None) if self.has_whole_slots else None
        if slot is None:
            return wanted
        return slot.position if slot.position > self.num_computed_tokens else slot.end

    def block_key(self, index: int, block_size: int) -> bytes:
        """Identifies the whole prefix that a full block ends. Placeholders look alike, so content counts."""
        while len(self._block_keys) <= index:
            begin = len(self._block_keys) * block_size
            digest = hashlib.sha256(self._block_keys[-1] if self._block_keys else self.salt)
            digest.update(array("i", self.token_ids[begin : begin + block_size]))
            for slot in self.slots_between(begin, begin + block_size):
                digest.update(f"|{slot.position - begin} {slot.content_key}".encode())
            self._block_keys.append(digest.digest())
        return self._block_keys[index]


def common_length(first: list[int], second: list[int]) -> int:
    """How many tokens they begin with alike. Most differ only near the end, and slices are compared in C."""
    end = min(len(first), len(second))
    begin = max(0, end - _TAIL_TOKENS)
    if first[:begin] != second[:begin]:
        begin = 0
    return next((at for at in range(begin, end) if first[at] != second[at]), end)
