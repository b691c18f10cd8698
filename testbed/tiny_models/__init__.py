"""Tiny random-weight checkpoints in each family's published layout, made once and kept on disk.

Their answers depend on the image, are mostly printable, and never stop by themselves under greedy
decoding. The Idefics3 one has 64-pixel tiles of 16 rows, at most 4x4 of them, and 4096 positions.
"""

import hashlib
import json
import os
import shutil
from importlib import import_module
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

_MODULES = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "llava": "llava",
    "qwen_vl": "qwen_vl",
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_vl",
    "qwen3_vl": "qwen2_vl",
    "qwen3_5": "qwen3_5",
}
_BASES = {"qwen3_5": ["qwen2_vl"]}  # other modules that write part of a checkpoint
FAMILIES = tuple(_MODULES)
TEXT_FAMILIES = ("llama", "qwen2", "qwen3")
_MODULES |= dict.fromkeys(TEXT_FAMILIES, "text_only")
EMBEDDERS, RERANKERS = ("siglip", "clip", "bert", "xlm_roberta"), ("bert_reranker", "xlm_roberta_reranker")
_MODULES |= dict.fromkeys((*EMBEDDERS, *RERANKERS), "embedders")
LAST_TOKEN_EMBEDDERS = ("qwen3_embedding", "qwen3_vl_embedding")
_MODULES |= dict.fromkeys(LAST_TOKEN_EMBEDDERS, "last_token")
_BASES |= {name: ["text_only", "qwen2_vl"] for name in LAST_TOKEN_EMBEDDERS}
MIXTURES = ("qwen3_moe", "granitemoe", "qwen3_vl_moe", "qwen3_5_moe")
_MODULES |= dict.fromkeys(MIXTURES, "mixtures")
_BASES |= {name: ["text_only", "qwen2_vl", "qwen3_5"] for name in MIXTURES}
GEMMAS = ("gemma3", "gemma4", "gemma4_moe")
_MODULES |= dict.fromkeys(GEMMAS, "gemma")
_BASES |= {name: ["llava"] for name in GEMMAS}
TEXT_GEMMAS = ("gemma3_text", "gemma4_text")
_MODULES |= dict.fromkeys(TEXT_GEMMAS, "gemma_text")
_BASES |= {name: ["gemma", "llava"] for name in TEXT_GEMMAS}
_DRAFTING = [f"qwen3_5{kind}_mtp" for kind in ("", "_moe", "_agreeing")] + ["gemma4_agreeing"]
_DRAFTING += [f"gemma4{kind}_assistant" for kind in ("", "_moe", "_agreeing")]
_MODULES |= dict.fromkeys(_DRAFTING, "draft_layers")
_BASES |= {name: ["qwen2_vl", "qwen3_5", "mixtures", "llava", "gemma"] for name in _DRAFTING}


def cache_folder():
    return Path(os.environ.get("INTARSIA_CACHE_DIR") or user_cache_path("intarsia")) / "test-data"


def tiny_checkpoint(family="idefics3", seed=0, text=None, vision=None):
    """The checkpoint's folder. `text` and `vision` override values in those halves' configurations."""
    here = Path(__file__).parent
    modules = ("parts", _MODULES[family], *_BASES.get(family, ()))
    sources = [(here / f"{name}.py").read_text() for name in modules]
    recipe = hashlib.sha256(json.dumps([sources, seed, text, vision]).encode()).hexdigest()[:10]
    folder = cache_folder() / f"tiny-{family}-{recipe}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            staging = folder.with_suffix(".building")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            builder = import_module(f"{__name__}.{_MODULES[family]}")
            builder.write(staging, family, seed, text or {}, vision or {})
            staging.rename(folder)
    return folder
