"""A projector's tower, as Transformers configures and names it. Ollama may keep it in the model's file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.index import Entry, Stored, Swap
from intarsia_runtime.checkpoints.gguf.reader import GgufFile

# By `clip.projector_type`, and then by the architecture of the decoder that it is made for.
_MODEL_TYPES = {
    "idefics3": {"llama": "idefics3"},
    "mlp": {"llama": "llava"},
    "gemma3": {"gemma3": "gemma3"},
    "gemma4v": {"gemma4": "gemma4"},
    "qwen2vl_merger": {"qwen2vl": "qwen2_vl"},
    "qwen2.5vl_merger": dict.fromkeys(("qwen2vl", "qwen25vl"), "qwen2_5_vl"),
    "qwen3vl_merger": {
        "qwen3vl": "qwen3_vl",
        "qwen3vlmoe": "qwen3_vl_moe",
        "qwen35": "qwen3_5",
        "qwen35moe": "qwen3_5_moe",
    },
}
_CLIP_BLOCK = {
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    **{f"ln{number}": f"layer_norm{number}" for number in (1, 2)},
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}
_GEMMA4_MATRICES = {
    **{f"attn_{name}": f"self_attn.{name[0]}_proj" for name in ("q", "k", "v", "out")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_GEMMA4_NORMS = {
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_LIMITS = ("input_min", "input_max", "output_min", "output_max")
_QWEN_BLOCK = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
_QWEN_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
# What Ollama calls a tower's tensors, and what llama.cpp does.
_OLLAMA_NAMES = {
    r"^model\.vision_tower\.std_": "v.std_",
    r"^mm\.mm_": "mm.",
    r"\.(?:layer_)?norm([12])\.": r".ln\1.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.((linear_)?fc1|up_proj)\.": ".ffn_up.",
    r"\.mlp\.((linear_)?fc2|down_proj)\.": ".ffn_down.",
    r"\.mlp\.gate_proj\.": ".ffn_gate.",
    r"^v\.(merger\.(norm|ln_q)|post_layernorm)\.": "v.post_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"^v\.(pos_embed|position_embedding)\.": "v.position_embd.",
    r"^v\.patch_(embed|embedding|embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
}


@dataclass
class Tower:
    config: dict[str, Any]  # all of config.json but the decoder's part
    processor: dict[str, Any]
    tensors: dict[str, Entry]
    decoder_root: str


def kind_of(file: GgufFile) -> str | None:
    """Its projector's type. None if it holds no tower."""
    if file.architecture == "clip":
        return str(
            file.metadata.get("clip.vision.projector_type") or file.metadata.get("clip.projector_type", "mlp")
        )
    if not any(name.startswith("v.") for name in file.tensors):
        return None
    kinds = [kind for kind, decoders in _MODEL_TYPES.items() if file.architecture in decoders]
    return kinds[0] if len(kinds) == 1 else f"inside a {file.architecture}"


def may_have_tower(architecture: str) -> bool:
    """Of a Llama, its architecture does not tell."""
    return architecture != "llama" and any(architecture in decoders for decoders in _MODEL_TYPES.values())


def misfit(file: GgufFile, architecture: str, width: int, ids: Mapping[str, int]) -> str | None:
    """Why this projector is not that of a decoder with such an architecture, width and vocabulary."""
    if (kind := kind_of(file) or "") not in _MODEL_TYPES:
        return f"is of the type {kind!r}, which is not supported"
    names, axis = ("mm.model.fc.weight", "mm.2.weight", "mm.input_projection.weight"), int(kind == "gemma3")
    outputs = next((file.tensors[name].shape[axis] for name in names if name in file.tensors), None)
    has_tags = (kind == "idefics3") == ("<fake_token_around_image>" in ids)
    return (
        None if architecture in _MODEL_TYPES[kind] and outputs == width and has_tags else "is another model's"
    )


