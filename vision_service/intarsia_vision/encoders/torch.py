"""The tower in eager PyTorch: runs on every device, and is what the others are compared with."""

import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # read when torch loads; spinning would hold a core

import ml_dtypes
import torch

from intarsia.settings import Settings
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.devices import DeviceProfile, avoid_cudnn_attention
from intarsia_runtime.models.text_tower import Tower
from intarsia_runtime.models.tower import build_tower
from intarsia_vision.encoders.base import Embeddings, Encoder, Inputs, batch_size

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class TorchEncoder(Encoder):
    name = "torch"

    def __init__(self, family: Tower, settings: Settings, profile: DeviceProfile) -> None:
        # An integer precision is meant for the decoder's weights.
        automatic = "bf16" if profile.has_bf16 else "auto"
        self.precision = profile.float_precision(
            settings.precision if settings.precision in DTYPES else automatic
        )
        self.device, self._profile = profile.label, profile
        self.max_batch = batch_size(family, settings, profile.is_cpu)
        torch.set_num_threads(settings.threads or allowed_cores())
        avoid_cudnn_attention()
        dtype = DTYPES[self.precision]
        self._tower = build_tower(family, dtype, profile.torch_device, profile.plain_tower_attention)

    @torch.inference_mode()
    def run(self, inputs: Inputs) -> Embeddings:
        with self._profile.selected():
            return to_numpy(self._tower(*to_tensors(inputs, self._profile.torch_device)))


def to_tensors(inputs: Inputs, device: str) -> tuple[torch.Tensor, ...]:
    return tuple(torch.tensor(array, device=device).contiguous() for array in inputs.values())


def to_numpy(tensor: torch.Tensor) -> Embeddings:
    tensor = tensor.cpu().contiguous()
    is_bf16 = tensor.dtype == torch.bfloat16  # which NumPy itself lacks
    array: Embeddings = (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bf16 else tensor.numpy()
    )
    return array
