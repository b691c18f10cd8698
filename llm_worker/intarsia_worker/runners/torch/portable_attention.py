"""Paged attention from plain Torch operations, for every device. It never reads a value on the host."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging

# Sequences that attend together have their keys gathered into one padded copy of at most this many slots.
GATHER_SLOTS = 16384


@dataclass(frozen=True)
class _Group:
    tokens: slice
    slots: Tensor  # [sequences, context]
    visible: Tensor  # [sequences, 1, heads per KV head * chunk, context]


class PortableAttention:
    """One step's attention over a [layers, 2, slots, kv_heads, head_size] pool."""

    def __init__(
        self, pool: Tensor, paging: Paging, num_heads: int, window: int = 0, ends: Tensor | None = None
    ) -> None:
        """`ends`, if given, has how far each token sees. Otherwise it sees as far as itself."""
        self._pool = pool
        self._slots = paging.slots.long()
        self._groups = []
        token = 0
        for rows in _neighbours(paging):
            chunk = paging.chunk_lens[rows.start]
            context = max(paging.context_bounds[rows])
            own = paging.past_lens[rows, None] + torch.arange(chunk, device=pool.device)
            indexes = torch.arange(
                min(context, window + chunk - 1) if window else context, device=pool.device
            )[None]
            if window:  # keys that lie before every token's window are not read
                indexes = indexes + (own[:, :1] + 1 - window).clamp(min=0)
            # Padding repeats the last token: a stale slot may hold NaN, which no mask would hide.
            read = torch.minimum(indexes, own[:, -1:])
            slots = paging.block_table[rows].gather(1, read // BLOCK_SIZE) * BLOCK_SIZE + read % BLOCK_SIZE
            last = own if ends is None else ends[token : token + own.numel()].view_as(own) - 1
            visible = indexes[:, None] <= last[..., None]
            if window:
                visible &= indexes[:, None] > own[..., None] - window
            visible = visible.repeat(1, num_heads // pool.shape[3], 1)[:, None]
            self._groups.append(_Group(slice(token, token + own.numel()), slots, visible))
            token += own.numel()

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        key_pool, value_pool = self._pool[layer]
        if keys.shape[1]:
            key_pool.index_copy_(0, self._slots, keys.squeeze(2))
            value_pool.index_copy_(0, self._slots, values.squeeze(2))
        parts = [_attend(group, queries[group.tokens], key_pool, value_pool) for group in self._groups]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


def _attend(group: _Group, queries: Tensor, key_pool: Tensor, value_pool: Tensor) -> Tensor:
    count, context = group.slots.shape
    _, kv_heads, size = key_pool.shape
    chunk = len(queries) // count
    keys, values = (
        pool.index_select(0, group.slots.flatten()).view(count, context, kv_heads, size).transpose(1, 2)
        for pool in (key_pool, value_pool)
    )
    # Heads that share a KV head become more query rows, so keys are never repeated.
    folded = queries.reshape(count, chunk, -1, size).transpose(1, 2).reshape(count, kv_heads, -1, size)
    attended = functional.scaled_dot_product_attention(folded, keys, values, group.visible)
    return attended.reshape(count, -1, chunk, size).transpose(1, 2).reshape(queries.shape)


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
