"""The chat template of a GGUF model. Ollama's files often have none: it keeps its own apart, in Go."""

import json
from collections.abc import Mapping

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.source import CHAT_FORMATS, Modelfile

_DEFAULT_SYSTEM = (
    "{%- if messages[0].role != 'system' %}{%- set own = TEXT %}{%- set messages = [{'role': 'system', "
    "'content': own if messages[0].content is string else [{'type': 'text', 'text': own}]}] + messages %}"
    "{%- endif -%}"
)
# The format of each `model_type`, and the text that a Go template for it has.
_USUAL = {
    **dict.fromkeys(("qwen2", "qwen2_vl", "qwen2_5_vl"), ("qwen2", "<|im_start|>")),
    **{f"qwen3_5{kind}": ("qwen3.5", "<|im_start|>") for kind in ("", "_text", "_moe", "_moe_text")},
    **dict.fromkeys(("gemma3", "gemma3_text"), ("gemma3", "<start_of_turn>")),
    **dict.fromkeys(("gemma4", "gemma4_text"), ("gemma4", "<|turn>")),
    "llava": ("vicuna", "USER:"),
}
_THINKS, _ANSWERS = {"think": "<think>", "end_think": "</think>"}, {"think": ""}
# By Ollama's name for its renderer, where it has one: the file, and the variables that are set before it.
_FORMATS: Mapping[str, tuple[str, Mapping[str, str]]] = {
    **dict.fromkeys(("qwen2", "qwen3-vl-instruct"), ("qwen3", _ANSWERS)),
    "qwen3-vl-thinking": ("qwen3", _THINKS),
    "qwen3.5": ("qwen3_5", {}),
    "gemma3": ("gemma3", {}),
    "gemma4-small": ("gemma4", {"no_thought": ""}),
    "gemma4-large": ("gemma4", {"no_thought": "<|channel>thought\n<channel|>"}),
    "vicuna": ("vicuna", {}),
}


def format_name(model_type: str, has_layer_inputs: bool, modelfile: Modelfile) -> str:
    """For a file with no template. Raises ConfigError rather than guess, as whether a Qwen3 thinks."""
    usual, mark = _USUAL.get(model_type, ("", ""))
    name = modelfile.renderer or usual
    if name == "gemma4":
        name = "gemma4-small" if has_layer_inputs else "gemma4-large"
    if modelfile.renderer and name not in _FORMATS:
        raise ConfigError(f"Ollama writes its prompts with the renderer {name!r}, which is not supported")
    if not modelfile.renderer and modelfile.template and not (name and mark in modelfile.template):
        raise ConfigError("its only chat template is Ollama's, in Go, which is not supported")
    if not name:
        raise ConfigError("it has no chat template")
    return name


def format_template(name: str, system: str) -> str:
    file, variables = _FORMATS[name]
    settings = "".join(f"{{%- set {key} = {json.dumps(value)} %}}" for key, value in variables.items())
    template = settings + (CHAT_FORMATS / f"{file}.jinja").read_text(encoding="utf-8")
    return with_system(template, system or ("You are a helpful assistant." if name == "qwen2" else ""))


def with_system(template: str, system: str) -> str:
    """`system` begins each chat that has no system message."""
    opening = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(system, ensure_ascii=False))
    return opening + template if system else template
