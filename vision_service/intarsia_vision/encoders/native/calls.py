"""The kernel calls and buffers from which a tower's program is made."""

from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.kernels.dense_attention import HEAD_SIZES
from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES, padded
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.memory import allocate
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Program
from intarsia_runtime.kernels.rows import layer_norm, layer_norm_in_place, layer_norm_short, rms_norm
from intarsia_runtime.models.tower_layers import (
    Attention,
    Block,
    GatedMlp,
    Linear,
    Merger,
    Mlp,
    Norm,
    NormedBlock,
    Probe,
    Resampler,
    TextSpec,
    TowerSpec,
)
from intarsia_vision.encoders.native.packing import Part

Records = NDArray[np.int8]  # [groups, rows, RECORD_BYTES]

ROWS_PER_TASK = 32
_FINISHES: dict[str, Finish] = {
    "gelu": Finish.GELU,  # the tanh form is within 0.0005 of it, far less than int8 rounds by
    "gelu_pytorch_tanh": Finish.GELU,
    "quick_gelu": Finish.QUICK_GELU,
}


def require_kernels(spec: TowerSpec | TextSpec) -> None:
    """Raises Unsupported for a tower that the kernels cannot run."""
    for layer in spec.layers:
        if isinstance(layer, NormedBlock):
            if (size := layer.block.attention.head_size) not in HEAD_SIZES:
                raise Unsupported(f"it has no heads of {size} values")
            if layer.mlp.activation != "gelu_pytorch_tanh":
                raise Unsupported(f"it has no {layer.mlp.activation} gate in a block with norms on its heads")
        if isinstance(layer, Block | Resampler | Probe) and layer.attention.head_size not in HEAD_SIZES:
            raise Unsupported(f"it has no heads of {layer.attention.head_size} values")
        if isinstance(layer, Merger) and layer.depths:
            raise Unsupported("it reads one vision_feature_layer, and not a list")
        part = (
            layer.mlp
            if isinstance(layer, Block | Probe)
            else layer.projection
            if isinstance(layer, Merger)
            else None
        )
        if isinstance(part, Mlp) and part.activation not in _FINISHES:
            raise Unsupported(f"it has no {part.activation} activation")
        if isinstance(part, GatedMlp) and part.activation != "silu":
            raise Unsupported(f"it has no {part.activation} gate")


class Calls:
    def __init__(self, library: Library, weights: Mapping[Part, NDArray[Any]], is_short: bool) -> None:
        """`is_short`: the weights are packed for `short_products`. Such a tower has no RMS norm."""
        self._weights, self._program, self._is_short = weights, Program(library), is_short
        self._buffers: dict[tuple[object, ...], NDArray[Any]] = {}

    def _rows(self, most: int) -> int | str:
        """How many rows of a buffer that has `most` are in use."""
        return most

    def _queries_keys_values(self, part: Attention, records: Records) -> list[FloatArray]:
        queries, keys, values = (self._floats(name, records.shape[1], part.query.outputs) for name in "qkv")
        for linear, out in ((part.key, keys), (part.value, values), (part.query, queries)):
            self._multiply(linear, records, Finish.STORE, out)
        return [queries, keys, values]

    def _normalise_in_place(self, norm: Norm, x: FloatArray) -> None:
        shape = {"width": x.shape[1], "size": norm.size, "eps": norm.eps, "affine": self._weights[norm]}
        self._program.add(layer_norm_in_place, self._rows(len(x)), ROWS_PER_TASK, source=x, **shape)

    def _project(
        self, part: Linear | Mlp | GatedMlp, records: Records, finish: Finish, out: FloatArray
    ) -> None:
        if isinstance(part, Linear):
            self._multiply(part, records, finish, out)
            return
        inner = self._records("inner", records.shape[1], part.down.inputs)
        match part:
            case Mlp():
                self._multiply(part.up, records, _FINISHES[part.activation], inner)
            case GatedMlp():
                self._multiply(part, records, Finish.SWIGLU, inner)
            case _:
                assert_never(part)
        self._multiply(part.down, inner, finish, out)

    def _multiply(self, part: Part, records: Records, finish: Finish, out: NDArray[Any]) -> None:
        rows = self._rows(records.shape[1])
        self._program.multiply(records, rows, self._weights[part], finish, out, self._is_short)

    def _normalised(self, norm: Norm | None, source: FloatArray) -> Records:
        """Without a norm, rows are only rounded."""
        records = self._records("normalised", *source.shape)
        self._normalise(norm, source, None, records)
        return records

    def _normalise(
        self, norm: Norm | None, source: FloatArray, picks: NDArray[np.int32] | None, out: Records
    ) -> None:
        rows, width = self._rows(out.shape[1]), source.shape[1]
        size, eps, affine = (norm.size, norm.eps, self._weights[norm]) if norm else (width, 0.0, None)
        usual = layer_norm_short if self._is_short else layer_norm
        kernel, name = (rms_norm, "weight") if norm and norm.is_rms else (usual, "affine")
        shape = {"width": width, "size": size, "eps": eps, "rows": rows, name: affine}
        self._program.add(kernel, rows, ROWS_PER_TASK, source=source, picks=picks, out=out, **shape)

    def _floats(self, name: str, rows: int, width: int) -> FloatArray:
        return self._buffer(name, (rows, padded(width)), np.float32)

    def _records(self, name: str, rows: int, width: int) -> Records:
        return self._buffer(name, (padded(width) // GROUP, rows, RECORD_BYTES), np.int8)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        """Layers that ask for the same name and shape share it."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = allocate(shape, dtype)
        return self._buffers[name, shape]
