"""The product of plain records and one block of weights that keep a checkpoint's levels (see `kept_formats`).

A group's sum is an exact integer, the same on every target.
"""

from collections.abc import Sequence
from functools import partial

from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.kept_formats import HEADER_BYTES, RUNS, SHIFT_UNIT, SPAN_GROUPS, scale_bytes
from intarsia_runtime.kernels.language import F32, I16, I32, LANES, Bytes, Code, Floats, Value
from intarsia_runtime.kernels.level_products import Levels, add_level_products
from intarsia_runtime.kernels.narrow_formats import RUN
from intarsia_runtime.kernels.vectors import LevelSums, broadcast_quad, dot_pairs, scale_pairs


def add_kept_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats, bits: int
) -> None:
    def factors(group: Bytes, index: Value, column: Value) -> list[Value]:
        """For 16 outputs: each run's steps, the factors of the runs' sums, and scales."""
        steps, shifts = (group.vector(column * RUNS + at, RUNS * LANES).to(I16) for at in (0, RUNS * GROUP))
        steps &= 0xFF
        offsets = shifts * SHIFT_UNIT - (steps << bits - 1)
        scales = block.cast(Floats).vector(index // SPAN_GROUPS * GROUP + column)
        return [*(_steps_of(steps, run) for run in range(RUNS)), offsets, scales]

    levels = Levels(block + scale_bytes(groups), groups, bits, HEADER_BYTES, factors, partial(_KeptDot, bits))
    add_level_products(inputs, rows, count, levels, sums)


def _steps_of(steps: Value, run: int) -> Value:
    """What `end_span` multiplies by, from the steps of two runs in each lane's two 16-bit halves."""
    if steps.code.target.dot == "madd":
        return steps.pick([lane // 2 * 2 + run for lane in range(2 * LANES)])
    return steps.bits_as(I32) >> 16 * run & 0xFFFF


class _KeptDot(LevelSums):
    def __init__(self, bits: int, record: Bytes, factors: Sequence[Value]) -> None:
        super().__init__(record.code)
        self._record = record
        *self._steps, self._offsets, self._scales = factors
        self.span = RUN >> bits - 4 if self.in_pairs else RUN  # 16 products of at most 15 * 127, or fewer

    def end_span(self, start: int) -> None:
        sums, steps = self.take(), self._steps[start // RUN]
        self.keep(scale_pairs(sums, steps) if self.in_pairs else sums * steps)

    def result(self) -> Value:
        run_sums = broadcast_quad(self._record + GROUP + 4).bits_as(I16, 2 * LANES)
        return dot_pairs(self.total, self._offsets, run_sums).to(F32) * self._scales
