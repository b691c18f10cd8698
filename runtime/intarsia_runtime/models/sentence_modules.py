"""What Sentence-Transformers keeps beside a model's weights: pooling, prompts, length and dense layers."""

from pathlib import Path
from typing import Any, get_args

import numpy as np

from intarsia.errors import ConfigError
from intarsia.v1.common_pb2 import PURPOSE_DOCUMENT, PURPOSE_QUERY, PURPOSE_UNSTATED
from intarsia_runtime.checkpoints.checkpoint import (
    WEIGHT_FILES,
    Checkpoint,
    read_json,
    read_tensors,
    tensor_names,
)
from intarsia_runtime.checkpoints.peek import listed_modules
from intarsia_runtime.models.embedders import Dense, Pooling, TextRules

# In older files, each mode is a flag of its own.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class SentenceModules:
    """A model with none of these files is mean-pooled, as Sentence-Transformers does it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, modules = checkpoint, listed_modules(checkpoint.folder)
        kinds = [kind for kind, _ in modules]
        self._dense = [folder for kind, folder in modules if kind == "Dense"]
        usual = ["Transformer", "Pooling", *["Dense"] * len(self._dense)]
        if kinds and kinds not in (usual, [*usual, "Normalize"]):
            raise self._unsupported(f"the modules {', '.join(kinds)}")
        self._pooling = _configuration(modules[1][1]) if modules else {}

    def rules(self, max_positions: int) -> TextRules:
        read = self._checkpoint.read_json
        settings = read("sentence_bert_config.json")
        length = settings.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length")
        return TextRules(
            max_tokens=int(min(length or max_positions, max_positions)),
            pooling=self._mode(),
            prompts=_prompts(read("config_sentence_transformers.json")),
            pools_prompt=self._pooling.get("include_prompt", True),
            lowers=bool(settings.get("do_lower_case")),
        )

    def vector_width(self, hidden_size: int) -> int:
        return _configuration(self._dense[-1])["out_features"] if self._dense else hidden_size

    def head(self) -> list[Dense]:
        return [self._read_dense(folder) for folder in self._dense]

    def _mode(self) -> Pooling:
        flagged = [mode for flag, mode in _FLAGS.items() if self._pooling.get(f"pooling_mode_{flag}")]
        modes = self._pooling.get("pooling_mode") or flagged or "mean"
        mode: Any = modes if isinstance(modes, str) else " and ".join(modes)
        if mode not in get_args(Pooling):
            raise self._unsupported(f"{mode} pooling")
        return mode  # type: ignore[no-any-return]

    def _read_dense(self, folder: Path) -> Dense:
        config = _configuration(folder)
        activation = config.get("activation_function", "Tanh").rpartition(".")[2]
        if activation not in ("Tanh", "Identity") or config.get("use_residual"):
            raise self._unsupported(
                f"a dense layer with {'a residual' if config.get('use_residual') else activation}"
            )
        if not (path := next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)):
            raise ConfigError(f"{folder} has no weights, and modules.json lists it")
        tensors = {name: x.astype(np.float32) for name, x in read_tensors(path, tensor_names(path))}
        return Dense(tensors["linear.weight"], tensors.get("linear.bias"), activation == "Tanh")

    def _unsupported(self, what: str) -> ConfigError:
        return ConfigError(f"the model in {self._checkpoint.folder} has {what}: not supported")


def _configuration(folder: Path) -> dict[str, Any]:
    if not (config := read_json(folder / "config.json")):
        raise ConfigError(f"{folder} has no config.json, and modules.json lists it")
    return config


def _prompts(config: dict[str, Any]) -> dict[int, str]:
    named = config.get("prompts") or {}
    default = named.get(config.get("default_prompt_name")) or ""
    # Later versions save an empty `document` beside a model's own `passage`.
    documents = [named[name] or "" for name in ("document", "passage", "corpus") if name in named]
    return {
        PURPOSE_UNSTATED: default,
        PURPOSE_QUERY: named.get("query", default) or "",
        PURPOSE_DOCUMENT: next(filter(None, documents), "") if documents else default,
    }
