"""Vector routines that several kernels use."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES, SHORT_INPUTS, SIGNS
from intarsia_runtime.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    LANES,
    Bytes,
    Code,
    Floats,
    Ints,
    Operand,
    Shorts,
    Value,
    Variable,
)

GROUP_VECTORS = range(0, GROUP, LANES)

# Adding this to a small float leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
_ROUNDER_BITS = 0x4B400000

# 2**x on [-0.5, 0.5], highest power first, with relative errors under 4e-6 and 2e-3.
_EXP2_TERMS = (0.00958285, 0.05590643, 0.24024099, 0.69312419, 1.0)
_ROUGH_EXP2_TERMS = (0.23986403, 0.70294179, 1.0)

_MADD_INTRINSICS = {
    256: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    512: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def zeros(code: Code) -> Value:
    return code.constants(F32, [0.0] * LANES)


def prefetch_column(start: Floats, rows: Operand, stride: Value) -> None:
    """One group of each row, a pattern that the hardware does not foresee."""
    for row in start.code.range(0, rows):
        for at in GROUP_VECTORS:
            (start + row * stride + at).prefetch()


def side_by_side(function: Callable[[Value], Value], vectors: Sequence[Value]) -> list[Value]:
    """`function` of each. Where registers allow, each step is taken for all, so that fewer steps wait."""
    if vectors[0].code.target.register_bits < 512:
        return [function(vector) for vector in vectors]
    results = function(_joined(vectors))
    return [results.pick(range(at, at + LANES)) for at in range(0, results.lanes, LANES)]


def _joined(vectors: Sequence[Value]) -> Value:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [low.pick(range(2 * low.lanes), high) for low, high in pairs]
    return vectors[0]


def _fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(vector.pick(range(half)), vector.pick(range(half, 2 * half)))
    return vector.lane(0)


def total(vector: Value) -> Value:
    return _fold(vector, Value.__add__)


def largest(vector: Value) -> Value:
    return _fold(vector, Value.at_least)


def nearest(vector: Value, factor: Operand) -> Value:
    """The product, which must be small, rounded to 32-bit integers."""
    return vector.math("fma", factor, _ROUNDER).bits_as(I32) - _ROUNDER_BITS


def rounded(value: Value) -> Value:
    """The nearest whole number to a small float."""
    return value + _ROUNDER - _ROUNDER


def exp2(x: Value, rough: bool = False) -> Value:
    """2**x for x up to 127; exactly 1 at 0, and exactly 0 from -127 down."""
    x = x.at_least(-127.0)
    shifted = x + (_ROUNDER + 127)
    fraction = x - (shifted - (_ROUNDER + 127))
    terms = _ROUGH_EXP2_TERMS if rough else _EXP2_TERMS
    series = x.code.value(terms[0])
    for term in terms[1:]:
        series = fraction.math("fma", series, term)
    return series * (shifted.bits_as(I32, x.lanes) << 23).bits_as(F32, x.lanes)


def _damped(x: Value, power: Value, rough: bool = False) -> Value:
    return x / (exp2(power.at_most(126.0), rough) + 1.0)


def silu(x: Value) -> Value:
    return _damped(x, x * -math.log2(math.e))


def quick_gelu(x: Value) -> Value:
    return _damped(x, x * (-1.702 * math.log2(math.e)), rough=True)


def gelu_tanh(x: Value) -> Value:
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return _damped(x, x * (x * x).math("fma", slope * 0.044715, slope), rough=True)


def mix(vectors: Sequence[Value]) -> list[Value]:
    """One group times `formats.MIXER`, as a fast Walsh-Hadamard transform."""
    code = vectors[0].code

    def within(vector: Value) -> Value:
        lanes = range(vector.lanes)
        for bit in (1, 2, 4, 8):
            signs = code.constants(F32, [-1.0 if lane & bit else 1.0 for lane in lanes])
            vector = vector.math("fma", signs, vector.pick([lane ^ bit for lane in lanes]))
        return vector

    scrambles = [code.constants(F32, SIGNS[at : at + LANES]) for at in GROUP_VECTORS]
    mixed = side_by_side(within, [x * signs for x, signs in zip(vectors, scrambles, strict=True)])
    for bit in (1, 2):
        mixed = [mixed[i ^ bit] - mixed[i] if i & bit else mixed[i] + mixed[i ^ bit] for i in range(4)]
    return mixed


def reach(inputs: Value, partners: Value) -> Value:
    """The magnitude that must fit in 127 levels. `partners` are the inputs' neighbours in `dot`.

    Without VNNI, x86 adds each two products in 16 bits, which cannot saturate if the inputs' sum fits too.
    """
    magnitude = inputs.math("fabs")
    if inputs.code.target.dot != "madd":
        return magnitude
    return magnitude.at_least((inputs + partners).math("fabs"))


def _reaches(mixed: Sequence[Value]) -> Value:
    partners = [lane ^ 1 for lane in range(LANES)]
    return reduce(Value.at_least, [reach(vector, vector.pick(partners)) for vector in mixed])


def _sums_of_halves(vector: Value) -> Value:
    """Four lanes: twice the sum of the first two of each four, and then twice that of the last two."""
    while vector.lanes > 4:
        vector = vector.pick(range(vector.lanes // 2)) + vector.pick(range(vector.lanes // 2, vector.lanes))
    return vector + vector.pick([1, 0, 3, 2])


def _short_reaches(mixed: Sequence[Value]) -> Value:
    lengths = _sums_of_halves(reduce(Value.__add__, [vector * vector for vector in mixed])).math("sqrt")
    return _reaches(mixed).at_least((lengths * (127 / SHORT_INPUTS)).pick([0, 1, 2, 3] * (LANES // 4)))


def _store_levels(mixed: Sequence[Value], factor: Value, record: Bytes, is_short: bool = False) -> None:
    levels = [nearest(vector, factor) for vector in mixed]
    for start, vector in zip(GROUP_VECTORS, levels, strict=True):
        record[start] = vector
    sums = reduce(Value.__add__, levels)
    if is_short:
        (record + GROUP).cast(Shorts)[2] = (_sums_of_halves(sums) * -128).pick([0, 2])
    else:
        (record + GROUP).cast(Ints)[1] = total(sums) * -128


def quantise(vectors: Sequence[Value], record: Bytes) -> None:
    """Write one group of activations as a record (see `formats`)."""
    quantise_mixed(mix(vectors), record)


def quantise_mixed(mixed: Sequence[Value], record: Bytes) -> None:
    peak = largest(_reaches(mixed)).at_least(1e-30)
    _store_levels(mixed, record.code.value(127.0) / peak, record)
    (record + GROUP).cast(Floats)[0] = peak * (1 / 127)


def quantise_each(
    count: Value,
    group: Callable[[Value], Sequence[Value]],
    record: Callable[[Value], Bytes],
    is_short: bool = False,
) -> None:
    """`quantise(group(i), record(i))` up to `count`, in short loops whose turns the processor can overlap."""
    code = count.code
    mixed, reaches = code.stack(Floats, LANES * GROUP), code.stack(Floats, LANES * LANES)
    factors, scales = code.stack(Floats, LANES), code.stack(Floats, LANES)
    for first in code.range(0, count, LANES):
        size = (count - first).at_most(LANES)
        for index in code.range(0, size):
            (record(first + index) + 2 * RECORD_BYTES).prefetch()
            vectors = mix(group(first + index))
            for at, vector in zip(GROUP_VECTORS, vectors, strict=True):
                mixed[index * GROUP + at] = vector
            reaches[index * LANES] = (_short_reaches if is_short else _reaches)(vectors)
        for index in code.range(size, LANES):
            reaches[index * LANES] = zeros(code) + 1.0
        peaks = _largest_of_each([reaches.vector(index * LANES) for index in range(LANES)]).at_least(1e-30)
        factors[0], scales[0] = code.value(127.0) / peaks, peaks * (1 / 127)
        for index in code.range(0, size):
            out = record(first + index)
            _store_levels(
                [mixed.vector(index * GROUP + at) for at in GROUP_VECTORS], factors[index], out, is_short
            )
            (out + GROUP).cast(Floats)[0] = scales[index]


def _largest_of_each(vectors: Sequence[Value]) -> Value:
    """Lane i is `largest(vectors[i])`."""
    while (half := len(vectors) // 2) > 0:
        lows = [lane - half + LANES if lane & half else lane for lane in range(LANES)]
        highs = [lane + half for lane in lows]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [one.pick(lows, other).at_least(one.pick(highs, other)) for one, other in pairs]
    return vectors[0]


def dot_start(offset: Ints) -> Value:
    """What `dot` must start from, given -128 times the inputs' sum: x86 leaves the weights' offset in."""
    if offset.code.target.dot in ("vnni", "madd"):
        return offset.vector(lanes=1).lane(0).splat()
    return offset.code.constants(I32, [0] * LANES)


def dot(sums: Value, weights: Value, inputs: Value) -> Value:
    """Add to each 32-bit lane of `sums` the products of its four weights and its four inputs."""
    code = sums.code
    if code.target.dot == "vnni":
        name = f"llvm.x86.avx512.vpdpbusd.{code.target.register_bits}"
        return _by_register(lambda *parts: code.call(name, parts[0].raw.type, *parts), inputs, sums, weights)
    if code.target.dot == "madd":
        return sums + widen_pairs(byte_pairs(weights, inputs))
    return _by_register(_signed_dot, inputs, sums, weights ^ -128)


class LevelSums:
    """Like `dot` over one group, for levels of fewer than 8 bits, a *span* of inputs at a time.

    Without VNNI, x86 keeps a span's sums `in_pairs` of 16 bits, which saves one of its three instructions.
    """

    def __init__(self, code: Code) -> None:
        self.in_pairs = code.target.dot == "madd"
        self._zeros = zeros(code).bits_as(*((I16, 2 * LANES) if self.in_pairs else (I32, LANES)))
        self._sums = Variable(self._zeros)
        self.total = zeros(code).bits_as(I32)

    def add(self, levels: Value, inputs: Value) -> None:
        sums = self._sums.value
        if self.in_pairs:
            self._sums.value = pinned(sums + byte_pairs(levels, inputs))
        elif sums.code.target.dot == "vnni":
            self._sums.value = dot(sums, levels, inputs)
        else:
            self._sums.value = _by_register(_signed_dot, inputs, sums, levels)

    def take(self) -> Value:
        """The span's sums. The next starts from zero."""
        sums, self._sums.value = self._sums.value, self._zeros
        return sums

    def keep(self, sums: Value) -> None:
        self.total = pinned(self.total + sums)


