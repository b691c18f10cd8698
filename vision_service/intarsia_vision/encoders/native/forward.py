"""A described tower as one program of kernel calls, with its buffers."""

from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.kernels.dense_attention import (
    HEAD_SIZES,
    attend_densely,
    bundle_keys,
    bundle_words,
    runs_of,
)
from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES, padded
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.memory import allocate
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Argument, Program, Team
from intarsia_runtime.kernels.rows import blend_rows, layer_norm, layer_norm_in_place, rms_norm
from intarsia_runtime.models.tower_layers import (
    Attention,
    Block,
    GatedMlp,
    Linear,
    Merger,
    Mlp,
    Norm,
    Resampler,
    TowerSpec,
)
from intarsia_vision.encoders.native.packing import MID_GREY, Part
from intarsia_vision.encoders.native.pieces import Piece

Records = NDArray[np.int8]  # [groups, rows, RECORD_BYTES]

_ROWS_PER_TASK = 32
_FINISHES: dict[str, Finish] = {
    "gelu": Finish.GELU,  # the tanh form is within 0.0005 of it, far less than int8 rounds by
    "gelu_pytorch_tanh": Finish.GELU,
    "quick_gelu": Finish.QUICK_GELU,
}


def require_kernels(spec: TowerSpec) -> None:
    """Raises Unsupported for a tower that the kernels cannot run."""
    for layer in spec.layers:
        if isinstance(layer, Block | Resampler) and layer.attention.head_size not in HEAD_SIZES:
            raise Unsupported(f"it has no heads of {layer.attention.head_size} values")
        if isinstance(layer, Merger) and layer.depths:
            raise Unsupported("it reads one vision_feature_layer, and not a list")
        part = (
            layer.mlp if isinstance(layer, Block) else layer.projection if isinstance(layer, Merger) else None
        )
        if isinstance(part, Mlp) and part.activation not in _FINISHES:
            raise Unsupported(f"it has no {part.activation} activation")
        if isinstance(part, GatedMlp) and part.activation != "silu":
            raise Unsupported(f"it has no {part.activation} gate")


