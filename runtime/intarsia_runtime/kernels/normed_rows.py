"""Row kernels for layers that also normalise or clamp what their products give, as Gemma's do.

Values are first held between `low` and `high`, which may be infinite. Rows are padded with zeros to `width`.
"""

from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES
from intarsia_runtime.kernels.language import (
    F32,
    LANES,
    Bytes,
    Code,
    Float,
    Floats,
    Halves,
    Int,
    Ints,
    Value,
    Variable,
)
from intarsia_runtime.kernels.rows import inverse_rms
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, gelu_tanh, quantise, quantise_each, total, zeros

_HEAD_STEP = 8  # a tower's heads are a multiple of this


def _clamp_in_place(
    row: Floats, length: Value, low: Value, high: Value, eps: Value, size: Value, lanes: int
) -> Value:
    """Returns the inverse of the root of the mean square."""
    code = row.code
    squares = Variable(code.constants(F32, [0.0] * lanes))
    for at in code.range(0, length, lanes):
        row[at] = values = row.vector(at, lanes).at_least(low).at_most(high)
        squares.value = values.math("fma", values, squares.value)
    return code.value(1.0) / (total(squares.value) / size.to(F32) + eps).math("sqrt")


def add_normalised(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    low: Float,
    high: Float,
    width: Int,
    size: Int,
    weight: Floats,
    eps: Float,
    adds: Int,
    factor: Float,
    out: Floats,
) -> None:
    """`out = (out + rms_norm(source)) * factor`. Unless it `adds`, what `out` held is left out."""
    for index in code.range(first, last):
        row, target = source + index * width, out + index * width
        scale = _clamp_in_place(row, width, low, high, eps, size, LANES)
        for at in code.range(0, width, LANES):
            held = (adds > 0).choose(target.vector(at), 0.0)
            target[at] = (row.vector(at) * scale).math("fma", weight.vector(at), held) * factor


def normalise_heads(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    low: Float,
    high: Float,
    width: Int,
    heads: Int,
    size: Int,
    weight: Floats,
    eps: Float,
) -> None:
    """In place. Heads lie end to end, with no padding."""
    for index in code.range(first, last):
        for head in code.range(0, heads):
            row = source + index * width + head * size
            scale = _clamp_in_place(row, size, low, high, eps, size, _HEAD_STEP)
            for at in code.range(0, size, _HEAD_STEP):
                row[at] = row.vector(at, _HEAD_STEP) * scale * weight.vector(at, _HEAD_STEP)


def clamp_to_records(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    width: Int,
    size: Int,
    weight: Floats,
    eps: Float,
    low: Float,
    high: Float,
    out: Bytes,
    rows: Int,
) -> None:
    """Here the limits come last, after an RMS norm if `weight` is given."""
    for index in code.range(first, last):
        row = source + index * width

        def record(group: Value, index: Value = index) -> Bytes:
            return out + (group * rows + index) * RECORD_BYTES

        for is_normed in (False, True):
            with code.when(weight.is_given() if is_normed else weight.address().equals(0)):
                scale = inverse_rms(code, row, width, size, eps) if is_normed else None

                def values(group: Value, row: Floats = row, scale: Value | None = scale) -> list[Value]:
                    places = [group * GROUP + at for at in GROUP_VECTORS]
                    vectors = [row.vector(at) for at in places]
                    if scale is not None:
                        vectors = [
                            x * scale * weight.vector(at) for x, at in zip(vectors, places, strict=True)
                        ]
                    return [x.at_least(low).at_most(high) for x in vectors]

                quantise_each(width // GROUP, values, record)


def gate_clamped(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    gates: Floats,
    ups: Floats,
    width: Int,
    limits: Floats,
    out: Bytes,
    rows: Int,
) -> None:
    """`gelu(gate) * up` as records. A row of either input has groups of both in turn, `width` of each.

    `limits` has the lowest and highest of gates, of ups, and of their products.
    """
    bounds = [(limits[at], limits[at + 1]) for at in (0, 2, 4)]

    def held(vector: Value, which: int) -> Value:
        return vector.at_least(bounds[which][0]).at_most(bounds[which][1])

    for index in code.range(first, last):

        def values(group: Value, index: Value = index) -> list[Value]:
            places = [(index * width + group * GROUP) * 2 + at for at in GROUP_VECTORS]
            pairs = [(held(gates.vector(at), 0), held(ups.vector(at + GROUP), 1)) for at in places]
            return [held(gelu_tanh(gate) * up, 2) for gate, up in pairs]

        def record(group: Value, index: Value = index) -> Bytes:
            return out + (group * rows + index) * RECORD_BYTES

        quantise_each(width // GROUP, values, record)


def average_rows(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    source: Floats,
    each: Int,
    width: Int,
    affine: Floats,
    out: Floats,
) -> None:
    """A row of `out` is the mean of `each` rows, times the first row of `affine`, plus its second."""
    for index in code.range(first, last):
        for at in code.range(0, width, LANES):
            sums = Variable(zeros(code))
            for row in code.range(index * each, (index + 1) * each):
                sums.value += source.vector(row * width + at)
            mean = sums.value / each.to(F32)
            out[index * width + at] = mean.math("fma", affine.vector(at), affine.vector(width + at))


def gate_layer_input(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    gates: Floats,
    projected: Floats,
    width: Int,
    weight: Floats,
    eps: Float,
    table: Bytes,
    table_width: Int,
    table_scale: Float,
    picks: Ints,
    out: Bytes,
    rows: Int,
) -> None:
    """`gelu(gates) * (rms_norm(projected) + table[picks] * table_scale)` as records. `table` is in fp16."""
    for index in code.range(first, last):
        row, entry = projected + index * width, table.cast(Halves) + picks[index] * table_width
        scale = inverse_rms(code, row, width, width, eps)
        for start in code.range(0, width, GROUP):
            values = [
                (row.vector(at) * scale * weight.vector(at) + entry.vector(at).to(F32) * table_scale)
                * gelu_tanh(gates.vector(index * width + at))
                for at in (start + offset for offset in GROUP_VECTORS)
            ]
            quantise(values, out + (start // GROUP * rows + index) * RECORD_BYTES)
