"""Qwen2-VL: the whole image at its own resolution, and rotary positions for time, row and column."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.clips import Clip
from intarsia.errors import ConfigError
from intarsia.tensors import IntArray
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, Detail
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import (
    CLIP_MEAN,
    CLIP_STD,
    ImagePlan,
    Moment,
    PiecePlan,
    Resize,
    Rotary,
    VisionLanguageFamily,
    rope_frequencies,
)
from intarsia_runtime.models.llama_style import LlamaStyleFamily

_LOW_DETAIL_PIXELS = 512 * 512
_AUTO_TOKENS = 1280  # published processors allow 16,384, which a phone's photo nearly fills
_AUTO_MOMENT_TOKENS, _AUTO_VIDEO_TOKENS = 768, 8192  # the first is what Qwen's own tools allow
LEAST_FRAMES, _MOST_FRAMES = 4, 768
_REFERENCE_MAX_ASPECT = 200  # the reference processor refuses anything thinner
_TOWER_ROPE_BASE = 10000.0


class Qwen2VL(VisionLanguageFamily, LlamaStyleFamily):
    """A cell is a square of `merge` x `merge` patches, and becomes one token."""

    name = "qwen2_vl"
    decoder_prefixes = ("model.language_model.", "model.")
    decoder_types = ("qwen2_vl", "qwen2_vl_text")
    image_marker = "<|vision_start|><|image_pad|><|vision_end|>"
    video_marker = "<|vision_start|><|video_pad|><|vision_end|>"
    video_config = "video_preprocessor_config.json"
    text_tags = frozenset(
        f"<|{tag}_{end}|>" for tag in ("object_ref", "box", "quad") for end in ("start", "end")
    )
    tower_axes: ClassVar = {name: {0: "patches"} for name in ("patches", "cos", "sin")}
    text_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 152064,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "max_position_embeddings": 32768,
        "eos_token_id": 151645,
    }
    vision_defaults: ClassVar[Mapping[str, Any]] = {"embed_dim": 1280, "num_heads": 16, "patch_size": 14}
    tower_width_key: ClassVar[str] = "embed_dim"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        self.vision = {**self.vision_defaults, **config["vision_config"]}
        self.patch_size: int = self.vision["patch_size"]
        self.merge: int = self.vision.get("spatial_merge_size", 2)
        self.patch_frames: int = self.vision.get("temporal_patch_size", 2)
        self.pixels_per_token = (self.patch_size * self.merge) ** 2
        self.pixel_mean = processor.get("image_mean", CLIP_MEAN)
        self.pixel_std = processor.get("image_std", CLIP_STD)
        self._min_pixels, self._max_pixels = pixel_range(processor, 4 * 28**2, 1280 * 28**2)
        self._resample: int = processor.get("resample", Resampling.BICUBIC)
        self._opening_id: int = config.get("vision_start_token_id", 151652)
        self._closing_id: int = config.get("vision_end_token_id", 151653)
        self._image_token_id: int = config.get("image_token_id", 151655)
        self._video_token_id: int = config.get("video_token_id", 151656)
        nested = checkpoint.read_json("processor_config.json").get("video_processor")
        self._video_processor = nested or checkpoint.read_json(self.video_config)
        self.video_fps = self._video_processor.get("fps") or 2
        self._axes = self._frequency_axes()
        if len(self._axes) != self.decoder.rotary_size // 2:
            raise ConfigError(f"mrope_section in {checkpoint.folder} does not add up to half a head")

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        return self.plan_at_least(width, height, detail, max_pixels, 0)

    def plan_at_least(
        self, width: int, height: int, detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> ImagePlan:
        """`min_pixels` takes the place of the processor's own."""
        limit = min(self._max_pixels, max_pixels or self._max_pixels)
        if detail == DETAIL_LOW:
            limit = min(limit, _LOW_DETAIL_PIXELS)
        elif detail == DETAIL_AUTO and not max_pixels:
            limit = min(limit, max(_AUTO_TOKENS * self.pixels_per_token, 2 * min_pixels))
        rows, columns = self._grid(width, height, min(min_pixels or self._min_pixels, limit), limit)
        cell, count = self.patch_size * self.merge, rows * columns
        piece = PiecePlan(1, count, (Resize(columns * cell, rows * cell, self._resample),))
        token_ids = (self._opening_id, *[self._image_token_id] * count, self._closing_id)
        return ImagePlan(token_ids, (piece,), (rows, columns))

    def slice_length(self, short_side: int) -> int:
        pixels = min(self._max_pixels, _AUTO_TOKENS * self.pixels_per_token)
        return max(min(pixels // short_side, _REFERENCE_MAX_ASPECT * short_side), 2 * short_side)

    @property
    def usual_most_frames(self) -> int:
        return self._video_processor.get("max_frames") or _MOST_FRAMES

    def count_frames(self, clip: Clip, fps: float) -> int:
        count = int(min(max(clip.seconds * fps, LEAST_FRAMES), clip.num_frames))
        return max(1, count - count % self.patch_frames)

    def choose_frames(self, clip: Clip, count: int, fps: float, most: int) -> list[int]:
        count = min(max(1, round(count / self.patch_frames)) * self.patch_frames, clip.num_frames)
        return [int(np.float32(index * (clip.num_frames / count))) for index in range(count)]

    def plan_video(
        self, clip: Clip, frames: Sequence[int], detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> list[Moment]:
        """The tower takes frames in pairs, and the last frame fills a pair that lacks one."""
        size = self.patch_frames
        padded = [*frames, *[frames[-1]] * (-len(frames) % size)]
        groups = [tuple(padded[start : start + size]) for start in range(0, len(padded), size)]
        limit = min(self._max_pixels, max_pixels or self._max_pixels)
        if detail == DETAIL_LOW:
            limit = min(limit, _LOW_DETAIL_PIXELS)
        if detail != DETAIL_HIGH and not max_pixels:
            tokens = min(_AUTO_MOMENT_TOKENS, _AUTO_VIDEO_TOKENS // len(groups))
            limit = min(limit, max(tokens * self.pixels_per_token, 2 * min_pixels))
        rows, columns = self._video_grid(clip, len(padded), min_pixels, limit)
        cell, count = self.patch_size * self.merge, rows * columns
        steps = (Resize(columns * cell, rows * cell, self._resample),)
        moments = []
        for group, (before, after, time) in zip(
            groups, self._around_moments(clip, groups, len(frames)), strict=True
        ):
            token_ids = (*before, *[self._video_token_id] * count, *after)
            piece = PiecePlan(len(before), count, steps)
            moments.append(Moment(group, ImagePlan(token_ids, (piece,), (rows, columns), time)))
        return moments

    def _video_grid(self, clip: Clip, num_frames: int, min_pixels: int, limit: int) -> tuple[int, int]:
        least, most = pixel_range(self._video_processor, self._min_pixels, self._max_pixels)
        limit = min(limit, most)
        return self._grid(clip.width, clip.height, min(min_pixels or least, limit), limit)

    def _around_moments(
        self, clip: Clip, groups: Sequence[tuple[int, ...]], num_frames: int
    ) -> Iterator[tuple[Sequence[int], Sequence[int], int | None]]:
        """The ids before and after each, and its time offset. Here they form one grid between two tags."""
        step = np.float32(self._time_step(clip, num_frames))
        for index in range(len(groups)):
            after = [self._closing_id] if index == len(groups) - 1 else []
            yield ([], after, int(np.float32(index) * step)) if index else ([self._opening_id], after, None)

    def _time_step(self, clip: Clip, num_frames: int) -> float:
        """Positions from one moment to the next."""
        return 1

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """`patches` is [patches, frames x pixels, 3]. A still image fills every frame of a patch."""
        patch, merge = self.patch_size, self.merge
        rows, columns = self.patch_grid(pixels)
        frames = np.broadcast_to(pixels, (self.patch_frames, *pixels.shape[-3:]))
        cells = frames.reshape(-1, rows // merge, merge, patch, columns // merge, merge, patch * 3)
        head_size = self.vision[self.tower_width_key] // self.vision["num_heads"]
        # The angles are taken here, since a 16-bit tower would round them beyond use.
        angles = np.outer(
            np.arange(max(rows, columns), dtype=np.float32),
            rope_frequencies(_TOWER_ROPE_BASE, head_size // 2),
        )
        places = self.patch_places(rows, columns)
        return {
            "patches": cells.transpose(1, 4, 2, 5, 0, 3, 6).copy().reshape(rows * columns, -1, 3),
            "cos": np.cos(angles)[places].reshape(-1, head_size // 2),
            "sin": np.sin(angles)[places].reshape(-1, head_size // 2),
        }

    def patch_grid(self, pixels: NDArray[np.uint8]) -> tuple[int, int]:
        return pixels.shape[-3] // self.patch_size, pixels.shape[-2] // self.patch_size

    def patch_places(self, rows: int, columns: int) -> IntArray:
        """[patches, 2]: the row and column of each patch, in the tower's order, which is cell by cell."""
        merge = self.merge
        places = np.indices((rows, columns), np.int32).reshape(2, rows // merge, merge, -1, merge)
        return places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        cell = self.patch_size * self.merge
        return [(9 * cell, 6 * cell), (3 * cell, 5 * cell), (16 * cell, 16 * cell)]

    def rotary(self, num_prompt_tokens: int, images: Sequence[ImageLayout]) -> Rotary:
        """Text goes on from the highest position in a grid, and not after its number of tokens."""
        positions = np.tile(np.arange(num_prompt_tokens, dtype=np.int32), (3, 1))
        origin = 0
        for image in images:
            rows, columns, begin = image.grid_rows, image.grid_columns, image.pieces[0].position
            end = begin + rows * columns
            origin = origin if image.HasField("time_offset") else int(positions[0, begin])
            positions[:, begin:end] = origin + np.indices((1, rows, columns)).reshape(3, -1)
            positions[0, begin:end] += image.time_offset
            positions[:, end:] = positions[:, begin:end].max() + 1 + np.arange(num_prompt_tokens - end)
        return Rotary(positions, super().rotary(0, ()).frequencies, self._axes)

    def _frequency_axes(self) -> IntArray:
        return np.repeat(np.arange(3, dtype=np.int32), self.rope.get("mrope_section", (16, 24, 24)))

    def _grid(self, width: int, height: int, least: int, limit: int, frames: int = 1) -> tuple[int, int]:
        """Rows and columns of cells, by the reference processor's arithmetic wherever it has an answer.

        `least` and `limit` count the pixels of this many frames together.
        """
        cell = self.patch_size * self.merge
        too_thin = max(width, height) > _REFERENCE_MAX_ASPECT * min(width, height)
        rows, columns = (max(round(side / cell), int(too_thin)) for side in (height, width))
        if frames * rows * columns * cell**2 > limit:
            shrink = math.sqrt(frames * width * height / limit)
            rows, columns = (max(1, math.floor(side / shrink / cell)) for side in (height, width))
        elif frames * rows * columns * cell**2 < least:
            growth = math.sqrt(least / (frames * width * height))
            rows, columns = (math.ceil(side * growth / cell) for side in (height, width))
        if too_thin or limit < frames * self._max_pixels or least > frames * self._min_pixels:
            # Rounding a side up to a whole cell can overshoot; the longer side pays for it.
            max_cells = max(1, limit // frames // cell**2)
            short = min(rows, columns, math.isqrt(max_cells))
            long = min(max(rows, columns), max_cells // short)
            rows, columns = (long, short) if rows > columns else (short, long)
        return rows, columns


def pixel_range(processor: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    size = processor.get("size") or {}
    return (
        processor.get("min_pixels") or size.get("shortest_edge", least),
        processor.get("max_pixels") or size.get("longest_edge", most),
    )
