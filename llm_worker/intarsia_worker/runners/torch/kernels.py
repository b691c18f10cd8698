"""Triton kernels for a [slots, kv_heads, head_size] pool. WIDTH is HEAD_SIZE rounded up to a power of two."""

# Triton gives annotations a meaning of its own, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["key_stride", "value_stride"])
def write_kv(
    keys,
    values,
    key_pool,
    value_pool,
    slots,
    key_stride,
    value_stride,
    ROW: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Grid: (tokens,). A token's ROW values, all heads end to end, go to its slot."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    inside = columns < ROW
    target = tl.load(slots + token).to(tl.int64) * ROW + columns
    tl.store(key_pool + target, tl.load(keys + token * key_stride + columns, inside), inside)
    tl.store(value_pool + target, tl.load(values + token * value_stride + columns, inside), inside)


@triton.jit(do_not_specialize=["table_stride", "num_splits"])
def paged_attention(
    out,  # [tokens, heads, HEAD_SIZE]; with SPLIT, float32 [tokens, heads, num_splits, HEAD_SIZE]
    log_sums,  # with SPLIT, float32 [tokens, heads, num_splits]: each part's log2 of its softmax's sum
    queries,  # [tokens, heads, HEAD_SIZE]
    key_pool,
    value_pool,
    block_table,
    past_lens,
    token_starts,
    table_stride,
    num_splits,
    SCALE: tl.constexpr,  # log2(e) / sqrt(HEAD_SIZE)
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLIT: tl.constexpr,
):
    """Grid: (row tiles of the longest chunk, sequences, KV_HEADS * num_splits).

    A row is one query head of one token, so the heads of a group share each load of keys.
    """
    sequence = tl.program_id(1)
    kv_head, split = tl.program_id(2) // num_splits, tl.program_id(2) % num_splits
    first_token = tl.load(token_starts + sequence)
    chunk = tl.load(token_starts + sequence + 1) - first_token
    first_row = tl.program_id(0) * ROWS
    if first_row >= chunk * GROUP:
        return
    past = tl.load(past_lens + sequence)
    rows = first_row + tl.arange(0, ROWS)
    is_row = rows < chunk * GROUP
    heads = ((first_token + rows // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    channels = tl.arange(0, WIDTH)
    is_channel = channels < HEAD_SIZE
    is_cell = is_row[:, None] & is_channel[None, :]
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + channels[None, :], is_cell, 0.0)

    context = past + tl.minimum((first_row + ROWS - 1) // GROUP + 1, chunk)
    share = tl.cdiv(context, num_splits * COLUMNS) * COLUMNS
    end = tl.minimum(context, (split + 1) * share)
    # Finite, so that a row that sees nothing of this split gets weights of 0 and not NaN.
    largest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(split * share, end, COLUMNS):
        indexes = first + tl.arange(0, COLUMNS)
        is_key = indexes < end
        blocks = tl.load(block_table + sequence * table_stride + indexes // BLOCK_SIZE, is_key, 0)
        places = ((blocks.to(tl.int64) * BLOCK_SIZE + indexes % BLOCK_SIZE) * KV_HEADS + kv_head) * HEAD_SIZE
        keys = tl.load(
            key_pool + places[None, :] + channels[:, None], is_key[None, :] & is_channel[:, None], 0.0
        )
        scores = tl.dot(query, keys, input_precision="ieee") * SCALE
        visible = is_key[None, :] & (indexes[None, :] <= (past + rows // GROUP)[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp2(scores - new_largest[:, None])
        decay = tl.exp2(largest - new_largest)
        values = tl.load(
            value_pool + places[:, None] + channels[None, :], is_key[:, None] & is_channel[None, :], 0.0
        )
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        largest = new_largest

    total = tl.where(total == 0, 1.0, total)
    if SPLIT:
        heads = heads * num_splits + split
        tl.store(log_sums + heads, largest + tl.log2(total), is_row)
    result = (weighted / total[:, None]).to(out.dtype.element_ty)
    tl.store(out + heads[:, None] * HEAD_SIZE + channels[None, :], result, is_cell)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    out, parts, log_sums, num_splits, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr
):
    """Grid: (tokens * heads,). Weighs each split's result by its share of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    splits, channels = tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    is_split, is_channel = splits < num_splits, channels < HEAD_SIZE
    rows = head * num_splits + splits
    logs = tl.load(log_sums + rows, is_split, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(
        parts + rows[:, None] * HEAD_SIZE + channels[None, :], is_split[:, None] & is_channel[None, :], 0.0
    )
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + head * HEAD_SIZE + channels, result.to(out.dtype.element_ty), is_channel)
