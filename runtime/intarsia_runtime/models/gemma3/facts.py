"""Gemma 3: most layers see only a window, and norms follow each part. An image is one square."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray
from intarsia.v1.common_pb2 import Detail
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import (
    ImagePlan,
    PiecePlan,
    Resize,
    Rotary,
    VisionLanguageFamily,
    rope_frequencies,
)
from intarsia_runtime.models.layers import Attention, Layer, RmsNorm, SwiGlu
from intarsia_runtime.models.llama_style import LlamaStyleFamily

SLIDING, FULL = "sliding_attention", "full_attention"


class Gemma(LlamaStyleFamily):
    """What the decoders of Gemma 3 and 4 share. Each kind of attention has rotary frequencies of its own."""

    decoder_prefixes: ClassVar[tuple[str, ...]] = ("language_model.model.", "model.language_model.", "model.")
    text_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-6,
        "eos_token_id": 1,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._frequencies: dict[str, FloatArray] = {}  # by the kind of attention
        super().__init__(checkpoint)
        self.decoder = replace(
            self.decoder,
            embedding_scale=self.decoder.hidden_size**0.5,
            logit_cap=self.text.get("final_logit_softcapping") or 0,
            fits_fp16=False,
        )

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        frequencies = np.concatenate(list(self._frequencies.values()))
        positions = np.arange(num_prompt_tokens, dtype=np.int32)[None]
        return Rotary(positions, frequencies, np.zeros(len(frequencies), np.int32))

    def _kinds(self, text: Mapping[str, Any]) -> list[str]:
        count, pattern = text["num_hidden_layers"], text["sliding_window_pattern"]
        kinds = text.get("layer_types") or [SLIDING if (i + 1) % pattern else FULL for i in range(count)]
        self._refuse(
            {
                f"the layer_types {sorted(set(kinds))}": set(kinds) - {SLIDING, FULL},
                f"{len(kinds)} layer_types for {count} layers": len(kinds) != count,
                f"the activation {text['hidden_activation']}": text["hidden_activation"]
                != "gelu_pytorch_tanh",
                "attention in both directions over text": text.get("use_bidirectional_attention")
                in (True, "all"),
                "attn_logit_softcapping": text.get("attn_logit_softcapping"),
            }
        )
        return list(kinds)

    def _attention(self, text: Mapping[str, Any], kind: str) -> Attention:
        """`text` has this layer's shape."""
        if kind not in self._frequencies:
            self._frequencies[kind] = self._frequencies_of(text, kind)
        earlier = list(self._frequencies.values())[: list(self._frequencies).index(kind)]
        self._refuse(
            {f"{kind} with heads of two sizes": 2 * len(self._frequencies[kind]) != text["head_dim"]}
        )
        return Attention(
            text["num_attention_heads"],
            text["num_key_value_heads"],
            text["head_dim"],
            qk_norm=RmsNorm(text["rms_norm_eps"]),
            window=text["sliding_window"] if kind == SLIDING else 0,
            first_angle=sum(map(len, earlier)),
        )

    def _frequencies_of(self, text: Mapping[str, Any], kind: str) -> FloatArray:
        rope = {"rope_theta": text["rope_theta" if kind == FULL else "rope_local_base_freq"]}
        rope |= (text.get("rope_parameters") or {}).get(kind) or {}
        rope |= (text.get("rope_scaling") if kind == FULL else None) or {}
        rope_type = rope.get("rope_type", "default")
        self._refuse({f"{rope_type} rope scaling": rope_type not in ("default", "linear", "proportional")})
        frequencies = rope_frequencies(rope["rope_theta"], text["head_dim"])
        if rope_type == "proportional":
            frequencies[int(rope.get("partial_rotary_factor", 1) * text["head_dim"] // 2) :] = 0
        return frequencies / np.float32(1 if rope_type == "default" else rope.get("factor", 1))


class Gemma3Text(Gemma):
    name = "gemma3"
    decoder_types = ("gemma3_text",)

    def __init__(self, checkpoint: Checkpoint) -> None:
        for architecture in checkpoint.config.get("architectures") or ():
            if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
                raise ConfigError(f"the model in {checkpoint.folder} is a {architecture}, and writes no text")
        super().__init__(checkpoint)

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """Norms store each gain less 1. Those of queries take in the scale of the scores."""
        sharpness = math.sqrt(self.text["head_dim"] / self.text.get("query_pre_attn_scalar", 256))
        for name, tensor in super().decoder_weights():
            if name.endswith("norm.weight"):
                tensor = (tensor.astype(np.float32) + 1) * np.float32(sharpness if "q_norm" in name else 1)
            yield name, tensor

    def _layers(self, text: Mapping[str, Any]) -> tuple[Layer, ...]:
        norm, mlp = RmsNorm(text["rms_norm_eps"]), SwiGlu(text["intermediate_size"], is_gelu=True)
        mixers = (
            replace(self._attention(text, kind), sees_whole_images=self.sees_images)
            for kind in self._kinds(text)
        )
        return tuple(Layer(norm, mixer, norm, mlp, out_norm=norm) for mixer in mixers)


class Gemma3(VisionLanguageFamily, Gemma3Text):
    image_marker = "<start_of_image>"
    image_edges = ("\n\n", "\n\n")
    frames_have_one_size = True
    tower_axes: ClassVar = {"pixels": {0: "batch"}}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        self._refuse({"do_pan_and_scan": processor.get("do_pan_and_scan")})
        self.pixel_mean = processor.get("image_mean", (0.5,) * 3)
        self.pixel_std = processor.get("image_std", (0.5,) * 3)
        self.tokens_per_side = math.isqrt(config.get("mm_tokens_per_image", 256))
        self._size: int = config["vision_config"].get("image_size", 224)
        self._resample: int = processor.get("resample", Resampling.BILINEAR)
        opening, row, closing = (
            config.get(f"{name}_token_index", config.get(f"{name}_token_id", default))
            for name, default in (("boi", 255999), ("image", 262144), ("eoi", 256000))
        )
        self._token_ids = (opening, *[row] * self.tokens_per_side**2, closing)

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        """The tower has one input size, so neither `detail` nor `max_pixels` changes anything."""
        piece = PiecePlan(1, self.tokens_per_side**2, (Resize(self._size, self._size, self._resample),))
        return ImagePlan(self._token_ids, (piece,), (self.tokens_per_side,) * 2)

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        return [(self._size, self._size)]
