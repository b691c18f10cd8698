"""A GGUF file's decoder, as Transformers configures and names it."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf import gemma
from intarsia_runtime.checkpoints.gguf.index import Entry, Stored, Swap
from intarsia_runtime.checkpoints.gguf.reader import GgufFile

# By `general.architecture`: the `model_type` of the decoder alone. Only Ollama writes qwen25vl.
MODEL_TYPES = {
    "llama": "llama",
    **dict.fromkeys(("qwen2", "qwen2vl", "qwen25vl"), "qwen2"),
    **dict.fromkeys(("qwen3", "qwen3vl"), "qwen3"),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), "qwen3_moe"),
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "granitemoe": "granitemoe",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
}
_GEMMAS = {"gemma3": gemma.gemma3_config, "gemma4": gemma.gemma4_config}
_PAIRS_NEIGHBOURS = ("llama", "granitemoe")  # llama.cpp rotates these in another order of a head's values
_NORMS_PLUS_ONE = ("gemma3", "qwen35", "qwen35moe")
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_BARE_NAMES = {
    "ssm_a": "linear_attn.A_log",
    **dict.fromkeys(("ssm_dt", "ssm_dt.bias"), "linear_attn.dt_bias"),
}
_DRAFT_NAMES = {
    "nextn.eh_proj.weight": "fc.weight",
    "nextn.enorm.weight": "pre_fc_norm_embedding.weight",
    "nextn.hnorm.weight": "pre_fc_norm_hidden.weight",
    "nextn.shared_head_norm.weight": "norm.weight",
}
_EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.weight")
_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")


def text_config(file: GgufFile) -> dict[str, Any]:
    if file.architecture not in MODEL_TYPES:
        raise ConfigError(
            f"its architecture is {file.architecture!r}, which is not supported in a GGUF file; "
            f"the supported ones are {', '.join(MODEL_TYPES)}"
        )
    own, tensors = file.section(f"{file.architecture}."), file.tensors
    # Ollama gives some for each layer, with 0 where a layer has no attention.
    config = {ours: np.max(own[theirs]).item() for theirs, ours in _KEYS.items() if theirs in own}
    layers = own["block_count"] - own.get("nextn_predict_layers", 0)
    head = own.get("attention.key_length") or config["hidden_size"] // config["num_attention_heads"]
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config |= {
        "model_type": MODEL_TYPES[file.architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": layers,
        "head_dim": head,
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_parameters": _rope(file, own, head),
    }
    share = own.get("rope.dimension_count", head) / head
    if read_gemma := _GEMMAS.get(file.architecture):
        config |= read_gemma(file, own, config)
    if "ssm.state_size" in own:
        kinds = ("linear" if f"blk.{index}.ssm_a" in tensors else "full" for index in range(layers))
        config["layer_types"] = [f"{kind}_attention" for kind in kinds]
        config["linear_value_head_dim"] = own["ssm.inner_size"] // own["ssm.time_step_rank"]
        config["partial_rotary_factor"], share = share, 1
    if config.get("num_local_experts"):
        config |= _experts(tensors, layers) | {"norm_topk_prob": own.get("norm_top_k_prob", True)}
    faults = {
        "pools its outputs, as an embedder does": own.get("pooling_type")
        or not own.get("attention.causal", 1),
        "rotates only a part of each head": share != 1,
        "has sliding-window attention": own.get("attention.sliding_window") and not read_gemma,
        "has value heads in another order": own.get("ssm.v_head_reordered") is False,
        "has tokens that it must never write": file.metadata.get("tokenizer.ggml.suppress_tokens"),
        "has experts in a Llama": file.architecture == "llama" and config.get("num_local_experts"),
        "has weights that were rotated for another program": any("hadamard" in key for key in file.metadata),
    }
    for fault, present in faults.items():
        if present:
            raise ConfigError(f"it {fault}, which is not supported in a GGUF file")
    return config


def take_tensors(file: GgufFile, config: Mapping[str, Any], root: str) -> Iterator[tuple[str, Entry]]:
    """`root` begins the names of the decoder's tensors. Those that are not known stay in `file`."""
    outer = {"token_embd": f"{root}embed_tokens", "output_norm": f"{root}norm", "output": "lm_head"}
    outer |= {theirs: root + ours for theirs, ours in gemma.OUTER_NAMES.items()}
    own_names = gemma.LAYER_NAMES if file.architecture in _GEMMAS else {}
    for theirs, ours in outer.items():
        if stored := file.tensors.pop(f"{theirs}.weight", None):
            yield f"{ours}.weight", _entry(file.architecture, config, f"{ours}.weight", stored)
    for name in list(file.tensors):
        block = _BLOCK.fullmatch(name)
        is_drafting = block and int(block[1]) in range(
            config["num_hidden_layers"], file.metadata[f"{file.architecture}.block_count"]
        )
        if is_drafting or name.startswith("mtp."):  # no answer depends on these, so any may be left out
            stored = file.tensors.pop(name)
            if block and int(block[1]) == config["num_hidden_layers"]:
                yield from _in_draft_layer(block[2], stored, file.architecture, config)
        elif block and block[2] in own_names:
            ours, stored = own_names[block[2]], file.tensors.pop(name)
            yield f"{root}layers.{block[1]}.{ours}", _entry(file.architecture, config, ours, stored)
        elif block and (found := list(_in_layer(block[2], file.tensors[name], config))):
            del file.tensors[name]
            for ours, stored in found:
                yield f"{root}layers.{block[1]}.{ours}", _entry(file.architecture, config, ours, stored)


