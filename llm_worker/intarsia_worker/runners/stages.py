"""How far a decoder's stages are from a reference: its embedding table, each layer, and its head.

Each is given the reference's own input, so errors do not add up and a fault shows where it is.
"""

from collections.abc import Sequence

import numpy as np

from intarsia.tensors import FloatArray

# Of the stream's length. A change counts as this at least, since the stream itself is rounded.
_LEAST_CHANGE, _LEAST_CHANGE_IN_16_BITS = 1e-3, 0.1


def stage_names(num_layers: int) -> list[str]:
    return ["the embedding table", *(f"layer {index}" for index in range(num_layers)), "the output head"]


def stage_errors(
    actual: Sequence[FloatArray], expected: Sequence[FloatArray], inputs: Sequence[FloatArray], precision: str
) -> list[FloatArray]:
    """Each stage's error in each row. A layer's is a share of what the layer changes, not of the stream."""
    least = _LEAST_CHANGE_IN_16_BITS if precision in ("bf16", "fp16") else _LEAST_CHANGE
    layers = [
        row_errors(ours, theirs, _change(theirs, given, least))
        for ours, theirs, given in zip(actual[1:-1], expected[1:-1], inputs[:-1], strict=True)
    ]
    logits = [each[-1] - each[-1].mean(axis=1, keepdims=True) for each in (actual, expected)]
    return [row_errors(actual[0], expected[0]), *layers, row_errors(*logits)]


def row_errors(actual: FloatArray, expected: FloatArray, sizes: FloatArray | None = None) -> FloatArray:
    """As shares of `sizes`, or else of the expected rows' lengths. Infinite in place of NaN."""
    sizes = np.linalg.norm(expected, axis=1) if sizes is None else sizes
    with np.errstate(all="ignore"):
        errors = np.linalg.norm(actual - expected, axis=1) / sizes.clip(np.finfo(np.float32).tiny)
    return np.where(np.isnan(errors), np.float32(np.inf), errors)


def _change(out: FloatArray, given: FloatArray, least: float) -> FloatArray:
    """The length of each row's part that is no multiple of its input, since some layers scale the stream."""
    units = given / np.linalg.norm(given, axis=1, keepdims=True).clip(np.finfo(np.float32).tiny)
    across = out - units * (out * units).sum(axis=1, keepdims=True)
    return np.asarray(np.maximum(np.linalg.norm(across, axis=1), least * np.linalg.norm(out, axis=1)))
