"""The int8 product for AVX2, unrolled by hand so that its sums stay in the 16 registers."""

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import F32, LANES, Bytes, Code, Floats, Ints, Value
from intarsia_runtime.kernels.prefetching import PREFETCH_BYTES, prefetch_ahead
from intarsia_runtime.kernels.vectors import broadcast_quad, dot, dot_start, pinned

_TILE = 4  # rows times vectors
_GROUP_BYTES = GROUP * GROUP


def add_cramped_products(
    code: Code, inputs: Bytes, rows: Value, count: Value, groups: Value, block: Bytes, sums: Floats
) -> None:
    for height in code.specialise(count.at_most(_TILE), _TILE):
        width = _TILE // height * LANES  # the wider a tile, the more nearly it reads in order
        for group in code.range(0, groups):
            records, weights = inputs + group * rows * RECORD_BYTES, block + group * _GROUP_BYTES
            for column in code.range(0, GROUP, width):
                own, read = weights + column * 4, weights + column * GROUP
                _multiply_tile(records, height, own, width, sums + column, read)
                for row in code.range(_TILE, count, _TILE) if height == _TILE else ():
                    for tile_rows in code.specialise((count - row).at_most(_TILE), _TILE):
                        place = sums + row * GROUP + column
                        _multiply_tile(records + row * RECORD_BYTES, tile_rows, own, width, place)


def _multiply_tile(
    records: Bytes, height: int, weights: Bytes, width: int, sums: Floats, read: Bytes | None = None
) -> None:
    """Prefetches as many bytes ahead of `read` as it multiplies."""
    rows, columns = [records + row * RECORD_BYTES for row in range(height)], range(0, width, LANES)
    tile = [[dot_start((record + GROUP).cast(Ints) + 1)] * len(columns) for record in rows]
    for depth in range(0, GROUP, 4):
        if read is not None and depth * width % (2 * PREFETCH_BYTES) == 0:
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
