"""Qwen2.5-VL's tower: RMS norms, gated MLPs, and windows in most blocks."""

from intarsia_runtime.models.qwen2_5_vl.facts import Qwen25VL
from intarsia_runtime.models.qwen2_vl.description import QwenParts
from intarsia_runtime.models.tower_layers import GatedMlp, TowerSpec, linear


def describe(family: Qwen25VL) -> TowerSpec:
    parts, config, blocks = QwenParts(family, rms_norms=True), family.vision, []
    width, inner = parts.width, config.get("intermediate_size", 3420)
    for index in range(config.get("depth", 32)):
        name = f"{parts.root}blocks.{index}.mlp"
        gate, up = (linear(f"{name}.{part}_proj", inner, width) for part in ("gate", "up"))
        is_global = index in config.get("fullatt_block_indexes", (7, 15, 23, 31))
        mlp = GatedMlp(gate, up, config.get("hidden_act", "silu"), linear(f"{name}.down_proj", width, inner))
        blocks.append(parts.block(index, mlp, window=0 if is_global else family.window_side**2))
    return TowerSpec(parts.patches(bias=False), (*blocks, parts.merger()))
