"""Weights of 4 to 7 bits: their layout, the kernel that rounds them, and reading rows back.

They are mixed and cut into blocks like the int8 weights of `formats`. A weight is
`(level - 2**(bits - 1)) * step * scale`. Each output has a float scale, and an int8 step for each group.

A group's levels lie as [4 columns of 16 outputs, 2 runs of 32 inputs, `bits` vectors]. As in int8, a vector
has four bytes for each output. The bytes at one place in a run's vectors make a little-endian number, which
holds eight levels: those of every fourth input.

Six-bit levels lie otherwise, to be unpacked in fewer instructions. Three bytes have a level each in their low
bits. Their high bits are chosen so that the three, shifted and joined by XOR, give the fourth level.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from intarsia_runtime.kernels.formats import BLOCK_TRAILER_BYTES, GROUP, MIXER, Matrix, block_type, groups_in
from intarsia_runtime.kernels.language import (
    F32,
    I32,
    LANES,
    Bytes,
    Code,
    Floats,
    Int,
    Ints,
    Value,
    Variable,
)
from intarsia_runtime.kernels.vectors import GROUP_VECTORS, largest, mix, nearest, rounded, zeros

NARROW_BITS = (4, 5, 6)
WIDEST_BITS = 7  # only for quantised checkpoints
RUN_QUADS = 8
RUN = 4 * RUN_QUADS

_LARGEST_PLAIN_STEP = 112  # the search may go an eighth above it, and an int8 must hold that
_BYTES = 0x01010101

Word = TypeVar("Word", Value, NDArray[Any])


def matrix_type(inputs: int, bits: int) -> np.dtype[np.void]:
    """The type of a block of 64 outputs, with 8 bits a weight or fewer."""
    if bits == 8:
        return block_type(inputs)
    group = [("steps", np.int8, (GROUP,)), ("levels", np.int32, (GROUP // LANES, GROUP // RUN, bits, LANES))]
    return np.dtype(
        [("groups", group, (groups_in(inputs),)), ("scales", np.float32, GROUP), ("bias", np.float32, GROUP)]
    )


def groups_and_bits(matrix: Matrix) -> tuple[int, int]:
    if "weights" in (matrix.dtype.names or ()):
        return matrix["weights"].shape[1] * 4 // GROUP, 8
    return matrix["groups"].shape[1], matrix["groups"]["levels"].shape[-2]


def group_bytes(bits: int | Value) -> Any:
    return bits * (GROUP * GROUP // 8) + GROUP


@cache
def _pieces(quad: int, bits: int) -> list[tuple[int, int, int]]:
    """Where a quad's levels lie in their run: (word, its shift to the right, the mask after that shift)."""
    word, shift = divmod(quad * bits, 8)
    low = min(bits, 8 - shift)
    pieces = [(word, shift, 2**low - 1), (word + 1, -low, 2**bits - 2**low)]
    return [(word, shift, mask * _BYTES) for word, shift, mask in pieces if mask]


def unpack_quad(word: Callable[[int], Word], quad: int, bits: int) -> Word:
    """Four levels in each 32-bit lane, given a way to get each of the run's words."""
    if bits == 6:
        first, own = quad // 4 * 3, quad % 4
        found = word(first + own) if own < 3 else _fourth([word(first + index) for index in range(3)])
        masked: Word = found & 0x3F * _BYTES
        return masked
    parts = [
        (word(index) >> shift if shift >= 0 else word(index) << -shift) & mask
        for index, shift, mask in _pieces(quad, bits)
    ]
    levels: Word = parts[0] | parts[1] if len(parts) > 1 else parts[0]
    return levels


def _fourth(words: Sequence[Word]) -> Word:
    joined: Word = words[0] >> 2 ^ words[1] >> 4 ^ words[2] >> 6
    return joined


def _pack_four(quads: Sequence[Value]) -> list[Value]:
    words = list(quads[:3])
    for index in (2, 1, 0):  # each settles two more bits of the fourth, and disturbs only higher ones
        shift = 2 + 2 * index
        words[index] |= ((quads[3] ^ _fourth(words)) & (0xC0 >> shift) * _BYTES) << shift
    return words


def _pack_run(quads: Sequence[Value], bits: int) -> list[Value]:
    if bits == 6:
        return _pack_four(quads[:4]) + _pack_four(quads[4:])
    words = [quads[0] & 0] * bits
    for index, quad in enumerate(quads):
        for word, shift, mask in _pieces(index, bits):
            words[word] |= (quad & mask) << shift if shift >= 0 else (quad & mask) >> -shift
    return words


