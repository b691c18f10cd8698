"""Qwen3-VL at a published shape, with random weights that are made on the device and never written."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from numpy.typing import NDArray

from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import VisionLanguageFamily
from intarsia_runtime.models.qwen3_vl.facts import Qwen3VL
from intarsia_vision.encoders.torch import to_numpy
from testbed.tiny_models.parts import save_json

_TEXT = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_TEXT += ("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings")
_VISION = ("hidden_size", "intermediate_size", "depth", "num_heads", "deepstack_visual_indexes")
SHAPES: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "tiny": ((512, 128, 128, 2, 2, 1, 512, True), (32, 64, 2, 2, [0])),
    "2b": ((151936, 2048, 6144, 28, 16, 8, 262144, True), (1024, 4096, 24, 16, [5, 11, 17])),
    "8b": ((151936, 4096, 12288, 36, 32, 8, 262144, False), (1152, 4304, 27, 16, [8, 16, 24])),
}
PREPROCESSING = {
    "size": {"shortest_edge": 2**12, "longest_edge": 2**24},
    "patch_size": 16,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_ROPE = {"rope_type": "default", "rope_theta": 5e6, "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
_TAGS = {"vision_start_token_id": 1, "vision_end_token_id": 2, "image_token_id": 3, "video_token_id": 4}
FIRST_TEXT_ID = 5


def transformers_model(shape: str, device: str, dtype: torch.dtype) -> Any:
    text, vision = (
        dict(zip(*pair, strict=True)) for pair in zip((_TEXT, _VISION), SHAPES[shape], strict=True)
    )
    config = transformers.Qwen3VLConfig(
        text_config=text | {"head_dim": 128, "rope_parameters": dict(_ROPE), "eos_token_id": 0},
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text["tie_word_embeddings"],
        **_TAGS,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval()


class HeldCheckpoint(Checkpoint):
    """Its tensors are in host memory. Files would take minutes to write and read at the larger shape."""

    fingerprint = "random"

    def __init__(self, folder: Path, arrays: dict[str, NDArray[Any]]) -> None:
        super().__init__(folder)
        self._arrays = arrays
        self.weight_map = dict.fromkeys(arrays, "")

    def tensors(self, prefix: str | tuple[str, ...] = "") -> Iterator[tuple[str, NDArray[Any]]]:
        return ((name, array) for name, array in self._arrays.items() if name.startswith(prefix))


def family_of(model: Any, folder: Path) -> VisionLanguageFamily:
    """The same model for Intarsia. Its configuration goes into `folder`."""
    save_json(folder, config=model.config.to_dict(), preprocessor_config=PREPROCESSING)
    arrays = {name: to_numpy(weight.detach()) for name, weight in model.named_parameters()}
    return Qwen3VL(HeldCheckpoint(folder, arrays))
