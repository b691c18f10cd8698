"""The int8 product of a few rows on AVX2, where memory is the limit: wide tiles read nearly in order."""

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import F32, LANES, Bytes, Code, Floats, Ints, Value
from intarsia_runtime.kernels.prefetching import PREFETCH_BYTES, prefetch_ahead
from intarsia_runtime.kernels.vectors import broadcast_quad, dot, dot_start, pinned

CRAMPED_ROWS = 4  # also a tile's rows times its vectors
_GROUP_BYTES = GROUP * GROUP


def add_cramped_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats
) -> None:
    """Does nothing for more than `CRAMPED_ROWS`."""
    for height in code.specialise(count, CRAMPED_ROWS):
        width = CRAMPED_ROWS // height * LANES
        for group in code.range(0, groups):
            records, weights = inputs + group * rows * RECORD_BYTES, block + group * _GROUP_BYTES
            for column in code.range(0, GROUP, width):
                read = weights + column * GROUP
                _multiply_tile(records, height, weights + column * 4, width, sums + column, read)


def _multiply_tile(
    records: Bytes, height: int, weights: Bytes, width: int, sums: Floats, read: Bytes
) -> None:
    """Prefetches as many bytes ahead of `read` as it multiplies."""
    rows, columns = [records + row * RECORD_BYTES for row in range(height)], range(0, width, LANES)
    tile = [[dot_start((record + GROUP).cast(Ints) + 1)] * len(columns) for record in rows]
    for depth in range(0, GROUP, 4):
        if depth * width % (2 * PREFETCH_BYTES) == 0:
            prefetch_ahead(read + depth * width, 2 * PREFETCH_BYTES)
        for index, at in enumerate(columns):
            vector = weights.vector(depth * GROUP + at * 4, 4 * LANES)
            for record, running in zip(rows, tile, strict=True):
                running[index] = pinned(dot(running[index], vector, broadcast_quad(record + depth)))
    for row, (record, running) in enumerate(zip(rows, tile, strict=True)):
        scale = (record + GROUP).cast(Floats)[0]
        for at, exact in zip(columns, running, strict=True):
            place = sums + (row * GROUP + at)
            place[0] = exact.to(F32).math("fma", scale, place.vector())
