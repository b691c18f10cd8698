"""Attention over pages of keys and values (see `pages`).

`qkv` rows hold the query heads, the key heads and the value heads, each padded to `width`.
A task is one KV head (`first`) of one strip (`part`). A strip is a few consecutive tokens of one sequence,
and `strip_starts` has where each begins among the step's tokens.

A context is cut into splits of `SPLIT` keys. A query attends to each by itself, and the results are joined
from first to last. So they are the same whether one task does all the splits or each has a task of its own.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import (
    I32,
    LANES,
    Bytes,
    Code,
    Float,
    Floats,
    Int,
    Ints,
    Operand,
    Value,
    Variable,
)
from intarsia_runtime.kernels.library import Kernel
from intarsia_runtime.kernels.pages import BLOCK_SIZE, ROW, SPLIT, BytePages, HalfPages, Pages
from intarsia_runtime.kernels.rows import inverse_rms
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, exp2, largest, total, zeros

TASK_QUERIES = 48  # that share each read of a split from memory
_NO_SCORE = -1e30


def rotate(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    qkv: Floats,
    heads: Int,
    kv_heads: Int,
    width: Int,
    size: Int,
    norms: Floats,
    eps: Float,
    value_eps: Float,
    cosines: Floats,
    sines: Floats,
    query_scales: Floats,
) -> None:
    """Normalise (if `norms` has the queries' and the keys' weights), rotate and scale, in place.

    Values are normalised too, with no weights, if `value_eps` is above 0.
    """
    half = width // 2
    for token in code.range(first, last):
        for head in code.range(0, (value_eps > 0.0).choose(kv_heads, 0)):
            row = qkv + (token * (heads + 2 * kv_heads) + heads + kv_heads + head) * width
            scale = inverse_rms(code, row, width, size, value_eps)
            for at in code.range(0, width, LANES):
                row[at] = row.vector(at) * scale
        for head in code.range(0, heads + kv_heads):
            row = qkv + (token * (heads + 2 * kv_heads) + head) * width
            with code.when(norms.is_given()):
                scale = inverse_rms(code, row, width, size, eps)
                weight = norms + (head < heads).choose(0, width)
                for at in code.range(0, width, LANES):
                    row[at] = row.vector(at) * scale * weight.vector(at)
            scale = (head < heads).choose(query_scales[token], 1.0)
            for at in code.range(0, half, LANES):
                cosine, sine = cosines.vector(token * half + at), sines.vector(token * half + at)
                low, high = row.vector(at) * scale, row.vector(half + at) * scale
                row[at], row[half + at] = low * cosine - high * sine, high * cosine + low * sine


@dataclass(frozen=True)
class PagedKernels:
    page_bytes: Callable[[int], int]  # given a head's padded width
    store: Kernel
    attend: Kernel
    merge: Kernel


def _paged_kernels(form: type[Pages]) -> PagedKernels:
    def open_pages(head: Value, width: Value, table: Ints, pool: Bytes, block_bytes: Value) -> Pages:
        head_pages = pool + head * form.page_bytes(width)
        return form(width, lambda position: head_pages + table[position // BLOCK_SIZE] * block_bytes)

    def store(
        code: Code,
        first: Value,
        last: Value,
        part: Value,
        *,
        qkv: Floats,
        heads: Int,
        kv_heads: Int,
        width: Int,
        strip_starts: Ints,
        tables: Ints,
        block_ids: Ints,
        pool: Bytes,
        block_bytes: Int,
        positions: Ints,
    ) -> None:
        """Write keys and values. `tables` has where each token's sequence begins in `block_ids`."""
        pages = open_pages(first, width, block_ids + tables[strip_starts[part]], pool, block_bytes)
        for token in code.range(strip_starts[part], strip_starts[part + 1]):
            key = qkv + (token * (heads + 2 * kv_heads) + heads + first) * width
            pages.store(positions[token], key, key + kv_heads * width)

    def attend(
        code: Code,
        first: Value,
        last: Value,
        part: Value,
        *,
        qkv: Floats,
        heads: Int,
        kv_heads: Int,
        width: Int,
        strip_starts: Ints,
        tables: Ints,
        block_ids: Ints,
        pool: Bytes,
        block_bytes: Int,
        positions: Ints,
        row_heads: Int,
        ends: Ints,
        window: Int,
        scale: Float,
        splits: Int,
        partials: Floats,
        out: Bytes,
        rows: Int,
    ) -> None:
        """Attend to the keys before each token's entry in `ends`, and write the result as records.

        A token looks back at `window` keys at most, its own included. A row of `qkv` has `row_heads` heads.

        If `splits` is above 1, a strip has that many parts. Each attends to one split, and leaves
        [rows, heads, splits] `partials` for `merge`.
        """
        sharing, strip, split = heads // kv_heads, part // splits, part % splits
        table = block_ids + tables[strip_starts[strip]]
        queries = _Queries(open_pages(first, width, table, pool, block_bytes))
        end = strip_starts[strip + 1] * sharing
        for begin in code.range(strip_starts[strip] * sharing, end, TASK_QUERIES):
            count = (end - begin).at_most(TASK_QUERIES)
            for index in code.range(0, count):
                token, head = (begin + index) // sharing, first * sharing + (begin + index) % sharing
                query, oldest = qkv + (token * row_heads + head) * width, positions[token] + 1 - window
                queries.start(index, query, scale * math.log2(math.e), oldest.at_least(0), ends[token])
            stop = (splits > 1).choose((split + 1) * SPLIT, queries.lengths[count - 1])
            for key in code.range(split * SPLIT, stop, SPLIT):
                queries.attend(count, key)
            for index in code.range(0, count):
                token, head = (begin + index) // sharing, first * sharing + (begin + index) % sharing
                with code.when(splits.equals(1)):
                    queries.softmax(index).write(form, out, head, token, rows)
                with code.when(splits > 1):
                    _partial(partials, width, (token * heads + head) * splits + split).copy(
                        queries.softmax(index)
                    )

    def merge(
        code: Code,
        first: Value,
        last: Value,
        part: Value,
        *,
        heads: Int,
        width: Int,
        splits: Int,
        partials: Floats,
        out: Bytes,
        rows: Int,
    ) -> None:
        """Join the splits of tokens `first` to `last` in the head `part`."""
        whole = _Softmax(code.stack(Floats, ROW), width)
        for token in code.range(first, last):
            whole.clear()
            for split in code.range(0, splits):
                whole.join(_partial(partials, width, (token * heads + part) * splits + split))
            whole.write(form, out, part, token, rows)

    for kernel in (store, attend, merge):
        kernel.__name__ += f"_{form.name}"
    return PagedKernels(form.page_bytes, store, attend, merge)


