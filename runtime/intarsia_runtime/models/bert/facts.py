"""BERT and XLM-RoBERTa. With a classifier of one label, either is a reranker."""

from collections.abc import Mapping
from typing import Any, ClassVar

from intarsia.errors import ConfigError
from intarsia.v1.fleet_pb2 import TASK_RERANK
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.embedders import Dense, TextRules, TextTowerFamily, dense_of
from intarsia_runtime.models.sentence_modules import SentenceModules

_DEFAULTS: dict[str, Any] = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


class Bert(TextTowerFamily):
    name = "bert"
    nested_prefix: ClassVar[str] = "bert."  # of its tensors, where it has a head
    classifier: ClassVar[tuple[str, str]] = ("bert.pooler.dense", "classifier")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = self.config = _DEFAULTS | checkpoint.config
        architecture = (config.get("architectures") or ["Model"])[0]
        self._refuse_others(config, architecture)
        found = checkpoint.find_prefix("embeddings.", f"{self.nested_prefix}embeddings.")
        self.prefix = found.removesuffix("embeddings.")
        max_positions = config["max_position_embeddings"] - self.first_position
        if architecture.endswith("ForSequenceClassification"):
            stated = checkpoint.read_json("tokenizer_config.json").get("model_max_length") or max_positions
            self.task, self.vector_width = TASK_RERANK, 1
            self.rules = TextRules(int(min(stated, max_positions)), "cls")
        else:
            self._modules = SentenceModules(checkpoint)
            self.vector_width = self._modules.vector_width(config["hidden_size"])
            self.rules = self._modules.rules(max_positions)

    @property
    def first_position(self) -> int:
        return 0

    def read_head(self) -> list[Dense]:
        if self.task != TASK_RERANK:
            return self._modules.head()
        head = [dense_of(self, self.classifier[0], has_tanh=True), dense_of(self, self.classifier[1])]
        if (labels := len(head[-1].weights)) != 1:
            raise ConfigError(
                f"the model in {self.checkpoint.folder} has {labels} labels; a reranker has one"
            )
        return head

    def _refuse_others(self, config: Mapping[str, Any], architecture: str) -> None:
        """Running these as a plain BERT would give wrong vectors and no error."""
        positions = config.get("position_embedding_type", "absolute")
        usable = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
        faults = {
            f"has {positions} positions": positions != "absolute",
            f"is a {architecture}": config.get("is_decoder") or not architecture.endswith(usable),
        }
        for fault, present in faults.items():
            if present:
                raise ConfigError(f"the model in {self.checkpoint.folder} {fault}: not supported")


class Roberta(Bert):
    nested_prefix = "roberta."
    classifier = ("classifier.dense", "classifier.out_proj")

    @property
    def first_position(self) -> int:
        return int(self.checkpoint.config.get("pad_token_id", 1)) + 1
