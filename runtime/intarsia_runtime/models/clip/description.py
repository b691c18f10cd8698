"""Two towers of the same blocks. The picture's ends in its class token, and the text's is causal."""

from intarsia_runtime.models.clip.facts import Clip
from intarsia_runtime.models.tower_layers import (
    ClassRow,
    Norm,
    TextSpec,
    TowerSpec,
    clip_blocks,
    clip_patches,
    clip_text,
    linear,
)


def describe(family: Clip) -> TowerSpec:
    config = family.vision
    width, eps = config["hidden_size"], config["layer_norm_eps"]
    first = Norm("vision_model.pre_layrnorm", width, eps)  # spelt as published
    projection = linear("visual_projection", family.vector_width, width, bias=False)
    last = ClassRow(Norm("vision_model.post_layernorm", width, eps), projection)
    return TowerSpec(
        clip_patches("vision_model.", config), (first, *clip_blocks("vision_model", config), last)
    )


def describe_text(family: Clip) -> TextSpec:
    return clip_text(family.text, is_causal=True)
