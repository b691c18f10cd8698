"""Qwen3.5 (dense): Qwen3-VL's images, and a decoder in which most layers are gated delta nets.

Its attention rotates only the start of each head. The queries' and keys' rows are reordered here so that
those pairs lie half a head apart, and the other pairs get a frequency of 0. So runners see a whole rotation.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding
from intarsia_runtime.checkpoints.decoder_weights import one_expert_at_a_time
from intarsia_runtime.models.base import Rotary
from intarsia_runtime.models.draft_layers import DraftLayers, DraftSpec, split_inputs
from intarsia_runtime.models.layers import Attention, DeltaNet, Layer, Mixer, RmsNorm, state_floats
from intarsia_runtime.models.llama_style import LlamaStyleFamily
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_runtime.models.text_only.facts import Llama

_ROTATED_SHARE = 4  # one value in this many
# These store each gain less 1. A delta net's own norm does not.
_CENTRED_NORM = re.compile(r"(norm|pre_fc_norm_.*|.*layernorm|.*self_attn\.[qk]_norm)\.weight")
_DRAFT_PREFIXES = ("mtp.", "model.mtp.")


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

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        prefixes = (prefix for prefix in _DRAFT_PREFIXES if f"{prefix}fc.weight" in checkpoint.weight_map)
        # The output that the next token's keys need is kept beside the delta nets' state.
        if state_floats(self.decoder.layers) and (prefix := next(prefixes, None)):
            norm, mlp = self.decoder.norm, self._mlp(self.text, len(self.decoder.layers))
            self.draft_layers = _Mtp(self, prefix, Layer(norm, self.decoder.attention, norm, mlp))

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return self.converted(super().decoder_weights())

    def converted(self, tensors: Iterable[tuple[str, NDArray[Any]]]) -> Iterator[tuple[str, NDArray[Any]]]:
        size = self.decoder.attention.head_size
        for name, tensor in tensors:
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


class _Mtp(DraftLayers):
    """One layer, which shares the decoder's embeddings and head."""

    name = "its own mtp layer"

    def __init__(self, family: _Decoder, prefix: str, layer: Layer) -> None:
        self.checkpoint, self._family, self._prefix = family.checkpoint, family, prefix
        norm = family.decoder.norm
        self.spec = DraftSpec(family.decoder.hidden_size, (layer,), norm, input_norm=norm)

    def draft_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        wanted = tuple(self._prefix + root for root in ("fc.", "pre_fc_norm_", "layers.0.", "norm."))
        tensors = ((name.removeprefix(self._prefix), each) for name, each in self.checkpoint.tensors(wanted))
        for name, tensor in one_expert_at_a_time(self._family.converted(tensors), self._family.decoder):
            yield from split_inputs(tensor) if name == "fc.weight" else [(name, tensor)]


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
