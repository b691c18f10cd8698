"""The product of int8 activations and one block of 4- to 7-bit weights (see `narrow_formats`)."""

from collections.abc import Sequence
from functools import partial

from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.language import F32, LANES, Bytes, Code, Floats, Ints, Value
from intarsia_runtime.kernels.level_products import Levels, add_level_products, unpack_levels
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, LevelSums, widen_pairs


def add_narrow_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats, bits: int
) -> None:
    levels = Levels(block, groups, bits, GROUP, _steps, partial(_NarrowDot, bits))
    add_level_products(inputs, rows, count, levels, sums)


def _steps(group: Bytes, index: Value, column: Value) -> list[Value]:
    return [group.vector(column).to(F32)]


class _NarrowDot(LevelSums):
    def __init__(self, bits: int, record: Bytes, factors: Sequence[Value]) -> None:
        super().__init__(record.code)
        self._bits, self._record, self._steps = bits, record, factors[0]
        self.span = GROUP >> bits - 4 if self.in_pairs else GROUP  # 16 pairs of at most 15 * 128, or fewer

    def end_span(self, start: int) -> None:
        self.keep(widen_pairs(self.take()) if self.in_pairs else self.take())

    def result(self) -> Value:
        offset = ((self._record + GROUP).cast(Ints) + 1).vector(lanes=1).lane(0)  # -128 times the inputs' sum
        return (self.total + (offset.splat() >> 8 - self._bits)).to(F32) * self._steps


def unpack_group(group: Bytes, levels: Bytes, steps: Floats, bits: int) -> None:
    """A byte for each level, in the order of int8 weights."""
    for at in GROUP_VECTORS:
        steps[at] = group.vector(at)
    for column in group.code.range(0, GROUP, LANES):
        for depth in range(0, GROUP, 4):
            levels[column * 4 + depth * GROUP] = unpack_levels(group + GROUP, column, depth, bits)
