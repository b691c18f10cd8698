"""The product of int8 activations and one block of 4- to 7-bit weights (see `narrow_formats`).

A few rows unpack the weights in registers. More rows share one unpacked copy of each group. Both ways
give a group the same integer sum, so a row's result does not depend on how many others there are.
"""

from collections.abc import Callable, Iterator, Sequence

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import F32, I8, LANES, Bytes, Code, Floats, Ints, Value, Variable
from intarsia_runtime.kernels.narrow_formats import RUN, group_bytes, unpack_quad
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, NarrowDot, broadcast_quad

FEW_ROWS = 2
_PAGE_BYTES = 4096
_LINE_BYTES = 64
_PREFETCHES = 4
PREFETCH_BYTES = _PREFETCHES * _LINE_BYTES

# Given a range of a group's inputs: for each quad in it, its first input and a vector for each 16 outputs.
Quads = Callable[[int, int], Iterator[tuple[Value | int, Sequence[Value]]]]


def add_narrow_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats, bits: int
) -> None:
    for height in code.specialise(count, FEW_ROWS):
        for group in code.range(0, groups):
            records = inputs + group * rows * RECORD_BYTES
            _multiply_packed(records, height, block + group * group_bytes(bits), sums, bits)
    with code.when(count > FEW_ROWS):
        for group in code.range(0, groups):
            records = inputs + group * rows * RECORD_BYTES
            _multiply_unpacked(records, count, block + group * group_bytes(bits), sums, bits)


def _multiply_packed(records: Bytes, height: int, group: Bytes, sums: Floats, bits: int) -> None:
    share = group_bytes(bits) * LANES // GROUP
    for column in group.code.range(0, GROUP, LANES):
        for at in range(0, share, PREFETCH_BYTES):
            prefetch_ahead(group + column // LANES * share + at)

        def quads(start: int, stop: int, column: Value = column) -> Iterator[tuple[int, list[Value]]]:
            for depth in range(start, stop, 4):
                yield depth, [unpack_levels(group + GROUP, column, depth, bits)]

        steps = [group.vector(column).to(F32)]
        _multiply_tile(records, height, quads, steps, sums + column, bits)


def _multiply_unpacked(records: Bytes, count: Value, group: Bytes, sums: Floats, bits: int) -> None:
    code = group.code
    height, columns = code.target.tile_rows, range(0, code.target.tile_vectors * LANES, LANES)
    levels, steps = code.stack(Bytes, GROUP * GROUP), code.stack(Floats, GROUP)
    unpack_group(group, levels, steps, bits)
    # Every turn of the tiles' loops prefetches an equal share, so that reading overlaps the arithmetic.
    turn_inputs = min(4 * _PREFETCHES // len(columns), GROUP >> bits - 4)
    turns = (count + height - 1) // height * (GROUP // columns.stop * GROUP // turn_inputs)
    stride, read = (turns + group_bytes(bits) - 1) // turns, Variable(code.value(0))

    def quads(start: int, stop: int) -> Iterator[tuple[Value, list[Value]]]:
        for turn in code.range(start, stop, turn_inputs):
            prefetch_ahead(group + read.value)
            read.value += stride
            for depth in (turn + at for at in range(0, turn_inputs, 4)):
                yield depth, [levels.vector(depth * GROUP + (left + at) * 4, 4 * LANES) for at in columns]

    for row in code.range(0, count, height):
        for tile_rows in code.specialise((count - row).at_most(height), height):
            for left in code.range(0, GROUP, columns.stop):
                _multiply_tile(
                    records + row * RECORD_BYTES,
                    tile_rows,
                    quads,
                    [steps.vector(left + at) for at in columns],
                    sums + row * GROUP + left,
                    bits,
                )


def unpack_group(group: Bytes, levels: Bytes, steps: Floats, bits: int) -> None:
    """A byte for each level, in the order of int8 weights."""
    for at in GROUP_VECTORS:
        steps[at] = group.vector(at)
    for column in group.code.range(0, GROUP, LANES):
        for depth in range(0, GROUP, 4):
            levels[column * 4 + depth * GROUP] = unpack_levels(group + GROUP, column, depth, bits)


def unpack_levels(levels: Bytes, column: Value, depth: int, bits: int) -> Value:
    run = levels.cast(Ints) + (column * (GROUP // RUN) + depth // RUN * LANES) * bits
    return unpack_quad(lambda index: run.vector(index * LANES), depth % RUN // 4, bits).bits_as(I8, 4 * LANES)


def _multiply_tile(
    records: Bytes, height: int, quads: Quads, steps: Sequence[Value], sums: Floats, bits: int
) -> None:
    rows = [records + row * RECORD_BYTES for row in range(height)]
    tile = [[NarrowDot((record + GROUP).cast(Ints) + 1, bits) for _ in steps] for record in rows]
    for start in range(0, GROUP, tile[0][0].span):
        for depth, vectors in quads(start, start + tile[0][0].span):
            for record, dots in zip(rows, tile, strict=True):
                quad = broadcast_quad(record + depth)
                for vector, dot in zip(vectors, dots, strict=True):
                    dot.add(vector, quad)
        for dot in (dot for dots in tile for dot in dots):
            dot.end_span()
    for row, (record, dots) in enumerate(zip(rows, tile, strict=True)):
        scale = (record + GROUP).cast(Floats)[0]
        for index, (dot, step) in enumerate(zip(dots, steps, strict=True)):
            place = sums + (row * GROUP + index * LANES)
            place[0] = (dot.result().to(F32) * step).math("fma", scale, place.vector())


def prefetch_ahead(read: Bytes) -> None:
    """Ask for four lines that lie ahead of `read`: two pages on, or else one in each of four pages."""
    if read.code.target.reads_in_order:
        ahead, gap = read + 2 * _PAGE_BYTES, _LINE_BYTES
    else:
        window = _PREFETCHES * _PAGE_BYTES
        inside = read.address() % window
        ahead, gap = read + (inside // _PREFETCHES - inside + window), _PAGE_BYTES
    for line in range(_PREFETCHES):
        (ahead + line * gap).prefetch()
