"""Where Gemma's decoders differ from the others in a GGUF file. Files leave out what no size changes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.reader import GgufFile

_SLIDING, _FULL = "sliding_attention", "full_attention"
_LAYERS_OF_27B, _LONG_CONTEXT = 62, 131072

OUTER_NAMES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
LAYER_NAMES = {
    "ffn_norm.weight": "pre_feedforward_layernorm.weight",
    "pre_ffw_norm_2.weight": "pre_feedforward_layernorm_2.weight",
    **{f"post_ffw_norm{at}.weight": f"post_feedforward_layernorm{at}.weight" for at in ("", "_1", "_2")},
    "inp_gate.weight": "per_layer_input_gate.weight",
    "proj.weight": "per_layer_projection.weight",
    "post_norm.weight": "post_per_layer_input_norm.weight",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    **dict.fromkeys(("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"), "router.per_expert_scale"),
}


def gemma3_config(file: GgufFile, own: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    whole = config["rope_parameters"] | {"rope_theta": own.get("rope.freq_base", 1e6)}
    cap = own.get("final_logit_softcapping")
    # Ollama's files leave out the scaling of all sizes from 4B up, and some have a cap that the model lacks.
    if "rope.local.freq_base" in own or "attention.layer_norm_rms_epsilon" not in own:
        whole["rope_theta"], cap = own.get("rope.global.freq_base", whole["rope_theta"]), None
        is_large = "vision.block_count" in own or config["max_position_embeddings"] >= _LONG_CONTEXT
        if is_large and whole["rope_type"] == "default":
            whole |= {"rope_type": "linear", "factor": 8.0}
    windowed = {"rope_theta": own.get("rope.freq_base_swa") or own.get("rope.local.freq_base", 1e4)}
    by_width = config["hidden_size"] // config["num_attention_heads"]
    is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B
    return _windows(own, config) | {
        "rope_parameters": {_FULL: whole, _SLIDING: windowed},
        "query_pre_attn_scalar": by_width if is_27b else config["head_dim"],
        "final_logit_softcapping": cap,
    }


def gemma4_config(file: GgufFile, own: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    tensors, layers = file.tensors, range(config["num_hidden_layers"])
    head_sizes = [tensors[f"blk.{at}.attn_q_norm.weight"].shape[0] for at in layers]
    kv_heads = np.resize(own["attention.head_count_kv"], len(layers)).tolist()
    widths = [tensors[f"blk.{at}.ffn_up.weight"].shape[0] for at in layers]
    own_input = own.get("embedding_length_per_layer_input", 0)
    whole = {"rope_type": "proportional", "rope_theta": own.get("rope.freq_base", 1e6)}
    return _windows(own, config) | {
        "rope_parameters": {
            _FULL: whole | {"partial_rotary_factor": _rotated_share(file)},
            _SLIDING: {"rope_theta": own.get("rope.freq_base_swa", 1e4)},
        },
        "per_layer_config": {
            at: {"head_dim": head_sizes[at], "num_key_value_heads": kv_heads[at]} for at in layers
        },
        "num_kv_shared_layers": own.get("attention.shared_kv_layers", 0),
        "attention_k_eq_v": any(
            f"blk.{at}.attn_k.weight" in tensors and f"blk.{at}.attn_v.weight" not in tensors for at in layers
        ),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": own_input,
        "vocab_size_per_layer_input": config["vocab_size"],
        "use_bidirectional_attention": None if own_input else "vision",  # E2B and E4B only look back
        "final_logit_softcapping": own.get("final_logit_softcapping"),
        "enable_moe_block": bool(own.get("expert_count")),
        "num_experts": own.get("expert_count"),
        "top_k_experts": own.get("expert_used_count"),
    }


def _windows(own: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """The pattern is a flag for each layer, or the period of the layers that see all."""
    window, pattern = own.get("attention.sliding_window"), own.get("attention.sliding_window_pattern", 6)
    if isinstance(pattern, int):
        pattern = [(at + 1) % pattern for at in range(config["num_hidden_layers"])]
    kinds = [_SLIDING if window and slides else _FULL for slides in pattern]
    return {"sliding_window": window, "layer_types": kinds}


def _rotated_share(file: GgufFile) -> float:
    """The file has each frequency's divisor, which is huge for those that do not turn."""
    if not (stored := file.tensors.pop("rope_freqs.weight", None)):
        return 0.25
    divisors = np.fromfile(stored.path, "f4", stored.shape[0], offset=stored.offset)
    turning = int((divisors == 1).sum())
    if (divisors[turning:] < 1e20).any():
        raise ConfigError("its rope_freqs are not those of Gemma 4, which is not supported")
    return turning / len(divisors)