def partial_floats(width: Any) -> Any:
    return width + LANES


def _partial(partials: Floats, width: Value, index: Value) -> "_Softmax":
    return _Softmax(partials + index * partial_floats(width), width)


class _Softmax:
    """One query's attention to some keys: `width` weighted sums, the top score, and the sum of the odds."""

    def __init__(self, sums: Floats, width: Value) -> None:
        self.code, self.sums, self.width = sums.code, sums, width
        self.peak, self.mass = sums + width, sums + width + 1

    def clear(self) -> None:
        for at in self.code.range(0, partial_floats(self.width), LANES):
            self.sums[at] = zeros(self.code)
        self.peak[0] = self.code.value(_NO_SCORE)

    def copy(self, other: "_Softmax") -> None:
        for at in self.code.range(0, partial_floats(self.width), LANES):
            self.sums[at] = other.sums.vector(at)

    def join(self, other: "_Softmax", factor: Operand = 1.0) -> None:
        """Take in later keys, whose sums lack `factor`. Joining with no keys changes no bit."""
        peak = self.peak[0].at_least(other.peak[0])
        decay, gain = (exp2((side.peak[0] - peak).splat()) for side in (self, other))
        self.peak[0] = peak
        self.mass[0] = (decay * self.mass[0] + gain * other.mass[0]).lane(0)
        for at in self.code.range(0, self.width, LANES):
            self.sums[at] = (other.sums.vector(at) * factor).math("fma", gain, self.sums.vector(at) * decay)

    def write(self, form: type[Pages], out: Bytes, head: Value, token: Value, rows: Value) -> None:
        scale = self.code.value(1.0) / self.mass[0]
        for start in self.code.range(0, self.width, GROUP):
            record = out + ((head * self.width + start) // GROUP * rows + token) * RECORD_BYTES
            form.write_result([self.sums.vector(start + at) * scale for at in GROUP_VECTORS], record)


class _Queries:
    """A task's queries, in the order of their tokens. No query's result depends on the others."""

    def __init__(self, pages: Pages) -> None:
        code = self.code = pages.code
        self.pages = pages
        self._oldest, self.lengths = (code.stack(Ints, TASK_QUERIES) for _ in range(2))
        self._queries, self._softmaxes = (code.stack(Floats, TASK_QUERIES * ROW) for _ in range(2))
        self._scores, self._sums = (code.stack(Floats, pages.height * size) for size in (SPLIT, ROW))
        self._factors = code.stack(Floats, pages.height)

    def softmax(self, index: Value) -> _Softmax:
        return _Softmax(self._softmaxes + index * ROW, self.pages.width)

    def start(self, index: Value, query: Floats, scale: Value, oldest: Value, length: Value) -> None:
        self.pages.prepare_query(query, scale, self._queries + index * ROW)
        self.softmax(index).clear()
        self._oldest[index], self.lengths[index] = oldest, length

    def attend(self, count: Value, split: Value) -> None:
        """The split that starts at `split` is read from memory once, and meets every tile while cached."""
        code, pages = self.code, self.pages
        for top in code.range(0, count, pages.height):
            rows = (count - top).at_most(pages.height)
            # Keys before a window have odds of exactly 0, so leaving out whole blocks of them changes no bit.
            begin = (self._oldest[top] // BLOCK_SIZE * BLOCK_SIZE).at_least(split)
            keys = self.lengths[top + rows - 1].at_most(split + SPLIT) - begin
            with code.when(keys > 0):
                for height in code.specialise(rows, pages.height):
                    pages.score(self._queries + top * ROW, height, begin, keys, self._scores)
                for row in code.range(0, rows):
                    scores, visible = self._scores + row * SPLIT, self.lengths[top + row] - begin
                    _hide(scores, (self._oldest[top + row] - begin).at_most(keys))
                    _soften(scores, visible.at_least(0).at_most(SPLIT), keys, self._split(row))
                    self._factors[row] = pages.prepare_odds(scores, begin, keys)
                for height in code.specialise(rows, pages.height):
                    pages.weigh(self._scores, height, begin, keys, self._sums)
                for row in code.range(0, rows):
                    self.softmax(top + row).join(self._split(row), self._factors[row])

    def _split(self, row: Value) -> _Softmax:
        return _Softmax(self._sums + row * ROW, self.pages.width)


def _hide(scores: Floats, count: Value) -> None:
    for at in scores.code.range(0, count, LANES):
        is_hidden = scores.code.constants(I32, range(LANES)) < (count - at).to(I32)
        scores[at] = is_hidden.choose(-math.inf, scores.vector(at))


def _soften(scores: Floats, visible: Value, keys: Value, softmax: _Softmax) -> None:
    """Turn scores into odds, where the likeliest key has 1, and note their peak and their mass."""
    code = scores.code
    for at in code.range(visible // LANES * LANES, keys, LANES):
        is_visible = code.constants(I32, range(LANES)) < (visible - at).to(I32)
        scores[at] = is_visible.choose(scores.vector(at), -math.inf)
    peaks, masses = Variable(zeros(code) + _NO_SCORE), Variable(zeros(code))
    for at in code.range(0, keys, LANES):
        peaks.value = peaks.value.at_least(scores.vector(at))
    peak = largest(peaks.value)
    for at in code.range(0, keys, LANES):
        scores[at] = odds = exp2(scores.vector(at) - peak)
        masses.value += odds
    softmax.peak[0], softmax.mass[0] = peak, total(masses.value)


PAGED = {form.name: _paged_kernels(form) for form in (HalfPages, BytePages)}
