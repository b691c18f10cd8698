"""The product of plain records and one block of weights that keep a checkpoint's levels (see `kept_formats`).

It is arranged like `narrow_products`. A group's sum is an exact integer, the same on every target.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.kept_formats import (
    HEADER_BYTES,
    RUNS,
    SHIFT_UNIT,
    SPAN_GROUPS,
    kept_group_bytes,
    scale_bytes,
)
from intarsia_runtime.kernels.language import F32, I16, LANES, Bytes, Code, Floats, Shorts, Value, Variable
from intarsia_runtime.kernels.narrow_formats import RUN
from intarsia_runtime.kernels.narrow_products import (
    FEW_ROWS,
    PREFETCH_BYTES,
    Quads,
    prefetch_ahead,
    unpack_levels,
)
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, SteppedDot, broadcast_quad


class _Factors(NamedTuple):
    """For 16 outputs: the runs' steps as `SteppedDot` takes them, the factors of their sums, and scales."""

    steps: Sequence[Value]
    offsets: Value
    scales: Value


def add_kept_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats, bits: int
) -> None:
    def each_group() -> Iterator[tuple[Bytes, Bytes, Floats]]:
        for group in code.range(0, groups):
            stored = block + scale_bytes(groups) + group * kept_group_bytes(bits)
            yield (
                inputs + group * rows * RECORD_BYTES,
                stored,
                block.cast(Floats) + group // SPAN_GROUPS * GROUP,
            )

    for height in code.specialise(count, FEW_ROWS):
        for records, group, scales in each_group():
            _multiply_packed(records, height, group, scales, sums, bits)
    with code.when(count > FEW_ROWS):
        for records, group, scales in each_group():
            _multiply_unpacked(records, count, group, scales, sums, bits)


def _multiply_packed(
    records: Bytes, height: int, group: Bytes, scales: Floats, sums: Floats, bits: int
) -> None:
    share = (bits * GROUP * GROUP // 8 + HEADER_BYTES) * LANES // GROUP
    for column in group.code.range(0, GROUP, LANES):
        for at in range(0, share, PREFETCH_BYTES):
            prefetch_ahead(group + column // LANES * share + at)

        def quads(start: int, stop: int, column: Value = column) -> Iterator[tuple[int, list[Value]]]:
            for depth in range(start, stop, 4):
                yield depth, [unpack_levels(group + HEADER_BYTES, column, depth, bits)]

        _multiply_tile(records, height, quads, [_factors(group, scales, column, bits)], sums + column, bits)


def _multiply_unpacked(
    records: Bytes, count: Value, group: Bytes, scales: Floats, sums: Floats, bits: int
) -> None:
    code = group.code
    height, columns = code.target.tile_rows, range(0, code.target.tile_vectors * LANES, LANES)
    levels, shorts = code.stack(Bytes, GROUP * GROUP), code.stack(Shorts, 2 * (RUNS + 1) * GROUP)
    for column in code.range(0, GROUP, LANES):
        steps, offsets, _ = _factors(group, scales, column, bits)
        for index, vector in enumerate((*steps, offsets)):
            shorts[(column + index * GROUP) * 2] = vector
        for depth in range(0, GROUP, 4):
            levels[column * 4 + depth * GROUP] = unpack_levels(group + HEADER_BYTES, column, depth, bits)
    turn_inputs = len(GROUP_VECTORS) * 4 // len(columns)
    turns = (count + height - 1) // height * (GROUP // columns.stop * GROUP // turn_inputs)
    stride, read = (turns + kept_group_bytes(bits) - 1) // turns, Variable(code.value(0))

    def quads(start: int, stop: int) -> Iterator[tuple[Value, list[Value]]]:
        for turn in code.range(start, stop, turn_inputs):
            prefetch_ahead(group + read.value)
            read.value += stride
            for depth in (turn + at for at in range(0, turn_inputs, 4)):
                yield depth, [levels.vector(depth * GROUP + (left + at) * 4, 4 * LANES) for at in columns]

    def factors(column: Value) -> _Factors:
        *steps, offsets = (
            shorts.vector((column + index * GROUP) * 2, 2 * LANES) for index in range(RUNS + 1)
        )
        return _Factors(steps, offsets, scales.vector(column))

    for row in code.range(0, count, height):
        for tile_rows in code.specialise((count - row).at_most(height), height):
            for left in code.range(0, GROUP, columns.stop):
                own, place = [factors(left + at) for at in columns], sums + row * GROUP + left
                _multiply_tile(records + row * RECORD_BYTES, tile_rows, quads, own, place, bits)


def _factors(group: Bytes, scales: Floats, column: Value, bits: int) -> _Factors:
    steps, shifts = (group.vector(column * RUNS + at, RUNS * LANES).to(I16) for at in (0, RUNS * GROUP))
    steps &= 0xFF
    offsets = shifts * SHIFT_UNIT - (steps << bits - 1)
    return _Factors([SteppedDot.factor(steps, run) for run in range(RUNS)], offsets, scales.vector(column))


def _multiply_tile(
    records: Bytes, height: int, quads: Quads, factors: Sequence[_Factors], sums: Floats, bits: int
) -> None:
    rows = [records + row * RECORD_BYTES for row in range(height)]
    tile = [[SteppedDot(records.code, bits) for _ in factors] for _ in rows]
    for start in range(0, GROUP, tile[0][0].span):
        for depth, vectors in quads(start, start + tile[0][0].span):
            for record, dots in zip(rows, tile, strict=True):
                quad = broadcast_quad(record + depth)
                for vector, dot in zip(vectors, dots, strict=True):
                    dot.add(vector, quad)
        for dots in tile:
            for dot, own in zip(dots, factors, strict=True):
                dot.end_span(own.steps[start // RUN])
    for row, (record, dots) in enumerate(zip(rows, tile, strict=True)):
        scale, run_sums = (record + GROUP).cast(Floats)[0], broadcast_quad(record + GROUP + 4)
        for index, (dot, own) in enumerate(zip(dots, factors, strict=True)):
            place, exact = sums + (row * GROUP + index * LANES), dot.result(own.offsets, run_sums)
            place[0] = (exact.to(F32) * own.scales).math("fma", scale, place.vector())
