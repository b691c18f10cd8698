"""The matrix product in integers, with what follows it fused in."""

from collections.abc import Callable
from enum import IntEnum
from functools import partial

from intarsia_runtime.kernels.cramped_products import CRAMPED_ROWS, add_cramped_products
from intarsia_runtime.kernels.formats import BLOCK_TRAILER_BYTES, GROUP, RECORD_BYTES, Matrix
from intarsia_runtime.kernels.kept_formats import KEPT_BITS, is_kept, kept_group_bytes, scale_bytes
from intarsia_runtime.kernels.kept_products import add_kept_products
from intarsia_runtime.kernels.language import F32, LANES, Bytes, Code, Floats, Int, Ints, Value, Variable
from intarsia_runtime.kernels.library import Kernel
from intarsia_runtime.kernels.narrow_formats import NARROW_BITS, WIDEST_BITS, group_bytes, groups_and_bits
from intarsia_runtime.kernels.narrow_products import add_narrow_products
from intarsia_runtime.kernels.short_products import add_short_products
from intarsia_runtime.kernels.tall_products import add_tall_products, has_tall_products, tall_rows
from intarsia_runtime.kernels.vectors import (
    GROUP_VECTORS,
    broadcast_quad,
    dot,
    dot_start,
    gelu_tanh,
    prefetch_column,
    quantise,
    quantise_each,
    quick_gelu,
    side_by_side,
    silu,
    zeros,
)

TASK_ROWS = 96  # their sums stay in the first-level cache
_GROUP_BYTES = GROUP * GROUP
_LINE_BYTES = 64
_PREFETCHES = 4  # lines asked for in each turn of the inner loop, which reads as many


class Finish(IntEnum):
    STORE = 0  # floats
    ADD = 1  # to floats
    GELU = 2  # as records
    SWIGLU = 3  # as records; the matrix alternates gate and up blocks
    QUICK_GELU = 4  # as records
    GEGLU = 5  # as SWIGLU


GATED = (Finish.SWIGLU, Finish.GEGLU)


def _product(bits: int, is_short: bool = False, kept: bool = False) -> Kernel:
    add_products = _add_products if bits == 8 else partial(add_narrow_products, bits=bits)
    add_products = add_short_products if is_short else add_products
    add_products = partial(add_kept_products, bits=bits) if kept else add_products

    def multiply(
        code: Code,
        first: Value,
        last: Value,
        part: Value,
        *,
        inputs: Bytes,
        rows: Int,
        groups: Int,
        matrix: Bytes,
        finish: Int,
        out: Floats,
        out_width: Int,
        out_records: Bytes,
    ) -> None:
        """Rows `first` to `last` of the `part`th 64 outputs, into `out` or `out_records` as `finish` says."""
        count = last - first
        sums = code.stack(Floats, 2 * TASK_ROWS * GROUP)
        blocks = (finish.equals(Finish.SWIGLU) | finish.equals(Finish.GEGLU)).choose(2, 1)
        block_bytes = groups * (_GROUP_BYTES if bits == 8 else group_bytes(bits)) + BLOCK_TRAILER_BYTES
        if kept:
            block_bytes = scale_bytes(groups) + groups * kept_group_bytes(bits) + BLOCK_TRAILER_BYTES
        records = inputs + first * RECORD_BYTES
        floats = out + out.is_given().choose(first * out_width + part * GROUP, 0)
        may_be_tall = has_tall_products(code.target) and not kept
        tall = tall_rows(count) if may_be_tall else code.value(0)
        with code.when(tall.equals(0) & out.is_given()):
            prefetch_column(floats, count, out_width)
        for index in code.range(0, blocks):
            block = matrix + (part * blocks + index) * block_bytes
            block_sums = sums + index * count * GROUP
            for start in code.range(0, count * GROUP, GROUP):
                for at in GROUP_VECTORS:
                    block_sums[start + at] = zeros(code)
            if may_be_tall:
                with code.when(tall > 0):
                    add_tall_products(records, rows, tall, groups, block, block_sums, floats, out_width, bits)
            with code.when(tall < count):
                rest, rest_sums = records + tall * RECORD_BYTES, block_sums + tall * GROUP
                add_products(code, rest, rows, count - tall, groups, block, rest_sums)

        def result(row: Value, index: int) -> list[Value]:
            end = matrix + (part * blocks + index + 1) * block_bytes
            trailer, row_sums = (
                (end + -BLOCK_TRAILER_BYTES).cast(Floats),
                sums + (index * count + row) * GROUP,
            )
            return [
                row_sums.vector(at).math("fma", trailer.vector(at), trailer.vector(GROUP + at))
                for at in GROUP_VECTORS
            ]

        _finish(result, count, finish, floats, out_width, sums)
        with code.when(finish > Finish.ADD):
            _write_records(sums, count, out_records + (part * rows + first) * RECORD_BYTES, is_short)

    multiply.__name__ = "multiply_short" if is_short else f"multiply_{'kept_' * kept}{bits}"
    return multiply


