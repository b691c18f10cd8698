"""What the kernels compute, in fp32 NumPy, so that their self-check needs no Torch."""

import math
from collections.abc import Sequence
from typing import assert_never

import numpy as np

from intarsia.tensors import FloatArray
from intarsia_runtime.checkpoints.tower_weights import TowerWeights
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.tower_layers import (
    Attention,
    Averager,
    Block,
    ClassRow,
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
from intarsia_vision.encoders.base import Inputs
from intarsia_vision.encoders.native.pieces import Piece

# Abramowitz and Stegun's 7.1.26, highest power first. Its error is under 2e-7.
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class NumpyLayers:
    def __init__(self, weights: TowerWeights) -> None:
        self._weights = weights

    def encode_texts(self, spec: TextSpec, pack: Inputs) -> FloatArray:
        """[texts, width]."""
        picks = zip(self._weights.token_tables(spec.tokens), pack["tokens"].T, strict=True)
        x: FloatArray = np.sum([table[rows].astype(np.float32) for table, rows in picks], axis=0)
        lengths = np.bincount(pack["owners"]).tolist()
        for layer in spec.layers:
            x = (
                self._weights.normalised(layer, x)
                if isinstance(layer, Norm)
                else self._block(layer, x, lengths)
            )
        return np.asarray(pack["shares"] @ x, np.float32)

    def _block(
        self, part: Block, x: FloatArray, segments: Sequence[int], angles: FloatArray | None = None
    ) -> FloatArray:
        norm = self._weights.normalised
        if part.norms_after:
            x = norm(part.attention_norm, x + self._self_attention(part.attention, x, segments, angles))
            return norm(part.mlp_norm, x + self._project(part.mlp, x))
        x = x + self._self_attention(part.attention, norm(part.attention_norm, x), segments, angles)
        return x + self._project(part.mlp, norm(part.mlp_norm, x))

    def _normed_block(self, part: NormedBlock, x: FloatArray, angles: FloatArray | None) -> FloatArray:
        block, norm = part.block, self._weights.normalised
        mixed = self._self_attention(
            block.attention, norm(block.attention_norm, x), (), angles, part.head_norms
        )
        x = x + norm(part.attention_out_norm, mixed)
        return x + norm(part.mlp_out_norm, self._project(part.mlp, norm(block.mlp_norm, x)))

    def _self_attention(
        self,
        part: Attention,
        x: FloatArray,
        segments: Sequence[int],
        angles: FloatArray | None,
        head_norms: Sequence[Norm] = (),
    ) -> FloatArray:
        queries, keys, values = (self._project(each, x) for each in (part.query, part.key, part.value))
        for norm, rows in zip(head_norms, (queries, keys, values), strict=False):
            rows[:] = self._weights.normalised(norm, rows.reshape(-1, norm.size)).reshape(rows.shape)
        if part.rotary and angles is not None:
            queries, keys = _rotate(queries, angles), _rotate(keys, angles)
        ends = np.cumsum(segments[:-1], dtype=int)
        split = zip(*(np.split(each, ends) for each in (queries, keys, values)), strict=True)
        return self._project(part.out, np.vstack([_attend(part, segment) for segment in split]))

    def _project(self, part: Linear | Mlp | GatedMlp, x: FloatArray) -> FloatArray:
        match part:
            case Linear():
                weights, bias = self._weights.linear(part)
                if not part.limits:
                    return x @ weights.T + bias
                least, most, low, high = self._weights.limits(part.limits)
                return np.asarray(x.clip(least, most) @ weights.T + bias).clip(low, high)
            case Mlp():
                return self._project(part.down, _activate(part.activation, self._project(part.up, x)))
            case GatedMlp():
                gate = _activate(part.activation, self._project(part.gate, x))
                return self._project(part.down, gate * self._project(part.up, x))
            case _:
                assert_never(part)


class NumpyTower(NumpyLayers):
    def __init__(self, family: TowerFamily, spec: TowerSpec, weights: TowerWeights) -> None:
        super().__init__(weights)
        self._spec = spec
        self._mean, self._std = np.array([family.pixel_mean, family.pixel_std], np.float32)

    def encode(self, piece: Piece) -> FloatArray:
        """[rows, width]."""
        spec, norm, x = self._spec, self._weights.normalised, self._embed(piece)
        slots: dict[int, FloatArray] = {}
        for layer in spec.layers:
            match layer:
                case Norm():
                    x = norm(layer, x)
                case Block():
                    x = self._block(layer, x, piece.windows if layer.attention.window else (), piece.angles)
                case NormedBlock():
                    x = self._normed_block(layer, x, piece.angles)
                case Averager():
                    scale, shift = self._weights.standardisation(layer)
                    means = x.reshape(-1, spec.patches.cell**2, spec.width).mean(1) * scale + shift
                    slots[0] = self._project(layer.projection, norm(layer.norm, means))
                case Merger():
                    rows = norm(layer.norm, x.reshape(-1, layer.norm.size)) if layer.norm else x
                    cells = rows.reshape(-1, spec.width * spec.patches.cell**2)
                    slots[layer.slot] = self._project(layer.projection, cells)
                case Resampler():
                    slots[0] = self._resample(layer, x)
                case Probe():
                    slots[0] = self._probe(layer, x)
                case ClassRow():
                    slots[0] = self._project(layer.projection, norm(layer.norm, x[:1]))
                case _:
                    assert_never(layer)
        embedding = np.hstack([slots[slot] for slot in sorted(slots)])[spec.skipped_rows :]
        return embedding if piece.cells is None else embedding[piece.cells]

    def _embed(self, piece: Piece) -> FloatArray:
        patches = self._spec.patches
        filters, bias = self._weights.convolution(patches)
        pixels = (piece.patches.reshape(-1, 3) / np.float32(255) - self._mean) / self._std
        x: FloatArray = pixels.reshape(len(piece.patches), -1) @ filters.reshape(len(bias), -1).T + bias
        if patches.class_token:
            x = np.pad(x, ((1, 0), (0, 0)))
        if not patches.positions:
            return x
        table = self._weights.positions(patches)
        if piece.corners is not None and piece.corner_weights is not None:
            table = np.einsum("pc,pcw->pw", piece.corner_weights, table[piece.corners])
        return x + table

    def _resample(self, part: Resampler, x: FloatArray) -> FloatArray:
        attention, norm = part.attention, self._weights.normalised
        x = norm(part.patch_norm, self._project(part.widen, x) if part.widen else x)
        keys = self._project(attention.key, x + self._weights.table(part.positions, x.shape[1]))
        mixed = _attend(
            attention,
            (self._weights.learned_queries(part), keys, self._project(attention.value, x)),
        )
        return self._project(part.projection, norm(part.norm, self._project(attention.out, mixed)))

    def _probe(self, part: Probe, x: FloatArray) -> FloatArray:
        attention, norm = part.attention, self._weights.normalised
        keys, values = (
            self._project(each, norm(part.patch_norm, x)) for each in (attention.key, attention.value)
        )
        pooled = self._project(
            attention.out, _attend(attention, (self._weights.probe_query(part), keys, values))
        )
        return pooled + self._project(part.mlp, norm(part.norm, pooled))


def _rotate(rows: FloatArray, angles: FloatArray) -> FloatArray:
    low, high = np.split(rows.reshape(len(rows), -1, angles.shape[1]), 2, axis=2)
    cos, sin = np.split(angles[:, None], 2, axis=2)
    return np.dstack([low * cos - high * sin, high * cos + low * sin]).reshape(rows.shape)


def _attend(part: Attention, queries_keys_values: Sequence[FloatArray]) -> FloatArray:
    heads = []
    for queries, keys, values in zip(
        *(np.hsplit(x, part.num_heads) for x in queries_keys_values), strict=True
    ):
        scores = (queries / math.sqrt(keys.shape[1])) @ keys.T
        if part.is_causal:
            scores[np.triu_indices(len(scores), 1)] = -np.inf
        scores -= scores.max(1, keepdims=True)
        np.maximum(scores, -50, out=scores)  # smaller odds would be slow subnormals
        odds = np.exp(scores, out=scores)
        heads.append(odds @ values / odds.sum(1, keepdims=True))
    return np.hstack(heads)


def _sigmoid(x: FloatArray) -> FloatArray:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x), np.float32)


def _activate(kind: str, x: FloatArray) -> FloatArray:
    match kind:
        case "silu":
            return x * _sigmoid(x)
        case "quick_gelu":
            return x * _sigmoid(1.702 * x)
        case "gelu_pytorch_tanh":
            return x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
        case "gelu":
            step, series = 1 / (1 + 0.3275911 / math.sqrt(2) * np.abs(x)), np.zeros_like(x)
            for term in _ERFC_TERMS:
                series = (series + term) * step
            tail = 0.5 * series * np.exp(np.maximum(-0.5 * x * x, -50))
            return np.asarray(np.maximum(x, 0) - np.abs(x) * tail, np.float32)
        case _:
            raise ValueError(f"no {kind} activation")
