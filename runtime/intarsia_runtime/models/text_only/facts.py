"""Text-only models, whose decoders are those of the other families."""

from collections.abc import Mapping
from typing import Any, ClassVar

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.llama_style import LLAMA_DEFAULTS, LlamaStyleFamily


class Llama(LlamaStyleFamily):
    name = "llama"
    decoder_prefixes: ClassVar[tuple[str, ...]] = ("model.",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        # A classifier or a reward model has no output head, and would pass for one with a tied head.
        for architecture in checkpoint.config.get("architectures") or ():
            if not (self.pools or architecture.endswith("ForCausalLM")):
                raise ConfigError(f"the model in {checkpoint.folder} is a {architecture}, and writes no text")
        super().__init__(checkpoint)
        if self.decoder.tied_head and not checkpoint.config.get("tie_word_embeddings"):
            raise ConfigError(f"the model in {checkpoint.folder} lacks lm_head.weight")


class Qwen2(Llama):
    name = "qwen2"
    decoder_types = ("qwen2",)
    text_defaults: ClassVar[Mapping[str, Any]] = {
        **LLAMA_DEFAULTS,
        "vocab_size": 151936,
        "intermediate_size": 22016,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "eos_token_id": [],
    }


class Qwen3(Qwen2):
    name = "qwen3"
    decoder_types = ("qwen3",)
    text_defaults: ClassVar[Mapping[str, Any]] = {**Qwen2.text_defaults, "head_dim": 128}
