"""Paged attention through the Triton kernels."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from intarsia_worker.runners.torch import kernels
from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging

MOST_SPLITS = 16
_PROGRAMS_WANTED = 256  # about two for each multiprocessor of a large GPU
_SHORTEST_SPLIT = 128


class TritonAttention:
    """One step's attention over a [layers, 2, slots, kv_heads, head_size] pool."""

    def __init__(self, pool: Tensor, paging: Paging, num_heads: int) -> None:
        self._pool, self._paging = pool, paging
        kv_heads, head_size = pool.shape[3:]
        group = num_heads // kv_heads
        # Tiles of 16 rows are the least that a product takes, and hold a decode step's group.
        rows = 16 if max(paging.chunk_lens) * group <= 16 else 64
        programs = kv_heads * sum(triton.cdiv(chunk * group, rows) for chunk in paging.chunk_lens)
        # With few programs, each context is cut into parts that run side by side.
        useful = min(_PROGRAMS_WANTED // programs, max(paging.context_bounds) // _SHORTEST_SPLIT)
        self.num_splits = max(1, min(useful, MOST_SPLITS))
        tiles = triton.cdiv(max(paging.chunk_lens) * group, rows)
        self._grid = (tiles, len(paging.chunk_lens), kv_heads * self.num_splits)
        width = max(16, triton.next_power_of_2(head_size))
        self._head: dict[str, Any] = {"HEAD_SIZE": head_size, "WIDTH": width}
        self._constants: dict[str, Any] = {
            "SCALE": math.log2(math.e) / math.sqrt(head_size),
            "KV_HEADS": kv_heads,
            "GROUP": group,
            "BLOCK_SIZE": BLOCK_SIZE,
            "ROWS": rows,
            "COLUMNS": 64 if width * pool.element_size() <= 256 else 32,  # to fit shared memory
            "SPLIT": self.num_splits > 1,
            **self._head,
        }

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        paging, splits = self._paging, self.num_splits
        key_pool, value_pool = self._pool[layer]
        tokens, heads, _, head_size = queries.shape
        keys, values = keys.reshape(tokens, -1), values.reshape(tokens, -1)
        row = keys.shape[1]
        strides = (keys.stride(0), values.stride(0))
        kernels.write_kv[(tokens,)](
            keys,
            values,
            key_pool,
            value_pool,
            paging.slots,
            *strides,
            ROW=row,
            WIDTH=triton.next_power_of_2(row),
        )
        parts = log_sums = out = queries.new_empty(queries.shape)
        if splits > 1:
            parts = queries.new_empty((tokens, heads, splits, head_size), dtype=torch.float32)
            log_sums = queries.new_empty((tokens, heads, splits), dtype=torch.float32)
        kernels.paged_attention[self._grid](
            parts,
            log_sums,
            queries.contiguous(),
            key_pool,
            value_pool,
            paging.block_table,
            paging.past_lens,
            paging.token_starts,
            paging.block_table.stride(0),
            splits,
            num_stages=2,
            **self._constants,
        )
        if splits > 1:
            kernels.merge_splits[(tokens * heads,)](
                out, parts, log_sums, splits, MOST_SPLITS=MOST_SPLITS, **self._head
            )
        return out
