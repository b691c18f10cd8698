"""A mixture of experts: choosing them, grouping a step's tokens by them, and adding up their results.

A *pick* is one token's use of one expert. Picks are sorted by expert and cut into *tiles*. A tile is one
expert's product with up to `TASK_ROWS` rows, whose records lie together as [groups, rows].
A row's product does not depend on its tile, and a token's results are added in the order of its own picks.
"""

import math

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import (
    F32,
    I32,
    LANES,
    Bytes,
    Code,
    Floats,
    Int,
    Ints,
    Pointer,
    Value,
    Variable,
    Words,
)
from intarsia_runtime.kernels.library import parameters
from intarsia_runtime.kernels.products import PRODUCTS, TASK_ROWS, Finish
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, exp2, largest, total, zeros

MAX_EXPERTS = 1024
TILE_INTS = 3  # the expert, the first sorted pick, and how many
_LARGE = 1e30


def most_tiles(picks: int, experts: int) -> int:
    return min(picks, experts + picks // TASK_ROWS)


def choose_experts(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    scores: Floats,
    width: Int,
    experts: Int,
    active: Int,
    each: Int,
    renormalise: Int,
    factors: Floats,
    picks: Ints,
    shares: Floats,
) -> None:
    """Write `each` picks for a token: its `active` best experts in order, and then any shared one.

    That one is number `experts`, and its score begins a row's last group. `factors` scale experts' shares.
    """
    left, lanes = code.stack(Floats, MAX_EXPERTS), code.constants(F32, range(LANES))

    def odds(difference: Value) -> Value:
        return exp2((difference * math.log2(math.e)).at_most(126.0))

    for token in code.range(first, last):
        row, own = scores + token * width, shares + token * each
        for at in code.range(0, experts, LANES):
            # Even NaN must pick real experts, since their numbers become addresses.
            finite = (row.vector(at) > -_LARGE).choose(row.vector(at).at_most(_LARGE), -_LARGE)
            left[at] = (lanes < (experts - at).to(F32)).choose(finite, -math.inf)
        for rank in code.range(0, active):
            own[rank], best = _best(left, experts)
            picks[token * each + rank], left[best] = best, code.value(-math.inf)
        top, mass = own[0], Variable(code.value(0.0))
        for rank in code.range(0, active):
            own[rank] = odds((own[rank] - top).splat()).lane(0)
            mass.value += own[rank]
        with code.when(renormalise.equals(0)):
            for at in code.range(0, experts, LANES):
                mass.value += total(odds(left.vector(at) - top))
        for rank in code.range(0, active):
            own[rank] = own[rank] / mass.value
            with code.when(factors.is_given()):
                own[rank] = own[rank] * factors[picks[token * each + rank]]
        with code.when(each > active):
            picks[token * each + active] = experts
            own[active] = code.value(1.0) / (odds(-row.vector(width - GROUP)).lane(0) + 1.0)


def _best(scores: Floats, count: Value) -> tuple[Value, Value]:
    """The highest score, and the first place that has it."""
    code = scores.code
    peaks, places = Variable(scores.vector()), Variable(code.constants(I32, range(LANES)))
    for at in code.range(LANES, count, LANES):
        is_higher = scores.vector(at) > peaks.value
        places.value = is_higher.choose(code.constants(I32, range(LANES)) + at.to(I32), places.value)
        peaks.value = is_higher.choose(scores.vector(at), peaks.value)
    peak = largest(peaks.value)
    return peak, -largest(peaks.value.equals(peak).choose(-places.value, -MAX_EXPERTS))


def sort_picks(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    picks: Ints,
    rows: Int,
    each: Int,
    experts: Int,
    tokens: Ints,
    tiles: Ints,
    num_tiles: Int,
) -> None:
    """One task. `picks` become their places among the sorted, and `tokens` gets the token of each place.

    Tiles are spread evenly among `num_tiles` and the others are empty, so threads are dealt equal work.
    """
    counts = code.stack(Ints, MAX_EXPERTS + 1)
    for expert in code.range(0, experts):
        counts[expert] = code.value(0)
    for pick in code.range(0, rows * each):
        counts[picks[pick]] += 1
    needed, made, start = (Variable(code.value(0)) for _ in range(3))
    for expert in code.range(0, experts):
        needed.value += (counts[expert] + TASK_ROWS - 1) // TASK_ROWS
    for index in code.range(0, num_tiles * TILE_INTS):
        tiles[index] = code.value(0)
    for expert in code.range(0, experts):
        count = counts[expert]
        counts[expert] = start.value
        for done in code.range(0, count, TASK_ROWS):
            tile = tiles + made.value * num_tiles // needed.value * TILE_INTS
            tile[0], tile[1], tile[2] = expert, start.value + done, (count - done).at_most(TASK_ROWS)
            made.value += 1
        start.value += count
    for token in code.range(0, rows):
        for pick in code.range(token * each, (token + 1) * each):
            place = counts[picks[pick]]
            counts[picks[pick]] = place + 1
            picks[pick], tokens[place] = place, token


def gather_tiles(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    records: Bytes,
    rows: Int,
    groups: Int,
    tokens: Ints,
    tiles: Ints,
    out: Bytes,
) -> None:
    for index in code.range(first, last):
        start, count = tiles[index * TILE_INTS + 1], tiles[index * TILE_INTS + 2]
        for group in code.range(0, groups):
            for row in code.range(0, count):
                source = records + (group * rows + tokens[start + row]) * RECORD_BYTES
                target = out + (start * groups + group * count + row) * RECORD_BYTES
                target[0], target[GROUP] = source.vector(0, GROUP), source.vector(GROUP, RECORD_BYTES - GROUP)


def multiply_tiles(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    product: Int,
    tiles: Ints,
    inputs: Bytes,
    groups: Int,
    matrix: Bytes,
    expert_bytes: Int,
    finish: Int,
    out: Floats,
    out_width: Int,
    out_records: Bytes,
) -> None:
    """Call the kernel at the address `product`, one of `PRODUCTS`, for the tile `first`."""
    expert, start, count = (tiles[first * TILE_INTS + at] for at in range(TILE_INTS))
    to_floats = finish <= Finish.ADD
    arguments: dict[str, Value | Pointer] = {
        "inputs": inputs + start * groups * RECORD_BYTES,
        "rows": count,
        "groups": groups,
        "matrix": matrix + expert * expert_bytes,
        "finish": finish,
        "out": out + to_floats.choose(start * out_width, 0),
        "out_width": out_width,
        "out_records": out_records + to_floats.choose(0, start * (out_width // GROUP) * RECORD_BYTES),
    }
    words = code.stack(Words, len(arguments))
    with code.when(count > 0):
        for index, name in enumerate(parameters(PRODUCTS[8])):
            value = arguments[name]
            words[index] = value.address() if isinstance(value, Pointer) else value
        code.call_address(product, words, code.value(0), count, part)


def add_experts(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    results: Floats,
    picks: Ints,
    shares: Floats,
    each: Int,
    width: Int,
    adds: Int,
    out: Floats,
) -> None:
    """The weighted sum of each token's results is added to `out`, or else replaces it."""
    for token in code.range(first, last):
        for start in code.range(0, width, GROUP):
            row, sums = out + token * width + start, [Variable(zeros(code)) for _ in GROUP_VECTORS]
            for pick in code.range(token * each, (token + 1) * each):
                result = results + picks[pick] * width + start
                for at, running in zip(GROUP_VECTORS, sums, strict=True):
                    running.value = result.vector(at).math("fma", shares[pick], running.value)
            for at, running in zip(GROUP_VECTORS, sums, strict=True):
                row[at] = (adds > 0).choose(row.vector(at) + running.value, running.value)
