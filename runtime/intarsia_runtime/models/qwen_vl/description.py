"""Qwen-VL's ViT, and the resampler that reads 256 rows out of its patches."""

import math

from intarsia_runtime.models.qwen_vl.facts import QwenVL
from intarsia_runtime.models.tower_layers import (
    Block,
    Linear,
    Norm,
    Patches,
    Positions,
    Resampler,
    TowerSpec,
    fused_attention,
    linear,
    mlp,
)

_ROOT = "transformer.visual."
_POOL = f"{_ROOT}attn_pool"
_NORM_EPS = 1e-6
_STORED_SIDE = 16
_RESAMPLER_HEAD_SIZE = 128


def describe(family: QwenVL) -> TowerSpec:
    config = family.checkpoint.config["visual"]
    width, size = config["width"], config["patch_size"]
    side, inner = config["image_size"] // size, int(width * config["mlp_ratio"])
    convolution = linear(f"{_ROOT}conv1", width, 3 * size**2, bias=False)
    positions = Positions(f"{_ROOT}positional_embedding", _STORED_SIDE, side)
    names = [f"{_ROOT}transformer.resblocks.{index}" for index in range(config["layers"])]
    blocks = [_block(name, width, inner, config["heads"]) for name in names]
    resampler = _resampler(width, config["output_dim"], side, math.isqrt(family.span_slots))
    patches = Patches(convolution, size, side=side, positions=positions)
    return TowerSpec(patches, (Norm(f"{_ROOT}ln_pre", width, _NORM_EPS), *blocks, resampler))


def _block(name: str, width: int, inner: int, heads: int) -> Block:
    qkv, out = (linear(f"{name}.attn.{part}_proj", width, width) for part in ("in", "out"))
    return Block(
        Norm(f"{name}.ln_1", width, _NORM_EPS),
        fused_attention(qkv, out, heads, turns=heads),
        Norm(f"{name}.ln_2", width, _NORM_EPS),
        mlp(f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", width, inner, "gelu"),
    )


def _resampler(width: int, outputs: int, side: int, query_side: int) -> Resampler:
    qkv = Linear(f"{_POOL}.attn.in_proj_weight", f"{_POOL}.attn.in_proj_bias", outputs, outputs)
    out = linear(f"{_POOL}.attn.out_proj", outputs, outputs)
    return Resampler(
        queries=Positions(f"{_POOL}.query", query_side),
        positions=Positions(f"{_POOL}.pos_embed", query_side, side),
        query_norm=Norm(f"{_POOL}.ln_q", outputs, _NORM_EPS),
        widen=linear(f"{_POOL}.kv_proj", outputs, width, bias=False) if width != outputs else None,
        patch_norm=Norm(f"{_POOL}.ln_kv", outputs, _NORM_EPS),
        attention=fused_attention(qkv, out, outputs // _RESAMPLER_HEAD_SIZE),
        norm=Norm(f"{_ROOT}ln_post", outputs, _NORM_EPS),
        projection=Linear(f"{_ROOT}proj", None, outputs, outputs, transposed=True),
    )
