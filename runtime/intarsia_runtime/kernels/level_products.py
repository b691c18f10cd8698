"""The loops of a product with one block of 4- to 7-bit levels, whatever is stored beside them.

A few rows unpack the levels in registers. More rows share one unpacked copy. Every way gives a group
the same integer sum, so a row's result does not depend on how many others there are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import I8, LANES, Bytes, Floats, Ints, Value, Variable
from intarsia_runtime.kernels.narrow_formats import RUN, unpack_quad
from intarsia_runtime.kernels.prefetching import prefetch_ahead
from intarsia_runtime.kernels.vectors import broadcast_quad

_FEW_ROWS = 2
_MOST_FACTORS = 4

# Given a range of a group's inputs: for each quad in it, its first input and a vector for each 16 outputs.
Quads = Callable[[int, int], Iterator[tuple[Value | int, Sequence[Value]]]]


class GroupDot(Protocol):
    """One record times 16 outputs of one group. `end_span` follows each `span` inputs."""

    span: int

    def add(self, levels: Value, inputs: Value) -> None: ...

    def end_span(self, start: int) -> None: ...

    def result(self) -> Value:
        """Floats, which lack only the record's scale."""


@dataclass(frozen=True)
class Levels:
    """A block's groups. Each has a header, and then levels that lie as in `narrow_formats`."""

    start: Bytes
    groups: Value
    bits: int
    header_bytes: int
    # Given a group, its index and a column of 16 outputs: the vectors that `dot` needs of the header.
    factors: Callable[[Bytes, Value, Value], Sequence[Value]]
    dot: Callable[[Bytes, Sequence[Value]], GroupDot]  # given a record and the factors

    @property
    def group_bytes(self) -> int:
        return self.bits * GROUP * GROUP // 8 + self.header_bytes


def add_level_products(inputs: Bytes, rows: Value, count: Value, levels: Levels, sums: Floats) -> None:
    def each_group() -> Iterator[tuple[Bytes, Bytes, Value]]:
        for index in code.range(0, levels.groups):
            yield inputs + index * rows * RECORD_BYTES, levels.start + index * levels.group_bytes, index

    code = inputs.code
    if code.target.is_cramped:
        for height in code.specialise(count.at_most(code.target.tile_rows), code.target.tile_rows):
            for records, group, index in each_group():
                _multiply_packed(records, height, levels, group, index, sums, count)
        return
    for height in code.specialise(count, _FEW_ROWS):
        for records, group, index in each_group():
            _multiply_packed(records, height, levels, group, index, sums)
    with code.when(count > _FEW_ROWS):
        for records, group, index in each_group():
            _multiply_unpacked(records, count, levels, group, index, sums)


def _multiply_packed(
    records: Bytes,
    height: int,
    levels: Levels,
    group: Bytes,
    index: Value,
    sums: Floats,
    count: Value | None = None,
) -> None:
    """Given a `count` of rows, a full tile leaves what it unpacks for those that follow it."""
    code, share = group.code, levels.group_bytes * LANES // GROUP
    has_followers = count is not None and height == code.target.tile_rows
    unpacked = code.stack(Bytes, GROUP * LANES)
    for column in code.range(0, GROUP, LANES):
        prefetch_ahead(group + column // LANES * share, share)

        def quads(start: int, stop: int, column: Value = column) -> Iterator[tuple[int, list[Value]]]:
            for depth in range(start, stop, 4):
                vector = unpack_levels(group + levels.header_bytes, column, depth, levels.bits)
                if has_followers:
                    unpacked[depth * LANES] = vector
                yield depth, [vector]

        def left_quads(start: int, stop: int) -> Iterator[tuple[int, list[Value]]]:
            for depth in range(start, stop, 4):
                yield depth, [unpacked.vector(depth * LANES, 4 * LANES)]

        factors = [levels.factors(group, index, column)]
        _multiply_tile(records, height, quads, levels, factors, sums + column)
        if count is not None and has_followers:
            for row in code.range(height, count, height):
                for tile_rows in code.specialise((count - row).at_most(height), height):
                    place = sums + row * GROUP + column
                    _multiply_tile(
                        records + row * RECORD_BYTES, tile_rows, left_quads, levels, factors, place
                    )


def _multiply_unpacked(
    records: Bytes, count: Value, levels: Levels, group: Bytes, index: Value, sums: Floats
) -> None:
    code = group.code
    height, columns = code.target.tile_rows, range(0, code.target.tile_vectors * LANES, LANES)
    unpacked, stored = code.stack(Bytes, GROUP * GROUP), code.stack(Floats, _MOST_FACTORS * GROUP)
    for column in code.range(0, GROUP, LANES):
        factors = levels.factors(group, index, column)
        for slot, factor in enumerate(factors):
            stored[slot * GROUP + column] = factor.bits_as(Floats.element)
        for depth in range(0, GROUP, 4):
            vector = unpack_levels(group + levels.header_bytes, column, depth, levels.bits)
            unpacked[column * 4 + depth * GROUP] = vector
    # Every turn of the tiles' loops prefetches an equal share, so that reading overlaps the arithmetic.
    turn_inputs = min(16 // len(columns), GROUP >> levels.bits - 4)
    turns = (count + height - 1) // height * (GROUP // columns.stop * GROUP // turn_inputs)
    stride, read = (turns + levels.group_bytes - 1) // turns, Variable(code.value(0))

    def quads(start: int, stop: int) -> Iterator[tuple[Value, list[Value]]]:
        for turn in code.range(start, stop, turn_inputs):
            prefetch_ahead(group + read.value)
            read.value += stride
            for depth in (turn + at for at in range(0, turn_inputs, 4)):
                yield depth, [unpacked.vector(depth * GROUP + (left + at) * 4, 4 * LANES) for at in columns]

    def factors_of(column: Value) -> list[Value]:
        return [
            stored.vector(slot * GROUP + column).bits_as(factor.element, factor.lanes)
            for slot, factor in enumerate(factors)
        ]

    for row in code.range(0, count, height):
        for tile_rows in code.specialise((count - row).at_most(height), height):
            for left in code.range(0, GROUP, columns.stop):
                own, place = [factors_of(left + at) for at in columns], sums + row * GROUP + left
                _multiply_tile(records + row * RECORD_BYTES, tile_rows, quads, levels, own, place)


def unpack_levels(levels: Bytes, column: Value, depth: int, bits: int) -> Value:
    run = levels.cast(Ints) + (column * (GROUP // RUN) + depth // RUN * LANES) * bits
    return unpack_quad(lambda index: run.vector(index * LANES), depth % RUN // 4, bits).bits_as(I8, 4 * LANES)


def _multiply_tile(
    records: Bytes,
    height: int,
    quads: Quads,
    levels: Levels,
    factors: Sequence[Sequence[Value]],
    sums: Floats,
) -> None:
    rows = [records + row * RECORD_BYTES for row in range(height)]
    tile = [[levels.dot(record, own) for own in factors] for record in rows]
    for start in range(0, GROUP, tile[0][0].span):
        for depth, vectors in quads(start, start + tile[0][0].span):
            for record, dots in zip(rows, tile, strict=True):
                quad = broadcast_quad(record + depth)
                for vector, dot in zip(vectors, dots, strict=True):
                    dot.add(vector, quad)
        for dot in (dot for dots in tile for dot in dots):
            dot.end_span(start)
    for row, (record, dots) in enumerate(zip(rows, tile, strict=True)):
        scale = (record + GROUP).cast(Floats)[0]
        for index, dot in enumerate(dots):
            place = sums + (row * GROUP + index * LANES)
            place[0] = dot.result().math("fma", scale, place.vector())
