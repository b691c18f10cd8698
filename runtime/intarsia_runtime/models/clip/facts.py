"""CLIP: the middle square of a picture, and the state of a text's last token."""

from PIL.Image import Resampling

from intarsia.v1.common_pb2 import Detail
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import CLIP_MEAN, CLIP_STD, ImagePlan, PiecePlan, middle_square
from intarsia_runtime.models.embedders import Dense, TextRules, TwoTowerFamily, dense_of

_DEFAULTS = {"num_hidden_layers": 12, "layer_norm_eps": 1e-5, "hidden_act": "quick_gelu"}
_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
_TEXT = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_SIZES = {"image_size": 224, "patch_size": 32, "vocab_size": 49408, "max_position_embeddings": 77}


class Clip(TwoTowerFamily):
    name = "clip"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        # Old checkpoints have a second form of each half's configuration, which wins.
        self.vision, self.text = (
            _DEFAULTS | _SIZES | defaults | (config.get(f"{half}_config_dict") or config[f"{half}_config"])
            for half, defaults in (("vision", _VISION), ("text", _TEXT))
        )
        self.pixel_mean = processor.get("image_mean", CLIP_MEAN)
        self.pixel_std = processor.get("image_std", CLIP_STD)
        edge = processor.get("size", self.vision["image_size"])
        self._shortest_edge: int = edge["shortest_edge"] if isinstance(edge, dict) else edge
        self._resample: int = processor.get("resample", Resampling.BICUBIC)
        self.vector_width = config.get("projection_dim", 512)
        self.rules = TextRules(self.text["max_position_embeddings"], "lasttoken")

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        steps = middle_square(width, height, self._shortest_edge, self.vision["image_size"], self._resample)
        return ImagePlan((), (PiecePlan(0, 1, steps),), (1, 1))

    def read_head(self) -> list[Dense]:
        return [dense_of(self, "text_projection")]
