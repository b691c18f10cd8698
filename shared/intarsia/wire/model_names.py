"""Tells the name of a checkpoint from one that an app sends only because it must send some name."""

import re

_FAMILIES = (
    "llama|llava|qwen|qwq|gemma|[mp]i[sx]tral|ministral|devstral|phi|granite|deepseek|smol|moondream|minicpm"
    "|intern|idefics|molmo|olmo|glm|gpt-oss|nomic-embed|mxbai|bge|all-minilm"
    "|falcon|starcoder|vicuna|nemotron|hermes|dolphin|florence|lfm|siglip"
)
# An owner or a folder, an Ollama tag, a size such as 7B, or a family of open weights.
_CHECKPOINT = re.compile(rf"[/:]|\d[bm](?![a-z])|\b(code|tiny|bak|pali|med|embedding)?({_FAMILIES})")
# Routers put the provider before a hosted model's name.
_PROVIDER = re.compile(r"^(openai|azure|anthropic|google|models)/(?=gpt-\d|o\d|claude|gemini|text-embedding)")
_WORD = re.compile(r"[a-z]+|\d+(?:\.\d+)?(?:[bm](?![a-z]))?")


def is_another_checkpoint(name: str, model: str) -> bool:
    """False for a name that spells the beginning of the model's: `qwen3-vl:2b` for Qwen3-VL-2B-Instruct."""
    name = _PROVIDER.sub("", name.casefold().removesuffix(":latest"))
    words, own = _WORD.findall(name), _WORD.findall(model.casefold().rstrip("/").rpartition("/")[2])
    return bool(_CHECKPOINT.search(name)) and words != own[: len(words)]