def pinned(vector: Value) -> Value:
    """Computed here and not later. With few registers, LLVM would regroup unrolled sums and spill them."""
    if not vector.code.target.is_cramped:
        return vector
    return _by_register(lambda part, _: part.pinned(), vector, vector)


def scale_pairs(pairs: Value, factors: Value) -> Value:
    """On x86: each 32-bit lane is the sum of its two `pairs` times its two `factors`."""
    code, bits = pairs.code, pairs.code.target.register_bits
    name, kind = _MADD_INTRINSICS[bits][1], code.constants(I32, [0] * (bits // 32)).raw.type
    return _by_register(lambda x, y, _: code.call(name, kind, x, y), pairs, pairs, factors)


def dot_pairs(sums: Value, shorts: Value, factors: Value) -> Value:
    """Add to each 32-bit lane of `sums` the products of its two `shorts` and its two `factors`."""
    if sums.code.target.dot in ("vnni", "madd"):
        return sums + _pair_products(1, I32, shorts, factors)
    for lanes in (range(first, 2 * LANES, 2) for first in (0, 1)):
        sums += shorts.pick(lanes).to(I32) * factors.pick(lanes).to(I32)
    return sums


def _by_register(operation: Callable[..., Value], repeated: Value, *vectors: Value) -> Value:
    """`operation(*vectors, repeated)`, one register at a time. `repeated` is the same in each register."""
    count = 32 * LANES // repeated.code.target.register_bits

    def register(vector: Value, index: int) -> Value:
        return vector.pick(range(index * vector.lanes // count, (index + 1) * vector.lanes // count))

    return _joined(
        [
            operation(*(register(vector, index) for vector in vectors), register(repeated, 0))
            for index in range(count)
        ]
    )


def _pair_products(step: int, element: Any, vector: Value, repeated: Value) -> Value:
    """On x86: multiply, and add each two neighbours into an `element` of twice the width."""
    code, bits = vector.code, vector.code.target.register_bits
    kind = code.constants(element, [0] * (bits // element.width)).raw.type
    return _by_register(
        lambda *parts: code.call(_MADD_INTRINSICS[bits][step], kind, *parts), repeated, vector
    )


def byte_pairs(weights: Value, inputs: Value) -> Value:
    return _pair_products(0, I16, weights, inputs)


def widen_pairs(pairs: Value) -> Value:
    return _pair_products(1, I32, pairs, pairs.code.constants(I16, [1] * pairs.lanes))


def _signed_dot(sums: Value, weights: Value, inputs: Value) -> Value:
    if sums.code.target.dot == "sdot":
        return sums.code.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.raw.type, sums, weights, inputs)
    products = weights.to(I16) * inputs.to(I16)
    pairs = products.pick(range(0, products.lanes, 2)) + products.pick(range(1, products.lanes, 2))
    return sums + pairs.pick(range(0, pairs.lanes, 2)).to(I32) + pairs.pick(range(1, pairs.lanes, 2)).to(I32)


def broadcast_quad(inputs: Bytes) -> Value:
    """Four int8 inputs, repeated for every lane of `dot`."""
    return inputs.cast(Ints).vector(lanes=1).pick([0] * LANES).bits_as(I8, 4 * LANES)