def _in_draft_layer(
    name: str, stored: Stored, architecture: str, config: Mapping[str, Any]
) -> Iterator[tuple[str, Entry]]:
    if name in _DRAFT_NAMES:
        yield f"mtp.{_DRAFT_NAMES[name]}", _entry(architecture, config, name, stored)
    for ours, piece in _in_layer(name, stored, config):
        yield f"mtp.layers.0.{ours}", _entry(architecture, config, ours, piece)


def _in_layer(name: str, stored: Stored, config: Mapping[str, Any]) -> Iterator[tuple[str, Stored]]:
    stem, _, ending = name.partition(".")
    if experts := _EXPERTS.fullmatch(name):
        kinds, (count, rows, inputs) = experts[1].split("_"), stored.shape
        pieces = stored._replace(shape=(count * rows, inputs)).split(
            *[rows // len(kinds)] * count * len(kinds)
        )
        for index, piece in enumerate(pieces):
            yield f"mlp.experts.{index // len(kinds)}.{kinds[index % len(kinds)]}_proj.weight", piece
    elif name in ("attn_qkv_gate.weight", "ssm_beta_alpha.weight"):
        heads = config["linear_num_value_heads"]
        last = heads if stem == "ssm_beta_alpha" else heads * config["linear_value_head_dim"]
        names = ("b", "a") if stem == "ssm_beta_alpha" else ("qkv", "z")
        for kind, piece in zip(names, stored.split(stored.shape[0] - last, last), strict=True):
            yield f"linear_attn.in_proj_{kind}.weight", piece
    elif name in _BARE_NAMES:
        yield _BARE_NAMES[name], stored
    elif stem in _NAMES and ending in ("weight", "bias"):
        inputs = stored.shape[-1]
        shapes = {"ssm_conv1d": (stored.shape[0], 1, inputs), "ffn_gate_inp_shexp": (1, inputs)}
        yield f"{_NAMES[stem]}.{ending}", stored._replace(shape=shapes.get(stem, stored.shape))


def _entry(architecture: str, config: Mapping[str, Any], name: str, stored: Stored) -> Entry:
    if architecture in _PAIRS_NEIGHBOURS and name.startswith(("self_attn.q_proj", "self_attn.k_proj")):
        return Entry([stored], swap=Swap(0, 0, config["head_dim"] // 2, 2, 1))
    if architecture not in _NORMS_PLUS_ONE:
        return Entry([stored])
    if not name.startswith("linear_attn."):
        return Entry([stored], undo="plus one" if name.endswith("norm.weight") else "")
    # A delta net's value heads are stored by their place under a key head, and not by their key head.
    key_heads, size = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = config["linear_num_value_heads"] // key_heads, key_heads
    after_keys = Swap(0, 2 * key_heads * config["linear_key_head_dim"], *heads, size)
    swaps = {
        **dict.fromkeys(("in_proj_qkv", "conv1d"), after_keys),
        **dict.fromkeys(("in_proj_a", "in_proj_b", "A_log", "dt_bias"), Swap(0, 0, *heads, 1)),
        "in_proj_z": Swap(0, 0, *heads, size),
        "out_proj": Swap(1, 0, *heads, size),
    }
    return Entry([stored], swap=swaps.get(name.split(".")[1]), undo="minus exp" if "A_log" in name else "")


def _experts(tensors: Mapping[str, Stored], layers: int) -> dict[str, Any]:
    sparse = [index for index in range(layers) if f"blk.{index}.ffn_down_exps.weight" in tensors]
    if not sparse:
        raise ConfigError("it keeps each expert in a tensor of its own, an old layout that is not supported")
    shared = tensors.get(f"blk.{sparse[0]}.ffn_down_shexp.weight")
    return {
        "mlp_only_layers": sorted(set(range(layers)) - set(sparse)),
        "moe_intermediate_size": tensors[f"blk.{sparse[0]}.ffn_down_exps.weight"].shape[-1],
        "shared_expert_intermediate_size": shared.shape[-1] if shared else 0,
    }


def _rope(file: GgufFile, own: Mapping[str, Any], head: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    keys = ("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
    if sections := next(filter(None, map(own.get, keys)), None):
        rope["mrope_section"] = sections[:3]
    kind, factor = own.get("rope.scaling.type"), own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if kind != "none" and (kind or factor):
        rope |= {"rope_type": kind or "linear", "factor": factor or 1.0}
    if file.architecture not in _GEMMAS and (stored := file.tensors.pop("rope_freqs.weight", None)):
        rope |= _llama3_rope(
            np.fromfile(stored.path, "f4", stored.shape[0], offset=stored.offset), rope, head
        )
    return rope


def _llama3_rope(divisors: Any, rope: Mapping[str, Any], head: int) -> dict[str, Any]:
    """The file has each frequency's divisor. Llama 3's models differ only in the largest."""
    low, high, length, factor = 1.0, 4.0, 8192, float(divisors.max())
    turns = length * rope["rope_theta"] ** -(np.arange(0, head, 2) / head) / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    if divisors.shape != kept.shape or not np.allclose(divisors * (kept + (1 - kept) / factor), 1, atol=1e-3):
        raise ConfigError("its rope_freqs are not those of Llama 3, which is not supported")
    limits = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
    return {"rope_type": "llama3", "factor": factor, **limits}
