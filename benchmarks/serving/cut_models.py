"""Writes the model of the experts or the gemma profile: a published shape, cut down, with random weights.

python -m benchmarks.serving.cut_models experts OUT --source FOLDER
python -m benchmarks.serving.cut_models gemma OUT
python -m benchmarks.serving.cut_models assistant OUT

`experts` is Qwen3-VL-30B-A3B with 4 of its 48 layers and a stub of a tower. FOLDER has any Qwen3-VL's files.
`gemma` is Gemma 4 E2B with all its layers, and a quarter of its vocabulary. `assistant` drafts for it.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from benchmarks.serving.large_model import copy_all_but_weights
from testbed.tiny_models import draft_layers, gemma, parts

_SHARD_BYTES = 2**29
_DRAWN_EXPERTS = 16  # the others are copies, which take as long to read and far less to make
_EXPERTS = {
    "model_type": "qwen3_vl_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "tie_word_embeddings": False,
}
_STUB = {
    "model_type": "qwen3_vl_moe",
    "depth": 3,
    "deepstack_visual_indexes": [0, 1],
    "out_hidden_size": 2048,
}
_E2B = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 65536),
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "num_attention_heads": 8,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_size_per_layer_input": 256,
    "sliding_window": 512,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_E2B_TOWER = {
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 12),
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 16,
    "head_dim": 64,
    "patch_size": 16,
    "position_embedding_size": 10240,
    "rms_norm_eps": 1e-6,
}
_E2B_ASSISTANT = {
    "hidden_size": 256,
    "intermediate_size": 2048,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
}
_E2B_CLUSTERS = {"use_ordered_embeddings": True, "num_centroids": 512, "centroid_intermediate_top_k": 32}
_PLAIN_TEMPLATE = (  # llama.cpp gives a message as one string
    "{{ bos_token }}{% for turn in messages %}<|turn>{{ turn.role }}\n{% if turn.content is string %}"
    "{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<turn|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)


def write_experts(out: Path, source: Path) -> None:
    copy_all_but_weights(source, out)
    config = json.loads((source / "config.json").read_bytes())
    config |= {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config["text_config"] |= _EXPERTS
    config["vision_config"] |= _STUB
    config["tie_word_embeddings"] = False
    parts.save_json(out, config=config)

    def noise(name: str, shape: torch.Size) -> torch.Tensor:
        if ".experts." not in name:
            return torch.as_tensor(parts.random_weights({name: shape}, 0, [], "")[name])
        few = [noise(name.replace(".experts.", f" {index} "), shape[1:]).T for index in range(_DRAWN_EXPERTS)]
        return torch.stack(few).repeat(shape[0] // _DRAWN_EXPERTS, 1, 1)  # the published way round

    shapes = parts.shapes_of(transformers.Qwen3VLMoeForConditionalGeneration, config)
    _save_in_shards(out, ((name, noise(name, shape)) for name, shape in shapes.items()))


def write_gemma(out: Path) -> None:
    out.mkdir(parents=True)
    config = gemma.write_all_but_weights(out, "gemma4", _E2B, _E2B_TOWER)
    description = json.loads((out / "tokenizer.json").read_bytes())
    words = description["model"]["vocab"] | {
        each["content"]: each["id"] for each in description["added_tokens"]
    }
    fillers = {
        f"▁w{token_id}": token_id for token_id in range(len(words), config["text_config"]["vocab_size"])
    }
    description["model"]["vocab"] = words | fillers
    Tokenizer.from_str(json.dumps(description)).save(str(out / "tokenizer.json"))
    images = {"max_soft_tokens": 280, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    parts.save_json(out, preprocessor_config=images, chat_template={"chat_template": _PLAIN_TEMPLATE})
    weights = gemma.random_weights(config, 0, [])
    # Limits come from the values that were seen, so matrices that read one input have the same.
    _save_in_shards(out, ((name, tensor if tensor.ndim else tensor.sign() * 4) for name, tensor in weights))


def write_assistant(out: Path) -> None:
    out.mkdir(parents=True)
    config = gemma.write_all_but_weights(out, "gemma4", _E2B, _E2B_TOWER)
    config = draft_layers.assistant_config(config, _E2B_ASSISTANT, _E2B_CLUSTERS)
    parts.save_json(out, config=config)
    parts.save_weights(out, draft_layers.assistant_weights(config, 0))


def _save_in_shards(out: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}

    def flush() -> None:
        name = f"model-{len(files):05}.safetensors"
        parts.save_weights(out, shard)
        (out / "model.safetensors").rename(out / name)
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("profile", choices=("experts", "gemma", "assistant"))
    parser.add_argument("out", type=Path)
    parser.add_argument("--source", type=Path)
    options = parser.parse_args()
    if options.profile == "gemma":
        write_gemma(options.out)
    elif options.profile == "assistant":
        write_assistant(options.out)
    else:
        write_experts(options.out, options.source or parser.error("experts needs --source"))
