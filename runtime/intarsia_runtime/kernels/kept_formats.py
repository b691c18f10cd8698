"""Weights that keep the 4- or 5-bit levels of a quantised checkpoint, so that they are not rounded twice.

They are not mixed. A weight is `((level - 2**(bits - 1)) * step + 8 * shift) * scale`. Each run of 32 inputs
has a byte for its step and one for its shift, and each *span* of four groups has a float scale.
Levels lie as in `narrow_formats`.

They multiply *plain* records: 64 unmixed int8 values, a float scale, and each run's sum in 16 bits.
"""

from functools import reduce

import numpy as np

from intarsia_runtime.kernels.formats import (
    BLOCK_TRAILER_BYTES,
    GROUP,
    RECORD_BYTES,
    SIGNS,
    Matrix,
    groups_in,
)
from intarsia_runtime.kernels.language import (
    F32,
    LANES,
    Bytes,
    Code,
    Floats,
    Int,
    Ints,
    Shorts,
    Value,
    Variable,
)
from intarsia_runtime.kernels.narrow_formats import RUN, store_levels
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, largest, mix, nearest, rounded, total, zeros

KEPT_BITS = (4, 5)
SPAN_GROUPS = 4
SHIFT_UNIT = 8
RUNS = GROUP // RUN
HEADER_BYTES = 2 * RUNS * GROUP  # of a group: its steps, and then its shifts

_RUN_VECTORS = range(0, RUN, LANES)


