"""The int8 product with *short* sums, for x86 without VNNI. It takes two instructions and not three.

Each 16-bit lane adds up half of a group's products: those of the first two inputs of each four, or of the
last two. That sum is at most the length of the weights' half times the length of the inputs' half, and both
are rounded coarsely enough for this to fit. On the way a lane may wrap around, which does no harm.
"""

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import F32, I16, LANES, Bytes, Code, Floats, Value, Variable
from intarsia_runtime.kernels.vectors import broadcast_quad, byte_pairs, widen_pairs

_TILE_ROWS = 6
_GROUP_BYTES = GROUP * GROUP
_LINE_BYTES = 64
_PREFETCHES = 8  # lines for each tile of rows


def add_short_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats
) -> None:
    width = code.target.tile_vectors * LANES
    for group in code.range(0, groups):
        weights = block + group * _GROUP_BYTES
        for row in code.range(0, count, _TILE_ROWS):
            records = inputs + (group * rows + row) * RECORD_BYTES
            ahead = weights + 2 * _GROUP_BYTES + row // _TILE_ROWS * _PREFETCHES * _LINE_BYTES % _GROUP_BYTES
            for line in range(_PREFETCHES):  # of the weights two groups on, and of the next group's inputs
                (ahead + line * _LINE_BYTES).prefetch()
                (records + rows * RECORD_BYTES + line * _LINE_BYTES).prefetch()
            for height in code.specialise((count - row).at_most(_TILE_ROWS), _TILE_ROWS):
                for column in code.range(0, GROUP, width):
                    _multiply_tile(records, height, weights + column * 4, sums + (row * GROUP + column))


def _multiply_tile(records: Bytes, height: int, weights: Bytes, sums: Floats) -> None:
    code = records.code
    columns = range(0, code.target.tile_vectors * LANES, LANES)
    rows = [records + row * RECORD_BYTES for row in range(height)]
    offsets = [broadcast_quad(record + GROUP + 4).bits_as(I16, 2 * LANES) for record in rows]
    tile = [[Variable(offset) for _ in columns] for offset in offsets]
    for depth in code.range(0, GROUP, 4):  # if this is unrolled, LLVM regroups the sums and spills them
        vectors = [weights.vector(depth * GROUP + at * 4, 4 * LANES) for at in columns]
        for record, row_sums in zip(rows, tile, strict=True):
            quad = broadcast_quad(record + depth)
            for vector, running in zip(vectors, row_sums, strict=True):
                running.value += byte_pairs(vector, quad)
    for row, (record, row_sums) in enumerate(zip(rows, tile, strict=True)):
        scale = (record + GROUP).cast(Floats)[0]
        for at, running in zip(columns, row_sums, strict=True):
            place = sums + (row * GROUP + at)
            place[0] = widen_pairs(running.value).to(F32).math("fma", scale, place.vector())
