"""Mixtures of experts: families that are their dense namesakes but for their MLPs."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.checkpoints.decoder_weights import one_expert_at_a_time
from intarsia_runtime.models.layers import Experts, Mlp, SwiGlu
from intarsia_runtime.models.llama_style import LLAMA_DEFAULTS, LlamaStyleFamily
from intarsia_runtime.models.qwen3_5.facts import Qwen35, Qwen35Text
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_runtime.models.text_only.facts import Llama, Qwen2, Qwen3


class _QwenMixture(LlamaStyleFamily):
    always_renormalises: ClassVar[bool] = True

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return one_expert_at_a_time(super().decoder_weights(), self.decoder)

    def _mlp(self, text: Mapping[str, Any], index: int) -> Mlp:
        count = text.get("num_local_experts") or text["num_experts"]
        is_dense = index in (text.get("mlp_only_layers") or ())
        if is_dense or not count or (index + 1) % text.get("decoder_sparse_step", 1):
            return super()._mlp(text, index)
        inner, shared = text["moe_intermediate_size"], text.get("shared_expert_intermediate_size")
        self._refuse({"a shared expert of another size than the rest": shared and shared != inner})
        renormalised = self.always_renormalises or bool(text.get("norm_topk_prob"))
        return Experts(count, text["num_experts_per_tok"], SwiGlu(inner), renormalised, bool(shared))


class Qwen3Moe(_QwenMixture, Qwen3):
    name = "qwen3_moe"
    decoder_types = ("qwen3_moe",)
    text_defaults: ClassVar[Mapping[str, Any]] = Qwen2.text_defaults
    always_renormalises = False


class Qwen3VLMoe(_QwenMixture, Qwen3VL):
    decoder_types = ("qwen3_vl_moe", "qwen3_vl_moe_text")
    text_defaults: ClassVar[Mapping[str, Any]] = {**Qwen3VL.text_defaults, "head_dim": None}


class Qwen35Moe(_QwenMixture, Qwen35):
    decoder_types = ("qwen3_5_moe", "qwen3_5_moe_text")


class Qwen35MoeText(_QwenMixture, Qwen35Text):
    decoder_types = Qwen35Moe.decoder_types


class GraniteMoe(Llama):
    """Three of its four multipliers are folded into weights."""

    name = "granitemoe"
    decoder_types = ("granitemoe",)
    text_defaults: ClassVar[Mapping[str, Any]] = {**LLAMA_DEFAULTS, "eos_token_id": []}
    _NAMES: ClassVar = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer.weight": "gate.weight",
        "router.weight": "gate.weight",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = replace(self.decoder, embedding_scale=checkpoint.config.get("embedding_multiplier", 1))

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        given = self.checkpoint.config.get
        factors = {
            r".*q_proj\..*": given("attention_multiplier", 1) * self.decoder.rotary_size**0.5,
            r".*(o|down)_proj\.weight": given("residual_multiplier", 1),
            r"norm\.weight": 1 / given("logits_scaling", 1),
        }
        renamed = ((self._rename(name), tensor) for name, tensor in super().decoder_weights())
        for name, tensor in one_expert_at_a_time(renamed, self.decoder):
            factor = next((factor for names, factor in factors.items() if re.fullmatch(names, name)), None)
            yield name, tensor if factor is None else tensor.astype(np.float32) * np.float32(factor)

    def _rename(self, name: str) -> str:
        layer, found, rest = name.partition("block_sparse_moe.")
        return f"{layer}mlp.{self._NAMES.get(rest, rest)}" if found else name

    def _mlp(self, text: Mapping[str, Any], index: int) -> Mlp:
        return Experts(
            text["num_local_experts"], text["num_experts_per_tok"], SwiGlu(text["intermediate_size"])
        )
