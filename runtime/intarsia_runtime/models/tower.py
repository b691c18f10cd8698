"""Any described tower in Torch, from the family's `tower_inputs` to [batch, rows, embedding width].

OpenVINO and TensorRT trace it once for all images, so whatever depends on an image's size is a tensor.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import assert_never

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from intarsia.tensors import FloatArray
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.checkpoints.tower_weights import TowerWeights
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.text_tower import TextTower, Tower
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
    TowerLayer,
    TowerSpec,
    describe_tower,
)

Inputs = Mapping[str, Tensor]
Function = Callable[[Tensor], Tensor]

_HIDDEN = -3e4  # added to the score of a key that a query may not see. It fits fp16
_ACTIVATIONS: dict[str, Function] = {
    "gelu": functional.gelu,
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), partial(functional.gelu, approximate="tanh")
    ),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
    "swish": functional.silu,
}


def build_tower(
    family: Tower,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    plain_attention: bool = False,
) -> nn.Module:
    """The family's tower with its weights. `plain_attention` uses matmuls where fused attention fails."""
    family.checkpoint.require_tensors()
    weights = TowerWeights(family.checkpoint)
    if isinstance(family, TextTower):
        return _TextTower(family.spec, _Parts(0, 1, weights, dtype, device, plain_attention)).eval()
    spec = describe_tower(family)
    parts = _Parts(spec.patches.rows, spec.patches.cell, weights, dtype, device, plain_attention)
    return _Tower(family, spec, parts).eval()


@dataclass(frozen=True)
class _Parts:
    """Makes the module for each part of a description, with its weights on the device."""

    rows: int  # of every piece, or 0 if pieces vary
    cell: int
    weights: TowerWeights
    dtype: torch.dtype
    device: str | torch.device
    plain_attention: bool

    def parameter(self, values: FloatArray) -> nn.Parameter:
        tensor = torch.from_numpy(np.ascontiguousarray(values)).to(self.device, self.dtype)
        return nn.Parameter(tensor, requires_grad=False)

    def affine(self, weights: FloatArray, bias: FloatArray) -> nn.Linear:
        layer = nn.Linear(weights.shape[1], len(weights), bias=False, device="meta")
        layer.weight = self.parameter(weights)
        if bias.any():
            layer.bias = self.parameter(bias)
        return layer

    def linear(self, part: Linear) -> nn.Module:
        layer = self.affine(*self.weights.linear(part))
        if not part.limits:
            return layer
        least, most, low, high = self.weights.limits(part.limits)
        return nn.Sequential(nn.Hardtanh(least, most), layer, nn.Hardtanh(low, high))

    def projection(self, part: Linear | Mlp | GatedMlp) -> nn.Module:
        return self.linear(part) if isinstance(part, Linear) else _Mlp(part, self)

    def layer(self, part: TowerLayer) -> nn.Module:
        match part:
            case Norm():
                return _Norm(part, self)
            case Block():
                return _Block(part, self)
            case NormedBlock():
                return _NormedBlock(part, self)
            case Averager():
                return _Averager(part, self)
            case Merger():
                return _Merger(part, self)
            case Resampler():
                return _Resampler(part, self)
            case Probe():
                return _Probe(part, self)
            case ClassRow():
                return _ClassRow(part, self)
            case _:
                assert_never(part)


class _Tower(nn.Module):
    def __init__(self, family: TowerFamily, spec: TowerSpec, parts: _Parts) -> None:
        super().__init__()
        self.spec, self.input_names = spec, tuple(family.tower_axes)
        self.patches = _Patches(family, spec, parts)
        self.layers = nn.ModuleList(map(parts.layer, self.spec.layers))
        self.kept = {depth for part in self.spec.layers if isinstance(part, Merger) for depth in part.depths}

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        x = self.patches(inputs)  # [batch, patches, width]
        earlier: dict[int, Tensor] = {}
        slots: dict[int, Tensor] = {}
        for depth, (part, layer) in enumerate(zip(self.spec.layers, self.layers, strict=True)):
            if depth in self.kept:
                earlier[depth] = x
            match part:
                case Norm():
                    x = layer(x)
                case Block() | NormedBlock():
                    x = layer(x, inputs)
                case Merger():
                    slots[part.slot] = layer(_side_by_side([earlier[each] for each in part.depths] or [x]))
                case Averager() | Resampler() | Probe() | ClassRow():
                    slots[0] = layer(x)
                case _:
                    assert_never(part)
        return _side_by_side([slots[slot] for slot in sorted(slots)])[:, self.spec.skipped_rows :]


