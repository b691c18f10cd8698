"""Qwen3.5 with its `mtp` layer, and assistants for the tiny Gemma 4s.

In the `agreeing` ones, layers add little to a token's embedding, and the drafter starts from that too.
So it often guesses right, though an answer still depends on all that came before.
"""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from testbed.tiny_models import gemma, mixtures, parts, qwen3_5

_DAMPING = 0.05
_BRANCH_ENDS = {
    "qwen3_5": ("o_proj.weight", "out_proj.weight", "down_proj.weight"),
    "gemma4": (
        "post_attention_layernorm.weight",
        "post_feedforward_layernorm.weight",
        "post_per_layer_input_norm.weight",
    ),
}
_ASSISTANT = {
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention"] * 2 + ["full_attention"],
}
_CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3}


def write(folder, family, seed, text, vision):
    base = family.removesuffix("_mtp").removesuffix("_assistant")
    base, agrees = base.removesuffix("_agreeing"), base.endswith("_agreeing")
    {"qwen3_5": qwen3_5, "qwen3_5_moe": mixtures}.get(base, gemma).write(folder, base, seed, text, vision)
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name: t.clone() for path in folder.glob("*.safetensors") for name, t in load_file(path).items()
    }
    for path in folder.glob("model*"):
        path.unlink()
    if family.endswith("_mtp"):
        config["text_config"]["mtp_num_hidden_layers"] = 1
        weights |= mtp_weights(weights, seed)
        if agrees:
            weights["mtp.fc.weight"] = _first_half(weights["mtp.fc.weight"])
    if family.endswith("_assistant"):
        shape = _ASSISTANT | {"hidden_size": config["text_config"]["hidden_size"]} if agrees else _ASSISTANT
        config = assistant_config(config, shape, _CLUSTERS if family == "gemma4_assistant" else {})
        decoder, weights = weights, assistant_weights(config, seed)
        if agrees:
            shared = ("embed_tokens.weight", "norm.weight")
            weights |= {f"model.{name}": decoder[f"model.language_model.{name}"] for name in shared}
            weights["pre_projection.weight"] = _first_half(weights["pre_projection.weight"])
    for name in weights if agrees else ():
        if name.endswith(_BRANCH_ENDS[base]) and "vision" not in name and "visual" not in name:
            weights[name] = weights[name] * 2 * _DAMPING / config["text_config"]["num_hidden_layers"]
    parts.save_json(folder, config=config)
    parts.save_weights(folder, weights, shards=2)


def mtp_weights(weights, seed):
    """With the shapes of the last layer among a Qwen3.5's `weights`."""
    root = max((name for name in weights if "language_model" in name and "q_proj" in name), key=_layer_of)
    root, shapes = root.partition("self_attn")[0], {}
    hidden = len(weights[f"{root}input_layernorm.weight"])
    for name, tensor in weights.items():
        if name.startswith(root):
            shapes[f"mtp.layers.0.{name.removeprefix(root)}"] = tensor.shape
    shapes["mtp.fc.weight"] = torch.Size((hidden, 2 * hidden))
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{name}.weight"] = torch.Size((hidden,))
    flat = {name: (s[:-1].numel(), s[-1]) if len(s) == 3 else s for name, s in shapes.items()}
    noise = parts.random_weights(flat, seed, [], "")
    gains = noise["mtp.layers.0.self_attn.q_norm.weight"]
    gains[: len(gains) // 4] *= 2  # of the values that are rotated, so that positions matter
    gains[len(gains) // 4 :] /= 4
    # Gains are stored less 1.
    return {name: noise[name].view(shape) - int(len(shape) == 1) for name, shape in shapes.items()}


def assistant_config(config, shape, clusters):
    """For the Gemma 4 that has `config`."""
    plain = {"enable_moe_block": False, "use_double_wide_mlp": False, "final_logit_softcapping": None}
    plain |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    plain |= {"num_kv_shared_layers": shape["num_hidden_layers"], "use_bidirectional_attention": None}
    return clusters | {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": config["text_config"]["hidden_size"],
        "tie_word_embeddings": True,
        "text_config": config["text_config"] | plain | shape,
    }


def assistant_weights(config, seed):
    shapes = parts.shapes_of(transformers.Gemma4AssistantForCausalLM, config)
    shapes.pop("lm_head.weight", None)
    text = config["text_config"]
    shapes |= {f"model.layers.{index}.layer_scalar": (1,) for index in range(text["num_hidden_layers"])}
    weights = parts.random_weights(shapes, seed, [], "")
    weights |= {name: tensor * 0.1 for name, tensor in weights.items() if "q_norm" in name}
    if config.get("use_ordered_embeddings"):
        order = np.random.default_rng(seed).permutation(text["vocab_size"])
        weights["masked_embedding.token_ordering"] = torch.from_numpy(order)
    return weights


def _layer_of(name):
    return int(name.split("layers.")[1].partition(".")[0])


def _first_half(matrix):
    """Passes the embedding on, and a little of what `matrix` would give."""
    return matrix * _DAMPING + torch.eye(*matrix.shape, dtype=matrix.dtype)