def _finish(
    result: Callable[[Value, int], list[Value]],
    count: Value,
    finish: Value,
    out: Floats,
    out_width: Value,
    activated: Floats,
) -> None:
    """`result` gives a row of the first block or of the second. An activation's rows go to `activated`."""
    code = out.code
    for kind in Finish:
        with code.when(finish.equals(kind)):
            for row in code.range(0, count):
                target = out + row * out_width if kind <= Finish.ADD else activated + row * GROUP
                values = result(row, 0)
                match kind:
                    case Finish.ADD:
                        values = [target.vector(at) + x for at, x in zip(GROUP_VECTORS, values, strict=True)]
                    case Finish.GELU:
                        values = side_by_side(gelu_tanh, values)
                    case Finish.QUICK_GELU:
                        values = side_by_side(quick_gelu, values)
                    case Finish.SWIGLU | Finish.GEGLU:
                        gates = side_by_side(silu if kind is Finish.SWIGLU else gelu_tanh, values)
                        values = [gate * up for gate, up in zip(gates, result(row, 1), strict=True)]
                for at, value in zip(GROUP_VECTORS, values, strict=True):
                    target[at] = value


def _write_records(activated: Floats, count: Value, records: Bytes, is_short: bool) -> None:
    def group(row: Value) -> list[Value]:
        return [activated.vector(row * GROUP + at) for at in GROUP_VECTORS]

    if not is_short:
        with count.code.when(count.equals(1)):  # a lone stream has no rows to overlap
            quantise(group(count.code.value(0)), records)
    with count.code.when(count > (0 if is_short else 1)):
        quantise_each(count, group, lambda row: records + row * RECORD_BYTES, is_short)


def _add_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats
) -> None:
    """Each group of weights is read from memory once, and meets every row while it is in the cache."""
    if code.target.is_cramped:
        add_cramped_products(code, inputs, rows, count, groups, block, sums)
        groups = (count > CRAMPED_ROWS).choose(groups, 0)  # or nothing is left to do
    height, width = code.target.tile_rows, code.target.tile_vectors * LANES
    # The tiles share the prefetching evenly, so that reading overlaps all of the arithmetic.
    tiles = (count + height - 1) // height * (GROUP // width)
    stride = (tiles + _LINE_BYTES - 1) // tiles * (_PREFETCHES if code.target.reads_in_order else 1)
    for group in code.range(0, groups):
        weights = block + group * _GROUP_BYTES
        ahead = Variable(_first_prefetch(code, group))
        for row in code.range(0, count, height):
            records = inputs + (group * rows + row) * RECORD_BYTES
            for tile_rows in code.specialise((count - row).at_most(height), height):
                for column in code.range(0, GROUP, width):
                    tile_sums = sums + row * GROUP + column
                    _multiply_tile(code, records, tile_rows, weights, column, tile_sums, ahead, stride)


def _first_prefetch(code: Code, group: Value) -> Value:
    """Bytes ahead of a group: two groups on, or else its share of the next four, read side by side."""
    if code.target.reads_in_order:
        return code.value(2 * _GROUP_BYTES)
    turn = group % _PREFETCHES
    return (code.value(_PREFETCHES) - turn) * _GROUP_BYTES + turn * (_GROUP_BYTES // _PREFETCHES)


def _multiply_tile(
    code: Code,
    records: Bytes,
    height: int,
    weights: Bytes,
    column: Value,
    sums: Floats,
    ahead: Variable,
    stride: Value,
) -> None:
    columns = range(0, code.target.tile_vectors * LANES, LANES)
    rows = [records + row * RECORD_BYTES for row in range(height)]
    tile = [[Variable(dot_start((record + GROUP).cast(Ints) + 1)) for _ in columns] for record in rows]
    gap = _LINE_BYTES if code.target.reads_in_order else _GROUP_BYTES
    for depth in code.range(0, GROUP, 4):
        vectors = [weights.vector(depth * GROUP + (column + at) * 4, 4 * LANES) for at in columns]
        for line in range(_PREFETCHES):
            (weights + ahead.value + line * gap).prefetch()
        ahead.value += stride
        for record, row_sums in zip(rows, tile, strict=True):
            quad = broadcast_quad(record + depth)
            for vector, running in zip(vectors, row_sums, strict=True):
                running.value = dot(running.value, vector, quad)
    for row, (record, row_sums) in enumerate(zip(rows, tile, strict=True)):
        scale = (record + GROUP).cast(Floats)[0]
        for at, running in zip(columns, row_sums, strict=True):
            place = sums + (row * GROUP + at)
            place[0] = running.value.to(F32).math("fma", scale, place.vector())


PRODUCTS = {bits: _product(bits) for bits in (*NARROW_BITS, 8)}  # by the bits of a weight
multiply_short = _product(8, is_short=True)
KEPT_PRODUCTS = {bits: _product(bits, kept=True) for bits in KEPT_BITS}
multiply_widest = _product(WIDEST_BITS)


def product_for(matrix: Matrix) -> Kernel:
    _, bits = groups_and_bits(matrix)
    return KEPT_PRODUCTS[bits] if is_kept(matrix) else PRODUCTS.get(bits, multiply_widest)