class _TextTower(nn.Module):
    def __init__(self, spec: TextSpec, parts: _Parts) -> None:
        super().__init__()
        tables = parts.weights.token_tables(spec.tokens)
        self.tables = nn.ParameterList(parts.parameter(x.astype(np.float32, copy=False)) for x in tables)
        self.layers = nn.ModuleList(map(parts.layer, spec.layers))
        self.is_causal = any(isinstance(part, Block) and part.attention.is_causal for part in spec.layers)

    def forward(self, tokens: Tensor, owners: Tensor, shares: Tensor) -> Tensor:
        word, position, kind = (functional.embedding(tokens[:, i], x) for i, x in enumerate(self.tables))
        x = (word + position + kind)[None]
        hidden = owners[:, None] != owners[None]
        if self.is_causal:
            hidden = hidden | (tokens[:, 1][:, None] < tokens[:, 1][None])
        inputs = {"text_mask": hidden.to(x.dtype)[None, None] * _HIDDEN}
        for layer in self.layers:
            x = layer(x, inputs) if isinstance(layer, _Block) else layer(x)
        return (shares[None] @ x.float()).to(x.dtype)


class _Patches(nn.Module):
    """Takes bytes, so that the host neither converts nor copies them. ONNX 17 has no convolution in bf16."""

    def __init__(self, family: TowerFamily, spec: TowerSpec, parts: _Parts) -> None:
        super().__init__()
        part = self.part = spec.patches
        mean, std = np.array([family.pixel_mean, family.pixel_std], np.float32)
        self.scale, self.shift = map(
            replace(parts, dtype=torch.float32).parameter, (1 / (255 * std), -mean / std)
        )
        filters, bias = parts.weights.convolution(part)
        self.linear = parts.affine(filters.reshape(len(bias), -1), bias)
        self.positions = parts.parameter(parts.weights.positions(part)) if part.positions else None

    def forward(self, inputs: Inputs) -> Tensor:
        side, size, cell = self.part.side, self.part.size, self.part.cell
        pixels = inputs["pixels" if side else "patches"].float() * self.scale + self.shift
        pixels = pixels.to(self.linear.weight.dtype)
        if side:
            cells = pixels[:, : side * size, : side * size].reshape(
                -1, cell, size, side // cell, cell, size * 3
            )
            pixels = cells.permute(0, 3, 1, 4, 2, 5)
        x: Tensor = self.linear(pixels.reshape(*_rows(side**2), self.linear.in_features))
        if self.positions is None:
            return x
        if not side:
            corners = functional.embedding(inputs["corners"], self.positions)
            return x + (corners * inputs["corner_weights"].to(x.dtype)[:, :, None]).sum(1)
        if not self.part.class_token:
            return x + self.positions
        class_token = self.positions[:1].expand(x.shape[0], 1, -1)
        return torch.cat([class_token, x + self.positions[1:]], dim=1)


class _Norm(nn.Module):
    def __init__(self, part: Norm, parts: _Parts) -> None:
        super().__init__()
        self.part = part
        self.weight, self.bias = map(parts.parameter, parts.weights.norm(part))

    def forward(self, x: Tensor) -> Tensor:
        if not self.part.is_rms:
            return functional.layer_norm(x, (self.part.size,), self.weight, self.bias, self.part.eps)
        wide = x.float()  # squares overflow fp16
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.part.eps)).to(
            x.dtype
        )


