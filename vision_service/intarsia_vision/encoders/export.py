"""Builders that turn the Torch tower into OpenVINO IR or ONNX. Each runs in a subprocess."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.text_tower import TextTower, Tower
from intarsia_runtime.models.tower import build_tower
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_vision.encoders.base import is_batched, sample_inputs, sample_pixels
from intarsia_vision.encoders.checks import REFERENCE, reference_inputs
from intarsia_vision.encoders.torch import DTYPES, to_numpy, to_tensors


@torch.no_grad()
def export_openvino(folder: Path, family: Tower, weights: str) -> None:
    """Writes tower.xml, whose weights are "fp32", "fp16" or "int8"."""
    openvino = import_openvino()
    tower = build_tower(family)
    save_reference(folder, family, tower, "cpu")
    example = _example(family, "cpu")
    shapes = [
        openvino.PartialShape([-1 if axis in axes else size for axis, size in enumerate(tensor.shape)])
        for tensor, axes in zip(example.values(), map(family.tower_axes.__getitem__, example), strict=True)
    ]
    # Traced here, as OpenVINO would run the tower twice more to check its own trace.
    traced = torch.jit.trace(tower, tuple(example.values()), check_trace=False)
    model = openvino.convert_model(traced, example_input=tuple(example.values()), input=shapes)
    for port, name in zip(model.inputs, example, strict=True):
        port.get_tensor().set_names({name})
    if weights == "int8":
        import nncf

        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
    openvino.save_model(model, folder / "tower.xml", compress_to_fp16=weights == "fp16")


@torch.no_grad()
def export_onnx(folder: Path, family: Tower, precision: str, device: str) -> None:
    """Writes tower.onnx. Past 2 GB, the exporter puts the weights in files beside it."""
    save_reference(folder, family, build_tower(family), "cpu")
    example = _example(family, device)
    # In bf16 the exporter fails on the fused attention of towers with a fixed tile.
    plain_attention = precision == "bf16" and (is_batched(family) or isinstance(family, TextTower))
    torch.onnx.export(
        _CastingBytes(build_tower(family, DTYPES[precision], device, plain_attention)).eval(),
        tuple(example.values()),
        str(folder / "tower.onnx"),
        input_names=list(example),
        output_names=["embeddings"],
        dynamic_axes={**family.tower_axes, "embeddings": {0: "pieces", 1: "rows"}},
        opset_version=17,
        dynamo=False,
    )


class _CastingBytes(torch.nn.Module):
    """TensorRT can do nothing with bytes but cast them to a float."""

    def __init__(self, tower: torch.nn.Module) -> None:
        super().__init__()
        self.tower = tower

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        embeddings: torch.Tensor = self.tower(*(x.float() if x.dtype == torch.uint8 else x for x in inputs))
        return embeddings


def _example(family: Tower, device: str) -> dict[str, torch.Tensor]:
    inputs = sample_inputs(family)
    return dict(zip(inputs, to_tensors(inputs, device), strict=True))


def save_reference(folder: Path, family: Tower, tower: torch.nn.Module, device: str) -> None:
    # Not the traced size, where there is another: the self-check then notices a shape frozen into the graph.
    kept: dict[str, Any] = {}
    if isinstance(family, TowerFamily):
        kept["pixels"] = sample_pixels(*family.sample_piece_sizes()[-1], seed=1)
    inputs = reference_inputs(family, kept.get("pixels"))
    np.savez(folder / REFERENCE, embedding=to_numpy(tower(*to_tensors(inputs, device)))[0], **kept)
