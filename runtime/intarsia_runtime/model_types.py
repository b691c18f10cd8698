"""The class of each family, by `model_type` in config.json. Asking imports none of them."""

# A vision service runs all of these.
WITHOUT_DECODER = {
    "siglip": "intarsia_runtime.models.siglip.facts:Siglip",
    "clip": "intarsia_runtime.models.clip.facts:Clip",
    "bert": "intarsia_runtime.models.bert.facts:Bert",
    "roberta": "intarsia_runtime.models.bert.facts:Roberta",
    "xlm-roberta": "intarsia_runtime.models.bert.facts:Roberta",
}
FAMILIES = {
    "idefics3": "intarsia_runtime.models.idefics3.facts:Idefics3",
    "smolvlm": "intarsia_runtime.models.idefics3.facts:SmolVLM2",
    "llava": "intarsia_runtime.models.llava.facts:Llava",
    "qwen": "intarsia_runtime.models.qwen_vl.facts:QwenVL",
    "qwen2_vl": "intarsia_runtime.models.qwen2_vl.facts:Qwen2VL",
    "qwen2_5_vl": "intarsia_runtime.models.qwen2_5_vl.facts:Qwen25VL",
    "qwen3_vl": "intarsia_runtime.models.qwen3_vl.facts:Qwen3VL",
    "qwen3_5": "intarsia_runtime.models.qwen3_5.facts:Qwen35",
    "qwen3_5_text": "intarsia_runtime.models.qwen3_5.facts:Qwen35Text",
    "llama": "intarsia_runtime.models.text_only.facts:Llama",
    "qwen2": "intarsia_runtime.models.text_only.facts:Qwen2",
    "qwen3": "intarsia_runtime.models.text_only.facts:Qwen3",
    "qwen3_moe": "intarsia_runtime.models.mixtures:Qwen3Moe",
    "qwen3_vl_moe": "intarsia_runtime.models.mixtures:Qwen3VLMoe",
    "qwen3_5_moe": "intarsia_runtime.models.mixtures:Qwen35Moe",
    "qwen3_5_moe_text": "intarsia_runtime.models.mixtures:Qwen35MoeText",
    "granitemoe": "intarsia_runtime.models.mixtures:GraniteMoe",
    "gemma3": "intarsia_runtime.models.gemma3.facts:Gemma3",
    "gemma3_text": "intarsia_runtime.models.gemma3.facts:Gemma3Text",
    "gemma4": "intarsia_runtime.models.gemma4.facts:Gemma4",
    "gemma4_text": "intarsia_runtime.models.gemma4.facts:Gemma4Text",
    "gemma4_assistant": "intarsia_runtime.models.gemma4.assistant:Gemma4Assistant",
    **WITHOUT_DECODER,
}
# Where modules.json lists a pooling, these take the place of the families above.
POOLED_FAMILIES = {
    "qwen3": "intarsia_runtime.models.last_token:Qwen3Embedder",
    "qwen3_vl": "intarsia_runtime.models.last_token:Qwen3VLEmbedder",
}