class Forward:
    """For all pieces with the same number of patches and the same windows as `piece`."""

    def __init__(
        self, library: Library, spec: TowerSpec, weights: Mapping[Part, NDArray[Any]], piece: Piece
    ) -> None:
        self._spec, self._weights, self._program = spec, weights, Program(library)
        self._count, self._windows = len(piece.patches), piece.windows
        self._buffers: dict[tuple[object, ...], NDArray[Any]] = {}
        self._presets: list[tuple[FloatArray, FloatArray]] = []  # buffers, and what they hold at the start
        self._slots: dict[int, FloatArray] = {}
        rows = self._count + bool(spec.patches.class_token)
        self._pixels = self._floats("pixels", rows, spec.patches.linear.inputs)
        self._x = self._floats("stream", rows, spec.width)
        self._embed()
        for layer in spec.layers:
            match layer:
                case Norm():
                    shape = {"width": self._x.shape[1], "size": layer.size, "eps": layer.eps}
                    self._program.add(
                        layer_norm_in_place,
                        rows,
                        _ROWS_PER_TASK,
                        source=self._x,
                        affine=weights[layer],
                        **shape,
                    )
                case Block():
                    self._self_attention(layer.attention, self._normalised(layer.attention_norm, self._x))
                    self._project(layer.mlp, self._normalised(layer.mlp_norm, self._x), Finish.ADD, self._x)
                case Merger():
                    self._emit(layer.slot, layer.projection, self._cells(layer.norm))
                case Resampler():
                    self._resample(layer)
                case _:
                    assert_never(layer)

    def fits(self, piece: Piece) -> bool:
        return (len(piece.patches), piece.windows) == (self._count, self._windows)

    def run(self, team: Team, piece: Piece) -> FloatArray:
        """[rows, width], in memory of its own."""
        pixels = self._pixels[-self._count :, : self._spec.patches.linear.inputs]
        np.subtract(piece.patches, np.float32(MID_GREY), out=pixels)
        for buffer, values in self._presets:
            buffer[:] = values
        named = {"angles": piece.angles, "corners": piece.corners, "corner_weights": piece.corner_weights}
        team.run(self._program, {name: array for name, array in named.items() if array is not None})
        embedding = np.hstack([self._slots[slot] for slot in sorted(self._slots)])[self._spec.skipped_rows :]
        return embedding if piece.cells is None else embedding[piece.cells]

    def _embed(self) -> None:
        patches, x = self._spec.patches, self._x
        if patches.positions and patches.side:
            self._presets.append((x, self._weights[patches.positions]))
        elif patches.positions:
            taps: dict[str, Argument] = {
                "table": self._weights[patches.positions],
                "picks": "corners",
                "shares": "corner_weights",
            }
            self._program.add(blend_rows, len(x), _ROWS_PER_TASK, width=x.shape[1], out=x, **taps)
        finish = Finish.ADD if patches.positions else Finish.STORE
        self._multiply(patches, self._normalised(None, self._pixels), finish, x)

    def _self_attention(self, part: Attention, records: Records) -> None:
        rows = len(self._x)
        queries, keys, values = (self._floats(name, rows, part.query.outputs) for name in "qkv")
        for linear, out in ((part.key, keys), (part.value, values), (part.query, queries)):
            self._multiply(linear, records, Finish.STORE, out)
        self._attend(part, self._windows if part.window else [rows], queries, keys, values)
        self._multiply(part.out, self._normalised(None, queries), Finish.ADD, self._x)

    def _attend(
        self,
        part: Attention,
        segments: Sequence[int],
        queries: FloatArray,
        keys: FloatArray,
        values: FloatArray,
    ) -> None:
        """The result takes the place of `queries`."""
        heads, key_runs = part.num_heads, runs_of(segments)
        runs = key_runs if len(queries) == len(keys) else runs_of(segments, len(queries))
        shared = {
            "angles": "angles" if part.rotary else None,
            "stride": keys.shape[1],
            "size": part.head_size,
            "bundles": self._buffer(
                "bundles", (heads, len(key_runs), bundle_words(part.head_size)), np.int32
            ),
        }
        count, add = len(key_runs), self._program.add
        add(bundle_keys, count, 1, heads, keys=keys, values=values, runs=key_runs, num_runs=count, **shared)
        add(attend_densely, heads, 1, len(runs), queries=queries, runs=runs, num_bundles=count, **shared)

    def _resample(self, part: Resampler) -> None:
        attention, width, x = part.attention, part.norm.size, self._x
        queries, pooled = (self._floats(name, part.queries.side**2, width) for name in ("learned", "pooled"))
        wide, keys, values = (self._floats(name, len(x), width) for name in ("wide", "keys", "values"))
        self._presets += [(queries, self._weights[part.queries]), (keys, self._weights[part.positions])]
        if part.widen:
            self._multiply(part.widen, self._normalised(None, x), Finish.STORE, wide)
        records = self._normalised(part.patch_norm, wide if part.widen else x)
        self._multiply(attention.key, records, Finish.ADD, keys)
        self._multiply(attention.value, records, Finish.STORE, values)
        self._attend(attention, [len(x)], queries, keys, values)
        self._multiply(attention.out, self._normalised(None, queries), Finish.STORE, pooled)
        self._emit(0, part.projection, self._normalised(part.norm, pooled))

    def _cells(self, norm: Norm | None) -> Records:
        """A row for each cell."""
        x, patches = self._x, self._spec.patches.cell**2
        cells = x.reshape(len(x) // patches, -1)
        if not norm or norm.size != self._spec.width:
            return self._normalised(norm, cells)
        records = self._records("normalised", len(cells), cells.shape[1])
        for place, groups in enumerate(np.split(records, patches)):
            self._normalise(norm, x, np.arange(place, len(x), patches, dtype=np.int32), groups)
        return records

    def _emit(self, slot: int, part: Linear | Mlp, records: Records) -> None:
        width = (part.down if isinstance(part, Mlp) else part).outputs
        out = self._floats(f"slot {slot}", records.shape[1], width)
        self._project(part, records, Finish.STORE, out)
        self._slots[slot] = out[:, :width]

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
        self._program.multiply(records, records.shape[1], self._weights[part], finish, out)

    def _normalised(self, norm: Norm | None, source: FloatArray) -> Records:
        """Without a norm, rows are only rounded."""
        records = self._records("normalised", *source.shape)
        self._normalise(norm, source, None, records)
        return records

    def _normalise(
        self, norm: Norm | None, source: FloatArray, picks: NDArray[np.int32] | None, out: Records
    ) -> None:
        rows, width = out.shape[1], source.shape[1]
        size, eps, affine = (norm.size, norm.eps, self._weights[norm]) if norm else (width, 0.0, None)
        kernel, name = (rms_norm, "weight") if norm and norm.is_rms else (layer_norm, "affine")
        shape = {"width": width, "size": size, "eps": eps, "rows": rows, name: affine}
        self._program.add(kernel, rows, _ROWS_PER_TASK, source=source, picks=picks, out=out, **shape)

    def _floats(self, name: str, rows: int, width: int) -> FloatArray:
        return self._buffer(name, (rows, padded(width)), np.float32)

    def _records(self, name: str, rows: int, width: int) -> Records:
        return self._buffer(name, (padded(width) // GROUP, rows, RECORD_BYTES), np.int8)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
        """Layers that ask for the same name and shape share it."""
        if (name, shape) not in self._buffers:
            self._buffers[name, shape] = allocate(shape, dtype)
        return self._buffers[name, shape]
