"""The fp32 values of the parts in a tower's description."""

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.tower_layers import (
    Averager,
    Limits,
    Linear,
    Norm,
    Patches,
    Positions,
    Probe,
    Resampler,
    Tokens,
)

Affine = tuple[FloatArray, FloatArray]  # weights, and a bias that may be all zeros

_AFTER_LAYER = re.compile(r"(?<=\d\.).*")


class TowerWeights:
    """Holds one layer at a time. Raises ConfigError for a tensor that is missing or has another shape."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.folder
        self._tensors: dict[str, NDArray[Any]] = {}

    def linear(self, part: Linear) -> Affine:
        def read(name: str, *inputs: int) -> FloatArray:
            if part.third is None:
                return self._read(name, part.outputs, *inputs)
            thirds = self._stored(name, 3 * part.outputs, *inputs).reshape(part.turns, 3, -1)
            return thirds[:, part.third].reshape(part.outputs, *inputs).astype(np.float32)

        if part.transposed:
            weights = self._read(part.weight, part.inputs, part.outputs).T
        else:
            weights = read(part.weight, part.inputs)
        if part.axial_head:
            weights = _paired_across_halves(weights, part.axial_head)
        return weights, read(part.bias) if part.bias else np.zeros(part.outputs, np.float32)

    def norm(self, part: Norm) -> Affine:
        weights = (
            self._read(f"{part.name}.weight", part.size) if part.name else np.ones(part.size, np.float32)
        )
        weights = (weights + np.float32(part.offset)) * np.float32(part.factor)
        if part.is_axial:
            weights = _paired_across_halves(weights, part.size)
        return weights, np.zeros_like(weights) if part.is_rms else self._read(f"{part.name}.bias", part.size)

    def limits(self, part: Limits | None) -> list[float]:
        """The least and the most of the inputs, and then of the outputs."""
        if part is None:
            return [-math.inf, math.inf] * 2
        names = (f"{part.name}.{side}_{end}" for side in ("input", "output") for end in ("min", "max"))
        return [float(self._read(name)) for name in names]

    def standardisation(self, part: Averager) -> Affine:
        """What multiplies a cell's mean, and what is then added."""
        size = part.norm.size
        if not part.standard:
            return np.full(size, part.factor, np.float32), np.zeros(size, np.float32)
        scale, bias = (self._read(part.standard + name, size) for name in ("scale", "bias"))
        return scale * np.float32(part.factor), -bias * scale

    def normalised(self, part: Norm, x: FloatArray) -> FloatArray:
        weights, bias = self.norm(part)
        centred = x if part.is_rms else x - x.mean(1, keepdims=True)
        standard: FloatArray = centred / np.sqrt(np.square(centred).mean(1, keepdims=True) + part.eps)
        return standard * weights + bias

    def convolution(self, patches: Patches) -> Affine:
        """The filters are [outputs, frames * size * size, 3], in the order of a patch's bytes."""
        part, frames = patches.linear, [patches.frames] if patches.frames else []
        if patches.is_flat:
            weights, bias = self.linear(part)
            return weights.reshape(part.outputs, -1, 3), bias
        filters = self._read(part.weight, part.outputs, 3, *frames, patches.size, patches.size)
        bias = self._read(part.bias, part.outputs) if part.bias else np.zeros(part.outputs, np.float32)
        return filters.reshape(part.outputs, 3, -1).transpose(0, 2, 1), bias

    def table(self, part: Positions, width: int, extra_rows: int = 0) -> FloatArray:
        if part.by_axis:
            return self._read(part.name, 2, part.side, width).reshape(-1, width)
        table = self._read(part.name, extra_rows + part.side**2, width)
        if not part.stretched_to:
            return table
        taps = _bicubic_taps(part.side, part.stretched_to)
        return (taps @ (taps @ table.reshape(part.side, -1)).reshape(-1, part.side, width)).reshape(-1, width)

    def positions(self, patches: Patches) -> FloatArray:
        """What is added to each row, a class token included. If pieces vary in size, the stored table."""
        assert patches.positions
        extra, width = int(bool(patches.class_token)), patches.linear.outputs
        table = self.table(patches.positions, width, extra)
        if patches.side:
            table[extra:] = by_cell(table[extra:].reshape(patches.side, patches.side, -1), patches.cell)
        if patches.class_token:
            table[0] += self._read(patches.class_token, width)
        return table

    def learned_queries(self, part: Resampler) -> FloatArray:
        """Already projected, since they do not depend on the image."""
        width = part.query_norm.size
        queries = self.normalised(part.query_norm, self.table(part.queries, width))
        weights, bias = self.linear(part.attention.query)
        return (queries + self.table(replace(part.positions, stretched_to=0), width)) @ weights.T + bias

    def probe_query(self, part: Probe) -> FloatArray:
        """[1, width], already projected."""
        weights, bias = self.linear(part.attention.query)
        return self._read(part.query, 1, 1, part.norm.size).reshape(1, -1) @ weights.T + bias

    def token_tables(self, part: Tokens) -> list[NDArray[Any]]:
        """Of words, positions and types. They keep the checkpoint's dtype, since the first may be huge."""
        words = self._stored(part.words, part.vocab_size, part.width)
        positions = self._stored(part.positions, part.num_positions, part.width)
        if not part.types:
            return [words, positions, np.zeros((1, part.width), np.float32)]
        return [words, positions, self._stored(part.types, part.num_types, part.width)]

    def _read(self, name: str, *shape: int) -> FloatArray:
        return self._stored(name, *shape).astype(np.float32)

    def _stored(self, name: str, *shape: int) -> NDArray[Any]:
        if name not in self._tensors:  # with the rest of its layer, since a pickle opens slowly
            self._tensors = dict(self._checkpoint.tensors(_AFTER_LAYER.sub("", name)))
        if name not in self._tensors:
            raise ConfigError(f"{self._folder} lacks the vision tensor {name}")
        if (tensor := self._tensors[name]).shape != shape:
            raise ConfigError(
                f"{name} in {self._folder} has the shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor


def by_cell(grid: NDArray[Any], cell: int) -> NDArray[Any]:
    """[side, side, ...] to [side * side, values]."""
    side = len(grid)
    cells = grid.reshape(side // cell, cell, side // cell, cell, *grid.shape[2:])
    return cells.swapaxes(1, 2).reshape(side**2, -1)


def _paired_across_halves(rows: FloatArray, head_size: int) -> FloatArray:
    """Swaps the middle quarters of each head, so that values that turn together lie half a head apart."""
    return rows.reshape(-1, 2, 2, head_size // 4, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _bicubic_taps(length: int, stretched: int) -> FloatArray:
    """[stretched, length]: Keys' cubic with a = -0.75, between the centres of entries, as in Torch."""
    taps = np.zeros((stretched, length), np.float32)
    for index in range(stretched):
        place = (index + 0.5) * length / stretched - 0.5
        for tap in range(math.floor(place) - 1, math.floor(place) + 3):
            gap = abs(place - tap)
            share = (1.25 * gap - 2.25) * gap**2 + 1 if gap <= 1 else -0.75 * (gap - 1) * (gap - 2) ** 2
            taps[index, min(max(tap, 0), length - 1)] += share
    return taps
