"""Gemma 4's tower: norms around each part and on each head, and a projection of each cell's mean."""

from dataclasses import replace

from intarsia_runtime.models.gemma4.facts import Gemma4
from intarsia_runtime.models.tower_layers import (
    Attention,
    Averager,
    Block,
    GatedMlp,
    Limits,
    Linear,
    Norm,
    NormedBlock,
    Patches,
    Positions,
    TowerSpec,
    linear,
)

_ROOT = "model.vision_tower"


def describe(family: Gemma4) -> TowerSpec:
    config = family.vision
    width, inner, size = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    heads, head_size = config["num_attention_heads"], config["head_dim"]

    def norm(name: str, size: int = width) -> Norm:
        return Norm(name, size, config["rms_norm_eps"], is_rms=True)

    def clipped(name: str, outputs: int, inputs: int) -> Linear:
        limits = Limits(name) if config.get("use_clipped_linears") else None
        return replace(linear(f"{name}.linear", outputs, inputs, bias=False), limits=limits)

    def block(name: str) -> NormedBlock:
        query, key, value = (clipped(f"{name}.self_attn.{x}_proj", heads * head_size, width) for x in "qkv")
        query, key = (replace(part, axial_head=head_size) for part in (query, key))
        out = clipped(f"{name}.self_attn.o_proj", width, heads * head_size)
        gate, up = (clipped(f"{name}.mlp.{x}_proj", inner, width) for x in ("gate", "up"))
        query_norm, key_norm = (
            replace(norm(f"{name}.self_attn.{x}_norm", head_size), is_axial=True) for x in "qk"
        )
        return NormedBlock(
            Block(
                norm(f"{name}.input_layernorm"),
                Attention(query, key, value, out, heads, rotary=True),
                norm(f"{name}.pre_feedforward_layernorm"),
                GatedMlp(
                    gate, up, config["hidden_activation"], clipped(f"{name}.mlp.down_proj", width, inner)
                ),
            ),
            # The factor undoes the division of scores by the root of the head's size.
            (replace(query_norm, factor=head_size**0.5), key_norm, norm("", head_size)),
            norm(f"{name}.post_attention_layernorm"),
            norm(f"{name}.post_feedforward_layernorm"),
        )

    patches = Patches(
        linear(f"{_ROOT}.patch_embedder.input_proj", width, 3 * size**2, bias=False),
        size,
        config["pooling_kernel_size"],
        positions=Positions(
            f"{_ROOT}.patch_embedder.position_embedding_table",
            config["position_embedding_size"],
            by_axis=True,
        ),
        is_flat=True,
    )
    averager = Averager(
        norm(""),
        linear("model.embed_vision.embedding_projection", family.decoder.hidden_size, width, bias=False),
        width**0.5,
        f"{_ROOT}.std_" if config.get("standardize") else "",
    )
    blocks = [block(f"{_ROOT}.encoder.layers.{index}") for index in range(config["num_hidden_layers"])]
    return TowerSpec(patches, (*blocks, averager))