def round_weights(
    code: Code, first: Value, last: Value, part: Value, *, weights: Floats, groups: Int, bits: Int, out: Bytes
) -> None:
    """Round rows of `weights`, which this overwrites, into the blocks at `out`."""
    centre = (code.value(1) << bits - 1).to(F32)
    levels = code.stack(Bytes, GROUP)
    for output in code.range(first, last):
        row, peak = weights + output * groups * GROUP, Variable(zeros(code))
        for start in code.range(0, groups * GROUP, GROUP):
            mixed = mix([row.vector(start + at) * (1 / GROUP) for at in GROUP_VECTORS])
            for at, vector in zip(GROUP_VECTORS, mixed, strict=True):
                row[start + at] = vector
                peak.value = peak.value.at_least(vector.math("fabs")) + vector * 0.0  # keeps a NaN
        scale = largest(peak.value).at_least(1e-30) / (centre * _LARGEST_PLAIN_STEP)
        block = out + output // GROUP * (groups * group_bytes(bits) + BLOCK_TRAILER_BYTES)
        (block + groups * group_bytes(bits)).cast(Floats)[output % GROUP] = scale
        for group in code.range(0, groups):
            values, packed = row + group * GROUP, block + group * group_bytes(bits)
            step = _best_step(values, scale, centre)
            packed[output % GROUP] = nearest(step.splat(), 1.0).lane(0)
            for at in GROUP_VECTORS:
                levels[at] = nearest(_nearest_level(values.vector(at) / (step * scale), centre) + centre, 1.0)
            words = (packed + GROUP).cast(Ints) + output % GROUP // LANES * (GROUP // RUN * LANES) * bits
            for known in (*NARROW_BITS, WIDEST_BITS):
                with code.when(bits.equals(known)):
                    store_levels(levels.cast(Ints), words + output % LANES, known)


def _nearest_level(value: Value, centre: Value) -> Value:
    return rounded(value.at_least(-centre).at_most(centre - 1))


def _best_step(values: Floats, scale: Value, centre: Value) -> Value:
    """The whole number, of 16 that are tried, that leaves a group the least squared error.

    Levels reach one further below zero than above, so the sign sends the largest value to that side.
    """
    code, vectors = values.code, [values.vector(at) for at in GROUP_VECTORS]
    highest, deepest = (
        largest(reduce(Value.at_least, [vector * sign for vector in vectors])) for sign in (1.0, -1.0)
    )
    sign = (highest > deepest).choose(-1.0, 1.0)
    # The largest value lands from about one level inside the range to two levels outside it.
    reaches = code.constants(F32, np.linspace(2.0, -0.85, LANES).tolist()) + centre
    steps = rounded((highest.at_least(deepest) / scale).splat() / reaches).at_least(1.0)
    factors, errors = sign.splat() / (steps * scale), Variable(zeros(code))
    for index in code.range(0, GROUP):
        exact = factors * values[index]
        miss = exact - _nearest_level(exact, centre)
        errors.value = miss.math("fma", miss, errors.value)
    merits = -errors.value * steps * steps
    return largest((merits >= largest(merits)).choose(steps, 1.0)) * sign


def store_levels(quads: Ints, words: Ints, bits: int) -> None:
    for run in range(GROUP // RUN):
        run_quads = [quads[run * RUN_QUADS + quad].to(I32) for quad in range(RUN_QUADS)]
        for index, word in enumerate(_pack_run(run_quads, bits)):
            words[(run * bits + index) * LANES] = word


def read_rows(matrix: Matrix, rows: NDArray[Any]) -> NDArray[np.float32]:
    """Rows of a packed matrix, as [rows, padded inputs]. Its sums are exact, so no row depends on another."""
    (groups, bits), (block, output) = groups_and_bits(matrix), np.divmod(rows, GROUP)
    scales = matrix["scales"][block, output][:, None, None]
    if bits == 8:
        levels = matrix["weights"][block, :, output]
    else:
        words = matrix["groups"]["levels"][block, :, output // LANES, :, :, output % LANES]
        quads = [unpack_quad(lambda index: words[..., index], quad, bits) for quad in range(RUN_QUADS)]
        levels = np.ascontiguousarray(np.stack(quads, axis=-1)).view(np.uint8)
        scales = scales * matrix["groups"]["steps"][block, :, output][..., None]
    centred = levels.reshape(-1, GROUP).astype(np.float32) - 2 ** (bits - 1)
    # `einsum` keeps to this thread, where a BLAS would start others that spin beside the kernels'.
    unmixed = np.einsum("ri,oi->ro", centred, MIXER).reshape(len(rows), groups, GROUP)
    return np.asarray(unmixed * scales, np.float32).reshape(len(rows), groups * GROUP)