def take_tower(file: GgufFile, architecture: str, ids: Mapping[str, int]) -> Tower:
    """Tensors that are not known stay in `file`."""
    if (kind := kind_of(file) or "") not in _MODEL_TYPES:
        raise ConfigError(f"its tower is of the type {kind!r}, which is not supported")
    own = file.section(f"{file.architecture}.vision.")
    if file.architecture != "clip":
        _rename_ollamas(file, own)
    _unswap_mlps(file.tensors, own["embedding_length"])
    read = {"idefics3": _idefics3, "mlp": _llava, "gemma3": _gemma3, "gemma4v": _gemma4}.get(kind, _qwen)
    tower = read(file, own, ids, _MODEL_TYPES[kind][architecture])
    tower.processor |= {name: own[name] for name in ("image_mean", "image_std") if own.get(name)}
    return tower


def _idefics3(file: GgufFile, own: Mapping[str, Any], ids: Mapping[str, int], model_type: str) -> Tower:
    root, tile = "model.vision_model.", own["image_size"]
    config = {
        "model_type": model_type,
        "vision_config": _clip_config(file, own) | {"hidden_act": "gelu_pytorch_tanh"},
        "scale_factor": own["projector.scale_factor"],
        "image_token_id": ids["<image>"],
    }
    edges = {"max_image_size": tile, "size": own.get("preproc_image_size") or 4 * tile}
    names = {"v.post_ln": f"{root}post_layernorm", "mm.model.fc": "model.connector.modality_projection.proj"}
    tensors = _take(file, names | _clip_names(file, root))
    return Tower(
        config, {name: {"longest_edge": edge} for name, edge in edges.items()}, tensors, "model.text_model."
    )


def _llava(file: GgufFile, own: Mapping[str, Any], ids: Mapping[str, int], model_type: str) -> Tower:
    """The converter leaves out the blocks after the one that LLaVA reads."""
    if own.get("image_grid_pinpoints") or own.get("feature_layer"):
        raise ConfigError("its projector is LLaVA-NeXT's, and of the LLaVA models only 1.5 is supported")
    root, activation = "vision_tower.", "gelu" if file.metadata.get("clip.use_gelu") else "quick_gelu"
    config = {
        "model_type": model_type,
        "vision_config": _clip_config(file, own) | {"hidden_act": activation},
        "vision_feature_layer": -1,
        "image_token_id": ids.get("<image>", 0),
    }
    names = {f"mm.{2 * index}": f"multi_modal_projector.linear_{index + 1}" for index in (0, 1)}
    tensors = _take(file, names | {"v.pre_ln": f"{root}pre_layrnorm"} | _clip_names(file, root))
    tensors[f"{root}embeddings.class_embedding"] = Entry([file.tensors.pop("v.class_embd")])
    return Tower(config, {"size": own["image_size"]}, tensors, "language_model.model.")


def _gemma3(file: GgufFile, own: Mapping[str, Any], ids: Mapping[str, int], model_type: str) -> Tower:
    root, vision = "vision_tower.vision_model.", _clip_config(file, own)
    side = vision["image_size"] // vision["patch_size"] // own.get("projector.scale_factor", 4)
    config = {
        "model_type": model_type,
        "vision_config": vision,
        "mm_tokens_per_image": file.metadata.get("gemma3.mm.tokens_per_image", side**2),
        "boi_token_index": ids["<start_of_image>"],
        "eoi_token_index": ids["<end_of_image>"],
        "image_token_index": ids.get("<image_soft_token>", 0),  # converters may cut off its row
    }
    tensors = _take(file, {"v.post_ln": f"{root}post_layernorm"} | _clip_names(file, root))
    norm, matrix = (file.tensors.pop(f"mm.{name}.weight") for name in ("soft_emb_norm", "input_projection"))
    tensors["multi_modal_projector.mm_soft_emb_norm.weight"] = Entry([norm], undo="plus one")
    tensors["multi_modal_projector.mm_input_projection_weight"] = Entry([matrix])
    return Tower(config, {"size": vision["image_size"]}, tensors, "language_model.model.")


