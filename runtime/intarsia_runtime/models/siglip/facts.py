"""SigLIP: a picture squashed to a square, and a text in lower case, padded to one length."""

from PIL.Image import Resampling

from intarsia.v1.common_pb2 import Detail
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import ImagePlan, PiecePlan, Resize
from intarsia_runtime.models.embedders import Dense, TextRules, TwoTowerFamily, dense_of

_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


class Siglip(TwoTowerFamily):
    name = "siglip"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        self.vision = _DEFAULTS | {"image_size": 224, "patch_size": 16} | config["vision_config"]
        self.text = _DEFAULTS | {"vocab_size": 32000, "max_position_embeddings": 64} | config["text_config"]
        self.pixel_mean = processor.get("image_mean", (0.5,) * 3)
        self.pixel_std = processor.get("image_std", (0.5,) * 3)
        self._resample: int = processor.get("resample", Resampling.BICUBIC)
        self.vector_width = self.vision["hidden_size"]
        self.rules = TextRules(self.text["max_position_embeddings"], "lasttoken", lowers=True, pads=True)

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        size = self.vision["image_size"]
        return ImagePlan((), (PiecePlan(0, 1, (Resize(size, size, self._resample),)),), (1, 1))

    def read_head(self) -> list[Dense]:
        return [dense_of(self, "text_model.head")]
