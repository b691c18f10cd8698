"""Where a step's tokens live in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intarsia.tensors import IntArray
from intarsia_worker.runners.base import StepBatch

BLOCK_SIZE = 16


@dataclass(frozen=True)
class Paging:
    slots: Tensor  # [tokens], block * BLOCK_SIZE + offset
    block_table: Tensor  # [sequences, blocks]
    past_lens: Tensor  # [sequences]
    token_starts: Tensor  # [sequences + 1]
    # Known on the host, so that choosing a launch never waits for the device:
    chunk_lens: Sequence[int]
    context_bounds: Sequence[int]  # at least past + chunk, and within the table's width
    image_ends: Tensor | None = None  # [tokens], as `StepBatch.visible_ends` gives them


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Never waits for the device. On a CPU the result may share the array's memory."""
    return stage(array, device).to(device, non_blocking=True)


def stage(array: NDArray[Any], device: torch.device) -> Tensor:
    host = torch.from_numpy(np.require(array, requirements=("C", "W")))
    return host.pin_memory() if device.type in ("cuda", "xpu") and array.size else host


def block_table(batch: StepBatch) -> IntArray:
    counts = np.diff(batch.block_starts)
    table = np.zeros((len(counts), counts.max()), np.int32)
    table[np.arange(table.shape[1]) < counts[:, None]] = batch.block_ids
    return table


def token_places(batch: StepBatch) -> tuple[IntArray, IntArray, IntArray]:
    """Each token's sequence, its index there, and its slot."""
    sequences = np.repeat(np.arange(len(batch.past_lens), dtype=np.int32), np.diff(batch.token_starts))
    shifts = batch.past_lens - batch.token_starts[:-1]
    indexes = np.arange(len(sequences), dtype=np.int32) + shifts[sequences]
    blocks = batch.block_ids[batch.block_starts[sequences] + indexes // BLOCK_SIZE]
    return sequences, indexes, blocks * BLOCK_SIZE + indexes % BLOCK_SIZE


def paging_of(batch: StepBatch, device: torch.device) -> Paging:
    chunk_lens = np.diff(batch.token_starts)
    arrays = (token_places(batch)[2], block_table(batch), batch.past_lens, batch.token_starts)
    slots, table, past_lens, starts = (upload(array.astype(np.int32), device) for array in arrays)
    return Paging(
        slots, table, past_lens, starts, chunk_lens.tolist(), (batch.past_lens + chunk_lens).tolist()
    )