def _gemma4(file: GgufFile, own: Mapping[str, Any], ids: Mapping[str, int], model_type: str) -> Tower:
    root, stored, depth = "model.vision_tower.", file.tensors, _depth(file)
    patches, positions = stored.pop("v.patch_embd.weight"), stored.pop("v.position_embd.weight")
    width, patch = patches.shape[0], patches.shape[-1]
    vision = {
        "hidden_size": width,
        "intermediate_size": stored["v.blk.0.ffn_up.weight"].shape[0],
        "num_hidden_layers": depth,
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), own["attention.head_count"]),
        "head_dim": stored["v.blk.0.attn_q_norm.weight"].shape[0],
        "rms_norm_eps": own["attention.layer_norm_epsilon"],
        "patch_size": patch,
        "pooling_kernel_size": own.get("projector.scale_factor", 3),
        "position_embedding_size": positions.shape[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in stored,
        "standardize": "v.std_bias" in stored,
    }
    tensors = {
        # Converters make it a convolution, whose channels come before its pixels.
        f"{root}patch_embedder.input_proj.weight": Entry(
            [patches._replace(shape=(width, 3 * patch**2))], swap=Swap(1, 0, 3, patch**2, 1)
        ),
        f"{root}patch_embedder.position_embedding_table": Entry([positions]),
    }
    for name in ("std_bias", "std_scale") if vision["standardize"] else ():
        tensors[root + name] = Entry([stored.pop(f"v.{name}")])
    names = _block_names(_GEMMA4_NORMS, f"{root}encoder.layers", depth)
    for theirs, ours in _block_names(_GEMMA4_MATRICES, f"{root}encoder.layers", depth).items():
        names[theirs] = f"{ours}.linear"
        for limit in _LIMITS if vision["use_clipped_linears"] else ():
            tensors[f"{ours}.{limit}"] = Entry([stored.pop(f"{theirs}.{limit}")._replace(shape=())])
    tensors |= _take(file, names | {"mm.input_projection": "model.embed_vision.embedding_projection"})
    for name in [name for name in stored if name.startswith(("a.", "mm.a."))]:  # the tower for sound
        del stored[name]
    config: dict[str, Any] = {"model_type": model_type, "vision_config": vision}
    tags = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"}
    config |= {f"{name}_token_id": ids[tag] for name, tag in tags.items()}
    return Tower(config, {"max_soft_tokens": 280}, tensors, "model.language_model.")  # as published


