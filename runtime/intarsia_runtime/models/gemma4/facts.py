"""Gemma 4: later layers may borrow keys, each may have an input of its own, and an image keeps its shape."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.v1.common_pb2 import DETAIL_LOW, Detail
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding
from intarsia_runtime.checkpoints.decoder_weights import one_expert_at_a_time
from intarsia_runtime.models.base import ImagePlan, PiecePlan, Resize, VisionLanguageFamily, rope_frequencies
from intarsia_runtime.models.gemma3.facts import FULL, SLIDING, Gemma
from intarsia_runtime.models.layers import (
    Attention,
    DenseAndExperts,
    Experts,
    Layer,
    LayerInput,
    Mlp,
    RmsNorm,
    SwiGlu,
)

_IN_LAYER = re.compile(r"layers\.(\d+)\.(.*)")
_FEWEST_TOKENS, _MOST_TOKENS = 70, 1120  # the budgets for an image that the model was trained with


class Gemma4Text(Gemma):
    name = "gemma4"
    decoder_types = ("gemma4_text",)
    decoder_roots = (*Gemma.decoder_roots, "embed_tokens_per_layer.", "per_layer_")
    text_defaults: ClassVar[Mapping[str, Any]] = {
        **Gemma.text_defaults,
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return one_expert_at_a_time(self._renamed_weights(), self.decoder)

    def decoder_roundings(self) -> dict[str, Rounding]:
        stored = super().decoder_roundings()
        values = {name.replace(".k_proj.", ".v_proj."): each for name, each in stored.items()}
        experts = {re.sub(r"(?<=\d\.)experts\.", "mlp.experts.", name): each for name, each in stored.items()}
        return values | experts

    def _renamed_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        layers = self.decoder.layers
        for name, tensor in super().decoder_weights():
            if name == "per_layer_model_projection.weight":
                for index, rows in enumerate(np.array_split(tensor, len(layers))):
                    yield f"layers.{index}.{name}", rows
            elif name == "per_layer_projection_norm.weight":
                yield from ((f"layers.{i}.{name}", _times(tensor, 0.5**0.5)) for i in range(len(layers)))
            elif (match := _IN_LAYER.fullmatch(name)) and int(match[1]) < len(layers):
                for part, values in self._layer_weights(layers[int(match[1])], match[2], tensor):
                    yield f"layers.{match[1]}.{part}", values
            else:
                yield name, tensor

    def _layer_weights(self, layer: Layer, name: str, tensor: NDArray[Any]) -> list[tuple[str, NDArray[Any]]]:
        attention = layer.mixer
        assert isinstance(attention, Attention)
        if name.startswith(("self_attn.k_", "self_attn.v_")) and attention.keys_from is not None:
            return []  # the published files have them, though nothing reads them
        if name == "self_attn.k_proj.weight" and self.text.get("attention_k_eq_v") and not attention.window:
            return [(name, tensor), ("self_attn.v_proj.weight", tensor)]
        if name == "self_attn.q_norm.weight":  # its scores are not divided by the root of the head's size
            return [(name, _times(tensor, attention.head_size**0.5))]
        if name == "router.scale":
            return [(name, _times(tensor, self.decoder.hidden_size**-0.5))]
        if name == "router.proj.weight":
            return [("mlp.gate.weight", tensor)]
        return [(f"mlp.{name}" if name.startswith("experts.") else name, tensor)]

    def _layers(self, text: Mapping[str, Any]) -> tuple[Layer, ...]:
        norm, kinds = RmsNorm(text["rms_norm_eps"]), [*self._kinds(text)[:-1], FULL]
        num_owners = len(kinds) - text.get("num_kv_shared_layers", 0)
        owners = {kind: index for index, kind in enumerate(kinds[: max(0, num_owners)])}
        own_input = None
        if size := text["hidden_size_per_layer_input"]:
            # Scaling what a norm takes is the same as scaling its eps.
            input_norm = RmsNorm(norm.eps * text["hidden_size"])
            own_input = LayerInput(size, input_norm, (size / 2) ** 0.5, text.get("pad_token_id") or 0)
        self._refuse(
            {
                "layers that have no keys to share": owners.keys() != set(kinds),
                "per-layer inputs for part of its vocabulary": size
                and text["vocab_size_per_layer_input"] != text["vocab_size"],
            }
        )
        layers = []
        for index, kind in enumerate(kinds):
            attention = replace(
                self._attention({**text, **self._own_shape(text, index, kind)}, kind),
                value_norm=norm,
                keys_from=owners[kind] if index >= num_owners else None,
                sees_whole_images=kind == SLIDING and text.get("use_bidirectional_attention") == "vision",
            )
            is_wide = index >= num_owners and bool(text.get("use_double_wide_mlp"))
            mlp: Mlp = (dense := SwiGlu(text["intermediate_size"] * (1 + is_wide), is_gelu=True))
            if text.get("enable_moe_block"):
                expert = SwiGlu(text["moe_intermediate_size"], is_gelu=True)
                mlp = DenseAndExperts(
                    dense, Experts(text["num_experts"], text["top_k_experts"], expert), norm
                )
            layers.append(Layer(norm, attention, norm, mlp, norm, own_input, is_scaled=True))
        return tuple(layers)

    @staticmethod
    def _own_shape(text: Mapping[str, Any], index: int, kind: str) -> Mapping[str, Any]:
        """Releases of Transformers write it in two ways."""
        if "per_layer_config" in text:
            return next(
                (own for key, own in (text["per_layer_config"] or {}).items() if int(key) == index), {}
            )
        heads = text.get("attention_k_eq_v") and text.get("num_global_key_value_heads")
        own = {
            "head_dim": text["global_head_dim"],
            "num_key_value_heads": heads or text["num_key_value_heads"],
        }
        return own if kind == FULL else {}


class Gemma4(VisionLanguageFamily, Gemma4Text):
    image_marker = "<|image|>"
    pixel_mean = pixel_std = (0.5, 0.5, 0.5)
    tower_axes: ClassVar = {
        name: {0: "patches"} for name in ("patches", "cos", "sin", "corners", "corner_weights")
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        self.vision: dict[str, Any] = {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 16,
            "num_attention_heads": 12,
            "num_key_value_heads": 12,
            "head_dim": 64,
            "hidden_activation": "gelu_pytorch_tanh",
            "rms_norm_eps": 1e-6,
            "pooling_kernel_size": 3,
            "patch_size": 16,
            "position_embedding_size": 10240,
            **config["vision_config"],
        }
        self._refuse(
            {
                "do_normalize": processor.get("do_normalize"),
                "a tower whose heads share keys": self.vision["num_attention_heads"]
                != self.vision["num_key_value_heads"],
            }
        )
        self._cell_pixels: int = self.vision["patch_size"] * self.vision["pooling_kernel_size"]
        self._budget: int = processor.get("max_soft_tokens", 280)
        self._resample: int = processor.get("resample", Resampling.BICUBIC)
        self._opening_id, self._row_id, self._closing_id = (
            config.get(f"{name}_token_id", default)
            for name, default in (("boi", 255999), ("image", 258880), ("eoi", 258882))
        )

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        return self.plan_at_least(width, height, detail, max_pixels, 0)

    def plan_at_least(
        self, width: int, height: int, detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> ImagePlan:
        """Every image is shrunk or enlarged to fill a budget of tokens."""
        cell = self._cell_pixels
        budget = max(self._budget, min(-(-min_pixels // cell**2), _MOST_TOKENS))
        budget = min(budget, _FEWEST_TOKENS if detail == DETAIL_LOW else budget)
        budget = min(budget, max(1, max_pixels // cell**2) if max_pixels else budget)
        growth = math.sqrt(budget * cell**2 / (width * height))
        rows, columns = (math.floor(growth * side / cell) for side in (height, width))
        if not (rows and columns):
            rows, columns = (
                min(max(1, one // other), budget) for one, other in ((height, width), (width, height))
            )
        piece = PiecePlan(1, rows * columns, (Resize(columns * cell, rows * cell, self._resample),))
        return ImagePlan(
            (self._opening_id, *[self._row_id] * piece.rows, self._closing_id), (piece,), (rows, columns)
        )

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Patches go cell by cell. Each adds two rows of the positions: its column's and its row's."""
        size, cell = self.vision["patch_size"], self.vision["pooling_kernel_size"]
        rows, columns = (side // self._cell_pixels for side in pixels.shape[:2])
        patches = pixels.reshape(rows, cell, size, columns, cell, size * 3).transpose(0, 3, 1, 4, 2, 5)
        grid = np.indices((rows * cell, columns * cell), np.int32)[::-1].reshape(2, rows, cell, columns, cell)
        places = grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        base = (self.vision.get("rope_parameters") or {}).get("rope_theta", 100.0)
        angles = places[..., None].astype(np.float32) * rope_frequencies(base, self.vision["head_dim"] // 2)
        corners = places + np.array([0, self.vision["position_embedding_size"]], np.int32)
        return {
            "patches": patches.copy().reshape(len(places), -1, 3),
            "cos": np.cos(angles).reshape(len(places), -1),
            "sin": np.sin(angles).reshape(len(places), -1),
            "corners": np.tile(corners, 2),
            "corner_weights": np.full((len(places), 4), 0.5, np.float32),
        }

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        cell = self._cell_pixels
        return [(6 * cell, 4 * cell), (2 * cell, 3 * cell), (10 * cell, 10 * cell)]


def _times(tensor: NDArray[Any], factor: float) -> NDArray[Any]:
    return tensor.astype(np.float32) * np.float32(factor)
