"""Qwen3-VL's tower: learned positions too, and a merger after each deep-stack block."""

import math
from dataclasses import replace

from intarsia_runtime.models.qwen2_vl.description import QwenParts
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_runtime.models.tower_layers import Merger, Positions, TowerLayer, TowerSpec, mlp


def describe(family: Qwen3VL) -> TowerSpec:
    parts, config = QwenParts(family), family.vision

    def merger(name: str, norm_size: int, slot: int) -> Merger:
        norm = parts.norm(f"{name}.norm", norm_size)
        return parts.merger(norm, f"{name}.linear_fc1", f"{name}.linear_fc2", slot)

    shape = parts.width, config.get("intermediate_size", 4304), config.get("hidden_act", "gelu_pytorch_tanh")
    deep = list(config["deepstack_visual_indexes"])
    layers: list[TowerLayer] = []
    for index in range(config.get("depth", 27)):
        name = f"{parts.root}blocks.{index}.mlp"
        layers.append(parts.block(index, mlp(f"{name}.linear_fc1", f"{name}.linear_fc2", *shape)))
        if index in deep:
            slot = 1 + sorted(deep).index(index)
            layers.append(merger(f"deepstack_merger_list.{deep.index(index)}", parts.cell_width, slot))
    positions = Positions(f"{parts.root}pos_embed.weight", math.isqrt(config["num_position_embeddings"]))
    patches = replace(parts.patches(bias=True), positions=positions)
    return TowerSpec(patches, (*layers, merger("merger", parts.width, 0)))