def _qwen(file: GgufFile, own: Mapping[str, Any], ids: Mapping[str, int], model_type: str) -> Tower:
    stored, width, depth = file.tensors, own["embedding_length"], _depth(file)
    inner, patch = stored["v.blk.0.ffn_up.weight"].shape[0], stored["v.patch_embd.weight"].shape[-1]
    merge = own.get("spatial_merge_size") or 2
    vision = {"depth": depth, "num_heads": own["attention.head_count"], "patch_size": patch}
    vision |= {"spatial_merge_size": merge, "hidden_size": width, "intermediate_size": inner}
    names = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
    pixels = 4 * (patch * merge) ** 2, 16384 * (patch * merge) ** 2  # as published; most files do not say
    if model_type == "qwen2_vl":
        vision |= {"embed_dim": width, "mlp_ratio": inner / width}
        mlp = {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
    elif model_type == "qwen2_5_vl":
        period = own.get("n_wa_pattern", 8)
        whole = own.get("fullatt_block_indexes") or list(range(period - 1, depth, period))
        vision |= {"fullatt_block_indexes": whole, "window_size": own.get("window_size") or 112}
        vision["tokens_per_second"] = 2
        mlp = {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    else:
        deep = [index for index in range(depth) if f"v.deepstack.{index}.norm.weight" in stored]
        vision["deepstack_visual_indexes"], pixels = deep, (16 * pixels[0], pixels[1])
        vision["num_position_embeddings"] = stored["v.position_embd.weight"].shape[0]
        mlp = {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}
        names = {"v.post_ln": "merger.norm", "mm.0": "merger.linear_fc1", "mm.2": "merger.linear_fc2"}
        names["v.position_embd"] = "pos_embed"
        for place, index in enumerate(deep):
            for theirs, ours in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2")):
                names[f"v.deepstack.{index}.{theirs}"] = f"deepstack_merger_list.{place}.{ours}"
    names |= {"v.patch_embd": "patch_embed.proj"} | _block_names(_QWEN_BLOCK | mlp, "blocks", depth)
    tensors = _take_qwens_joined(file, depth, width, patch)
    tensors |= _take(file, {theirs: f"visual.{ours}" for theirs, ours in names.items()})
    config: dict[str, Any] = {"model_type": model_type, "vision_config": vision}
    config |= {name: ids[token] for name, token in _QWEN_TOKENS.items()}
    processor = {
        "min_pixels": own.get("image_min_pixels") or own.get("shortest_edge") or pixels[0],
        "max_pixels": own.get("image_max_pixels") or own.get("longest_edge") or pixels[1],
    }
    if model_type.startswith("qwen3"):  # as published, and unlike the processor's defaults
        processor |= dict.fromkeys(("image_mean", "image_std"), (0.5, 0.5, 0.5))
    return Tower(config, processor, tensors, "model.language_model.")


def _take_qwens_joined(file: GgufFile, depth: int, width: int, patch: int) -> dict[str, Entry]:
    """Converters cut the convolution into its two frames, and some cut queries from keys and values."""
    stored = file.tensors
    frames = [stored.pop(name) for name in ("v.patch_embd.weight", "v.patch_embd.weight.1") if name in stored]
    pieces = [each._replace(shape=(width, 3, 2 // len(frames), patch, patch)) for each in frames]
    tensors = {"visual.patch_embed.proj.weight": Entry(pieces, axis=2)}
    for index in range(depth):
        for ending in ("weight", "bias") if f"v.blk.{index}.attn_q.weight" in stored else ():
            thirds = [stored.pop(f"v.blk.{index}.attn_{name}.{ending}") for name in "qkv"]
            tensors[f"visual.blocks.{index}.attn.qkv.{ending}"] = Entry(thirds)
    return tensors


def _clip_config(file: GgufFile, own: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "hidden_size": own["embedding_length"],
        "intermediate_size": file.tensors["v.blk.0.ffn_up.weight"].shape[0],
        "num_hidden_layers": _depth(file),
        "num_attention_heads": own["attention.head_count"],
        "image_size": own["image_size"],
        "patch_size": own["patch_size"],
        "layer_norm_eps": own["attention.layer_norm_epsilon"],
    }


def _clip_names(file: GgufFile, root: str) -> dict[str, str]:
    names = {f"v.{name}_embd": f"{root}embeddings.{name}_embedding" for name in ("patch", "position")}
    return names | _block_names(_CLIP_BLOCK, f"{root}encoder.layers", _depth(file))


def _block_names(names: Mapping[str, str], root: str, depth: int) -> dict[str, str]:
    return {
        f"v.blk.{at}.{theirs}": f"{root}.{at}.{ours}" for at in range(depth) for theirs, ours in names.items()
    }


def _depth(file: GgufFile) -> int:
    return sum(bool(re.fullmatch(r"v\.blk\.\d+\.ln1\.weight", name)) for name in file.tensors)


def _take(file: GgufFile, names: Mapping[str, str]) -> dict[str, Entry]:
    return {
        f"{ours}.{ending}": Entry([stored])
        for theirs, ours in names.items()
        for ending in ("weight", "bias")
        if (stored := file.tensors.pop(f"{theirs}.{ending}", None))
    }


def _unswap_mlps(tensors: dict[str, Stored], width: int) -> None:
    """Older converters gave the two matrices of an MLP each other's names."""
    down = tensors["v.blk.0.ffn_down.weight"].shape
    if down[1] == width != down[0]:
        for up in [name for name in tensors if name.startswith("v.") and ".ffn_up." in name]:
            other = up.replace(".ffn_up.", ".ffn_down.")
            tensors[up], tensors[other] = tensors[other], tensors[up]


def _rename_ollamas(file: GgufFile, own: Mapping[str, Any]) -> None:
    names = dict(_OLLAMA_NAMES)
    for place, index in enumerate(own.get("deepstack_visual_indexes") or ()):
        names[rf"^v\.deepstack_merger\.{place}\.(linear_)?"] = f"v.deepstack.{index}."
    for old in [name for name in file.tensors if name.startswith(("v.", "mm.", "model.vision_tower."))]:
        new = old
        for pattern, replacement in names.items():
            new = re.sub(pattern, replacement, new)
        file.tensors[new] = file.tensors.pop(old)
