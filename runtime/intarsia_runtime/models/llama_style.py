"""What the families with a Llama-style decoder and Transformers' file layout have in common."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding, read_json
from intarsia_runtime.checkpoints.vocabulary import read_tokenizer, special_tokens_in
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec, Rotary
from intarsia_runtime.models.layers import Attention, Layer, Mlp, RmsNorm, SwiGlu

# A config.json may leave out any value that equals its class's default. These are Llama's.
LLAMA_DEFAULTS: Mapping[str, Any] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
}
_HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


class LlamaStyleFamily(DecoderFamily):
    decoder_prefixes: ClassVar[tuple[str, ...]]  # where the decoder's tensors may be
    decoder_roots: ClassVar[tuple[str, ...]] = ("embed_tokens.", "layers.", "norm.")  # after that prefix
    decoder_types: ClassVar[tuple[str, ...]] = ("llama",)
    text_defaults: ClassVar[Mapping[str, Any]] = LLAMA_DEFAULTS
    pools: ClassVar[bool] = False  # as in `DecoderSpec`
    text_config_can_tie: ClassVar[bool] = True  # even where the outer config says that the head is not tied

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        text = self.text = {**self.text_defaults, **(config.get("text_config") or config)}
        self.rope = {"rope_theta": text["rope_theta"]}
        self.rope |= text.get("rope_scaling") or text.get("rope_parameters") or {}
        self._rope_type = self.rope.get("rope_type") or self.rope.get("type") or "default"
        self._prefix = checkpoint.find_prefix(*self.decoder_prefixes)
        self._head_name = next((name for name in _HEAD_NAMES if name in checkpoint.weight_map), None)
        self._refuse_other_decoders(text)

        self.decoder = DecoderSpec(
            vocab_size=text["vocab_size"],
            hidden_size=text["hidden_size"],
            layers=self._layers(text),
            norm=RmsNorm(text["rms_norm_eps"]),
            rope_base=float(self.rope["rope_theta"]),
            max_positions=text["max_position_embeddings"],
            tied_head=checkpoint.ties_head(self.pools or bool(self._head_name), self.text_config_can_tie),
            pools=self.pools,
        )
        self.span_start_id = self.decoder.vocab_size
        self._added_stop_ids = self._adapters_stop_ids()

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:  # type: ignore[override]
        """Fine-tunes often list only the end of a text, and leave the end of a turn to the tokenizer.

        Found late, since only a worker needs to read the tokenizer.
        """
        checkpoint = self.checkpoint
        listed = checkpoint.read_json("generation_config.json").get("eos_token_id")
        if listed is None:
            listed = (checkpoint.config.get("text_config") or checkpoint.config).get("eos_token_id")
        ids: set[Any] = set(listed if isinstance(listed, list) else [listed])
        if eos := special_tokens_in(checkpoint.folder).get("eos_token"):
            ids.add(read_tokenizer(checkpoint.folder).token_to_id(eos))
        own = ids - {None} or np.ravel(self.text_defaults["eos_token_id"]).tolist()
        return self._added_stop_ids.union(own)

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        wanted = [self._prefix + name for name in self.decoder_roots]
        for name, tensor in self.checkpoint.tensors((*wanted, *_HEAD_NAMES)):
            if name == self._head_name:
                yield "lm_head.weight", tensor
            elif not name.endswith("inv_freq"):
                yield name.removeprefix(self._prefix), tensor

    def decoder_roundings(self) -> dict[str, Rounding]:
        return {
            "lm_head.weight" if name == self._head_name else name.removeprefix(self._prefix): rounding
            for name, rounding in self.checkpoint.roundings.items()
        }

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        rotary = super().rotary(num_prompt_tokens, images)
        if self._rope_type == "linear":
            return replace(rotary, frequencies=rotary.frequencies / np.float32(self.rope["factor"]))
        if self._rope_type == "llama3":
            return replace(rotary, frequencies=_llama3_frequencies(rotary.frequencies, self.rope))
        return rotary

    def _layers(self, text: Mapping[str, Any]) -> tuple[Layer, ...]:
        norm, heads = RmsNorm(text["rms_norm_eps"]), text["num_attention_heads"]
        attention = Attention(
            num_heads=heads,
            num_kv_heads=text.get("num_key_value_heads") or heads,
            head_size=text.get("head_dim") or text["hidden_size"] // heads,
            qkv_bias=self._layers_have("self_attn.q_proj.bias"),
            qk_norm=norm if self._layers_have("self_attn.q_norm.weight") else None,
        )
        mlps = [self._mlp(text, index) for index in range(text["num_hidden_layers"])]
        return tuple(Layer(norm, attention, norm, mlp) for mlp in mlps)

    def _mlp(self, text: Mapping[str, Any], index: int) -> Mlp:
        return SwiGlu(text["intermediate_size"])

    def _layers_have(self, name: str) -> bool:
        return f"{self._prefix}layers.0.{name}" in self.checkpoint.weight_map

    def _refuse_other_decoders(self, text: Mapping[str, Any]) -> None:
        """Running these as a plain Llama would give wrong answers and no error."""
        kind, activation = text.get("model_type", self.decoder_types[0]), text.get("hidden_act", "silu")
        has_biases = self._layers_have("self_attn.o_proj.bias") or self._layers_have("mlp.up_proj.bias")
        faults = {
            f"a {kind} decoder": kind not in self.decoder_types,
            f"the activation {activation}": activation != "silu",
            f"{self._rope_type} rope scaling": self._rope_type
            not in ("default", "mrope", "linear", "llama3"),
            "sliding-window attention": text.get("use_sliding_window"),
            "biases in its output projections or MLPs": has_biases,
        }
        self._refuse(faults)

    def _refuse(self, faults: Mapping[str, object]) -> None:
        """Names the first that is true."""
        for fault, present in faults.items():
            if present:
                raise ConfigError(f"the model in {self.checkpoint.place} has {fault}: not supported")

    def _adapters_stop_ids(self) -> frozenset[int]:
        if not (folder := self.checkpoint.adapter_folder):
            return frozenset()
        listed = read_json(folder / "generation_config.json").get("eos_token_id")
        ids = [] if listed is None else np.ravel(listed).tolist()
        if eos := special_tokens_in(folder).get("eos_token"):
            ids.append(read_tokenizer(self.checkpoint.folder).token_to_id(eos))
        if None in ids:
            raise ConfigError(f"the adapter in {folder} has the eos_token {eos}, which its base lacks")
        return frozenset(ids)


def _llama3_frequencies(frequencies: FloatArray, rope: Mapping[str, Any]) -> FloatArray:
    """Slow frequencies are divided by `factor`, fast ones are kept, and those between are blended."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / rope["factor"]), np.float32)
