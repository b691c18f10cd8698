"""A decoder in Torch operations. The Torch runner calls it, and the OpenVINO export traces it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.layers import (
    Attention,
    DeltaNet,
    DenseAndExperts,
    Experts,
    LayerInput,
    Part,
    RmsNorm,
    SwiGlu,
)

# (place, queries, keys, values) -> attended values; each tensor is [batch, heads, length, head_size].
# `place` counts only the layers of attention. One that borrows its keys and values gives 0 heads of them.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# (layer's index, its net, taps, inputs, log decays, strengths) -> what the queries read. All are float32:
# [taps, channels], [tokens, channels], twice [tokens, value heads], and [tokens, value heads, head_size].
Recur = Callable[[int, DeltaNet, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Step:
    """What mixers need to know about a step's tokens."""

    turns: Mapping[int, Sequence[Sequence[Tensor]]]  # by first angle: queries' and keys' cosines and sines
    attend: Attend
    places: Mapping[int, int]  # by layer
    recur: Recur | None
    embedded: Tensor
    table_ids: Tensor | None


@dataclass(frozen=True)
class Decoder:
    """Paged attention has no use for a length axis, so at run time each token is a batch row of length 1."""

    spec: DecoderSpec
    weights: Mapping[str, Tensor]  # as in `weight_shapes`

    def embed(self, token_ids: Tensor) -> Tensor:
        rows = self.weights["embedding"].index_select(0, token_ids)
        return rows if self.spec.embedding_scale == 1 else rows * self.spec.embedding_scale

    def hidden_states(
        self,
        hidden: Tensor,  # [batch, length, hidden_size]
        cos: Tensor,  # [batch, length, rotary_size / 2], float32
        sin: Tensor,
        query_scales: Tensor,  # [batch, length, 1], float32
        deepstack: Sequence[Tensor],  # like `hidden`, for the first layers; zero outside images
        attend: Attend,
        recur: Recur | None = None,
        table_ids: Tensor | None = None,  # [tokens], for layers with inputs of their own
        before_layer: Callable[[Tensor], Tensor] | None = None,  # sees the stream, and may replace it
    ) -> Tensor:
        turns = {}
        for kind in {kind.first_angle: kind for kind in self.spec.attentions}.values():
            own = (
                (cos, sin)
                if self.spec.has_plain_attention
                else (cos[..., kind.angles], sin[..., kind.angles])
            )
            tables = [torch.cat((half, half), dim=-1) for half in own]
            key_turn = [table.unsqueeze(1).type_as(hidden) for table in tables]
            query_turn = [(table * query_scales).unsqueeze(1).type_as(hidden) for table in tables]
            turns[kind.first_angle] = query_turn, key_turn
        attending = (
            index for index, layer in enumerate(self.spec.layers) if isinstance(layer.mixer, Attention)
        )
        places = {index: place for place, index in enumerate(attending)}
        step = _Step(turns, attend, places, recur, hidden, table_ids)
        for index, layer in enumerate(self.spec.layers):
            hidden = before_layer(hidden) if before_layer else hidden
            for name, norm, part in layer.parts:
                normed = self._norm(norm, hidden, f"{index}.{name}_norm") if norm else hidden
                out = self._apply(part, index, normed, hidden, step)
                if layer.out_norm:
                    out = self._norm(layer.out_norm, out, f"{index}.{name}_out_norm")
                hidden = hidden + out
            if layer.is_scaled:
                hidden = hidden * self.weights[f"{index}.scale"]
            if index < len(deepstack):
                hidden = hidden + deepstack[index]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        head, cap = self.weights["embedding" if self.spec.tied_head else "head"], self.spec.logit_cap
        logits = functional.linear(self._norm(self.spec.norm, hidden, "norm"), head)
        return (logits / cap).tanh() * cap if cap else logits

    def _apply(self, part: Part, index: int, rows: Tensor, stream: Tensor, step: _Step) -> Tensor:
        """`rows` are `stream` after the part's norm."""
        match part:
            case Attention():
                return self._attention(part, index, rows, step)
            case DeltaNet():
                return self._delta_net(part, index, rows, step)
            case SwiGlu():
                return _mlp(part, rows, self.weights[f"{index}.gate_up"], self.weights[f"{index}.down"])
            case Experts():
                return self._experts(part, index, rows, rows)
            case DenseAndExperts(norm=norm):
                inputs = (self._norm(norm, stream, f"{index}.{name}_norm") for name in ("experts", "router"))
                mixed = self._norm(
                    norm, self._experts(part.experts, index, *inputs), f"{index}.experts_out_norm"
                )
                dense = self._apply(part.dense, index, rows, stream, step)
                return self._norm(norm, dense, f"{index}.dense_out_norm") + mixed
            case LayerInput():
                return self._own_input(part, index, rows, step)
            case _:
                assert_never(part)

    def _own_input(self, own: LayerInput, index: int, rows: Tensor, step: _Step) -> Tensor:
        assert step.table_ids is not None
        projected = self._linear(step.embedded, f"{index}.own_projection")
        projected = functional.rms_norm(
            projected, (own.size,), self.weights[f"{index}.own_norm"], own.norm.eps
        )
        entries = self.weights[LAYER_TABLE][:, index * own.size : (index + 1) * own.size][step.table_ids]
        gates = functional.gelu(self._linear(rows, f"{index}.own_gate"), approximate="tanh")
        return self._linear(
            gates * (projected + entries.view_as(gates) * own.table_scale), f"{index}.own_out"
        )

    def _attention(self, attention: Attention, index: int, rows: Tensor, step: _Step) -> Tensor:
        (batch, length), heads, size = rows.shape[:2], attention.qkv_heads, attention.head_size
        parts = self._linear(rows, f"{index}.qkv").split([count * size for count in heads], dim=-1)
        queries, keys, values = (
            part.view(batch, length, count, size) for part, count in zip(parts, heads, strict=True)
        )
        if norm := attention.qk_norm:
            gains = self.weights[f"{index}.qk_norms"]  # of the queries, and then of any keys
            queries = functional.rms_norm(queries, (size,), gains[:size], norm.eps)
            keys = functional.rms_norm(keys, (size,), gains[-size:], norm.eps)
        if norm := attention.value_norm:
            values = functional.rms_norm(values, (size,), None, norm.eps)
        query_turn, key_turn = step.turns[attention.first_angle]
        queries = _rotate(queries.transpose(1, 2), size, *query_turn)
        keys = _rotate(keys.transpose(1, 2), size, *key_turn)
        attended = step.attend(step.places[index], queries, keys, values.transpose(1, 2))
        attended = attended.transpose(1, 2).reshape(batch, length, attention.num_heads * size)
        if attention.gated:
            attended = attended * self._linear(rows, f"{index}.gate").sigmoid()
        return self._linear(attended, f"{index}.out")

    def _delta_net(self, net: DeltaNet, index: int, rows: Tensor, step: _Step) -> Tensor:
        assert step.recur
        tokens, width = rows.flatten(0, 1), net.num_value_heads * net.head_size
        inputs, gates = self._linear(tokens, f"{index}.qkv_gate").float().split([net.channels, width], dim=1)
        strengths, time_steps = self._linear(tokens, f"{index}.rates").float().chunk(2, dim=1)
        log_rates, biases = self.weights[f"{index}.decays"].float().chunk(2)
        log_decays = -log_rates.exp() * functional.softplus(time_steps + biases)
        taps = self.weights[f"{index}.taps"].float().view(net.num_taps, net.channels)
        read = step.recur(index, net, taps, inputs, log_decays, strengths.sigmoid())
        gains = self.weights[f"{index}.out_norm"].float()
        read = functional.rms_norm(read, (net.head_size,), gains, net.norm.eps).flatten(1)
        return self._linear((read * functional.silu(gates)).type_as(rows), f"{index}.out").view_as(rows)

    def _experts(self, experts: Experts, index: int, rows: Tensor, routed: Tensor) -> Tensor:
        """It waits for the device to say which experts are used, so it can be neither traced nor a graph."""
        scores = self._linear(routed.flatten(0, 1), f"{index}.router").float()
        shares, picks = scores[:, : experts.count].softmax(dim=1).topk(experts.num_active)
        if experts.renormalised:
            shares = shares / shares.sum(dim=1, keepdim=True)
        if (factors := self.weights.get(f"{index}.expert_factors")) is not None:
            shares = shares * factors[picks]
        if experts.has_shared:
            shares = torch.cat((shares, scores[:, experts.count :].sigmoid()), dim=1)
            picks = functional.pad(picks, (0, 1), value=experts.count)
        gate_ups, downs = (
            self.weights[f"{index}.experts.{name}"].unflatten(0, (experts.num_stored, -1))
            for name in ("gate_up", "down")
        )
        order = picks.flatten().argsort(stable=True)
        tiles = rows.flatten(0, 1)[order // experts.num_picks].split(picks.flatten().bincount().tolist())
        results = [
            _mlp(experts.expert, tile, gate_ups[i], downs[i]) for i, tile in enumerate(tiles) if len(tile)
        ]
        by_token: Tensor = torch.cat(results)[order.argsort()].unflatten(0, picks.shape)
        return (by_token * shares[..., None]).sum(dim=1).type_as(rows).view_as(rows)

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        return functional.linear(rows, self.weights[name], self.weights.get(f"{name}_bias"))

    def _norm(self, norm: RmsNorm, rows: Tensor, name: str) -> Tensor:
        return functional.rms_norm(rows, (self.spec.hidden_size,), self.weights[name], norm.eps)


def _mlp(mlp: SwiGlu, rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = functional.linear(rows, gate_up).split([mlp.inner_size] * 2, dim=-1)
    gate = functional.gelu(gate, approximate="tanh") if mlp.is_gelu else functional.silu(gate)
    return functional.linear(gate * up, down)


def _rotate(heads: Tensor, size: int, cos: Tensor, sin: Tensor) -> Tensor:
    half = size // 2
    return heads * cos + torch.cat((-heads[..., half:], heads[..., :half]), dim=-1) * sin
