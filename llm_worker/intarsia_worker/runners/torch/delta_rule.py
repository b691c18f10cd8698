"""The gated delta net's convolution and recurrence in plain Torch operations, over a pool of state slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from intarsia.tensors import IntArray
from intarsia_runtime.models.layers import DeltaNet
from intarsia_worker.runners.base import NO_SLOT, StepBatch
from intarsia_worker.runners.torch.paging import upload

# A pool ends with a slot that takes what nobody keeps, and one of zeros, from which a sequence starts.
EXTRA_SLOTS = 2

_SPAN_TOKENS = 64  # that are solved together
_LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class _Chunk:
    source: int
    pieces: Sequence[tuple[slice, int]]  # its tokens, cut after each save, and the slot of that or NO_SLOT


@dataclass(frozen=True)
class StatePlan:
    """Sequences with one token go together, by indexes on the device. Longer chunks go one at a time."""

    single_tokens: Tensor
    sources: Tensor
    saves: Tensor
    chunks: Sequence[_Chunk] = ()


def slot_indexes(moves: IntArray, pool: Tensor) -> NDArray[np.int64]:
    """[2, tokens] of sources and saves, with the pool's extra slots in place of NO_SLOT."""
    return np.where(moves == NO_SLOT, [[len(pool) - 1], [len(pool) - EXTRA_SLOTS]], moves).astype(np.int64)


def plan_of(batch: StepBatch, pool: Tensor) -> StatePlan:
    assert batch.states
    sources, saves, starts = batch.states.sources, batch.states.saves, batch.token_starts
    is_single, chunks = np.diff(starts) == 1, []
    for index in np.flatnonzero(~is_single):
        begin, end = starts[index : index + 2].tolist()
        cuts = (begin + 1 + np.flatnonzero(saves[begin : end - 1] != NO_SLOT)).tolist()
        pieces = [(slice(*pair), int(saves[pair[1] - 1])) for pair in pairwise([begin, *cuts, end])]
        chunks.append(_Chunk(int(sources[index]), pieces))  # NO_SLOT indexes the zeros
    tokens = starts[:-1][is_single]
    indexes = np.vstack((tokens, slot_indexes(np.stack((sources[is_single], saves[tokens])), pool)))
    single_tokens, single_sources, single_saves = upload(indexes, pool.device)
    return StatePlan(single_tokens, single_sources, single_saves, chunks)


class DeltaRule:
    """One step's `Recur`, over a [slots, floats] pool. It never reads a value on the host."""

    def __init__(self, pool: Tensor, spans: Mapping[int, slice], plan: StatePlan) -> None:
        self._pool, self._spans, self._plan = pool, spans, plan

    def __call__(
        self, index: int, net: DeltaNet, taps: Tensor, inputs: Tensor, log_decays: Tensor, strengths: Tensor
    ) -> Tensor:
        plan, states = self._plan, self._pool[:, self._spans[index]]
        windows = states[:, : net.window_floats].unflatten(1, (-1, net.channels))
        matrices = states[:, net.window_floats :].unflatten(1, (-1, net.head_size, net.head_size))
        read = inputs.new_empty(len(inputs), net.num_value_heads, net.head_size)
        if len(tokens := plan.single_tokens):
            window = torch.cat((windows.index_select(0, plan.sources), inputs[tokens, None]), dim=1)
            matrix = matrices.index_select(0, plan.sources)
            heads = _heads(net, (window * taps).sum(1))
            read.index_copy_(0, tokens, _take_one(matrix, *heads, log_decays[tokens], strengths[tokens]))
            windows.index_copy_(0, plan.saves, window[:, 1:])
            matrices.index_copy_(0, plan.saves, matrix)
        for chunk in plan.chunks:
            window, matrix = windows[chunk.source], matrices[chunk.source]
            for piece, slot in chunk.pieces:
                window = torch.cat((window, inputs[piece]))
                heads = _heads(net, (window.unfold(0, net.num_taps, 1) * taps.T).sum(2))
                read[piece], matrix = _take_many(matrix, *heads, log_decays[piece], strengths[piece])
                window = window[len(window) - net.num_taps + 1 :]
                if slot != NO_SLOT:
                    windows[slot], matrices[slot] = window, matrix
        return read


def _heads(net: DeltaNet, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, value heads, head_size]."""
    heads = functional.silu(convolved).unflatten(1, (-1, net.head_size))
    both, values = heads.split([2 * net.num_key_heads, net.num_value_heads], dim=1)
    both = both * (both.square().sum(2, keepdim=True) + _LENGTH_EPS).rsqrt()
    sharing = net.num_value_heads // net.num_key_heads
    queries, keys = both[:, :, None].expand(-1, -1, sharing, -1).flatten(1, 2).chunk(2, dim=1)
    return queries * net.head_size**-0.5, keys, values


def _take_one(
    matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, strengths: Tensor
) -> Tensor:
    """A token of each of several sequences, whose `matrices` change in place."""
    matrices *= log_decays.exp()[..., None, None]
    changes = (values[:, :, None] - keys[:, :, None] @ matrices) * strengths[..., None, None]
    matrices.addcmul_(keys[..., None], changes)
    return (queries[:, :, None] @ matrices)[:, :, 0]


def _take_many(matrix: Tensor, *by_token: Tensor) -> tuple[Tensor, Tensor]:
    """Tokens of one sequence, given as to `_take_one`. Returns what they read, and the new matrix.

    A token's change depends linearly on the earlier ones', so those of a span solve one triangular system.
    They are linear in the span's first matrix too. So all spans are solved at once, and only one product
    for each has to wait for the last: a device spends longer on launching these than on computing them.
    """
    count, heads, size = by_token[0].shape
    length = min(count, _SPAN_TOKENS)
    joined = torch.cat([each.view(count, heads, -1) for each in by_token], dim=2)
    # A token of zeros changes nothing. From here on, axis 0 is each span's heads.
    spans = functional.pad(joined.transpose(0, 1), (0, 0, 0, -count % length)).unflatten(1, (-1, length))
    by_span = spans.transpose(0, 1).flatten(0, 1)
    queries, keys, values, log_decays, strengths = by_span.split([size, size, size, 1, 1], dim=2)
    since_start = log_decays.cumsum(1)
    between = (since_start - since_start.mT).tril_().exp_().tril_()  # from a column's token to a row's
    kept = since_start.exp()
    # A span's changes are `written - erased @ first`.
    solved = torch.linalg.solve_triangular(
        keys @ keys.mT * between * strengths,
        torch.cat((keys * kept, values), dim=2) * strengths,
        upper=False,
        unitriangular=True,
    )
    lost, gained = ((keys.mT * between[:, -1:]) @ solved).chunk(2, dim=2)
    lost.diagonal(dim1=1, dim2=2).sub_(kept[:, -1])
    matrices = [matrix]
    for span_lost, span_gained in zip(lost.split(heads), gained.split(heads), strict=True):
        matrices.append(span_gained.baddbmm(span_lost, matrices[-1], alpha=-1))
    firsts, (erased, written) = torch.cat(matrices[:-1]), solved.chunk(2, dim=2)
    changes = written.baddbmm(erased, firsts, alpha=-1)
    read = (queries * kept @ firsts).baddbmm_(queries @ keys.mT * between, changes)
    return read.unflatten(0, (-1, heads)).transpose(1, 2).flatten(0, 1)[:count], matrices[-1]
