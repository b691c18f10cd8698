"""A decoder in Torch operations. The Torch runner calls it, and the OpenVINO export traces it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.layers import Attention, DeltaNet, Experts, Mixer, Mlp, RmsNorm, SwiGlu

# (place, queries, keys, values) -> attended values; each tensor is [batch, heads, length, head_size].
# `place` counts only the layers that keep KV pages.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
# (layer's index, its net, taps, inputs, log decays, strengths) -> what the queries read. All are float32:
# [taps, channels], [tokens, channels], twice [tokens, value heads], and [tokens, value heads, head_size].
Recur = Callable[[int, DeltaNet, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Step:
    """What mixers need to know about a step's tokens."""

    query_turn: Sequence[Tensor]  # cosines and sines
    key_turn: Sequence[Tensor]
    attend: Attend
    places: Mapping[int, int]  # by layer
    recur: Recur | None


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
    ) -> Tensor:
        cos, sin = (torch.cat((half, half), dim=-1) for half in (cos, sin))
        key_turn = [table.unsqueeze(1).type_as(hidden) for table in (cos, sin)]
        query_turn = [(table * query_scales).unsqueeze(1).type_as(hidden) for table in (cos, sin)]
        places = {index: place for place, index in enumerate(self.spec.kv_pages)}
        step = _Step(query_turn, key_turn, attend, places, recur)
        for index, layer in enumerate(self.spec.layers):
            normed = self._norm(layer.mixer_norm, hidden, f"{index}.mixer_norm")
            hidden = hidden + self._apply(layer.mixer, index, normed, step)
            normed = self._norm(layer.mlp_norm, hidden, f"{index}.mlp_norm")
            hidden = hidden + self._apply(layer.mlp, index, normed, step)
            if index < len(deepstack):
                hidden = hidden + deepstack[index]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.weights["embedding" if self.spec.tied_head else "head"]
        return functional.linear(self._norm(self.spec.norm, hidden, "norm"), head)

    def _apply(self, part: Mixer | Mlp, index: int, rows: Tensor, step: _Step) -> Tensor:
        match part:
            case Attention():
                return self._attention(part, index, rows, step)
            case DeltaNet():
                return self._delta_net(part, index, rows, step)
            case SwiGlu():
                return _mlp(part, rows, self.weights[f"{index}.gate_up"], self.weights[f"{index}.down"])
            case Experts():
                return self._experts(part, index, rows.flatten(0, 1)).view_as(rows)
            case _:
                assert_never(part)

    def _attention(self, attention: Attention, index: int, rows: Tensor, step: _Step) -> Tensor:
        (batch, length), heads, size = rows.shape[:2], attention.qkv_heads, attention.head_size
        parts = self._linear(rows, f"{index}.qkv").split([count * size for count in heads], dim=-1)
        queries, keys, values = (
            part.view(batch, length, count, size) for part, count in zip(parts, heads, strict=True)
        )
        if norm := attention.qk_norm:
            query_gains, key_gains = self.weights[f"{index}.qk_norms"].split([size, size])
            queries = functional.rms_norm(queries, (size,), query_gains, norm.eps)
            keys = functional.rms_norm(keys, (size,), key_gains, norm.eps)
        queries = _rotate(queries.transpose(1, 2), size, *step.query_turn)
        keys = _rotate(keys.transpose(1, 2), size, *step.key_turn)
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

    def _experts(self, experts: Experts, index: int, rows: Tensor) -> Tensor:
        """It waits for the device to say which experts are used, so it can be neither traced nor a graph."""
        scores = self._linear(rows, f"{index}.router").float()
        shares, picks = scores[:, : experts.count].softmax(dim=1).topk(experts.num_active)
        if experts.renormalised:
            shares = shares / shares.sum(dim=1, keepdim=True)
        if experts.has_shared:
            shares = torch.cat((shares, scores[:, experts.count :].sigmoid()), dim=1)
            picks = functional.pad(picks, (0, 1), value=experts.count)
        gate_ups, downs = (
            self.weights[f"{index}.experts.{name}"].unflatten(0, (experts.num_stored, -1))
            for name in ("gate_up", "down")
        )
        order = picks.flatten().argsort(stable=True)
        tiles = rows[order // experts.num_picks].split(picks.flatten().bincount().tolist())
        results = [
            _mlp(experts.expert, tile, gate_ups[i], downs[i]) for i, tile in enumerate(tiles) if len(tile)
        ]
        by_token: Tensor = torch.cat(results)[order.argsort()].unflatten(0, picks.shape)
        return (by_token * shares[..., None]).sum(dim=1).type_as(rows)

    def _linear(self, rows: Tensor, name: str) -> Tensor:
        return functional.linear(rows, self.weights[name], self.weights.get(f"{name}_bias"))

    def _norm(self, norm: RmsNorm, rows: Tensor, name: str) -> Tensor:
        return functional.rms_norm(rows, (self.spec.hidden_size,), self.weights[name], norm.eps)


def _mlp(mlp: SwiGlu, rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = functional.linear(rows, gate_up).split([mlp.inner_size] * 2, dim=-1)
    return functional.linear(functional.silu(gate) * up, down)


def _rotate(heads: Tensor, size: int, cos: Tensor, sin: Tensor) -> Tensor:
    half = size // 2
    return heads * cos + torch.cat((-heads[..., half:], heads[..., :half]), dim=-1) * sin
