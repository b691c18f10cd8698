"""A described tower's weights as the kernels read them, and the build that packs them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.checkpoints.tower_weights import Affine, TowerWeights
from intarsia_runtime.kernels.formats import (
    GROUP,
    Matrix,
    block_type,
    groups_in,
    pack_bias,
    pack_weights,
    padded,
)
from intarsia_runtime.kernels.memory import Layout, create_arrays, map_arrays
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.text_tower import TextTower, Tower
from intarsia_runtime.models.tower_layers import (
    Averager,
    Block,
    ClassRow,
    GatedMlp,
    Limits,
    Linear,
    Merger,
    Mlp,
    Norm,
    NormedBlock,
    Patches,
    Positions,
    Probe,
    Resampler,
    TextSpec,
    Tokens,
    TowerLayer,
    TowerSpec,
)
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_vision.encoders.checks import REFERENCE
from intarsia_vision.encoders.native.numpy_tower import NumpyLayers, NumpyTower
from intarsia_vision.encoders.native.pieces import piece_of

_WEIGHTS_FILE = "weights.bin"
MID_GREY = 127.5  # the caller subtracts this from each byte; the rest of the normalisation is in the weights

# Each has one array. That of a `GatedMlp` alternates blocks of its gate and of `up`.
Part: TypeAlias = Patches | Tokens | Positions | Probe | Norm | Linear | GatedMlp | Limits | Averager


@dataclass(frozen=True)
class _Source:
    family: Tower
    weights: TowerWeights
    is_short: bool


@dataclass(frozen=True)
class _Entry:
    part: Part
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fill: Callable[[NDArray[Any], _Source], None]


def build(folder: Path, family: Tower, spec: TowerSpec | TextSpec, is_short: bool) -> None:
    source = _Source(family, TowerWeights(family.checkpoint), is_short)
    with create_arrays(folder / _WEIGHTS_FILE, _layout(spec)) as arrays:
        for entry, array in zip(_entries(spec), arrays.values(), strict=True):
            entry.fill(array, source)
    if isinstance(family, TextTower):
        embedding = NumpyLayers(source.weights).encode_texts(family.spec, family.sample_pack())
        np.savez(folder / REFERENCE, embedding=embedding)
        return
    assert isinstance(spec, TowerSpec)
    pixels = sample_pixels(*family.sample_piece_sizes()[0], seed=1)
    piece = piece_of(spec.patches, stack_inputs(family, [pixels]))
    np.savez(
        folder / REFERENCE, pixels=pixels, embedding=NumpyTower(family, spec, source.weights).encode(piece)
    )


def load(folder: Path, spec: TowerSpec | TextSpec) -> dict[Part, NDArray[Any]]:
    arrays = map_arrays(folder / _WEIGHTS_FILE, _layout(spec))
    return {entry.part: array for entry, array in zip(_entries(spec), arrays.values(), strict=True)}


def _layout(spec: TowerSpec | TextSpec) -> Layout:
    return {str(index): (entry.dtype, entry.shape) for index, entry in enumerate(_entries(spec))}


def _entries(spec: TowerSpec | TextSpec) -> Iterator[_Entry]:
    """In the order in which a pass reads them."""
    yield from [_tokens(spec.tokens)] if isinstance(spec, TextSpec) else _patches(spec)
    for layer in spec.layers:
        yield from _layer(layer, spec.width, 1 if isinstance(spec, TextSpec) else spec.patches.cell)


def _layer(layer: TowerLayer, width: int, cell: int) -> Iterator[_Entry]:
    match layer:
        case Norm():
            yield _norm(layer)
        case Block(attention=attention):
            yield _norm(layer.attention_norm)
            yield from map(_matrix, (attention.query, attention.key, attention.value, attention.out))
            yield _norm(layer.mlp_norm)
            yield from _projection(layer.mlp)
        case NormedBlock(block=block, mlp=mlp):
            yield from _layer(block, width, cell)
            yield from map(_norm, (*layer.head_norms, layer.attention_out_norm, layer.mlp_out_norm))
            heads = block.attention
            for part in (heads.query, heads.key, heads.value, heads.out, mlp.gate, mlp.up, mlp.down):
                yield from [_limits(part.limits)] if part.limits else []
        case Averager():
            yield _table(layer, 2, width, lambda source: np.stack(source.weights.standardisation(layer)))
            yield from (_norm(layer.norm), _matrix(layer.projection))
        case Merger():
            if layer.norm:
                yield _norm(layer.norm, layer.norm.size // width)
            yield from _projection(layer.projection, cell**2)
        case Resampler():
            yield from _resampler(layer)
        case Probe(attention=attention):
            yield _table(layer, 1, width, lambda source: source.weights.probe_query(layer))
            yield from map(_norm, (layer.patch_norm, layer.norm))
            yield from map(_matrix, (attention.key, attention.value, attention.out))
            yield from _projection(layer.mlp)
        case ClassRow():
            yield from (_norm(layer.norm), _matrix(layer.projection))
        case _:
            assert_never(layer)


def _tokens(part: Tokens) -> _Entry:
    """Its three tables, one below another."""

    def fill(array: NDArray[np.float16], source: _Source) -> None:
        np.concatenate(source.weights.token_tables(part), out=array[:, : part.width], casting="unsafe")

    rows = part.vocab_size + part.num_positions + part.num_types
    return _Entry(part, np.dtype(np.float16), (rows, padded(part.width)), fill)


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
        pack_weights(blocks, _spread(weights, runs), source.is_short)
        pack_bias(blocks, bias)

    return _Entry(part, block_type(runs * padded(part.inputs // runs)), (groups_in(part.outputs),), fill)


def _norm(part: Norm, runs: int = 1) -> _Entry:
    def fill(array: FloatArray, source: _Source) -> None:
        array[:] = _spread(np.stack(source.weights.norm(part)), runs)

    return _Entry(part, np.dtype(np.float32), (2, runs * padded(part.size // runs)), fill)


def _limits(part: Limits) -> _Entry:
    return _table(part, 1, 4, lambda source: np.array(source.weights.limits(part), np.float32))


def _table(part: Part, rows: int, width: int, values: Callable[[_Source], FloatArray]) -> _Entry:
    def fill(array: FloatArray, source: _Source) -> None:
        array[:, :width] = values(source)

    return _Entry(part, np.dtype(np.float32), (rows, padded(width)), fill)


def _spread(rows: FloatArray, runs: int) -> FloatArray:
    """For inputs that are `runs` patches side by side, each padded to whole groups."""
    size = rows.shape[1] // runs
    return np.pad(rows.reshape(-1, size), ((0, 0), (0, padded(size) - size))).reshape(len(rows), -1)


def _patches(spec: TowerSpec) -> Iterator[_Entry]:
    """An embedder's filters stay in fp32, since rounding them and the pixels would be most of its error."""
    part = spec.patches

    def filters_and_bias(source: _Source) -> Affine:
        assert isinstance(source.family, TowerFamily)
        filters, bias = source.weights.convolution(part)
        mean, std = 255 * np.array([source.family.pixel_mean, source.family.pixel_std], np.float32)
        filters = filters / std
        return filters.reshape(len(bias), -1), bias + (filters * (MID_GREY - mean)).sum(axis=(1, 2))

    def fill(blocks: Matrix, source: _Source) -> None:
        filters, bias = filters_and_bias(source)
        pack_weights(blocks, filters)
        pack_bias(blocks, bias)

    def fill_floats(array: FloatArray, source: _Source) -> None:
        filters, _ = filters_and_bias(source)
        whole = np.pad(filters, [(0, -size % GROUP) for size in filters.shape])
        array[:] = whole.reshape(len(array), GROUP, -1).swapaxes(1, 2)

    def positions(source: _Source) -> FloatArray:
        table = source.weights.positions(part)
        if spec.gives_vector:
            table += filters_and_bias(source)[1]
        if part.class_token:  # its row goes through the patches' product too, as zeros
            table[0] -= filters_and_bias(source)[1]
        return table

    if table := part.positions:
        rows = table.rows + bool(part.class_token)
        yield _table(table, rows, part.linear.outputs, positions)
    groups = groups_in(part.linear.outputs)
    if spec.gives_vector:
        yield _Entry(part, np.dtype(np.float32), (groups, padded(part.linear.inputs), GROUP), fill_floats)
    else:
        yield _Entry(part, block_type(part.linear.inputs), (groups,), fill)
