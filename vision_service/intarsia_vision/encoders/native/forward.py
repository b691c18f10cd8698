"""A described tower as one program of kernel calls, with its buffers."""

from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.kernels.dense_attention import (
    attend_densely,
    bundle_keys,
    bundle_words,
    runs_of,
)
from intarsia_runtime.kernels.float_products import add_float_products
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.products import TASK_ROWS, Finish
from intarsia_runtime.kernels.program import Argument, Team
from intarsia_runtime.kernels.rows import blend_rows
from intarsia_runtime.models.tower_layers import (
    Attention,
    Averager,
    Block,
    ClassRow,
    Linear,
    Merger,
    Mlp,
    Norm,
    NormedBlock,
    Probe,
    Resampler,
    TowerSpec,
)
from intarsia_vision.encoders.native.calls import ROWS_PER_TASK, Records
from intarsia_vision.encoders.native.normed_calls import NormedCalls
from intarsia_vision.encoders.native.packing import MID_GREY, Part
from intarsia_vision.encoders.native.pieces import Piece


class Forward(NormedCalls):
    """For all pieces with the same number of patches and the same windows as `piece`."""

    def __init__(
        self,
        library: Library,
        spec: TowerSpec,
        weights: Mapping[Part, NDArray[Any]],
        piece: Piece,
        is_short: bool,
    ) -> None:
        super().__init__(library, weights, is_short)
        self._spec = spec
        self._count, self._windows = len(piece.patches), piece.windows
        self._presets: list[tuple[FloatArray, FloatArray]] = []  # buffers, and what they hold at the start
        self._slots: dict[int, FloatArray] = {}
        rows = self._count + bool(spec.patches.class_token)
        self._pixels = self._floats("pixels", rows, spec.patches.linear.inputs)
        self._x = self._floats("stream", rows, spec.width)
        self._embed()
        for layer in spec.layers:
            match layer:
                case Norm():
                    self._normalise_in_place(layer, self._x)
                case Block():
                    self._self_attention(layer.attention, self._normalised(layer.attention_norm, self._x))
                    self._project(layer.mlp, self._normalised(layer.mlp_norm, self._x), Finish.ADD, self._x)
                case NormedBlock():
                    self._normed_block(layer)
                case Averager():
                    self._emit(0, layer.projection, self._averaged(layer, self._x, spec.patches.cell**2))
                case Merger():
                    self._emit(layer.slot, layer.projection, self._cells(layer.norm))
                case Resampler():
                    self._resample(layer)
                case Probe():
                    self._probe(layer)
                case ClassRow():
                    self._emit(0, layer.projection, self._normalised(layer.norm, self._x[:1]))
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
            self._program.add(blend_rows, len(x), ROWS_PER_TASK, width=x.shape[1], out=x, **taps)
        if self._spec.gives_vector:
            matrix, shape = self._weights[patches], {"depth": self._pixels.shape[1], "out_width": x.shape[1]}
            self._program.add(
                add_float_products,
                len(x),
                TASK_ROWS,
                len(matrix),
                inputs=self._pixels,
                matrix=matrix,
                out=x,
                **shape,
            )
            return
        finish = Finish.ADD if patches.positions else Finish.STORE
        self._multiply(patches, self._normalised(None, self._pixels), finish, x)

    def _self_attention(self, part: Attention, records: Records) -> None:
        queries, keys, values = self._queries_keys_values(part, records)
        self._attend(part, self._windows if part.window else [len(self._x)], queries, keys, values)
        self._multiply(part.out, self._normalised(None, queries), Finish.ADD, self._x)

    def _normed_block(self, part: NormedBlock) -> None:
        attention, x = part.block.attention, self._x
        queries, keys, values = self._normed_heads(part, x)
        self._attend(attention, [len(x)], queries, keys, values)
        self._add_normed(
            attention.out, self._clamped(attention.out, None, queries), part.attention_out_norm, x
        )
        self._add_normed(part.mlp.down, self._gated(part.mlp, part.block.mlp_norm, x), part.mlp_out_norm, x)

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

    def _probe(self, part: Probe) -> None:
        attention, width, x = part.attention, part.norm.size, self._x
        query, pooled = (self._floats(name, 1, width) for name in ("learned", "pooled"))
        keys, values = (self._floats(name, len(x), width) for name in "kv")
        self._presets.append((query, self._weights[part]))
        records = self._normalised(part.patch_norm, x)
        self._multiply(attention.key, records, Finish.STORE, keys)
        self._multiply(attention.value, records, Finish.STORE, values)
        self._attend(attention, [len(x)], query, keys, values)
        self._multiply(attention.out, self._normalised(None, query), Finish.STORE, pooled)
        self._project(part.mlp, self._normalised(part.norm, pooled), Finish.ADD, pooled)
        self._slots[0] = pooled[:, :width]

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
