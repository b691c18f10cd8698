"""How weights and activations are laid out for the int8 products.

Both are cut along the shared dimension into groups of 64, and each group is multiplied by a Hadamard
matrix with scrambled signs. That leaves the product as it was, and spreads an outlier over its
whole group, so that it costs the other values little precision.

Activations are [groups, rows] records: 64 int8 values, their float scale, and -128 times their sum.
For `short_products`, that is the sum of each half instead, in 16 bits.
A matrix is a run of blocks, each of 64 outputs, stored in the order in which they are read.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

GROUP = 64
RECORD_BYTES = GROUP + 8
BLOCK_TRAILER_BYTES = 2 * GROUP * 4

# For `short_products`: how long the levels of half a group may be, before rounding adds up to 32**0.5 / 2.
SHORT_INPUTS, SHORT_WEIGHTS = 170 - 2.9, 192 - 2.9

SIGNS = [-1.0 if 0x9E3779B97F4A7C15 >> bit & 1 else 1.0 for bit in range(GROUP)]
MIXER = np.array(
    [[SIGNS[row] * (-1) ** (row & column).bit_count() for column in range(GROUP)] for row in range(GROUP)],
    np.float32,
)

Matrix = NDArray[np.void]  # of `block_type`


def groups_in(size: int) -> int:
    return -(-size // GROUP)


def padded(size: int) -> int:
    return groups_in(size) * GROUP


def block_type(inputs: int) -> np.dtype[np.void]:
    """Weights are offset by 128, and lie four inputs at a time, as dot-product instructions take them."""
    weights = ("weights", np.uint8, (padded(inputs) // 4, GROUP, 4))
    return np.dtype([weights, ("scales", np.float32, GROUP), ("bias", np.float32, GROUP)])


def pack_weights(blocks: Matrix, weights: NDArray[Any], is_short: bool = False) -> None:
    """Quantise [outputs, inputs] weights into `blocks`, with one scale for each output."""
    inputs = padded(weights.shape[1])
    for index in range(len(blocks)):
        source = weights[index * GROUP : (index + 1) * GROUP]
        rows: NDArray[Any] = np.zeros((GROUP, inputs), np.float32)
        rows[: len(source), : source.shape[1]] = source
        rows = (rows.reshape(-1, GROUP) @ (MIXER / GROUP)).reshape(GROUP, inputs)
        scales = np.maximum(np.abs(rows).max(axis=1), 1e-30) / 127
        if is_short:
            halves = (
                np.square(rows)
                .reshape(GROUP, -1, GROUP // 4, 4)
                .sum(axis=2)
                .reshape(GROUP, -1, 2)
                .sum(axis=2)
            )
            scales = np.maximum(scales, np.sqrt(halves.max(axis=1)) / SHORT_WEIGHTS)
        levels = (rows / scales[:, None] + 128.5).astype(np.uint8)
        blocks["weights"][index].view(np.uint32)[..., 0] = levels.view(np.uint32).T
        blocks["scales"][index] = scales


def pack_bias(blocks: Matrix, bias: NDArray[Any]) -> None:
    blocks["bias"] = np.pad(bias.astype(np.float32), (0, -len(bias) % GROUP)).reshape(-1, GROUP)


def spread_heads(tensor: NDArray[Any], head_size: int, axis: int = 0) -> NDArray[Any]:
    """Pad each head along `axis` to whole groups: each half by itself, since rotation pairs the halves."""
    if head_size % GROUP == 0:
        return tensor
    moved = np.moveaxis(tensor, axis, -1)
    halves = moved.reshape(-1, head_size // 2)
    wide = np.zeros((len(halves), padded(head_size) // 2), tensor.dtype)
    wide[:, : head_size // 2] = halves
    return np.moveaxis(wide.reshape(*moved.shape[:-1], -1), -1, axis)
