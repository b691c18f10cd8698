"""The kernel calls of a `NormedBlock` and an `Averager`."""

import math

import numpy as np

from intarsia.tensors import FloatArray
from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.normed_rows import (
    add_normalised,
    average_rows,
    clamp_to_records,
    gate_clamped,
    normalise_heads,
)
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Argument
from intarsia_runtime.models.tower_layers import Averager, GatedMlp, Linear, Norm, NormedBlock
from intarsia_vision.encoders.native.calls import ROWS_PER_TASK, Calls, Records

_INPUTS, _OUTPUTS = 0, 2  # where each one's limits are


class NormedCalls(Calls):
    def _normed_heads(self, part: NormedBlock, x: FloatArray) -> list[FloatArray]:
        """Queries, keys and values."""
        attention, outputs, limits = part.block.attention, [], None
        linears = attention.query, attention.key, attention.value
        for name, linear, norm in zip("qkv", linears, part.head_norms, strict=True):
            if limits != (limits := self._limits(linear, _INPUTS)):
                records = self._clamped(linear, part.block.attention_norm, x)
            outputs.append(out := self._floats(name, len(x), linear.outputs))
            self._multiply(linear, records, Finish.STORE, out)
            arguments = self._norm_of(norm, out) | self._limits(linear, _OUTPUTS)
            self._program.add(normalise_heads, len(x), ROWS_PER_TASK, heads=attention.num_heads, **arguments)
        return outputs

    def _gated(self, part: GatedMlp, norm: Norm, x: FloatArray) -> Records:
        """The inputs of `down`."""
        records, inner = self._clamped(part.gate, norm, x), self._records("inner", len(x), part.down.inputs)
        if not part.down.limits:
            self._multiply(part, records, Finish.GEGLU, inner)
            return inner
        width = len(self._weights[part]) // 2 * GROUP
        gates = ups = self._floats("gates", len(x), 2 * width)
        self._multiply(part, records, Finish.STORE, gates)
        if self._limits(part.gate, _INPUTS) != self._limits(part.up, _INPUTS):
            ups = self._floats("ups", len(x), 2 * width)
            self._multiply(part, self._clamped(part.up, norm, x), Finish.STORE, ups)
        sides = (part.gate, _OUTPUTS), (part.up, _OUTPUTS), (part.down, _INPUTS)
        limits = np.array([list(self._limits(*side).values()) for side in sides], np.float32)
        self._program.add(
            gate_clamped,
            len(x),
            ROWS_PER_TASK,
            gates=gates,
            ups=ups,
            width=width,
            limits=limits,
            out=inner,
            rows=len(x),
        )
        return inner

    def _add_normed(self, part: Linear, records: Records, norm: Norm, x: FloatArray) -> None:
        self._multiply(part, records, Finish.STORE, branch := self._floats("branch", len(x), part.outputs))
        arguments = self._norm_of(norm, branch) | self._limits(part, _OUTPUTS)
        self._program.add(add_normalised, len(x), ROWS_PER_TASK, adds=1, factor=1.0, out=x, **arguments)

    def _clamped(self, part: Linear, norm: Norm | None, source: FloatArray) -> Records:
        """The inputs of `part`."""
        records, rows = self._records("normalised", *source.shape), len(source)
        arguments = self._norm_of(norm, source) | self._limits(part, _INPUTS)
        self._program.add(clamp_to_records, rows, ROWS_PER_TASK, out=records, rows=rows, **arguments)
        return records

    def _averaged(self, part: Averager, x: FloatArray, each: int) -> Records:
        means = self._floats("means", len(x) // each, x.shape[1])
        shape: dict[str, Argument] = {"each": each, "width": x.shape[1], "affine": self._weights[part]}
        self._program.add(average_rows, len(means), ROWS_PER_TASK, source=x, out=means, **shape)
        return self._normalised(part.norm, means)

    def _norm_of(self, norm: Norm | None, source: FloatArray) -> dict[str, Argument]:
        size, weight, eps = (norm.size, self._weights[norm], norm.eps) if norm else (0, None, 0.0)
        return {"source": source, "width": source.shape[1], "size": size, "weight": weight, "eps": eps}

    def _limits(self, part: Linear, side: int) -> dict[str, Argument]:
        low, high = (
            self._weights[part.limits][0, side : side + 2].tolist() if part.limits else (-math.inf, math.inf)
        )
        return {"low": low, "high": high}
