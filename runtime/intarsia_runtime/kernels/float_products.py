"""The matrix product in fp32, for the few matrices that int8 serves badly."""

from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.language import LANES, Code, Floats, Int, Value, Variable


def add_float_products(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    inputs: Floats,
    depth: Int,
    matrix: Floats,
    out: Floats,
    out_width: Int,
) -> None:
    """Adds to rows `first` to `last` of the `part`th 64 outputs. `matrix` is [parts, depth, 64]."""
    height, width = code.target.tile_rows, code.target.tile_vectors * LANES
    columns = range(0, width, LANES)
    for top in code.range(first, last, height):
        rows = [(top + row).at_most(last - 1) for row in range(height)]  # past the end, the last is repeated
        for column in code.range(0, GROUP, width):
            weights = matrix + (part * depth * GROUP + column)
            places = [
                [out + (row * out_width + part * GROUP + column + at) for at in columns] for row in rows
            ]
            tile = [[Variable(place.vector()) for place in row_places] for row_places in places]
            sources = [inputs + row * depth for row in rows]
            for step in code.range(0, depth):
                vectors = [weights.vector(step * GROUP + at) for at in columns]
                for source, sums in zip(sources, tile, strict=True):
                    for vector, running in zip(vectors, sums, strict=True):
                        running.value = vector.math("fma", source[step], running.value)
            for row_places, sums in zip(places, tile, strict=True):
                for place, running in zip(row_places, sums, strict=True):
                    place[0] = running.value
