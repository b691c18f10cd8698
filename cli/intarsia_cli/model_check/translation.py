"""What Transformers must be told of a quantised model, whose files leave out what Intarsia infers."""

from copy import deepcopy
from typing import Any

from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, WeightRenaming

from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.checkpoints.gguf.checkpoint import GgufCheckpoint
from intarsia_runtime.models.base import TowerFamily

_QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
# By `model_type`: where Transformers has a router and experts, if not under `mlp.` as a GGUF file's are.
_EXPERTS = {
    "granitemoe": ("block_sparse_moe.router.", "block_sparse_moe.experts."),
    **dict.fromkeys(("gemma4", "gemma4_text"), ("router.proj.", "experts.")),
}


def config_of(checkpoint: Checkpoint) -> dict[str, Any]:
    config = deepcopy(checkpoint.config)
    text, vision = config.get("text_config") or config, config.get("vision_config") or {}
    for key in _QUANTISATION_KEYS:  # its tensors come as floats
        config.pop(key, None)
        text.pop(key, None)
    if isinstance(checkpoint, GgufCheckpoint):
        if count := text.get("num_local_experts"):
            text["num_experts"] = count
        if "mlp_ratio" in vision:
            vision |= {"mlp_ratio": round(vision["mlp_ratio"]), "hidden_size": text["hidden_size"]}
        elif "depth" in vision:
            vision["out_hidden_size"] = text["hidden_size"]
        elif config["model_type"] == "gemma3":
            vision["vision_use_head"] = False
    return config


def preprocessing_of(family: TowerFamily) -> dict[str, Any]:
    if not isinstance(family.checkpoint, GgufCheckpoint):
        return dict(family.preprocessing)
    vision = family.checkpoint.config["vision_config"]
    implied = {"patch_size": vision["patch_size"]}
    if family.name == "llava":
        implied["crop_size"] = vision["image_size"]
    return implied | family.preprocessing


def further_rules(checkpoint: Checkpoint) -> list[Any]:
    """Quantised files keep each expert apart, which Transformers expects of only some families."""
    rules = [
        WeightConverter(
            [f"experts.*.{kind}_proj.weight" for kind in kinds.split("_")],
            f"experts.{kinds}_proj",
            [MergeModulelist(dim=0), *[Concatenate(dim=1)] * (kinds == "gate_up")],
        )
        for kinds in ("gate_up", "down")
    ]
    places = _EXPERTS.get(checkpoint.config["model_type"], ())
    return rules + list(map(WeightRenaming, (r"mlp\.gate\.", r"mlp\.experts\."), places))
