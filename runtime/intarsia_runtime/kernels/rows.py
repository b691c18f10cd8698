"""Kernels that work on one row of floats at a time. Rows are padded with zeros to `width`."""

from collections.abc import Callable
from functools import reduce

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import (
    F32,
    LANES,
    Bytes,
    Code,
    Float,
    Floats,
    Halves,
    Int,
    Ints,
    Value,
    Variable,
)
from intarsia_runtime.kernels.library import Kernel
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, quantise, quantise_each, total, zeros


def inverse_rms(code: Code, row: Floats, width: Value, size: Value, eps: Value) -> Value:
    squares = Variable(zeros(code))
    for start in code.range(0, width, LANES):
        squares.value = row.vector(start).math("fma", row.vector(start), squares.value)
    return code.value(1.0) / (total(squares.value) / size.to(F32) + eps).math("sqrt")


def rms_norm(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    picks: Ints,
    width: Int,
    size: Int,
    weight: Floats,
    eps: Float,
    out: Bytes,
    rows: Int,
) -> None:
    """Normalise rows into records. `picks`, if given, has the source row of each."""
    for index in code.range(first, last):
        row = source + _picked(picks, index) * width
        scale = inverse_rms(code, row, width, size, eps)
        for start in code.range(0, width, GROUP):
            values = [row.vector(start + at) * scale * weight.vector(start + at) for at in GROUP_VECTORS]
            quantise(values, out + (start // GROUP * rows + index) * RECORD_BYTES)


def _layer_norm(is_short: bool) -> Kernel:
    def layer_norm(
        code: Code,
        first: Value,
        last: Value,
        part: Value,
        *,
        source: Floats,
        picks: Ints,
        width: Int,
        size: Int,
        affine: Floats,
        eps: Float,
        out: Bytes,
        rows: Int,
    ) -> None:
        """Like `rms_norm`. `affine` has weights and then biases; without it, rows are only quantised."""
        for index in code.range(first, last):
            row = source + _picked(picks, index) * width

            def record(group: Value, index: Value = index) -> Bytes:
                return out + (group * rows + index) * RECORD_BYTES

            def plain(group: Value, row: Floats = row) -> list[Value]:
                return _group(row, group, width)

            with code.when(affine.address().equals(0)):
                quantise_each(width // GROUP, plain, record, is_short)
            with code.when(affine.is_given()):
                quantise_each(width // GROUP, _normalised(row, width, size, affine, eps), record, is_short)

    layer_norm.__name__ += "_short" * is_short
    return layer_norm


layer_norm, layer_norm_short = _layer_norm(False), _layer_norm(True)


def layer_norm_in_place(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    width: Int,
    size: Int,
    affine: Floats,
    eps: Float,
) -> None:
    for index in code.range(first, last):
        row = source + index * width
        normalised = _normalised(row, width, size, affine, eps)
        for group in code.range(0, width // GROUP):
            for at, value in zip(GROUP_VECTORS, normalised(group), strict=True):
                row[group * GROUP + at] = value


def _group(row: Floats, group: Value, width: Value) -> list[Value]:
    """The same group of the next row is prefetched."""
    for at in GROUP_VECTORS:
        (row + (width + group * GROUP) + at).prefetch()
    return [row.vector(group * GROUP + at) for at in GROUP_VECTORS]


def _normalised(
    row: Floats, width: Value, size: Value, affine: Floats, eps: Value
) -> Callable[[Value], list[Value]]:
    """Gives a group's values. The zeros that pad the row may lie anywhere in it."""
    code, count = row.code, size.to(F32)

    def row_total(term: Callable[[Value], Value]) -> Value:
        sums = [Variable(zeros(code)) for _ in GROUP_VECTORS]
        for start in code.range(0, width, GROUP):
            for at, running in zip(GROUP_VECTORS, sums, strict=True):
                running.value += term(row.vector(start + at))
        return total(reduce(Value.__add__, [running.value for running in sums]))

    mean = row_total(lambda vector: vector) / count
    squares = row_total(lambda vector: (vector - mean) * (vector - mean))
    variance = (squares - (width - size).to(F32) * mean * mean).at_least(0.0) / count
    scale = code.value(1.0) / (variance + eps).math("sqrt")

    def values(group: Value) -> list[Value]:
        weights = affine + group * GROUP
        return [
            ((x - mean) * scale).math("fma", weights.vector(at), weights.vector(width + at))
            for at, x in zip(GROUP_VECTORS, _group(row, group, width), strict=True)
        ]

    return values


def _picked(picks: Ints, index: Value) -> Value:
    picked = Variable(index)
    with index.code.when(picks.is_given()):
        picked.value = picks[index]
    return picked.value


def add_rows(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    out: Floats,
    picks: Ints,
    width: Int,
) -> None:
    """`out[picks] += source`."""
    for index in code.range(first, last):
        row = out + picks[index] * width
        for start in code.range(0, width, LANES):
            row[start] = row.vector(start) + source.vector(index * width + start)


def blend_rows(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    table: Floats,
    picks: Ints,
    shares: Floats,
    width: Int,
    out: Floats,
) -> None:
    """Each row of `out` becomes a weighted sum of four rows of `table`, as in a bilinear look-up."""
    for index in code.range(first, last):
        taps = [(table + picks[4 * index + tap] * width, shares[4 * index + tap]) for tap in range(4)]
        for start in code.range(0, width, LANES):
            out[index * width + start] = reduce(Value.__add__, [row.vector(start) * by for row, by in taps])


def sum_table_rows(
    code: Code, first: Value, last: Value, part: Value, *, table: Bytes, picks: Ints, width: Int, out: Floats
) -> None:
    """Each row of `out` becomes the sum of three rows of `table`, which is in fp16."""
    for index in code.range(first, last):
        rows = [table.cast(Halves) + picks[3 * index + tap] * width for tap in range(3)]
        for start in code.range(0, width, LANES):
            out[index * width + start] = reduce(Value.__add__, [row.vector(start).to(F32) for row in rows])
