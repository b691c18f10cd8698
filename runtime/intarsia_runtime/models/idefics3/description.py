"""SigLIP, and one projection of each cell."""

from intarsia.errors import ConfigError
from intarsia_runtime.models.idefics3.facts import Idefics3
from intarsia_runtime.models.tower_layers import (
    Merger,
    Norm,
    Patches,
    Positions,
    TowerSpec,
    clip_block,
    linear,
)

_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}
_ROOT, _CONNECTOR = "model.vision_model.", "model.connector.modality_projection.proj"


def describe(family: Idefics3) -> TowerSpec:
    config = _DEFAULTS | family.checkpoint.config["vision_config"]
    if config["image_size"] != family.tile_size:
        raise ConfigError(
            f"the processor in {family.checkpoint.folder} makes tiles of {family.tile_size} pixels, "
            f"but the tower was trained on {config['image_size']}"
        )
    width, size, eps = config["hidden_size"], config["patch_size"], config["layer_norm_eps"]
    side, cell = family.tile_size // size, family.checkpoint.config.get("scale_factor", 2)
    convolution = linear(f"{_ROOT}embeddings.patch_embedding", width, 3 * size**2)
    positions = Positions(f"{_ROOT}embeddings.position_embedding.weight", side)
    shape = width, config["intermediate_size"], config["num_attention_heads"], eps, config["hidden_act"]
    blocks = [clip_block(f"{_ROOT}encoder.layers.{i}", *shape) for i in range(config["num_hidden_layers"])]
    projection = linear(_CONNECTOR, family.decoder.hidden_size, width * cell**2, bias=False)
    return TowerSpec(
        Patches(convolution, size, cell, side, positions=positions),
        (*blocks, Merger(Norm(f"{_ROOT}post_layernorm", width, eps), projection)),
    )
