"""CLIP up to the last layer whose features LLaVA reads, then a two-layer projector."""

from dataclasses import replace

from intarsia_runtime.models.llava.facts import Llava
from intarsia_runtime.models.tower_layers import (
    Merger,
    Norm,
    TowerSpec,
    clip_block,
    clip_patches,
    mlp,
)

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-5,
    "hidden_act": "quick_gelu",
}


def describe(family: Llava) -> TowerSpec:
    settings = family.checkpoint.config
    config = _DEFAULTS | settings["vision_config"]
    root = family.checkpoint.find_prefix("vision_tower.", "model.vision_tower.")
    clip = family.checkpoint.find_prefix(f"{root}vision_model.", root)
    projector = root.replace("vision_tower", "multi_modal_projector")
    chosen = settings.get("vision_feature_layer", -2)
    chosen = chosen if isinstance(chosen, list) else [chosen]

    width, eps = config["hidden_size"], config["layer_norm_eps"]
    shape = width, config["intermediate_size"], config["num_attention_heads"], eps, config["hidden_act"]
    depths = [depth % (config["num_hidden_layers"] + 1) for depth in chosen]  # in blocks
    blocks = [clip_block(f"{clip}encoder.layers.{index}", *shape) for index in range(max(depths))]
    outputs, activation = family.decoder.hidden_size, settings.get("projector_hidden_act", "gelu")
    head = mlp(
        f"{projector}linear_1", f"{projector}linear_2", width * len(depths), outputs, activation, outputs
    )
    if not settings.get("multimodal_projector_bias", True):
        head = replace(head, up=replace(head.up, bias=None), down=replace(head.down, bias=None))
    norm = Norm(f"{clip}pre_layrnorm", width, eps)  # spelt as published
    skipped = 0 if family.keeps_class_token else 1
    merger = Merger(None, head, depths=tuple(1 + depth for depth in depths) if len(depths) > 1 else ())
    return TowerSpec(clip_patches(clip, config), (norm, *blocks, merger), skipped_rows=skipped)
