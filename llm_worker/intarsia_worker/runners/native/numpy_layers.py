"""What the kernels compute for a decoder's layer, in fp32 NumPy, so that their self-check needs no Torch."""

from dataclasses import dataclass, field
from typing import Any, assert_never

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray
from intarsia_runtime.models.layers import (
    Attention,
    DeltaNet,
    DenseAndExperts,
    Experts,
    Layer,
    LayerInput,
    Part,
    RmsNorm,
    SwiGlu,
)

Array = NDArray[Any]

_SLAB_VALUES = 1 << 18  # converted to fp32 at a time, so that they stay in the cache
_LENGTH_EPS = 1e-6


@dataclass
class NumpyLayer:
    """One sequence from its start, [tokens, hidden_size]."""

    layer: Layer
    angles: FloatArray  # [tokens, rotary_size / 2]
    weights: dict[str, list[Array]] = field(default_factory=dict)  # each one's parts, in order
    keys_and_values: list[Array] = field(default_factory=list)  # given, if the layer borrows them
    embedded: Any = None  # these two are for an input of its own
    table_rows: Any = None

    def add(self, name: str, norm: RmsNorm | None, part: Part, stream: Array) -> Array:
        """The stream after one of `Layer.parts`."""
        out = self._apply(part, self._norm(norm, stream, f"{name}_norm") if norm else stream, stream)
        if self.layer.out_norm:
            out = self._norm(self.layer.out_norm, out, f"{name}_out_norm")
        is_last = name == self.layer.parts[-1][0]
        total: Array = stream + out
        return total * self._vector("scale") if is_last and self.layer.is_scaled else total

    def _apply(self, part: Part, rows: Array, stream: Array) -> Array:
        match part:
            case Attention():
                return self._attention(part, rows)
            case DeltaNet():
                return self._delta_net(part, rows)
            case SwiGlu():
                return _mlp(part, rows, *self.weights["gate_up"], *self.weights["down"])
            case Experts():
                return self._experts(part, rows, rows)
            case DenseAndExperts(norm=norm):
                inputs = (self._norm(norm, stream, f"{name}_norm") for name in ("experts", "router"))
                mixed = self._norm(norm, self._experts(part.experts, *inputs), "experts_out_norm")
                mixed += self._norm(norm, self._apply(part.dense, rows, stream), "dense_out_norm")
                return mixed
            case LayerInput():
                own = self._norm(part.norm, self._linear(self.embedded, "own_projection"), "own_norm")
                own += self.table_rows * part.table_scale
                return self._linear(_gelu(self._linear(rows, "own_gate")) * own, "own_out")
            case _:
                assert_never(part)

    def _attention(self, attention: Attention, rows: Array) -> Array:
        count, size = len(rows), attention.head_size
        heads = self._linear(rows, "qkv").reshape(count, -1, size).swapaxes(0, 1)
        queries, keys, values = np.split(heads, np.cumsum(attention.qkv_heads[:2]))
        if norm := attention.qk_norm:
            gains = self._vector("qk_norms")
            queries, keys = normalised(queries, norm) * gains[:size], normalised(keys, norm) * gains[-size:]
        if norm := attention.value_norm:
            values = normalised(values, norm)
        angles = self.angles[:, attention.angles]
        if attention.keys_from is None:
            self.keys_and_values = [_rotated(keys, angles), values]
        sharing = attention.num_heads // attention.num_kv_heads
        keys, values = (each.repeat(sharing, axis=0) for each in self.keys_and_values)
        back = np.arange(count)[:, None] - np.arange(count)
        scores = _rotated(queries, angles) @ keys.swapaxes(1, 2) * size**-0.5
        scores[:, (back < 0) | (back >= (attention.window or count))] = -np.inf
        attended = (_softmax(scores) @ values).swapaxes(0, 1).reshape(count, -1)
        if attention.gated:
            attended *= _sigmoid(self._linear(rows, "gate"))
        return self._linear(attended, "out")

    def _delta_net(self, net: DeltaNet, rows: Array) -> Array:
        count, size = len(rows), net.head_size
        inputs, gates = np.split(self._linear(rows, "qkv_gate"), [net.channels], axis=1)
        strengths, time_steps = np.split(self._linear(rows, "rates"), 2, axis=1)
        log_rates, biases = np.split(self._vector("decays"), 2)
        decays = np.exp(-np.exp(log_rates) * np.logaddexp(0, time_steps + biases))
        inputs = np.pad(inputs, ((net.num_taps - 1, 0), (0, 0)))
        taps = self._vector("taps").reshape(net.num_taps, -1)
        heads = _silu(np.sum([inputs[lag : lag + count] * tap for lag, tap in enumerate(taps)], axis=0))
        both, values = np.split(heads.reshape(count, -1, size), [2 * net.num_key_heads], axis=1)
        both /= np.sqrt(np.square(both).sum(axis=2, keepdims=True) + _LENGTH_EPS)
        queries, keys = np.split(both.repeat(net.num_value_heads // net.num_key_heads, axis=1), 2, axis=1)
        matrices, read = np.zeros((net.num_value_heads, size, size), np.float32), np.empty_like(values)
        for token, strength in enumerate(_sigmoid(strengths)):
            matrices *= decays[token, :, None, None]
            change = (values[token, :, None] - keys[token, :, None] @ matrices) * strength[:, None, None]
            matrices += keys[token, :, :, None] * change
            read[token] = (queries[token, :, None] @ matrices)[:, 0] * size**-0.5
        return self._linear(self._norm(net.norm, read, "out_norm").reshape(count, -1) * _silu(gates), "out")

    def _experts(self, experts: Experts, rows: Array, routed: Array) -> Array:
        scores = self._linear(routed, "router")
        shares = _softmax(scores[:, : experts.count])
        np.put_along_axis(shares, np.argsort(-shares, axis=1)[:, experts.num_active :], 0, axis=1)
        if experts.renormalised:
            shares /= shares.sum(axis=1, keepdims=True)
        if "expert_factors" in self.weights:
            shares *= self._vector("expert_factors")
        shares, out = np.hstack((shares, _sigmoid(scores[:, experts.count :]))), np.zeros_like(rows)
        for index in np.flatnonzero(shares.any(axis=0)).tolist():
            own, (gate, up) = shares[:, index] != 0, self.weights["experts.gate_up"][2 * index :][:2]
            result = _mlp(experts.expert, rows[own], gate, up, self.weights["experts.down"][index])
            out[own] += shares[own, index, None] * result
        return out

    def _linear(self, rows: Array, name: str) -> Array:
        out = np.hstack([product(rows, part) for part in self.weights[name]])
        return out + self._vector(f"{name}_bias") if f"{name}_bias" in self.weights else out

    def _norm(self, norm: RmsNorm, rows: Array, name: str) -> Array:
        out: Array = normalised(rows, norm) * self._vector(name)
        return out

    def _vector(self, name: str) -> Array:
        return np.concatenate([part.astype(np.float32) for part in self.weights[name]])


def product(rows: Array, matrix: Array) -> Array:
    """`matrix` is [outputs, inputs], in any type."""
    step, columns = max(1, _SLAB_VALUES // matrix.shape[1]), np.ascontiguousarray(rows.T)
    slabs = (matrix[start : start + step] for start in range(0, len(matrix), step))
    return np.vstack([slab.astype(np.float32, copy=False) @ columns for slab in slabs]).T


def normalised(rows: Array, norm: RmsNorm) -> Array:
    return np.asarray(rows / np.sqrt(np.square(rows).mean(axis=-1, keepdims=True) + norm.eps))


def _mlp(mlp: SwiGlu, rows: Array, gate: Array, up: Array, down: Array) -> Array:
    return product((_gelu if mlp.is_gelu else _silu)(product(rows, gate)) * product(rows, up), down)


def _rotated(heads: Array, angles: Array) -> Array:
    (first, second), cos, sin = np.split(heads, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate((first * cos - second * sin, second * cos + first * sin), axis=-1)


def _softmax(scores: Array) -> Array:
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=-1, keepdims=True))


def _sigmoid(values: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -values)))


def _silu(values: Array) -> Array:
    return np.asarray(values * _sigmoid(values))


def _gelu(values: Array) -> Array:
    return np.asarray(values * (1 + np.tanh((2 / np.pi) ** 0.5 * values * (1 + 0.044715 * values**2))) / 2)
