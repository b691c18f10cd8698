"""Qwen3.5 (dense): Qwen3-VL's images, and a decoder in which most layers are gated delta nets.

Its attention rotates only the start of each head. The queries' and keys' rows are reordered here so that
those pairs lie half a head apart, and the other pairs get a frequency of 0. So runners see a whole rotation.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.models.base import Rotary
from intarsia_runtime.models.layers import Attention, DeltaNet, Layer, Mixer, RmsNorm
from intarsia_runtime.models.llama_style import LlamaStyleFamily
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_runtime.models.text_only.facts import Llama

_ROTATED_SHARE = 4  # one value in this many
# These store each gain less 1. A delta net's own norm does not.
_CENTRED_NORM = re.compile(r"(norm|.*layernorm|.*self_attn\.[qk]_norm)\.weight")


class _Decoder(LlamaStyleFamily):
    decoder_types = ("qwen3_5", "qwen3_5_text")
    text_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 248320,
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "partial_rotary_factor": 1 / _ROTATED_SHARE,
        "max_position_embeddings": 32768,
        "eos_token_id": [],
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        size = self.decoder.attention.head_size
        for name, tensor in super().decoder_weights():
            if _CENTRED_NORM.fullmatch(name):
                tensor = tensor.astype(np.float32) + 1
            if name.endswith("conv1d.weight"):
                tensor = tensor.T.flatten()
            if name.endswith("q_proj.weight"):  # each head's query, and then its gate
                halves = self._in_runs(name, tensor, 2 * size)
                tensor, gates = (half.reshape(-1, tensor.shape[-1]) for half in np.split(halves, 2, axis=1))
                yield name.replace("q_proj", "gate_proj"), gates
            if name.endswith(("q_proj.weight", "k_proj.weight", "q_norm.weight", "k_norm.weight")):
                tensor = self._in_runs(name, tensor, size)[:, _pairing_order(size)].reshape(tensor.shape)
            yield name, tensor

    def decoder_roundings(self) -> dict[str, Rounding]:
        roundings = super().decoder_roundings()
        return roundings | {name.replace("q_proj", "gate_proj"): each for name, each in roundings.items()}

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        rotary = super().rotary(num_prompt_tokens, images)
        turning = rotary.frequencies[::_ROTATED_SHARE]
        return replace(rotary, frequencies=np.pad(turning, (0, len(rotary.frequencies) - len(turning))))

    def _layers(self, text: Mapping[str, Any]) -> tuple[Layer, ...]:
        norm, count = RmsNorm(text["rms_norm_eps"]), text["num_hidden_layers"]
        heads = text["num_attention_heads"], text["num_key_value_heads"], text["head_dim"]
        net = [text[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "key_head_dim")]
        mixers: dict[str, Mixer] = {
            "full_attention": Attention(*heads, qk_norm=norm, gated=True),
            "linear_attention": DeltaNet(net[0], net[1], net[2], text["linear_conv_kernel_dim"], norm),
        }
        kinds = text.get("layer_types") or [
            "linear_attention" if (index + 1) % text["full_attention_interval"] else "full_attention"
            for index in range(count)
        ]
        self.rope.setdefault("mrope_section", (11, 11, 10))
        share = self.rope.get("partial_rotary_factor", text["partial_rotary_factor"])
        faults = {
            f"the layer_types {sorted(set(kinds))}": set(kinds) - {"linear_attention"} != {"full_attention"},
            f"{len(kinds)} layer_types for {count} layers": len(kinds) != count,
            f"the partial_rotary_factor {share}": share != 1 / _ROTATED_SHARE,
            "attention_bias": text.get("attention_bias"),
            "delta nets whose keys and values differ in size": net[2] != text["linear_value_head_dim"],
            "value heads that its key heads do not divide": net[1] % net[0],
        }
        self._refuse(faults)
        return tuple(Layer(norm, mixers[kind], norm, self._mlp(text, i)) for i, kind in enumerate(kinds))

    @staticmethod
    def _in_runs(name: str, tensor: NDArray[Any], rows: int) -> NDArray[Any]:
        if len(tensor) % rows:
            raise ConfigError(f"the model's {name} has shape {tensor.shape}, which does not fit its head_dim")
        return tensor.reshape(-1, rows, *tensor.shape[1:])


class Qwen35(_Decoder, Qwen3VL):
    name = "qwen3_5"
    vision_defaults: ClassVar[Mapping[str, Any]] = {**Qwen3VL.vision_defaults, "deepstack_visual_indexes": ()}


class Qwen35Text(_Decoder, Llama):
    """Saved without its tower. Text has one position on all three rotary axes, so one axis does."""

    name = "qwen3_5_text"
    decoder_prefixes = ("model.language_model.", "model.")


def _pairing_order(head_size: int) -> NDArray[np.intp]:
    """Each half of a head begins with one half of its rotated values."""
    rotated, plain = np.split(np.arange(head_size), [head_size // _ROTATED_SHARE])
    return np.hstack((rotated.reshape(2, -1), plain.reshape(2, -1))).ravel()
