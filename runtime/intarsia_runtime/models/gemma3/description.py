"""SigLIP, and a projection of each cell's mean."""

from intarsia_runtime.models.gemma3.facts import Gemma3
from intarsia_runtime.models.tower_layers import (
    Averager,
    Linear,
    Norm,
    Patches,
    Positions,
    TowerSpec,
    clip_blocks,
    linear,
)

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def describe(family: Gemma3) -> TowerSpec:
    config, find = _DEFAULTS | family.checkpoint.config["vision_config"], family.checkpoint.find_prefix
    root = find(
        *(f"{outer}vision_tower.{inner}" for inner in ("vision_model.", "") for outer in ("", "model."))
    )
    connector = find("multi_modal_projector.", "model.multi_modal_projector.")
    width, size, eps = config["hidden_size"], config["patch_size"], config["layer_norm_eps"]
    side = config["image_size"] // size
    patches = Patches(
        linear(f"{root}embeddings.patch_embedding", width, 3 * size**2),
        size,
        side // family.tokens_per_side,
        side,
        positions=Positions(f"{root}embeddings.position_embedding.weight", side),
    )
    averager = Averager(
        Norm(f"{connector}mm_soft_emb_norm", width, eps, is_rms=True, offset=1),
        Linear(
            f"{connector}mm_input_projection_weight", None, family.decoder.hidden_size, width, transposed=True
        ),
    )
    blocks = clip_blocks(root.removesuffix("."), config)
    return TowerSpec(patches, (*blocks, Norm(f"{root}post_layernorm", width, eps), averager))
