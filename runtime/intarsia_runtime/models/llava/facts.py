"""LLaVA 1.5: the middle square of the image, through CLIP."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.errors import ConfigError
from intarsia.v1.common_pb2 import Detail
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import (
    CLIP_MEAN,
    CLIP_STD,
    ImagePlan,
    PiecePlan,
    VisionLanguageFamily,
    middle_square,
)
from intarsia_runtime.models.llama_style import LlamaStyleFamily


class Llava(VisionLanguageFamily, LlamaStyleFamily):
    name = "llava"
    decoder_prefixes = ("language_model.model.", "model.language_model.")
    image_marker = "<image>"
    tower_axes: ClassVar = {"pixels": {0: "batch"}}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        vision = config["vision_config"]
        if vision.get("model_type", "clip_vision_model") != "clip_vision_model" or processor.get("do_pad"):
            raise ConfigError(f"of the LLaVA models only 1.5 is supported, which {checkpoint.folder} is not")
        self.pixel_mean = processor.get("image_mean", CLIP_MEAN)
        self.pixel_std = processor.get("image_std", CLIP_STD)
        self.keeps_class_token = config.get("vision_feature_select_strategy") == "full"
        self._size: int = vision.get("image_size", 224)
        edge = processor.get("size", self._size)
        self._shortest_edge: int = edge["shortest_edge"] if isinstance(edge, dict) else edge
        self._resample: int = processor.get("resample", Resampling.BICUBIC)
        self._side: int = self._size // vision.get("patch_size", 32)
        self._image_token_id: int = config.get("image_token_index", config.get("image_token_id", 32000))

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        """The tower has one input size, so neither `detail` nor `max_pixels` changes anything."""
        steps = middle_square(width, height, self._shortest_edge, self._size, self._resample)
        rows = self._side**2 + self.keeps_class_token
        return ImagePlan((self._image_token_id,) * rows, (PiecePlan(0, rows, steps),), (self._side,) * 2)

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        return [(self._size, self._size)]
