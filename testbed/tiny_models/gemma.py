"""Gemma 3, and Gemma 4 in its two forms: that of E2B, and that of 26B-A4B. Windows are of 24 tokens."""

import json

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, normalizers, pre_tokenizers, processors

from testbed.tiny_models import parts
from testbed.tiny_models.llava import sentencepiece_tokenizer

TEMPLATE_3 = (
    "{{ bos_token }}{% for turn in messages %}<start_of_turn>{{ turn.role }}\n{% for part in turn.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_turn>\n{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt }}"
)
TEMPLATE_4 = """\
{% macro spelt(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ '{' }}\
{% for key in x %}{{ key }}:{{ spelt(x[key]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}\
{% elif x is sequence %}[{% for item in x %}{{ spelt(item) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ x | tojson }}{% endif %}{% endmacro %}\
{{ bos_token }}{% if tools or enable_thinking %}<|turn>system
{{ '<|think|>' if enable_thinking }}{{ spelt(tools or []) }}<turn|>
{% endif %}{% for turn in messages %}<|turn>{{ turn.role }}
{{ '<|channel>thought\\n' + turn.reasoning_content + '\\n<channel|>' if turn.reasoning_content }}\
{% for call in turn.tool_calls %}<|tool_call>call:{{ call.function.name + spelt(call.function.arguments) }}\
<tool_call|>{% endfor %}{% for part in turn.content %}\
{{ '<|image|>' if part.type == 'image' else part.text }}\
{% endfor %}{{ '<|tool_response>' if turn.tool_calls else '<turn|>\\n' }}{% endfor %}\
{{ '<|turn>model\\n' if add_generation_prompt }}"""
_NAMED = {
    3: {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
    4: {
        "boi": "<|image>",
        "eoi": "<image|>",
        "image": "<|image|>",
        "video": "<|video|>",
        "audio": "<|audio|>",
        "boa": "<|audio>",
        "eoa": "<audio|>",
    },
}
_ENDS = {3: ["<end_of_turn>"], 4: ["<turn|>", "<|tool_response>"]}
_TAGS = {
    3: ["<start_of_turn>"],
    4: ["<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
}
_TEXT = {
    **{key: value for key, value in parts.TEXT.items() if key not in ("rope_theta", "hidden_act")},
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "head_dim": 64,
    "sliding_window": 24,
}
_TEXT_4 = _TEXT | {"vocab_size_per_layer_input": parts.VOCAB_SIZE, "final_logit_softcapping": 30.0}
_TEXTS = {
    "gemma3": _TEXT | {"query_pre_attn_scalar": 48, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": _TEXT_4
    | {"num_hidden_layers": 4, "layer_types": _TEXT["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"num_key_value_heads": 1, "hidden_size_per_layer_input": 64, "use_double_wide_mlp": True},
    "gemma4_moe": _TEXT_4
    | {"global_head_dim": 128, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 4, "moe_intermediate_size": 96}
    | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
}
_VISION = {"hidden_size": 64, "intermediate_size": 136, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION_4 = _VISION | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 256}
_VISIONS = {
    "gemma3": _VISION | {"image_size": 96, "patch_size": 8, "vision_use_head": False},
    "gemma4": _VISION_4 | {"use_clipped_linears": True},
    "gemma4_moe": _VISION_4 | {"hidden_size": 144, "head_dim": 72, "standardize": True},
}
_PUBLISHED_NAMES_3 = (
    ("model.language_model.", "language_model.model."),
    ("model.vision_tower.vision_model.", "vision_tower.vision_model."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.", ""),
)


def write(folder, family, seed, text, vision):
    config = write_all_but_weights(folder, family, text, vision)
    texts = parts.token_texts(Tokenizer.from_file(str(folder / "tokenizer.json")))
    parts.save_weights(folder, dict(random_weights(config, seed, texts)))


def write_all_but_weights(folder, family, text, vision):
    version = int(family[5])
    tokenizer = tokenizer_of(version)
    tokenizer.save(str(folder / "tokenizer.json"))
    suffix = "index" if version == 3 else "id"
    config = {
        "architectures": [f"Gemma{version}ForConditionalGeneration"],
        "model_type": f"gemma{version}",
        "text_config": {"model_type": f"gemma{version}_text"} | _TEXTS[family] | text,
        "vision_config": _VISIONS[family] | vision,
        **{f"{name}_token_{suffix}": tokenizer.token_to_id(token) for name, token in _NAMED[version].items()},
    }
    images, processor = {"max_soft_tokens": 70}, {}
    if version == 3:
        config["mm_tokens_per_image"] = processor["image_seq_length"] = 36
        images = {"size": {"height": 96, "width": 96}, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    named = {f"{name}_token": token for name, token in _NAMED[version].items()}
    specials = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "mask_token": None}
    parts.save_json(
        folder,
        config=config,
        generation_config={"eos_token_id": [*map(tokenizer.token_to_id, ["</s>", *_ENDS[version]])]},
        chat_template={"chat_template": TEMPLATE_3 if version == 3 else TEMPLATE_4},
        tokenizer_config={
            "tokenizer_class": "GemmaTokenizer",
            **specials,
            **named,
            "extra_special_tokens": named,
        },
        preprocessor_config=images,
        processor_config=processor,
    )
    return config


def tokenizer_of(version):
    tokenizer = Tokenizer.from_str(sentencepiece_tokenizer().to_str())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    specials = [*_NAMED[version].values(), *_ENDS[version], *_TAGS[version]]
    tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in specials])
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n", "\n\n", "\n\n\n", "▁▁▁")])
    return tokenizer


def random_weights(config, seed, texts):
    model_class = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        tensors = model_class(model_class.config_class(**json.loads(json.dumps(config)))).state_dict()
    is_gemma3 = config["model_type"] == "gemma3"
    for name, tensor in tensors.items():
        if name == "lm_head.weight":
            continue
        shape = (tensor.shape[:-1].numel(), tensor.shape[-1]) if tensor.ndim == 3 else tensor.shape or (1,)
        table = name if name.endswith("embed_tokens.weight") else ""
        weight = parts.random_weights({name: shape}, seed, texts, table)[name].view(tensor.shape)
        if is_gemma3:
            old, new = next(pair for pair in _PUBLISHED_NAMES_3 if name.startswith(pair[0]))
            is_centred = name.endswith("norm.weight") and "vision_tower" not in name
            yield new + name.removeprefix(old), _tuned(name, weight, config) - int(is_centred)
        else:
            yield name, _tuned(name, weight, config)


def _tuned(name, weight, config):
    """So that no token predicts itself for ever, scores are moderate, and limits are often reached."""
    if name.endswith("language_model.norm.weight"):
        return weight * torch.tensor([2, -2]).repeat(len(weight) // 2)
    factors = {
        "_min": -1.5,
        "_max": 2,
        "router.proj.weight": 32,
        "q_norm.weight": 1 if config["model_type"] == "gemma3" else 0.1,
        "embed_tokens_per_layer.weight": 0.4,
        "std_bias": 20,
    }
    return weight * next((factor for ending, factor in factors.items() if name.endswith(ending)), 1)