class _Mlp(nn.Module):
    def __init__(self, part: Mlp | GatedMlp, parts: _Parts) -> None:
        super().__init__()
        if part.activation not in _ACTIVATIONS:
            raise Unsupported(f"it has no {part.activation} activation")
        self.activate = _ACTIVATIONS[part.activation]
        self.gate = parts.linear(part.gate) if isinstance(part, GatedMlp) else None
        self.up, self.down = parts.linear(part.up), parts.linear(part.down)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.activate(self.gate(x)) * self.up(x) if self.gate else self.activate(self.up(x))
        output: Tensor = self.down(inner)
        return output


class _Attention(nn.Module):
    """From queries, keys and values, each [batch, rows, heads, head size], to [batch, rows, width]."""

    def __init__(self, part: Attention, parts: _Parts) -> None:
        super().__init__()
        self.part, self.plain, self.out = part, parts.plain_attention, parts.linear(part.out)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, inputs: Inputs) -> Tensor:
        part, mask = self.part, inputs.get("text_mask")
        if part.rotary:
            query, key = (_rotate(heads, inputs["cos"], inputs["sin"]) for heads in (query, key))
        if part.window:  # windows run as one batch, and the mask hides slots that lie outside the image
            members, shape = (
                inputs["window_patches"].flatten(),
                (-1, part.window, part.num_heads, part.head_size),
            )
            query, key, value = (x[0].index_select(0, members).reshape(shape) for x in (query, key, value))
            mask = inputs["window_mask"].to(query.dtype)[:, None, None]
        query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
        if self.plain:
            scores = query * part.head_size**-0.5 @ key.transpose(2, 3)
            scores = scores if mask is None else scores + mask
            mixed = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        mixed = mixed.transpose(1, 2).flatten(2)
        if part.window:
            mixed = mixed.reshape(-1, part.out.inputs).index_select(0, inputs["patch_slots"])[None]
        output: Tensor = self.out(mixed)
        return output


class _Block(nn.Module):
    def __init__(self, part: Block, parts: _Parts) -> None:
        super().__init__()
        attention = part.attention
        self.shape = (*_rows(parts.rows), 3 * attention.num_heads, attention.head_size)
        self.attention_norm, self.mlp_norm = _Norm(part.attention_norm, parts), _Norm(part.mlp_norm, parts)
        weights, biases = zip(
            *map(parts.weights.linear, (attention.query, attention.key, attention.value)), strict=True
        )
        self.qkv = parts.affine(np.concatenate(weights), np.concatenate(biases))
        self.attention, self.mlp = _Attention(attention, parts), _Mlp(part.mlp, parts)
        self.norms_after = part.norms_after

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        def attend(rows: Tensor) -> Tensor:
            mixed: Tensor = self.attention(*self.qkv(rows).reshape(self.shape).chunk(3, dim=2), inputs)
            return mixed

        x = self.attention_norm(x + attend(x)) if self.norms_after else x + attend(self.attention_norm(x))
        output: Tensor = (
            self.mlp_norm(x + self.mlp(x)) if self.norms_after else x + self.mlp(self.mlp_norm(x))
        )
        return output


class _NormedBlock(nn.Module):
    def __init__(self, part: NormedBlock, parts: _Parts) -> None:
        super().__init__()
        block, attention = part.block, part.block.attention
        self.shape = (*_rows(parts.rows), attention.num_heads, attention.head_size)
        self.qkv = nn.ModuleList(map(parts.linear, (attention.query, attention.key, attention.value)))
        self.head_norms = nn.ModuleList(map(parts.layer, part.head_norms))
        self.attention_norm, self.attention_out_norm = map(
            parts.layer, (block.attention_norm, part.attention_out_norm)
        )
        self.attention = _Attention(attention, parts)
        self.mlp = nn.Sequential(
            _Norm(block.mlp_norm, parts), _Mlp(part.mlp, parts), _Norm(part.mlp_out_norm, parts)
        )

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        rows = self.attention_norm(x)
        heads = (
            norm(linear(rows).reshape(self.shape))
            for linear, norm in zip(self.qkv, self.head_norms, strict=True)
        )
        x = x + self.attention_out_norm(self.attention(*heads, inputs))
        output: Tensor = x + self.mlp(x)
        return output


