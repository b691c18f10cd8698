"""Unmasked attention in int8, for vision towers.

Tokens lie along the lanes, so neither rounding nor the softmax needs a reduction across a vector, and heads
need no padding. Queries take the place of weights in the first product, and their odds do in the second.

A *segment* is a stretch of keys that its queries all see: a whole image, or a window. It is cut into *runs*
of 64 tokens, and a task is one head of one run. A *bundle* holds the keys and values of such a task in
int8. A row of `angles`, if given, has a token's cosines and then its sines.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.language import (
    F32,
    I8,
    I32,
    LANES,
    Bytes,
    Code,
    Floats,
    Int,
    Ints,
    Operand,
    Value,
    Variable,
)
from intarsia_runtime.kernels.vectors import (
    broadcast_quad,
    dot,
    dot_start,
    exp2,
    largest,
    nearest,
    reach,
    total,
    zeros,
)

HEAD_SIZES = range(16, 129, 8)

# The columns of a table of runs: its own tokens, its segment's keys, and the first of their bundles.
START, COUNT, FIRST_KEY, KEYS, _BUNDLE, RUN_COLUMNS = range(6)
_SLAB = 8  # columns of values that lie together
_WIDEST = max(HEAD_SIZES)
_MASKED = -1e30
_HEADROOM = 40.0  # sums are scaled down only once a score passes their reference by this power of two
_TOP_POWER = 256.0 + 127
_LEAST_POWER_BITS = int(np.float32(_TOP_POWER - 27).view(np.int32))
_SIGN_BITS = 0x1E3779B97F4A7C15
# 255 * 2**(m - 1) / m on [1, 2], highest power first: within 0.7% of it, and never rounding above 255.
_BEND_TERMS = (59.46, -176.62, 370.71)


def runs_of(segments: Sequence[int], queries: int = 0) -> NDArray[np.int32]:
    """The table for segments of these lengths. With `queries`, that of so many others who see one segment."""
    runs: list[tuple[int, ...]] = []
    first = 0
    for keys in segments:
        tokens, bundle = queries or keys, len(runs)
        runs += [(first + at, min(GROUP, tokens - at), first, keys, bundle) for at in range(0, tokens, GROUP)]
        first += keys
    return np.array(runs, np.int32)


def bundle_words(size: int) -> int:
    return _bundle_words(size, max(size, GROUP))  # type: ignore[no-any-return]


def _bundle_words(size: Any, depth: Any) -> Any:
    return 2 * GROUP + 2 * size + (depth + size) * (GROUP // 4)


class _Bundle:
    """Levels lie four to a word. An offset is -128 times the sum of a key's or a column's levels."""

    def __init__(self, bundles: Ints, index: Value, size: Value) -> None:
        self.depth = size.at_least(GROUP)
        self.keys = bundles + index * _bundle_words(size, self.depth)  # [64 / 16, depth / 4, 16]
        self.key_offsets = self.keys + self.depth * (GROUP // 4)
        self.key_scales = (self.key_offsets + GROUP).cast(Floats)
        self.values = self.key_offsets + 2 * GROUP  # [size / 8, 64 / 4, 8]
        self.value_offsets = self.values + size * (GROUP // 4)
        self.value_scales = (self.value_offsets + size).cast(Floats)


def bundle_keys(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    keys: Floats,
    values: Floats,
    angles: Floats,
    stride: Int,
    size: Int,
    runs: Ints,
    num_runs: Int,
    bundles: Ints,
) -> None:
    """Head `part` of run `first`, so that tasks follow one another along the rows."""
    run, bundle = runs + first * RUN_COLUMNS, _Bundle(bundles, part * num_runs + first, size)
    keys, values = keys + part * size, values + part * size
    start, count = run[START], run[COUNT]

    def token(index: Value) -> Value:  # past the end, the last one is repeated
        return start + index.at_most(count - 1)

    for source in (keys, values):
        _prefetch_rows(source + start * stride, count, stride, size)
    # The softmax cancels what all keys share, which may be most of them. The first turn estimates it.
    heads, centre = Heads(code, size), code.stack(Floats, _WIDEST)
    for top in code.range(-LANES, GROUP, LANES):
        for lane in code.range(0, LANES):
            sample = run[FIRST_KEY] + (2 * lane + 1) * run[KEYS] // (2 * LANES)
            heads.tokens[lane] = (top < 0).choose(sample, token(top + lane))
        heads.load(keys, stride, angles)
        with code.when(top < 0):
            for column in code.range(0, size):
                centre[column] = total(heads[column]) * (1 / LANES)
        with code.when(top >= 0):
            for column in code.range(0, size):
                heads[column] -= centre[column]
            scales, sums = heads.quantise(bundle.keys + top * (bundle.depth // 4), 0)
            bundle.key_scales[top], bundle.key_offsets[top] = scales, sums * -128

    for at in _vectors_of(size):

        def value(index: Value, at: Value = at) -> Value:
            return values.vector(token(index) * stride + at)

        def store(quad: Value, words: Value, at: Value = at) -> None:
            for half in range(0, LANES, _SLAB):
                bundle.values[(at + half) * (GROUP // 4) + quad * _SLAB] = words.pick(
                    range(half, half + _SLAB)
                )

        scales, sums = _quantise_lanes(value, code.value(GROUP), store, 0)
        bundle.value_scales[at], bundle.value_offsets[at] = scales, sums * -128


def attend_densely(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    queries: Floats,
    angles: Floats,
    stride: Int,
    size: Int,
    runs: Ints,
    num_bundles: Int,
    bundles: Ints,
) -> None:
    """Head `first` of run `part`. Results replace the queries. `num_bundles` counts those of one head."""
    run, queries = runs + part * RUN_COLUMNS, queries + first * size
    start, count, keys = run[START], run[COUNT], run[KEYS]
    _prefetch_rows(queries + start * stride, count, stride, size)
    heads, strip = Heads(code, size), _Strip(code, size)

    def each_vector(top: Value) -> Iterator[Value]:
        for at in code.range(0, strip.width, LANES):
            for lane in code.range(0, LANES):
                heads.tokens[lane] = start + (top + at + lane).at_most(count - 1)
            yield at

    for top in code.range(0, count, strip.width):
        for at in each_vector(top):
            heads.load(queries, stride, angles)
            strip.start(at, heads)
        for key in code.range(0, keys, GROUP):
            bundle = _Bundle(bundles, first * num_bundles + run[_BUNDLE] + key // GROUP, size)
            with code.when(key < strip.width // 2 * GROUP):  # the next strip's queries, two at a time
                row = start + top + strip.width + key // GROUP * 2
                _prefetch_rows(queries + row * stride, code.value(2), stride, size)
                with code.when(angles.is_given()):
                    _prefetch_rows(angles + row * size, code.value(2), size, size)
            # A last bundle may be nearly empty. VNNI's loops are unrolled, and Arm's offsets count all of it.
            used = (keys - key).at_most(GROUP) if code.target.dot == "madd" else code.value(GROUP)
            strip.score(bundle, keys - key, used)
            strip.soften(used)
            strip.weigh(bundle, used)
        for at in each_vector(top):
            strip.finish(at, heads)
            heads.store(queries, stride)


def _prefetch_rows(start: Floats, rows: Value, stride: Value, size: Value) -> None:
    for row in start.code.range(0, rows):
        for at in start.code.range(0, size, LANES):
            (start + row * stride + at).prefetch()


def _vectors_of(size: Value) -> Iterator[Value]:
    """Starts that cover `size` values. The last vector may overlap the one before."""
    for at in size.code.range(0, size, LANES):
        yield at.at_most(size - LANES)


def _transposed(vectors: list[Value]) -> list[Value]:
    half = LANES // 2
    orders = [[first + lane // 2 + lane % 2 * LANES for lane in range(LANES)] for first in (0, half)]
    for _ in range(4):
        vectors = [vectors[row].pick(order, vectors[row + half]) for row in range(half) for order in orders]
    return vectors


def _pack_quad(levels: list[Value]) -> Value:
    return reduce(operator.xor, [level << 8 * index for index, level in enumerate(levels)])


def _quantise_lanes(
    vector: Callable[[Value], Value], count: Value, store: Callable[[Value, Value], None], offset: int
) -> tuple[Value, Value]:
    """Round `count` vectors with a scale for each lane. Returns the scales, and the sums of the levels."""
    code = count.code
    peak, sums = Variable(zeros(code) + 1e-30), Variable(zeros(code).bits_as(I32))
    for index in code.range(0, count, 2):
        even, odd = vector(index), vector(index + 1)
        peak.value = peak.value.at_least(reach(even, odd).at_least(odd.math("fabs")))
    factor = code.value(127.0) / peak.value
    for index in code.range(0, count, 4):
        levels = [nearest(vector(index + i), factor) for i in range(4)]
        store(index // 4, _pack_quad([level + offset & 255 for level in levels]))
        sums.value += reduce(Value.__add__, levels)
    return peak.value * (1 / 127), sums.value


class Heads:
    """One head of 16 tokens. Indexing gives a column: one value of each token."""

    def __init__(self, code: Code, size: Value) -> None:
        self.code, self.size = code, size
        self.tokens = code.stack(Ints, LANES)
        self._columns = code.stack(Floats, 2 * _WIDEST * LANES)  # the angles follow the head

    def __getitem__(self, column: Value) -> Value:
        return self._columns.vector(column * LANES)

    def __setitem__(self, column: Value, vector: Value) -> None:
        self._columns[column * LANES] = vector

    def load(self, source: Floats, stride: Value, angles: Floats) -> None:
        code, size, half = self.code, self.size, self.size // 2
        for turn in code.range(0, angles.is_given().choose(2, 1)):
            rows = code.pointer(Floats, turn.equals(0).choose(source.address(), angles.address()))
            step = turn.equals(0).choose(stride, size)
            for at in _vectors_of(size):
                vectors = [rows.vector(self.tokens[lane] * step + at) for lane in range(LANES)]
                for index, vector in enumerate(_transposed(vectors)):
                    self[turn * size + at + index] = vector
        with code.when(angles.is_given()):
            for low in code.range(0, half):
                x, y, cos, sin = (self[low + index * half] for index in range(4))
                self[low], self[low + half] = x * cos - y * sin, y * cos + x * sin

    def store(self, out: Floats, stride: Value) -> None:
        for at in _vectors_of(self.size):
            for lane, vector in enumerate(_transposed([self[at + index] for index in range(LANES)])):
                out[self.tokens[lane] * stride + at] = vector

    def quantise(self, quads: Ints, offset: int) -> tuple[Value, Value]:
        """The first 64 values are mixed to spread outliers, and then the last 64. No product changes."""
        code, depth = self.code, self.size.at_least(GROUP)
        for column in code.range(self.size, GROUP):
            self[column] = zeros(code)
        for start in code.range(0, depth, GROUP):
            self._mix(start.at_most(depth - GROUP))

        def store(quad: Value, words: Value) -> None:
            quads[quad * LANES] = words

        return _quantise_lanes(self.__getitem__, depth, store, offset)

    def _mix(self, start: Value) -> None:
        """A Walsh-Hadamard transform of 64 with scrambled signs, as two of eight."""
        for across, along in ((8, 1), (1, 8)):
            for line in self.code.range(0, 8):
                places = [line * across + index * along for index in range(8)]
                mixed = [self[start + place] for place in places]
                if along == 1:
                    flips = [(self.code.value(_SIGN_BITS) >> place & 1).equals(1) for place in places]
                    mixed = [x * flip.choose(-1 / 8, 1 / 8) for x, flip in zip(mixed, flips, strict=True)]
                for bit in (1, 2, 4):
                    mixed = [
                        mixed[i ^ bit] - x if i & bit else x + mixed[i ^ bit] for i, x in enumerate(mixed)
                    ]
                for place, vector in zip(places, mixed, strict=True):
                    self[start + place] = vector


def _odds(power: Value) -> Value:
    """Nearly 255 * 2**(`power` - `_TOP_POWER`), in the low byte of a word whose next two are zero.

    From 256 to 512 a float's mantissa is a fixed-point number. Shifted into the exponent, it gives the power
    of two with straight lines between whole numbers, and a negative sign. A parabola then bends the lines.
    """
    bits = power.bits_as(I32).at_least(_LEAST_POWER_BITS) << 8  # compared as integers, which is cheaper
    mantissa = (bits & 0x7FFFFF | 0x3F800000).bits_as(F32)
    bend = mantissa.math("fma", -_BEND_TERMS[0], -_BEND_TERMS[1]).math("fma", mantissa, -_BEND_TERMS[2])
    return bits.bits_as(F32).math("fma", bend, 2.0**23).bits_as(I32)


class _Strip:
    """As many queries as a tile is wide, with a running softmax. The last axis of each array is the query."""

    def __init__(self, code: Code, size: Value) -> None:
        self.code, self.size = code, size
        vectors, self.height = (2, 8) if code.target.tile_vectors > 1 else (1, 4)
        width = self.width = vectors * LANES
        self.vectors = range(0, width, LANES)
        self.queries = code.stack(Ints, _WIDEST // 4 * width)  # [vectors, _WIDEST / 4, 16]
        self.scores = code.stack(Floats, GROUP * width)  # yet to be multiplied by `scales`
        self.odds = code.stack(Ints, GROUP // 4 * width)  # bytes, where a bundle's likeliest key has 254
        self.sums = code.stack(Floats, _WIDEST * width)
        self.scales, self.tops, self.references, self.masses, self.gains = (
            code.stack(Floats, width) for _ in range(5)
        )

    def start(self, at: Value, heads: Heads) -> None:
        code = self.code
        scales, _ = heads.quantise(self.queries + at * (_WIDEST // 4), 128)
        self.scales[at] = scales * (code.value(math.log2(math.e)) / self.size.to(F32).math("sqrt"))
        self.references[at], self.masses[at] = zeros(code) + _MASKED, zeros(code)
        for column in code.range(0, self.size):
            self.sums[column * self.width + at] = zeros(code)

    def score(self, bundle: _Bundle, keys: Value, used: Value) -> None:
        code, quads = self.code, bundle.depth // 4
        tops = [Variable(zeros(code) + _MASKED) for _ in self.vectors]
        for top in code.range(0, used, self.height):
            self._prefetch(bundle.values + top * LANES)
            tile = self._product(
                [self.queries + at * (_WIDEST // 4) for at in self.vectors],
                bundle.keys + (top // LANES * quads * LANES + top % LANES),
                LANES,
                quads,
                [dot_start(bundle.key_offsets + top + row) for row in range(self.height)],
            )
            for row, products in enumerate(tile):
                for at, product, best in zip(self.vectors, products, tops, strict=True):
                    score = product * bundle.key_scales[top + row]
                    self.scores[(top + row) * self.width + at] = score
                    best.value = best.value.at_least(score)
        for at, best in zip(self.vectors, tops, strict=True):
            self.tops[at] = best.value
        for place in code.range(keys * self.width, GROUP * self.width, LANES):
            self.scores[place] = zeros(code) - math.inf

    def soften(self, used: Value) -> None:
        code = self.code
        ones = code.constants(I8, [1] * 4 * LANES)
        for at in code.range(0, self.width, LANES):
            top, scale = self.tops.vector(at), self.scales.vector(at)
            peak = top * scale
            # However large the peak, rounding must not lift a power above the top.
            shift = peak.math("fabs").math("fma", -(2.0**-22), code.value(_TOP_POWER) - peak)
            mass = Variable(self._start_for_odds(code.value(-128 * GROUP)))
            for key in code.range(0, used, 4):
                scores = [self.scores.vector((key + i) * self.width + at) for i in range(4)]
                odds = _pack_quad([_odds(score.math("fma", scale, shift)) for score in scores]) ^ 0x4B000000
                self.odds[(at * GROUP + key * LANES) // 4] = odds
                mass.value = dot(mass.value, odds.bits_as(I8, 4 * LANES), ones)
            with code.when(largest(peak - self.references.vector(at)) > _HEADROOM):
                self._raise_references(at, peak)
            gain = self.gains[at] = exp2(peak - self.references.vector(at))
            self.masses[at] = mass.value.to(F32).math("fma", gain, self.masses.vector(at))

    def weigh(self, bundle: _Bundle, used: Value) -> None:
        for top in self.code.range(0, self.size, self.height):
            self._prefetch(bundle.value_offsets + 2 * self.size + top * LANES)  # the next bundle's keys
            tile = self._product(
                [self.odds + at * (GROUP // 4) for at in self.vectors],
                bundle.values + (top // _SLAB * _SLAB * (GROUP // 4) + top % _SLAB),
                _SLAB,
                (used + 3) // 4,
                [self._start_for_odds(bundle.value_offsets[top + row]) for row in range(self.height)],
            )
            gains = [self.gains.vector(at) for at in self.vectors]
            for row, products in enumerate(tile):
                scale = bundle.value_scales[top + row]
                for at, product, gain in zip(self.vectors, products, gains, strict=True):
                    sums = self.sums + (top + row) * self.width + at
                    sums[0] = (product * scale).math("fma", gain, sums.vector())

    def finish(self, at: Value, heads: Heads) -> None:
        share = self.code.value(1.0) / self.masses.vector(at)
        for column in self.code.range(0, self.size):
            heads[column] = self.sums.vector(column * self.width + at) * share

    def _prefetch(self, words: Ints) -> None:
        """As much as a tile reads."""
        for line in range(self.height):
            (words + line * LANES).prefetch()

    def _raise_references(self, at: Value, peak: Value) -> None:
        before = self.references.vector(at)
        self.references[at] = before.at_least(peak)
        decay = exp2(before - before.at_least(peak))
        self.masses[at] = self.masses.vector(at) * decay
        for place in self.code.range(at, self.size * self.width, self.width):
            self.sums[place] = self.sums.vector(place) * decay

    def _start_for_odds(self, offset: Value) -> Value:
        """Odds have no offset, unlike weights. Arm's `dot` takes one out all the same, so it is put back."""
        takes_it_out = self.code.target.dot in ("sdot", "portable")
        return (-offset).to(I32).splat() if takes_it_out else zeros(self.code).bits_as(I32)

    def _product(
        self, unsigned: list[Ints], signed: Ints, step: int, quads: Operand, starts: list[Value]
    ) -> list[list[Value]]:
        """[rows, vectors] of floats. `signed` has a word for each row, and then a `step` to the next."""
        tile = [[Variable(start) for _ in unsigned] for start in starts]

        def add(quad: Value | int) -> None:
            vectors = [(each + quad * LANES).cast(Bytes).vector(0, 4 * LANES) for each in unsigned]
            for row, row_sums in enumerate(tile):
                inputs = broadcast_quad((signed + quad * step + row).cast(Bytes))
                for vector, sums in zip(vectors, row_sums, strict=True):
                    sums.value = dot(sums.value, vector, inputs)

        unrolled = GROUP // 4 if self.code.target.dot == "vnni" else 0
        for known in range(unrolled):
            add(known)
        for quad in self.code.range(unrolled, quads):
            add(quad)
        return [[sums.value.to(F32) for sums in row_sums] for row_sums in tile]
