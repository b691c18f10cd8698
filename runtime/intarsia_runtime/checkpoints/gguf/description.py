"""Writes the small files of a checkpoint in Transformers' layout, from the metadata of GGUF files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.decoders import take_tensors, text_config
from intarsia_runtime.checkpoints.gguf.reader import GgufFile
from intarsia_runtime.checkpoints.gguf.source import INDEX_FILE, REFUSAL_FILE, Source
from intarsia_runtime.checkpoints.gguf.towers import Tower, kind_of, misfit, take_tower
from intarsia_runtime.checkpoints.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}
# For files with no template: Ollama keeps its own apart, in another language, and LLaVA's had none.
_CHATML = (
    "{% for turn in messages %}{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
_VICUNA = (
    "{% for turn in messages %}{{ turn.role | upper + ': ' if turn.role != 'system' }}"
    "{{ turn.content + (eos_token if turn.role == 'assistant' else ' ') }}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)
_DEFAULT_SYSTEM = (
    "{%- if messages[0].role != 'system' %}{%- set own = TEXT %}{%- set messages = [{'role': 'system', "
    "'content': own if messages[0].content is string else [{'type': 'text', 'text': own}]}] + messages %}"
    "{%- endif -%}"
)


def build(folder: Path, source: Source) -> None:
    try:
        for name, text in _files(source).items():
            (folder / name).write_text(text, encoding="utf-8")
    except (ConfigError, KeyError) as error:
        reason = error.message if isinstance(error, ConfigError) else f"it lacks {error}"
        (folder / REFUSAL_FILE).write_text(reason, encoding="utf-8")


def _files(source: Source) -> dict[str, str]:
    model = GgufFile(source.parts)
    if model.architecture == "clip":
        raise ConfigError("it is a projector; name the model's file")
    config, vocabulary = text_config(model), Vocabulary(model.section("tokenizer.ggml."))
    tower = _find_tower(model, source, config, vocabulary.ids)
    tensors = dict(take_tensors(model, config, tower.decoder_root if tower else "model."))
    _refuse_left_over(model)
    given = model.section("general.sampling.")
    sampling = {ours: round(given[theirs], 6) for theirs, ours in _SAMPLING.items() if theirs in given}
    files: dict[str, Any] = {
        "generation_config.json": sampling | source.sampling | {"eos_token_id": vocabulary.end_ids()},
        "tokenizer_config.json": vocabulary.special_tokens(),
    }
    if tower:
        del config["model_type"]
        config = tower.config | {"text_config": config}
        files["preprocessor_config.json"], tensors = tower.processor, tensors | tower.tensors
    template = model.metadata.get("tokenizer.chat_template") or _usual_template(config, vocabulary.ids)
    if template and source.system:
        template = _DEFAULT_SYSTEM.replace("TEXT", json.dumps(source.system, ensure_ascii=False)) + template
    files |= {"config.json": config, INDEX_FILE: tensors}
    texts = {"tokenizer.json": vocabulary.tokenizer().to_str(), "chat_template.jinja": template}
    return texts | {name: json.dumps(value) for name, value in files.items()}


def _find_tower(
    model: GgufFile, source: Source, config: Mapping[str, Any], ids: Mapping[str, int]
) -> Tower | None:
    """A model that can write without its projector reads only text, unless one beside it is broken."""
    if kind_of(model):
        return take_tower(model, model.architecture, ids)
    reasons, is_broken = [], False
    for path in source.projectors:
        try:
            projector = GgufFile([path])
        except ConfigError as error:
            reasons.append(error.message)
            is_broken = True
            continue
        if not (reason := misfit(projector, model.architecture, config["hidden_size"], ids)):
            tower = take_tower(projector, model.architecture, ids)
            _refuse_left_over(projector)
            return tower
        reasons.append(f"{path.name} {reason}")
    needs_one = "<fake_token_around_image>" in ids or model.architecture == "qwen35moe"
    if needs_one or (is_broken and "mrope_section" in config["rope_parameters"]):
        raise ConfigError("; ".join(["it needs its projector (mmproj*.gguf) in the same folder", *reasons]))
    return None


def _refuse_left_over(file: GgufFile) -> None:
    if names := list(file.tensors):
        raise ConfigError(
            f"its dialect of {file.architecture} is not supported: "
            f"{len(names)} of its tensors are unknown, such as {', '.join(names[:3])}"
        )


def _usual_template(config: Mapping[str, Any], ids: Mapping[str, int]) -> str:
    if config["model_type"].startswith("qwen") and "<|im_start|>" in ids:
        return _CHATML
    return _VICUNA if config["model_type"] == "llava" else ""
