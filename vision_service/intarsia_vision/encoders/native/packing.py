"""A described tower's weights as the kernels read them, and the build that packs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.checkpoints.tower_weights import Affine, TowerWeights
from intarsia_runtime.kernels.formats import Matrix, block_type, groups_in, pack_bias, pack_weights, padded
from intarsia_runtime.kernels.memory import Layout, create_arrays, map_arrays
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.tower_layers import (
    Block,
    GatedMlp,
    Linear,
    Merger,
    Mlp,
    Norm,
    Patches,
    Positions,
    Resampler,
    TowerSpec,
)
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_vision.encoders.checks import REFERENCE
from intarsia_vision.encoders.native.numpy_tower import NumpyTower
from intarsia_vision.encoders.native.pieces import piece_of

_WEIGHTS_FILE = "weights.bin"
MID_GREY = 127.5  # the caller subtracts this from each byte; the rest of the normalisation is in the weights

# Each has one array. That of a `GatedMlp` alternates blocks of its gate and of `up`.
Part: TypeAlias = Patches | Positions | Norm | Linear | GatedMlp


@dataclass(frozen=True)
class _Source:
    family: TowerFamily
    spec: TowerSpec
    weights: TowerWeights


@dataclass(frozen=True)
class _Entry:
    part: Part
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fill: Callable[[NDArray[Any], _Source], None]


def build(folder: Path, family: TowerFamily, spec: TowerSpec) -> None:
    source = _Source(family, spec, TowerWeights(family.checkpoint))
    with create_arrays(folder / _WEIGHTS_FILE, _layout(spec)) as arrays:
        for entry, array in zip(_entries(spec), arrays.values(), strict=True):
            entry.fill(array, source)
    pixels = sample_pixels(*family.sample_piece_sizes()[0], seed=1)
    piece = piece_of(spec.patches, stack_inputs(family, [pixels]))
    np.savez(
        folder / REFERENCE, pixels=pixels, embedding=NumpyTower(family, spec, source.weights).encode(piece)
    )


def load(folder: Path, spec: TowerSpec) -> dict[Part, NDArray[Any]]:
    arrays = map_arrays(folder / _WEIGHTS_FILE, _layout(spec))
    return {entry.part: array for entry, array in zip(_entries(spec), arrays.values(), strict=True)}


def _layout(spec: TowerSpec) -> Layout:
    return {str(index): (entry.dtype, entry.shape) for index, entry in enumerate(_entries(spec))}


def _entries(spec: TowerSpec) -> Iterator[_Entry]:
    """In the order in which a pass reads them."""
    patches, width = spec.patches, spec.width
    if positions := patches.positions:
        rows = (positions.stretched_to or positions.side) ** 2 + bool(patches.class_token)
        yield _table(positions, rows, width, _positions)
    yield _Entry(patches, block_type(patches.linear.inputs), (groups_in(width),), _fill_patches)
    for layer in spec.layers:
        match layer:
            case Norm():
                yield _norm(layer)
            case Block(attention=attention):
                yield _norm(layer.attention_norm)
                yield from map(_matrix, (attention.query, attention.key, attention.value, attention.out))
                yield _norm(layer.mlp_norm)
                yield from _projection(layer.mlp)
            case Merger():
                if layer.norm:
                    yield _norm(layer.norm, layer.norm.size // width)
                yield from _projection(layer.projection, patches.cell**2)
            case Resampler():
                yield from _resampler(layer)
            case _:
                assert_never(layer)


def _projection(part: Linear | Mlp | GatedMlp, runs: int = 1) -> list[_Entry]:
    match part:
        case Linear():
            return [_matrix(part, runs)]
        case Mlp():
            return [_matrix(part.up, runs), _matrix(part.down)]
        case GatedMlp():
            gate, up = _matrix(part.gate, runs), _matrix(part.up, runs)

            def fill(blocks: Matrix, source: _Source) -> None:
                gate.fill(blocks[0::2], source)
                up.fill(blocks[1::2], source)

            return [_Entry(part, gate.dtype, (2 * gate.shape[0],), fill), _matrix(part.down)]
        case _:
            assert_never(part)


def _resampler(part: Resampler) -> Iterator[_Entry]:
    """Its two tables are stored after their projections."""
    attention, width = part.attention, part.norm.size

    def queries(source: _Source) -> FloatArray:
        return source.weights.learned_queries(part)

    def key_positions(source: _Source) -> FloatArray:
        return source.weights.table(part.positions, width) @ source.weights.linear(attention.key)[0].T

    if part.widen:
        yield _matrix(part.widen)
    yield _table(part.queries, part.queries.side**2, width, queries)
    yield _table(part.positions, part.positions.stretched_to**2, width, key_positions)
    yield from map(_norm, (part.patch_norm, part.norm))
    yield from map(_matrix, (attention.key, attention.value, attention.out, part.projection))


def _matrix(part: Linear, runs: int = 1) -> _Entry:
    def fill(blocks: Matrix, source: _Source) -> None:
        weights, bias = source.weights.linear(part)
        pack_weights(blocks, _spread(weights, runs))
        pack_bias(blocks, bias)

    return _Entry(part, block_type(runs * padded(part.inputs // runs)), (groups_in(part.outputs),), fill)


def _norm(part: Norm, runs: int = 1) -> _Entry:
    def fill(array: FloatArray, source: _Source) -> None:
        array[:] = _spread(np.stack(source.weights.norm(part)), runs)

    return _Entry(part, np.dtype(np.float32), (2, runs * padded(part.size // runs)), fill)


def _table(part: Positions, rows: int, width: int, values: Callable[[_Source], FloatArray]) -> _Entry:
    def fill(array: FloatArray, source: _Source) -> None:
        array[:, :width] = values(source)

    return _Entry(part, np.dtype(np.float32), (rows, padded(width)), fill)


def _spread(rows: FloatArray, runs: int) -> FloatArray:
    """For inputs that are `runs` patches side by side, each padded to whole groups."""
    size = rows.shape[1] // runs
    return np.pad(rows.reshape(-1, size), ((0, 0), (0, padded(size) - size))).reshape(len(rows), -1)


def _patch_filters(source: _Source) -> Affine:
    filters, bias = source.weights.convolution(source.spec.patches)
    mean, std = 255 * np.array([source.family.pixel_mean, source.family.pixel_std], np.float32)
    filters = filters / std
    return filters.reshape(len(bias), -1), bias + (filters * (MID_GREY - mean)).sum(axis=(1, 2))


def _fill_patches(blocks: Matrix, source: _Source) -> None:
    filters, bias = _patch_filters(source)
    pack_weights(blocks, filters)
    pack_bias(blocks, bias)


def _positions(source: _Source) -> FloatArray:
    table = source.weights.positions(source.spec.patches)
    if source.spec.patches.class_token:  # its row goes through the patches' product too, as zeros
        table[0] -= _patch_filters(source)[1]
    return table
