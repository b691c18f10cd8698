"""What the services know about a model family. Facts and arithmetic only: no torch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.clips import Clip
from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray, IntArray
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_LOW, Detail
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding
from intarsia_runtime.checkpoints.generation_config import sampling_of
from intarsia_runtime.models.draft_layers import DraftLayers, DraftSpec
from intarsia_runtime.models.layers import Attention, KvPages, Layer, LayerInput, RmsNorm

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
# CLIP's processor enlarges before it crops, which for a 1x10000 image would take gigabytes.
_MAX_ENLARGED_ASPECT = 100


@dataclass(frozen=True)
class DecoderSpec:
    """An embedding table, a list of layers, a last norm and an output head. Runners derive the rest."""

    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm: RmsNorm
    rope_base: float
    max_positions: int
    tied_head: bool = False
    deepstack_layers: int = 0  # image features are added to the output of this many first layers
    pools: bool = False  # its head gives a vector as wide as the stream, and no logits
    embedding_scale: float = 1  # multiplies a token's row of the table, and not an image's
    logit_cap: float = 0  # if set, logits become `cap * tanh(logits / cap)`
    fits_fp16: bool = True  # its stream stays within that range

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def own_input(self) -> LayerInput | None:
        """All layers have the same, or none has any."""
        return self.layers[0].own_input

    @property
    def num_outputs(self) -> int:
        return self.hidden_size if self.pools else self.vocab_size

    @property
    def embedding_width(self) -> int:
        """Columns in an image's embedding: the input rows, then each deep-stack layer's."""
        return self.hidden_size * (1 + self.deepstack_layers)

    @property
    def kv_pages(self) -> dict[int, KvPages]:
        """What each layer keeps in the KV pool, by its index. Other layers take no room there."""
        states = enumerate(layer.mixer.state for layer in self.layers)
        return {index: state for index, state in states if isinstance(state, KvPages)}

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """Each distinct kind, in the order of the layers."""
        return tuple({layer.mixer: None for layer in self.layers if isinstance(layer.mixer, Attention)})

    @property
    def has_plain_attention(self) -> bool:
        """One kind, in which a token sees all before it and no other."""
        first, *others = self.attentions
        return not (others or first.window or first.sees_whole_images)

    @property
    def attention(self) -> Attention:
        """Of a decoder that has only one kind."""
        (attention,) = self.attentions
        return attention

    @property
    def rotary_size(self) -> int:
        """Twice the number of frequencies. With one kind of attention, that is the size of a head."""
        return max(2 * attention.first_angle + attention.head_size for attention in self.attentions)

    def followed_by(self, draft: DraftSpec) -> "DecoderSpec":
        """Both as one list of layers, from which follows where each keeps or finds its keys in a block."""
        layers = (*(replace(layer, own_input=None) for layer in self.layers), *draft.layers)
        return replace(self, hidden_size=draft.hidden_size, layers=layers, norm=draft.norm)


@dataclass(frozen=True)
class Resize:
    width: int
    height: int
    resample: int  # a Pillow filter


@dataclass(frozen=True)
class Crop:
    left: int
    top: int
    right: int
    bottom: int


@dataclass(frozen=True)
class PiecePlan:
    offset: int  # of the piece's first row in ImagePlan.token_ids
    rows: int
    steps: tuple[Resize | Crop, ...]  # from the decoded image to the tower's pixels; the first resizes


@dataclass(frozen=True)
class ImagePlan:
    """The one source of truth for how an image becomes tokens."""

    token_ids: tuple[int, ...]  # replace the span, its tags included; none with no decoder
    pieces: tuple[PiecePlan, ...]
    grid: tuple[int, int]  # rows and columns, as in ImageLayout
    time_offset: int | None = None  # as in ImageLayout


@dataclass(frozen=True)
class Moment:
    """The frames of a video that the tower sees together. A video's tokens are its moments', in order."""

    frames: tuple[int, ...]
    plan: ImagePlan


@dataclass(frozen=True)
class Rotary:
    """Rotary positions of one prompt and of the tokens that follow it."""

    prompt_positions: IntArray  # [axes, prompt tokens]; one axis, or three (time, row, column)
    frequencies: FloatArray  # [rotary_size / 2]
    frequency_axes: IntArray  # [rotary_size / 2], the axis that each frequency reads
    logn_after: int = 0  # if set, queries past this many tokens are scaled by log(position) / log(this)


@dataclass(frozen=True)
class TiktokenVocabulary:
    path: Path  # lines of a base64 token and its rank
    pattern: str
    special_ids: Mapping[str, int]


class Family(ABC):
    """One loaded model: its family's rules with its checkpoint's numbers.

    It has a tower if it is a `TowerFamily`, and a decoder if it is a `DecoderFamily`.
    The parts of embedders are in `embedders.py`.
    """

    name: ClassVar[str]  # also names the folder of the family's tower
    # Special tokens that are part of the text: answers always show them, and users may type them.
    text_tags: frozenset[str] = frozenset()
    tiktoken_vocabulary: TiktokenVocabulary | None = None  # None: the checkpoint has a tokenizer.json

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def sees_images(self) -> bool:
        return isinstance(self, TowerFamily)


class TowerFamily(Family):
    """The part that the vision service runs: pixels in, embeddings out."""

    default_detail: Detail.ValueType = DETAIL_AUTO  # what `auto` stands for
    video_fps: float = 1  # frames taken from each second, where a request does not say
    video_config: ClassVar[str] = ""  # the checkpoint's file that sizes a video's frames, if one does
    frames_have_one_size: ClassVar[bool] = False  # whatever pixel limits a request sets

    # Of each channel, on a scale of 0 to 1. Towers take bytes and normalise them.
    pixel_mean: Sequence[float]
    pixel_std: Sequence[float]

    # Raise it with any change, beyond rounding, to what the tower or an encoder makes of the same pixels.
    tower_version: ClassVar[int] = 1

    # For each tower input, the axes whose length varies, by name. Pieces share a batch only if
    # every input has an axis 0 named "batch".
    tower_axes: ClassVar[dict[str, dict[int, str]]]

    @cached_property
    def preprocessing(self) -> dict[str, Any]:
        """The settings of Transformers' image processor."""
        read, folder = self.checkpoint.read_json, self.checkpoint.folder
        if found := read("processor_config.json").get("image_processor") or read("preprocessor_config.json"):
            return found
        raise ConfigError(f"{folder} has no preprocessor_config.json; copy its base model's")

    @property
    def tower_key(self) -> tuple[object, ...]:
        """What embeddings depend on. Version 1 is left out, as in the keys that 0.1 stored."""
        key = self.name, self.checkpoint.tower_fingerprint
        return key if self.tower_version == 1 else (*key, self.tower_version)

    @property
    @abstractmethod
    def embedding_width(self) -> int: ...

    @abstractmethod
    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        """`max_pixels` is 0 where the request sets none."""

    def plan_at_least(
        self, width: int, height: int, detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> ImagePlan:
        """As `plan_image`, but a smaller image counts as one of `min_pixels`."""
        growth = max(1, math.sqrt(min_pixels / (width * height)))
        return self.plan_image(round(width * growth), round(height * growth), detail, max_pixels)

    def slice_length(self, short_side: int) -> int:
        """The longest stretch of a very long image that the model still sees well as one image."""
        return max(2048, 2 * short_side)

    @property
    def usual_most_frames(self) -> int:
        """Of a video whose request names no number."""
        return 32

    def count_frames(self, clip: Clip, fps: float) -> int:
        return max(1, round(clip.seconds * fps))

    def choose_frames(self, clip: Clip, count: int, fps: float, most: int) -> list[int]:
        """`count` frames in order, of which the clip has enough. `fps` and `most` are what led to it."""
        return [(2 * index + 1) * clip.num_frames // (2 * count) for index in range(count)]

    def plan_video(
        self, clip: Clip, frames: Sequence[int], detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> list[Moment]:
        """A family that knows no video sees each frame as an image. The pixel limits are each frame's."""
        if detail == DETAIL_AUTO and not (max_pixels or min_pixels):
            detail = DETAIL_LOW
        plan = self.plan_at_least(clip.width, clip.height, detail, max_pixels, min_pixels)
        return [Moment((frame,), plan) for frame in frames]

    @abstractmethod
    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """The tower's arguments, in order, for one piece's [height, width, 3] pixels.

        For a moment of several frames, they are [frames, height, width, 3].
        """

    @abstractmethod
    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        """Width and height of a few valid pieces, for exports and self-checks."""


class DecoderFamily(Family):
    """The part that a worker runs: a prompt in, tokens out."""

    decoder: DecoderSpec
    stop_token_ids: frozenset[int]
    draft_layers: DraftLayers | None = None
    page_prompt: str = "Convert this page to Markdown."  # what `intarsia convert` asks
    reads_only_pages: bool = False  # it was trained on a few prompts, none of which holds a page's words

    span_start_id: int
    span_slots: ClassVar[int] = 0  # if set, the model's own tokenizer pads each span to this many ids
    image_marker: ClassVar[str] = ""  # what the chat template writes for an image; a span takes its place
    image_edges: ClassVar[tuple[str, str]] = ("", "")  # the text around it, as in `video_edges`
    video_marker: str = ""  # what a chat template writes for a video; if empty, it is told of an image
    # A video's first and last text. It goes around the span, since it may share a token with its neighbours.
    video_edges: tuple[str, str] = ("", "")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.default_sampling = sampling_of(checkpoint)  # for a request that sets none

    @abstractmethod
    def decoder_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """The decoder's tensors one at a time, in the checkpoint's dtype and in any order.

        Names: `embed_tokens.weight`, `norm.weight`, `lm_head.weight` (unless tied), and under
        `layers.N.`: `input_layernorm.weight`, `post_attention_layernorm.weight`,
        `self_attn.{q,k,v,o}_proj.weight`, `self_attn.{q,k,v}_proj.bias`, `self_attn.{q,k}_norm.weight`
        and `mlp.{gate,up,down}_proj.weight`; `weights_of` has the rest. Matrices are [out, in].
        """

    def decoder_roundings(self) -> dict[str, Rounding]:
        """Of those among `decoder_weights` that the checkpoint stores quantised."""
        return {}

    def chat_template(self) -> str:
        """Jinja source: that of `--chat-template`, or else the model's own."""
        if (path := self.checkpoint.template_file) is None:
            return self._own_template()
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ConfigError(f"cannot read {path} (--chat-template): {reason}") from None

    def _own_template(self) -> str:
        if template := self.checkpoint.chat_template():
            return template
        raise ConfigError(f"the model in {self.checkpoint.folder} has no chat template (chat_template.jinja)")

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        positions = np.arange(num_prompt_tokens, dtype=np.int32)[None]
        frequencies = rope_frequencies(self.decoder.rope_base, self.decoder.rotary_size)
        return Rotary(positions, frequencies, np.zeros(len(frequencies), np.int32))


class DraftFamily(Family):
    """Draft layers in a checkpoint of their own, with no decoder."""

    @abstractmethod
    def layers_for(self, family: DecoderFamily) -> DraftLayers:
        """Raises ConfigError unless they were made for a decoder of this shape."""


class VisionLanguageFamily(TowerFamily, DecoderFamily):
    """Both parts, where the tower's embeddings are rows of the decoder's prompt."""

    @property
    def embedding_width(self) -> int:
        return self.decoder.embedding_width

    @property
    def usual_most_frames(self) -> int:
        """As images, they fill half the context at most."""
        tokens = len(self.plan_image(512, 512, DETAIL_LOW, 0).token_ids)
        return max(1, min(super().usual_most_frames, self.decoder.max_positions // 2 // tokens))


def middle_square(width: int, height: int, edge: int, size: int, resample: int) -> tuple[Resize | Crop, ...]:
    """CLIP's steps: the shorter side becomes `edge`, and a square of `size` is cut from the middle."""

    def middle(width: int, height: int, size: int) -> Crop:
        left, top = (width - size) // 2, (height - size) // 2
        return Crop(left, top, left + size, top + size)

    short, long = sorted((width, height))
    if short < edge and long > short * _MAX_ENLARGED_ASPECT:
        return Resize(width, height, resample), middle(width, height, short), Resize(size, size, resample)
    scaled_long = int(edge * long / short)
    width, height = (edge, scaled_long) if width <= height else (scaled_long, edge)
    return Resize(width, height, resample), middle(width, height, size)


def rope_frequencies(base: float, head_size: int) -> FloatArray:
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return (1 / np.float32(base) ** exponents).astype(np.float32)