def kept_type(inputs: int, bits: int) -> np.dtype[np.void]:
    """The type of a block of 64 outputs. Its `scales` are 1."""
    groups = groups_in(inputs)
    group = [
        ("steps", np.uint8, (GROUP, RUNS)),
        ("shifts", np.int8, (GROUP, RUNS)),
        ("levels", np.int32, (GROUP // LANES, RUNS, bits, LANES)),
    ]
    spans = ("span_scales", np.float32, (-(-groups // SPAN_GROUPS), GROUP))
    return np.dtype(
        [spans, ("groups", group, (groups,)), ("scales", np.float32, GROUP), ("bias", np.float32, GROUP)]
    )


def is_kept(matrix: Matrix) -> bool:
    return "span_scales" in (matrix.dtype.names or ())


def kept_group_bytes(bits: int | Value) -> int | Value:
    return bits * (GROUP * GROUP // 8) + HEADER_BYTES


def scale_bytes(groups: Value) -> Value:
    return (groups + (SPAN_GROUPS - 1)) // SPAN_GROUPS * (4 * GROUP)


def keep_levels(
    code: Code, first: Value, last: Value, part: Value, *, weights: Floats, groups: Int, bits: Int, out: Bytes
) -> None:
    """Find the levels that rows of `weights` were made from, and write them into the blocks at `out`.

    A run that is not evenly spaced is rounded to the levels that fit it best.
    """
    steps, middles = code.stack(Floats, LANES), code.stack(Floats, LANES)
    levels, group_bytes = code.stack(Bytes, GROUP), kept_group_bytes(bits)
    for output in code.range(first, last):
        block = out + output // GROUP * (scale_bytes(groups) + groups * group_bytes + BLOCK_TRAILER_BYTES)
        stored, column = block + scale_bytes(groups), output % GROUP
        (stored + groups * group_bytes).cast(Floats)[column] = code.value(1.0)
        for start in code.range(0, groups, SPAN_GROUPS):
            count, faults = (groups - start).at_most(SPAN_GROUPS), Variable(zeros(code))
            steps[0], middles[0] = zeros(code), zeros(code)
            for group in code.range(0, count):
                values = weights + (output * groups + start + group) * GROUP
                for run in code.range(0, RUNS):
                    slot = group * RUNS + run
                    steps[slot], middles[slot] = _find_levels(values + run * RUN, bits, levels + run * RUN)
                for at in GROUP_VECTORS:
                    faults.value += values.vector(at) * 0.0  # keeps a NaN
                words = (stored + (start + group) * group_bytes + HEADER_BYTES).cast(Ints)
                for known in KEPT_BITS:
                    with code.when(bits.equals(known)):
                        place = words + column // LANES * (RUNS * LANES * known) + column % LANES
                        store_levels(levels.cast(Ints), place, known)
            reaches = (steps.vector() / 255.0).at_least(middles.vector().math("fabs") / (127.0 * SHIFT_UNIT))
            scale = largest(reaches).at_least(1e-30)
            block.cast(Floats)[start // SPAN_GROUPS * GROUP + column] = scale + total(faults.value)
            for group in code.range(0, count):
                header = stored + (start + group) * group_bytes + column * RUNS
                header[0] = nearest(steps.vector(group * RUNS, RUNS).pick([0, 1] * 8) / scale, 1.0).pick(
                    [0, 1]
                )
                shifts = middles.vector(group * RUNS, RUNS).pick([0, 1] * 8) / scale
                header[RUNS * GROUP] = nearest(shifts, 1 / SHIFT_UNIT).pick([0, 1])


def _find_levels(values: Floats, bits: Value, levels: Bytes) -> tuple[Value, Value]:
    """The run's step, and the value of its middle level. Each number of steps between its ends is tried."""
    code, vectors = values.code, [values.vector(at) for at in _RUN_VECTORS]
    high, low = (largest(reduce(Value.at_least, [x * sign for x in vectors])) * sign for sign in (1.0, -1.0))
    width, most = (high - low).at_least(1e-30), ((code.value(1) << bits) - 1).to(F32)
    least_error, best = Variable(code.value(np.inf)), Variable(most)
    for done in code.range(0, code.value(1) << bits, LANES):
        counts = (code.constants(F32, range(0, -LANES, -1)) + (most - done.to(F32))).at_least(1.0)
        factors, errors = counts / width, Variable(zeros(code) + 1e-4)  # of two exact fits the finer wins
        for index in code.range(0, RUN):
            exact = factors * (values[index] - low)
            miss = exact - rounded(exact)
            errors.value = miss.math("fma", miss, errors.value)
        merits = -errors.value / (counts * counts)
        merit = largest(merits)
        with code.when(-merit < least_error.value):
            least_error.value, best.value = -merit, largest((merits >= merit).choose(counts, 1.0))
    # Spare levels are left at both ends, which keeps the middle near zero.
    step, lowest = width / best.value, rounded((most - best.value) * 0.5)
    for at, vector in zip(_RUN_VECTORS, vectors, strict=True):
        levels[at] = nearest((vector - low) / step + lowest, 1.0)
    return step, low + ((most + 1.0) * 0.5 - lowest) * step


def make_plain(
    code: Code, first: Value, last: Value, part: Value, *, records: Bytes, each: Int, out: Bytes
) -> None:
    """Turn records into plain ones, `each` for an item."""
    signs = [code.constants(F32, SIGNS[at : at + LANES]) for at in GROUP_VECTORS]
    for start in code.range(first * each * RECORD_BYTES, last * each * RECORD_BYTES, RECORD_BYTES):
        record, plain = records + start, out + start
        mixed = [record.vector(at).to(F32) * sign for at, sign in zip(GROUP_VECTORS, signs, strict=True)]
        values = [vector * sign for vector, sign in zip(mix(mixed), signs, strict=True)]
        peak = largest(reduce(Value.at_least, [vector.math("fabs") for vector in values])).at_least(1.0)
        levels = [nearest(vector, code.value(127.0) / peak) for vector in values]
        for at, vector in zip(GROUP_VECTORS, levels, strict=True):
            plain[at] = vector
        (plain + GROUP).cast(Floats)[0] = (record + GROUP).cast(Floats)[0] * peak * (1 / (127 * GROUP))
        for run in range(RUNS):
            (plain + GROUP + 4).cast(Shorts)[run] = total(levels[2 * run] + levels[2 * run + 1])
