"""Paged attention from plain Torch operations, for every device. It never reads a value on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging

# Sequences that attend together have their keys gathered into one padded copy of at most this many slots.
GATHER_SLOTS = 16384
# Torch's fused attention needs all keys in one copy, and a mask as long. A longer context is read in
# pieces instead, which is slower, and takes the same memory at any length.
LONGEST_FUSED = 32768
_PIECE_SCORES = 2**24


@dataclass(frozen=True)
class _Group:
    """Sequences with equal chunks."""

    tokens: slice
    table: Tensor  # [sequences, blocks]
    own: Tensor  # [sequences, chunk], each token's index in its sequence
    last: Tensor  # likewise, the last that it sees
    window: int
    context: int  # how many keys each sequence reads, from the first that any of its tokens sees
    sharing: int  # query heads for each KV head

    def keys(self, begin: int, end: int) -> tuple[Tensor, Tensor]:
        """Their [sequences, keys] slots, and which are visible: [sequences, 1, sharing * chunk, keys]."""
        indexes = torch.arange(begin, end, device=self.own.device)[None]
        if self.window:
            indexes = indexes + (self.own[:, :1] + 1 - self.window).clamp(min=0)
        # Padding repeats the last token: a stale slot may hold NaN, which no mask would hide.
        read = torch.minimum(indexes, self.own[:, -1:])
        slots = self.table.gather(1, read // BLOCK_SIZE) * BLOCK_SIZE + read % BLOCK_SIZE
        visible = indexes[:, None] <= self.last[..., None]
        if self.window:
            visible &= indexes[:, None] > self.own[..., None] - self.window
        return slots, visible.repeat(1, self.sharing, 1)[:, None]

    @cached_property
    def all_keys(self) -> tuple[Tensor, Tensor]:
        return self.keys(0, self.context)


class PortableAttention:
    """One step's attention over a [layers, 2, slots, kv_heads, head_size] pool."""

    def __init__(
        self, pool: Tensor, paging: Paging, num_heads: int, window: int = 0, ends: Tensor | None = None
    ) -> None:
        """`ends`, if given, has how far each token sees. Otherwise it sees as far as itself."""
        self._pool = pool
        self._slots = paging.slots.long()
        self._groups = []
        token, sharing = 0, num_heads // pool.shape[3]
        for rows in _neighbours(paging):
            chunk, context = paging.chunk_lens[rows.start], max(paging.context_bounds[rows])
            own = paging.past_lens[rows, None] + torch.arange(chunk, device=pool.device)
            tokens = slice(token, token := token + own.numel())
            last = own if ends is None else ends[tokens].view_as(own) - 1
            context = min(context, window - 1 + chunk) if window else context
            self._groups.append(_Group(tokens, paging.block_table[rows], own, last, window, context, sharing))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        key_pool, value_pool = pools = self._pool[layer]
        if keys.shape[1]:
            key_pool.index_copy_(0, self._slots, keys.squeeze(2))
            value_pool.index_copy_(0, self._slots, values.squeeze(2))
        parts = [_attend(group, queries[group.tokens], pools) for group in self._groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend(group: _Group, queries: Tensor, pools: Tensor) -> Tensor:
    (count, chunk), (kv_heads, size) = group.own.shape, pools.shape[2:]
    # Heads that share a KV head become more query rows, so keys are never repeated.
    folded = queries.reshape(count, chunk, -1, size).transpose(1, 2).reshape(count, kv_heads, -1, size)
    if group.context <= LONGEST_FUSED:
        slots, visible = group.all_keys
        keys, values = (_gather(pool, slots) for pool in pools)
        attended = functional.scaled_dot_product_attention(folded, keys, values, visible)
    else:
        attended = _attend_in_pieces(group, folded * size**-0.5, pools)
    return attended.reshape(count, -1, chunk, size).transpose(1, 2).reshape(queries.shape)


def _attend_in_pieces(group: _Group, queries: Tensor, pools: Tensor) -> Tensor:
    """Each piece's result counts by its share of the softmax's sum."""
    length = min(GATHER_SLOTS, max(BLOCK_SIZE, _PIECE_SCORES // queries[..., 0].numel()))
    attended = torch.zeros_like(queries, dtype=torch.float32)
    log_total = torch.full_like(attended[..., :1], -torch.inf)
    for begin in range(0, group.context, length):
        slots, visible = group.keys(begin, min(begin + length, group.context))
        scores = (queries @ _gather(pools[0], slots).mT).float()
        scores.masked_fill_(~visible, torch.finfo(scores.dtype).min)  # finite, as a row may see none of these
        log_sum = scores.logsumexp(-1, keepdim=True)
        log_total = log_total.logaddexp(log_sum)
        piece = scores.softmax(-1).type_as(queries) @ _gather(pools[1], slots)
        attended.lerp_(piece.float(), (log_sum - log_total).exp())
    return attended.type_as(queries)


def _gather(pool: Tensor, slots: Tensor) -> Tensor:
    """[sequences, kv_heads, keys, head_size]."""
    return pool.index_select(0, slots.flatten()).view(*slots.shape, *pool.shape[1:]).transpose(1, 2)


def _neighbours(paging: Paging) -> Iterator[slice]:
    """Runs of sequences with equal chunks, in which padding at most doubles the work."""
    first = longest = total = 0
    for index, (chunk, context) in enumerate(zip(paging.chunk_lens, paging.context_bounds, strict=True)):
        longest, total = max(longest, context), total + context
        padded = longest * (index + 1 - first)
        if index > first and (chunk != paging.chunk_lens[first] or padded > min(2 * total, GATHER_SLOTS)):
            yield slice(first, index)
            first, longest, total = index, context, context
    yield slice(first, len(paging.chunk_lens))
