"""Qwen-VL and Qwen-VL-Chat, whose own way of putting an image in a prompt is the span."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.errors import ConfigError
from intarsia.v1.common_pb2 import Detail
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import (
    CLIP_MEAN,
    CLIP_STD,
    DecoderSpec,
    ImagePlan,
    PiecePlan,
    Resize,
    Rotary,
    TiktokenVocabulary,
    VisionLanguageFamily,
    rope_frequencies,
)
from intarsia_runtime.models.layers import Attention, Layer, RmsNorm, SwiGlu

_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_STOP_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_GROUNDING_TAGS = ("<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>")
_SPECIAL_TOKENS = (
    *_STOP_TOKENS,
    *(f"<|extra_{number}|>" for number in range(205)),
    *_GROUNDING_TAGS,
    *("<img>", "</img>", "<imgpad>"),
)

# ChatML. The model was trained with each role, the line break after it and the content tokenised apart.
_CHAT_TEMPLATE = (
    "{% macro heading(role) %}<|im_start|>{{ role + token_break }}\n{{ token_break }}{% endmacro %}"
    "{% set pictures = namespace(count=0) %}"
    "{% if messages[0].role != 'system' %}"
    "{{ heading('system') }}You are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
    "{% for message in messages %}{{ heading(message.role) }}"
    "{% for part in message.content %}{% if part.type == 'image' %}"
    "{% set pictures.count = pictures.count + 1 %}Picture {{ pictures.count }}: <img></img>\n"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>\n"
    "{% endfor %}{{ heading('assistant') if add_generation_prompt }}"
)

_MODEL_NAMES = {
    "transformer.wte.weight": "embed_tokens.weight",
    "transformer.ln_f.weight": "norm.weight",
    "lm_head.weight": "lm_head.weight",
}
_LAYER_NAMES = {
    "ln_1": "input_layernorm",
    "ln_2": "post_attention_layernorm",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.w2": "mlp.gate_proj",
    "mlp.w1": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}
_LAYERS = "transformer.h."


class QwenVL(VisionLanguageFamily):
    name = "qwen_vl"
    image_marker = "<img></img>"
    span_slots = 256
    text_tags = frozenset(_GROUNDING_TAGS)
    pixel_mean, pixel_std = CLIP_MEAN, CLIP_STD
    tower_axes: ClassVar = {"pixels": {0: "batch"}}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        if config.get("rotary_pct", 1) != 1 or not config.get("no_bias", True):
            raise ConfigError(f"{checkpoint.folder} has partial rotation or MLP biases: not supported")
        norm, heads = RmsNorm(config["layer_norm_epsilon"]), config["num_attention_heads"]
        attention = Attention(heads, heads, config["kv_channels"], qkv_bias=True)
        mlp = SwiGlu(config["intermediate_size"] // 2)  # the file counts both of SwiGLU's halves
        self.decoder = DecoderSpec(
            vocab_size=config["vocab_size"],
            hidden_size=config["hidden_size"],
            layers=(Layer(norm, attention, norm, mlp),) * config["num_hidden_layers"],
            norm=norm,
            rope_base=float(config["rotary_emb_base"]),
            max_positions=config["max_position_embeddings"],
            tied_head=checkpoint.ties_head("lm_head.weight" in checkpoint.weight_map),
        )
        self.span_start_id = config["visual"]["image_start_id"]
        first_special_id = self.span_start_id - _SPECIAL_TOKENS.index("<img>")
        special_ids = {text: token_id for token_id, text in enumerate(_SPECIAL_TOKENS, first_special_id)}
        self.stop_token_ids = frozenset(special_ids[text] for text in _STOP_TOKENS)
        self.tiktoken_vocabulary = TiktokenVocabulary(
            checkpoint.folder / "qwen.tiktoken", _WORD_PATTERN, special_ids
        )
        self._size: int = config["visual"]["image_size"]
        self._trained_length: int = config["seq_length"]
        self._scales_base: bool = config.get("use_dynamic_ntk", True)
        self._scales_queries: bool = config.get("use_logn_attn", True)

    def _own_template(self) -> str:
        return _CHAT_TEMPLATE

    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for name, tensor in self.checkpoint.tensors((_LAYERS, *_MODEL_NAMES)):
            if name in _MODEL_NAMES:
                yield _MODEL_NAMES[name], tensor
                continue
            layer, _, rest = name.removeprefix(_LAYERS).partition(".")
            module, _, kind = rest.rpartition(".")
            if module == "attn.c_attn":
                for letter, third in zip("qkv", np.split(tensor, 3), strict=True):
                    yield f"layers.{layer}.self_attn.{letter}_proj.{kind}", third
            elif module in _LAYER_NAMES:
                yield f"layers.{layer}.{_LAYER_NAMES[module]}.{kind}", tensor

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        """The tower has one input size, and the aspect ratio is not kept."""
        start, slots = self.span_start_id, self.span_slots
        piece = PiecePlan(1, slots, (Resize(self._size, self._size, Resampling.BICUBIC),))
        return ImagePlan((start, *[start + 2] * slots, start + 1), (piece,), (math.isqrt(slots),) * 2)

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        return [(self._size, self._size)]

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        """Dynamic NTK: the base grows with each doubling of the prompt past the trained length."""
        alpha, length = 1, self._trained_length
        while self._scales_base and length < num_prompt_tokens:
            alpha, length = 2 * alpha + 1, 2 * length
        head_size = self.decoder.rotary_size
        base = self.decoder.rope_base * alpha ** (head_size / (head_size - 2))
        return replace(
            super().rotary(num_prompt_tokens, images),
            frequencies=rope_frequencies(base, head_size),
            logn_after=self._trained_length if self._scales_queries else 0,
        )
