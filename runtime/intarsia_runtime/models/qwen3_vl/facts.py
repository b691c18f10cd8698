"""Qwen3-VL (dense): adds learned patch positions, interleaved rotary axes and deep-stack features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.clips import Clip
from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.checkpoints.vocabulary import encode_text
from intarsia_runtime.models.qwen2_vl.facts import LEAST_FRAMES, Qwen2VL, pixel_range

_VIDEO_PIXELS = (4096, 25165824)  # the least and the most in all of a video's frames, as published


class Qwen3VL(Qwen2VL):
    name = "qwen3_vl"
    decoder_types = ("qwen3_vl", "qwen3_vl_text")
    video_edges = ("<", "")
    tower_axes: ClassVar = {**Qwen2VL.tower_axes, "corners": {0: "patches"}, "corner_weights": {0: "patches"}}
    text_defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151936,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e5,
        "max_position_embeddings": 128000,
        "eos_token_id": 151645,
    }
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 1152,
        "num_heads": 16,
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
    }
    tower_width_key = "hidden_size"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.decoder = replace(self.decoder, deepstack_layers=len(self.vision["deepstack_visual_indexes"]))

    def count_frames(self, clip: Clip, fps: float) -> int:
        return max(int(clip.seconds * fps), LEAST_FRAMES)

    def choose_frames(self, clip: Clip, count: int, fps: float, most: int) -> list[int]:
        return [round(place) for place in np.linspace(0, clip.num_frames - 1, count).tolist()]

    def _video_grid(self, clip: Clip, num_frames: int, min_pixels: int, limit: int) -> tuple[int, int]:
        least, most = pixel_range(self._video_processor, *_VIDEO_PIXELS)
        most = min(most, limit * num_frames)
        growth = max(1, self.patch_size * self.merge / min(clip.width, clip.height))
        width, height = int(clip.width * growth), int(clip.height * growth)
        return self._grid(width, height, min(min_pixels * num_frames or least, most), most, num_frames)

    def _around_moments(
        self, clip: Clip, groups: Sequence[tuple[int, ...]], num_frames: int
    ) -> Iterator[tuple[Sequence[int], Sequence[int], int | None]]:
        """Each is an image of its own, after its time in words."""
        for index, group in enumerate(groups):
            seconds = (group[0] / clip.frame_rate + group[-1] / clip.frame_rate) / 2
            time = encode_text(self.checkpoint.folder, f"{'<' if index else ''}{seconds:.1f} seconds>")
            yield [*time, self._opening_id], [self._closing_id], None

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Adds where each patch falls in the square table of learned positions, for bilinear look-up."""
        side = math.isqrt(self.vision["num_position_embeddings"])
        rows, columns = self.patch_grid(pixels)
        row, column = self.patch_places(rows, columns).T
        row_taps, row_weights = _neighbours(row, rows, side)
        column_taps, column_weights = _neighbours(column, columns, side)
        return super().tower_inputs(pixels) | {
            "corners": (row_taps[:, :, None] * side + column_taps[:, None]).reshape(-1, 4),
            "corner_weights": (row_weights[:, :, None] * column_weights[:, None]).reshape(-1, 4),
        }

    def _frequency_axes(self) -> IntArray:
        """Time, row and column take turns until rows and columns have their share; time has the rest."""
        sections = self.rope.get("mrope_section", (24, 20, 20))
        axes = np.zeros(self.decoder.rotary_size // 2, np.int32)
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
        return axes


def _neighbours(index: IntArray, length: int, side: int) -> tuple[IntArray, FloatArray]:
    """The two table entries around each index, and their weights, with the ends of both axes aligned."""
    place = index * (side - 1) / max(length - 1, 1)
    below = place.astype(np.int32)
    taps = np.stack([below, np.minimum(below + 1, side - 1)], axis=1)
    return taps, np.stack([1 - (place - below), place - below], axis=1).astype(np.float32)
