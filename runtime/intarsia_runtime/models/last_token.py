"""Embedders that are decoders. A vector is the state of a prompt's last token, so workers answer for them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError, IntarsiaError
from intarsia.jobs.vectors import check_dimensions
from intarsia.tensors import FloatArray, tensor_from_array
from intarsia.v1.common_pb2 import DETAIL_HIGH, Tensor
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.embedders import Dense, EmbedderFamily, unit_rows
from intarsia_runtime.models.llama_style import LlamaStyleFamily
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_runtime.models.sentence_modules import SentenceModules
from intarsia_runtime.models.text_only.facts import Qwen3


class LastTokenFamily(EmbedderFamily, LlamaStyleFamily):
    """Its output head is the identity, so that every runner gives the state where it would give logits.

    The model's prompt is a chat's system message, and an input is the user's.
    """

    pools = True

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._modules = SentenceModules(checkpoint)
        self.rules = self._modules.rules(self.decoder.max_positions)
        self.vector_width = self._modules.vector_width(self.decoder.hidden_size)
        text = checkpoint.config.get("text_config") or checkpoint.config
        looks_ahead = text.get("is_causal") is False or text.get("use_bidirectional_attention")
        faults = {
            f"{self.rules.pooling} pooling of a decoder": self.rules.pooling != "lasttoken",
            "code of its own, or attention both ways": looks_ahead or "auto_map" in checkpoint.config,
        }
        for fault, present in faults.items():
            if present:
                raise ConfigError(f"the model in {checkpoint.folder} has {fault}: not supported")

    def read_head(self) -> list[Dense]:
        return self._modules.head()

    def vector_of(self, state: FloatArray, dimensions: int) -> Tensor:
        check_dimensions(dimensions, self.vector_width)
        if not np.isfinite(state).all():
            raise IntarsiaError("the model's output is not finite; a higher --precision may help")
        return tensor_from_array(unit_rows(self.finish(state)[None], dimensions)[0])

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        yield from (each for each in super().decoder_weights() if each[0] != "lm_head.weight")
        yield "lm_head.weight", np.eye(self.decoder.hidden_size, dtype=np.float32)


class Qwen3Embedder(LastTokenFamily, Qwen3):
    decoder_prefixes = ("model.", "")

    def chat_template(self) -> str:
        """It reads no chat: the text follows the prompt directly."""
        return "{% for turn in messages %}{{ turn.content }}{% endfor %}"


class Qwen3VLEmbedder(LastTokenFamily, Qwen3VL):
    decoder_prefixes = ("model.language_model.", "language_model.")
    default_detail = DETAIL_HIGH  # as its processor sizes an image

    def chat_template(self) -> str:
        """`--chat-template` is for the chat models beside it, and would change every vector."""
        return self._own_template()