class _Averager(nn.Module):
    """It keeps to fp32 until after its norm, since the factor may overflow fp16."""

    def __init__(self, part: Averager, parts: _Parts) -> None:
        super().__init__()
        wide = replace(parts, dtype=torch.float32)
        self.shape = (*_rows(parts.rows // parts.cell**2), parts.cell**2, part.norm.size)
        self.scale, self.shift = map(wide.parameter, parts.weights.standardisation(part))
        self.norm, self.projection = _Norm(part.norm, wide), parts.linear(part.projection)

    def forward(self, x: Tensor) -> Tensor:
        means = x.float().reshape(self.shape).mean(2) * self.scale + self.shift
        rows: Tensor = self.projection(self.norm(means).to(x.dtype))
        return rows


class _Merger(nn.Module):
    def __init__(self, part: Merger, parts: _Parts) -> None:
        super().__init__()
        first = part.projection
        width = (first if isinstance(first, Linear) else first.up).inputs
        self.shape = (*_rows(parts.rows // parts.cell**2), width)
        self.norm = _Norm(part.norm, parts) if part.norm else nn.Identity()
        self.norms_cells = part.norm is not None and part.norm.size == width
        self.projection = parts.projection(part.projection)

    def forward(self, x: Tensor) -> Tensor:
        cells = self.norm(x.reshape(self.shape)) if self.norms_cells else self.norm(x).reshape(self.shape)
        rows: Tensor = self.projection(cells)
        return rows


class _Resampler(nn.Module):
    def __init__(self, part: Resampler, parts: _Parts) -> None:
        super().__init__()
        attention, weights = part.attention, parts.weights
        self.shape = (-1, parts.rows, attention.num_heads, attention.head_size)
        self.queries = parts.parameter(weights.learned_queries(part).reshape(1, -1, *self.shape[2:]))
        self.positions = parts.parameter(weights.table(part.positions, part.norm.size))
        self.widen = parts.linear(part.widen) if part.widen else nn.Identity()
        self.patch_norm, self.norm = _Norm(part.patch_norm, parts), _Norm(part.norm, parts)
        self.key, self.value, self.projection = map(
            parts.linear, (attention.key, attention.value, part.projection)
        )
        self.attention = _Attention(attention, parts)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patch_norm(self.widen(x))
        key, value = self.key(x + self.positions).reshape(self.shape), self.value(x).reshape(self.shape)
        mixed = self.attention(self.queries.expand(x.shape[0], -1, -1, -1), key, value, {})
        rows: Tensor = self.projection(self.norm(mixed))
        return rows


class _Probe(nn.Module):
    def __init__(self, part: Probe, parts: _Parts) -> None:
        super().__init__()
        attention = part.attention
        self.shape = (-1, parts.rows, attention.num_heads, attention.head_size)
        self.query = parts.parameter(parts.weights.probe_query(part).reshape(1, 1, *self.shape[2:]))
        self.patch_norm, self.norm = _Norm(part.patch_norm, parts), _Norm(part.norm, parts)
        self.key, self.value = parts.linear(attention.key), parts.linear(attention.value)
        self.attention, self.mlp = _Attention(attention, parts), _Mlp(part.mlp, parts)

    def forward(self, x: Tensor) -> Tensor:
        x = self.patch_norm(x)
        key, value = self.key(x).reshape(self.shape), self.value(x).reshape(self.shape)
        pooled = self.attention(self.query.expand(x.shape[0], -1, -1, -1), key, value, {})
        row: Tensor = pooled + self.mlp(self.norm(pooled))
        return row


class _ClassRow(nn.Module):
    def __init__(self, part: ClassRow, parts: _Parts) -> None:
        super().__init__()
        self.norm, self.projection = _Norm(part.norm, parts), parts.linear(part.projection)

    def forward(self, x: Tensor) -> Tensor:
        row: Tensor = self.projection(self.norm(x[:, :1]))
        return row


def _rows(count: int) -> tuple[int, int]:
    """The first two axes, one of them open: any batch of `count` rows, or if 0, one piece of any size."""
    return (-1, count) if count else (1, -1)


def _side_by_side(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, dim=2) if len(tensors) > 1 else tensors[0]


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, dim=3)
    cos, sin = cos.float()[:, None], sin.float()[:, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=3).to(heads.dtype)
