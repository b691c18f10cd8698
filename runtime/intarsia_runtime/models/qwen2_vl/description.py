"""Qwen2-VL's tower, and the parts that later ones share with it."""

from dataclasses import replace

from intarsia_runtime.models.qwen2_vl.facts import Qwen2VL
from intarsia_runtime.models.tower_layers import (
    Block,
    GatedMlp,
    Merger,
    Mlp,
    Norm,
    Patches,
    TowerSpec,
    fused_attention,
    linear,
    mlp,
)

_NORM_EPS = 1e-6


class QwenParts:
    """Names are given without the tower's prefix, `root`."""

    def __init__(self, family: Qwen2VL, rms_norms: bool = False) -> None:
        self._family, self._rms_norms = family, rms_norms
        self.root = family.checkpoint.find_prefix("visual.", "model.visual.")
        self.width: int = family.vision[family.tower_width_key]
        self.cell_width = self.width * family.merge**2

    def patches(self, bias: bool) -> Patches:
        size, frames = self._family.patch_size, self._family.vision.get("temporal_patch_size", 2)
        convolution = linear(f"{self.root}patch_embed.proj", self.width, frames * 3 * size**2, bias)
        return Patches(convolution, size, self._family.merge, frames=frames)

    def norm(self, name: str, size: int = 0) -> Norm:
        return Norm(self.root + name, size or self.width, _NORM_EPS, self._rms_norms)

    def block(self, index: int, block_mlp: Mlp | GatedMlp, window: int = 0) -> Block:
        name, width = f"blocks.{index}", self.width
        qkv, out = (linear(f"{self.root}{name}.attn.{part}", width, width) for part in ("qkv", "proj"))
        attention = fused_attention(qkv, out, self._family.vision["num_heads"])
        attention = replace(attention, rotary=True, window=window)
        return Block(self.norm(f"{name}.norm1"), attention, self.norm(f"{name}.norm2"), block_mlp)

    def merger(
        self, norm: Norm | None = None, up: str = "merger.mlp.0", down: str = "merger.mlp.2", slot: int = 0
    ) -> Merger:
        width, outputs = self.cell_width, self._family.decoder.hidden_size
        projection = mlp(self.root + up, self.root + down, width, width, "gelu", outputs)
        return Merger(norm or self.norm("merger.ln_q"), projection, slot)


def describe(family: Qwen2VL) -> TowerSpec:
    parts, config, blocks = QwenParts(family), family.vision, []
    shape = parts.width, int(parts.width * config.get("mlp_ratio", 4)), config.get("hidden_act", "quick_gelu")
    for index in range(config.get("depth", 32)):
        name = f"{parts.root}blocks.{index}.mlp"
        blocks.append(parts.block(index, mlp(f"{name}.fc1", f"{name}.fc2", *shape)))
    return TowerSpec(parts.patches(bias=False), (*blocks, parts.merger()))
