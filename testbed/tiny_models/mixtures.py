"""Mixtures of experts, each with its dense namesake's other files and its own published layout of experts."""

import json

import torch
import transformers
from safetensors.torch import load_file

from testbed.tiny_models import parts, qwen2_vl, qwen3_5, text_only

_QWEN = {"num_experts": 12, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
_GRANITE = {
    "num_local_experts": 12,
    "num_experts_per_tok": 4,
    "intermediate_size": 128,  # so that a stack of gates and ups is square, as in the published model
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
# The dense family's writer and name, the architecture, and what the decoder's configuration gains.
_RECIPES = {
    "qwen3_moe": (text_only, "qwen3", "Qwen3MoeForCausalLM", _QWEN | {"mlp_only_layers": [0]}),
    "granitemoe": (text_only, "llama", "GraniteMoeForCausalLM", _GRANITE),
    "qwen3_vl_moe": (qwen2_vl, "qwen3_vl", "Qwen3VLMoeForConditionalGeneration", _QWEN),
    "qwen3_5_moe": (
        qwen3_5,
        "qwen3_5",
        "Qwen3_5MoeForConditionalGeneration",
        _QWEN | {"shared_expert_intermediate_size": 96},
    ),
}


def write(folder, family, seed, text, vision):
    dense, dense_name, architecture, experts = _RECIPES[family]
    if family == "qwen3_5_moe":  # each further layer of random experts magnifies rounding
        text = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} | text
    dense.write(folder, dense_name, seed, text, vision)
    config = json.loads((folder / "config.json").read_text())
    config |= {"architectures": [architecture], "model_type": family}
    config.get("text_config", config).update(experts | text)
    if "vision_config" in config:
        config["text_config"]["model_type"], config["vision_config"]["model_type"] = f"{family}_text", family
    parts.save_json(folder, config=config)
    old = {name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    shapes, weights = parts.shapes_of(getattr(transformers, architecture), config), {}
    for name, shape in shapes.items():
        if name in old:
            weights[name] = old[name]
            continue
        noise = parts.random_weights({name: (shape[:-1].numel(), shape[-1])}, seed, [], "")[name].view(shape)
        # A decided router, as a trained one is: an expert that rounding swaps for the next has a small share.
        weights |= _as_published(
            family, name, noise * 2 if name.endswith(("gate.weight", "router.weight")) else noise
        )
    parts.save_weights(folder, weights, shards=2)


def _as_published(family, name, tensor):
    if family == "granitemoe":
        name = name.replace("experts.gate_up_proj", "input_linear.weight")
        return {
            name.replace("experts.down_proj", "output_linear.weight").replace(
                "router", "router.layer"
            ): tensor
        }
    if tensor.ndim == 3 and family == "qwen3_vl_moe":
        return {name: tensor.transpose(1, 2).contiguous()}
    if tensor.ndim == 3 and family == "qwen3_moe":
        root, _, last = name.rpartition(".")
        kinds = last.split("_")[:-1]
        return {
            f"{root}.{index}.{kind}_proj.weight": part.clone()
            for index, matrix in enumerate(tensor)
            for kind, part in zip(kinds, torch.chunk(matrix, len(kinds)), strict=True)
        }
    return {name: tensor}
