"""Two towers of CLIP's blocks. A learned query pools the picture's, and the text's is not causal."""

from intarsia_runtime.models.siglip.facts import Siglip
from intarsia_runtime.models.tower_layers import (
    Linear,
    Norm,
    Patches,
    Positions,
    Probe,
    TextSpec,
    TowerSpec,
    clip_blocks,
    clip_text,
    fused_attention,
    linear,
    mlp,
)

_HEAD = "vision_model.head"


def describe(family: Siglip) -> TowerSpec:
    config = family.vision
    width, size, eps = config["hidden_size"], config["patch_size"], config["layer_norm_eps"]
    side = config["image_size"] // size
    patches = Patches(
        linear("vision_model.embeddings.patch_embedding", width, 3 * size**2),
        size,
        side=side,
        positions=Positions("vision_model.embeddings.position_embedding.weight", side),
    )
    qkv = Linear(f"{_HEAD}.attention.in_proj_weight", f"{_HEAD}.attention.in_proj_bias", width, width)
    out = linear(f"{_HEAD}.attention.out_proj", width, width)
    probe = Probe(
        f"{_HEAD}.probe",
        Norm("vision_model.post_layernorm", width, eps),
        fused_attention(qkv, out, config["num_attention_heads"]),
        Norm(f"{_HEAD}.layernorm", width, eps),
        mlp(f"{_HEAD}.mlp.fc1", f"{_HEAD}.mlp.fc2", width, config["intermediate_size"], config["hidden_act"]),
    )
    return TowerSpec(patches, (*clip_blocks("vision_model", config), probe))


def describe_text(family: Siglip) -> TextSpec:
    return clip_text(family.text, is_causal=False)
