"""Writes the small files of a checkpoint in Transformers' layout, from the metadata of GGUF files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.decoders import take_tensors, text_config
from intarsia_runtime.checkpoints.gguf.reader import GgufFile
from intarsia_runtime.checkpoints.gguf.source import (
    INDEX_FILE,
    NOTES_FILE,
    REFUSAL_FILE,
    Modelfile,
    Source,
    is_projector,
    name_words,
)
from intarsia_runtime.checkpoints.gguf.templates import format_name, format_template, with_system
from intarsia_runtime.checkpoints.gguf.towers import Tower, kind_of, may_have_tower, misfit, take_tower
from intarsia_runtime.checkpoints.gguf.vocabulary import Vocabulary

_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


def build(folder: Path, source: Source) -> None:
    try:
        for name, text in _files(source).items():
            (folder / name).write_text(text, encoding="utf-8")
    except ConfigError as error:
        (folder / REFUSAL_FILE).write_text(error.message, encoding="utf-8")


def _files(source: Source) -> dict[str, str]:
    model = GgufFile(source.parts)
    if model.architecture == "clip":
        raise ConfigError("it is a projector; name the model's file")
    try:
        return _describe(model, source)
    except KeyError as error:
        reason = f"it lacks {error}"
    except (ValueError, TypeError, IndexError, ArithmeticError, AttributeError) as error:
        reason = f"its metadata do not fit together ({error})"
    raise ConfigError(f"it is damaged, or its dialect of {model.architecture} is not supported: {reason}")


def _describe(model: GgufFile, source: Source) -> dict[str, str]:
    config, modelfile = text_config(model), source.modelfile
    vocabulary = Vocabulary(model.section("tokenizer.ggml."), model.architecture, config["vocab_size"])
    notes: dict[str, Any] = {"warnings": _unheeded(modelfile, vocabulary)}
    tower = _find_tower(model, source, config, vocabulary.ids, notes["warnings"])
    tensors = dict(take_tensors(model, config, tower.decoder_root if tower else "model."))
    _refuse_left_over(model)
    given = model.section("general.sampling.")
    sampling = {ours: round(given[theirs], 6) for theirs, ours in _SAMPLING.items() if theirs in given}
    end_ids = vocabulary.end_ids(modelfile.stops)
    files: dict[str, Any] = {
        "generation_config.json": sampling | modelfile.sampling | {"eos_token_id": end_ids},
        "tokenizer_config.json": vocabulary.special_tokens(),
    }
    if tower:
        del config["model_type"]
        config = tower.config | {"text_config": config}
        files["preprocessor_config.json"], tensors = tower.processor, tensors | tower.tensors
    template = _template(model, config, modelfile, notes)
    files |= {"config.json": config, INDEX_FILE: tensors, NOTES_FILE: notes}
    texts = {"tokenizer.json": vocabulary.tokenizer().to_str(), "chat_template.jinja": template}
    return texts | {name: json.dumps(value) for name, value in files.items()}


def _template(model: GgufFile, config: Mapping[str, Any], modelfile: Modelfile, notes: dict[str, Any]) -> str:
    """Empty if there is none, which is an error only where `--chat-template` does not give one."""
    if own := model.metadata.get("tokenizer.chat_template"):
        return with_system(own, modelfile.system)
    has_layer_inputs = bool(config.get("text_config", config).get("hidden_size_per_layer_input"))
    try:
        name = format_name(config["model_type"], has_layer_inputs, modelfile)
    except ConfigError as error:
        notes["no_template"] = error.message
        return ""
    if not modelfile.renderer:
        notes["stand_in"] = name
    return format_template(name, modelfile.system)


def _unheeded(modelfile: Modelfile, vocabulary: Vocabulary) -> list[str]:
    """A stop that is in Ollama's template only guards against a missed end token."""
    stops = (stop for stop in modelfile.stops if stop not in modelfile.template)
    names = [*modelfile.others, *(f"stop {stop!r}" for stop in stops if not vocabulary.control_ids([stop]))]
    return [f"has settings in Ollama that count only in a request here: {', '.join(names)}"] if names else []


def _find_tower(
    model: GgufFile, source: Source, config: Mapping[str, Any], ids: Mapping[str, int], warnings: list[str]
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
            if is_projector(path.name) and name_words(path.name) - name_words(source.parts[0].name):
                warnings.append(
                    f"sees images through {path.name}, which fits it but is named for another model"
                )
            return tower
        reasons.append(f"{path.name} {reason}")
    if "<fake_token_around_image>" in ids or (is_broken and may_have_tower(model.architecture)):
        raise ConfigError("; ".join(["it needs its projector (mmproj*.gguf) in the same folder", *reasons]))
    if reasons and may_have_tower(model.architecture):
        warnings.append(f"reads only text, since no projector fits it: {'; '.join(reasons)}")
    return None


def _refuse_left_over(file: GgufFile) -> None:
    if names := list(file.tensors):
        raise ConfigError(
            f"its dialect of {file.architecture} is not supported: "
            f"{len(names)} of its tensors are unknown, such as {', '.join(names[:3])}"
        )
