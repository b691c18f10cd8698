"""Qwen3-Embedding and Qwen3-VL-Embedding: chat models with no head, and a tokenizer that ends each text."""

from safetensors.torch import load_file
from tokenizers import Tokenizer, processors

from testbed.tiny_models import parts, qwen2_vl, text_only

MAX_TOKENS = 300
QUERY_PROMPT, SYSTEM_PROMPT = "Instruct: Find the answer\nQuery:", "Represent the input."
_END = "<|endoftext|>"


def write(folder, family, seed, text, vision):
    if family == "qwen3_embedding":
        text_only.write(folder, "qwen3", seed, text, vision)
        weights = load_file(folder / "model.safetensors")
        del weights["lm_head.weight"]
        parts.save_weights(folder, {name.removeprefix("model."): x.clone() for name, x in weights.items()})
        prompts = {"prompts": {"query": QUERY_PROMPT, "document": ""}}
    else:
        qwen2_vl.write(folder, "qwen3_vl", seed, text, vision)
        prompts = {"prompts": {"default": SYSTEM_PROMPT}, "default_prompt_name": "default"}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    ending = [(_END, tokenizer.token_to_id(_END))]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {_END}", special_tokens=ending)
    tokenizer.save(str(folder / "tokenizer.json"))
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    parts.save_json(
        folder,
        modules=[
            {"path": path, "type": f"sentence_transformers.models.{each}"} for each, path in modules.items()
        ],
        sentence_bert_config={"max_seq_length": MAX_TOKENS},
        config_sentence_transformers=prompts,
    )
    (folder / "1_Pooling").mkdir()
    parts.save_json(folder / "1_Pooling", config={"pooling_mode_lasttoken": True})
