"""A described text tower as one program of kernel calls, for packs of any size."""

from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.kernels.dense_attention import runs_of
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Team
from intarsia_runtime.kernels.rows import sum_table_rows
from intarsia_runtime.kernels.text_attention import attend_in_texts
from intarsia_runtime.models.text_tower import TextTower
from intarsia_runtime.models.tower_layers import Attention, Block, Norm
from intarsia_vision.encoders.base import Inputs
from intarsia_vision.encoders.native.calls import ROWS_PER_TASK, Calls, Records
from intarsia_vision.encoders.native.packing import Part


class TextForward(Calls):
    def __init__(
        self, library: Library, tower: TextTower, weights: Mapping[Part, NDArray[Any]], is_short: bool
    ) -> None:
        super().__init__(library, weights, is_short)
        tokens = tower.spec.tokens
        self._width = tokens.width
        self._sizes = np.array([tokens.vocab_size, tokens.num_positions, tokens.num_types], np.int32)
        self._first_rows = np.cumsum(self._sizes, dtype=np.int32) - self._sizes  # of the three tables
        x = self._x = self._floats("stream", tower.most_tokens, tokens.width)
        table = weights[tokens].view(np.int8)
        self._program.add(
            sum_table_rows, "rows", ROWS_PER_TASK, table=table, picks="picks", width=x.shape[1], out=x
        )
        for layer in tower.spec.layers:
            match layer:
                case Norm():
                    self._normalise_in_place(layer, x)
                case Block(norms_after=True):
                    self._self_attention(layer.attention, self._normalised(None, x))
                    self._normalise_in_place(layer.attention_norm, x)
                    self._project(layer.mlp, self._normalised(None, x), Finish.ADD, x)
                    self._normalise_in_place(layer.mlp_norm, x)
                case Block():
                    self._self_attention(layer.attention, self._normalised(layer.attention_norm, x))
                    self._project(layer.mlp, self._normalised(layer.mlp_norm, x), Finish.ADD, x)
                case _:
                    assert_never(layer)

    def run(self, team: Team, pack: Inputs) -> FloatArray:
        """[texts, width]. Each text is pooled by itself, so that the order of its sums never changes."""
        tokens, lengths = pack["tokens"], np.bincount(pack["owners"]).tolist()
        if len(tokens) > len(self._x) or tokens.min() < 0 or (tokens >= self._sizes).any():
            raise ValueError("the pack is too large, or has a token that the model's tables lack")
        runs = runs_of(lengths)
        picks = tokens + self._first_rows
        team.run(self._program, {"rows": len(tokens), "picks": picks, "runs": runs, "num_runs": len(runs)})
        pooled, start = np.empty((len(lengths), self._width), np.float32), 0
        for out, shares, length in zip(pooled, pack["shares"], lengths, strict=True):
            own = slice(start, start := start + length)
            np.einsum("t,tw->w", shares[own], self._x[own, : self._width], out=out)
        return pooled

    def _rows(self, most: int) -> int | str:
        return "rows"

    def _self_attention(self, part: Attention, records: Records) -> None:
        queries, keys, values = self._queries_keys_values(part, records)
        self._program.add(
            attend_in_texts,
            part.num_heads,
            1,
            "num_runs",
            queries=queries,
            keys=keys,
            values=values,
            stride=keys.shape[1],
            size=part.head_size,
            runs="runs",
            is_causal=int(part.is_causal),
        )
        self._multiply(part.out, self._normalised(None, queries), Finish.ADD, self._x)
