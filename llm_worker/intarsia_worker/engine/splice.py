"""The tensors of one step, with embeddings spliced in where their slots are."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from intarsia.tensors import FloatArray, IntArray
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.scheduler import Chunk
from intarsia_worker.runners.base import NO_SLOT, StateMoves, StepBatch


def build_batch(
    chunks: Sequence[Chunk], prompts: Sequence[Prompt], block_size: int, embedding_width: int
) -> StepBatch:
    token_ids: list[int] = []
    splice_rows: list[int] = []
    splice_ends: list[int] = []
    splice_values = [np.empty((0, embedding_width), np.float32)]
    block_ids: list[int] = []
    block_starts = [0]
    logit_rows: list[int] = []
    for chunk, prompt in zip(chunks, prompts, strict=True):
        sequence, row_offset = chunk.sequence, len(token_ids) - chunk.begin
        token_ids += sequence.token_ids[chunk.begin : chunk.end]
        token_ids += sequence.draft[: max(0, chunk.num_logits - 1)]
        for slot in sequence.slots_between(chunk.begin, chunk.end):
            begin, end = max(slot.position, chunk.begin), min(slot.end, chunk.end)
            splice_rows += range(row_offset + begin, row_offset + end)
            splice_ends += [slot.end] * (end - begin)
            splice_values.append(prompt.embeddings[slot][begin - slot.position : end - slot.position])
        block_ids += sequence.block_ids[: -(-chunk.end // block_size)]
        block_starts.append(len(block_ids))
        logit_rows += range(len(token_ids) - chunk.num_logits, len(token_ids))
    lengths = [chunk.end - chunk.begin for chunk in chunks]
    token_starts = _ints([0, *accumulate(lengths)])
    past_lens = _ints([chunk.begin for chunk in chunks])
    indices = np.arange(len(token_ids), dtype=np.int32) + np.repeat(past_lens - token_starts[:-1], lengths)
    positions = _positions(chunks, prompts, indices, token_starts)
    rotary = prompts[0].rotary
    frequencies = np.repeat([prompt.rotary.frequencies for prompt in prompts], lengths, axis=0)
    return StepBatch(
        token_ids=_ints(token_ids),
        splice_rows=_ints(splice_rows),
        splice_values=np.concatenate(splice_values),
        positions=positions,
        rope_angles=np.multiply(frequencies, positions[rotary.frequency_axes].T, dtype=np.float32, order="C"),
        query_scales=_query_scales(indices, rotary.logn_after),
        past_lens=past_lens,
        token_starts=token_starts,
        block_ids=_ints(block_ids),
        block_starts=_ints(block_starts),
        logit_rows=_ints(logit_rows),
        states=_state_moves(chunks, token_starts) if chunks[0].sequence.state_saves else None,
        splice_ends=_ints(splice_ends),
    )


def _state_moves(chunks: Sequence[Chunk], token_starts: IntArray) -> StateMoves:
    saves = np.full(token_starts[-1], NO_SLOT, np.int32)
    for chunk, start in zip(chunks, token_starts.tolist(), strict=False):
        for count, slot in chunk.sequence.state_saves.items():
            saves[start + count - 1 - chunk.begin] = slot
    sources = (chunk.sequence.state_slot for chunk in chunks)
    return StateMoves(_ints([NO_SLOT if slot is None else slot for slot in sources]), saves)


def _positions(
    chunks: Sequence[Chunk], prompts: Sequence[Prompt], indices: IntArray, token_starts: IntArray
) -> IntArray:
    lags = np.repeat(_ints([prompt.position_lag for prompt in prompts]), np.diff(token_starts))
    positions = np.tile(indices - lags, (len(prompts[0].rotary.prompt_positions), 1))
    for chunk, prompt, start in zip(chunks, prompts, token_starts.tolist(), strict=False):
        if chunk.begin < len(prompt.token_ids):
            known = prompt.rotary.prompt_positions[:, chunk.begin : chunk.end]
            positions[:, start : start + known.shape[1]] = known
    return positions


def _query_scales(indices: IntArray, logn_after: int) -> FloatArray:
    if not logn_after:
        return np.ones(len(indices), np.float32)
    scales: FloatArray = np.maximum(1, np.log(indices + 1) / np.log(logn_after)).astype(np.float32)
    return scales


def _ints(values: list[int]) -> IntArray:
    return np.array(values, np.int32)
