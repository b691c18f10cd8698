"""Qwen2.5-VL: Qwen2-VL with a tower whose blocks mostly attend within windows."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.clips import Clip
from intarsia_runtime.models.qwen2_vl.facts import Qwen2VL

_MASKED = -30000.0  # finite in fp16


class Qwen25VL(Qwen2VL):
    name = "qwen2_5_vl"
    decoder_types = ("qwen2_5_vl", "qwen2_5_vl_text")
    tower_axes: ClassVar = {
        **Qwen2VL.tower_axes,
        "window_patches": {0: "windows"},
        "window_mask": {0: "windows"},
        "patch_slots": {0: "patches"},
    }
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 3584,
        "num_heads": 16,
        "patch_size": 14,
        "window_size": 112,
    }
    tower_width_key = "hidden_size"

    @property
    def window_side(self) -> int:
        """In patches."""
        return int(self.vision["window_size"]) // (self.patch_size * self.merge) * self.merge

    def _time_step(self, clip: Clip, num_frames: int) -> float:
        """Positions follow the clock."""
        seconds = self.patch_frames / (num_frames / clip.num_frames * clip.frame_rate)
        return float(self.vision.get("tokens_per_second", 4) * np.float32(seconds))

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        """Windows become a batch, padded at the image's edges, so that no mask grows with its square."""
        side = self.window_side
        rows, columns = self.patch_grid(pixels)
        windows_down, windows_across = -(-rows // side), -(-columns // side)
        window, within = np.divmod(self.patch_places(rows, columns), side)
        slots = ((window[:, 0] * windows_across + window[:, 1]) * side + within[:, 0]) * side + within[:, 1]
        patches = np.zeros((windows_down * windows_across, side**2), np.int32)
        patches.flat[slots] = np.arange(len(slots))
        mask = np.full(patches.shape, _MASKED, np.float32)
        mask.flat[slots] = 0
        windows = {"window_patches": patches, "window_mask": mask, "patch_slots": slots.astype(np.int32)}
        return super().tower_inputs(pixels) | windows
