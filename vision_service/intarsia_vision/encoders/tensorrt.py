"""The tower as a TensorRT engine, for versions 10 and 11. Torch supplies device memory and the stream."""

import logging
import platform
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt
import torch

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia_runtime.artifacts import artifact_path, load_artifact
from intarsia_runtime.devices import DeviceProfile
from intarsia_runtime.models.text_tower import FULL_PACK_TEXTS, FULL_PACK_TOKENS, TextTower, Tower
from intarsia_vision.encoders.base import (
    Embeddings,
    Encoder,
    Inputs,
    batch_size,
    identity_of,
    is_batched,
)
from intarsia_vision.encoders.checks import REFERENCE
from intarsia_vision.encoders.torch import DTYPES, to_numpy, to_tensors
from intarsia_vision.resolving.planning import Planner
from intarsia_vision.resolving.preprocess import piece_size

log = logging.getLogger(__name__)

Shape = tuple[int, ...]
Ranges = dict[str, tuple[Shape, Shape, Shape]]  # each input's least, usual and greatest shape

_OUTPUT = "embeddings"
_LOGGER = trt.Logger(trt.Logger.WARNING)  # TensorRT keeps the first one for the whole process


class TensorRTEncoder(Encoder):
    name = "tensorrt"
    overflows_like_torch = True

    def __init__(self, family: Tower, settings: Settings, profile: DeviceProfile) -> None:
        if trt.__version__.partition(".")[0] not in ("10", "11"):
            raise ConfigError(f"TensorRT {trt.__version__} is installed, and 10 or 11 is needed")
        automatic = "bf16" if profile.has_bf16 else "fp16"  # Qwen2.5-VL's last block can overflow fp16
        named = settings.precision in DTYPES
        self.precision = profile.float_precision(settings.precision if named else automatic)
        self.device, self._profile = profile.label, profile
        self.max_batch = batch_size(family, settings, on_cpu=False)
        self._ranges = shape_ranges(family, settings, self.max_batch)
        if not (is_batched(family) or isinstance(family, TextTower) or settings.max_image_tokens):
            log.warning(
                "TensorRT sets memory aside for the largest image that the model allows, "
                "which may be more than the GPU has; --max-image-tokens bounds it"
            )
        profile.torch_api.set_device(profile.index)
        self._stream = profile.torch_api.Stream()  # on the default stream TensorRT adds waits of its own

        machine = {
            "tensorrt": trt.__version__,
            "device": (profile.name, profile.capability),
            "system": (platform.system(), platform.machine()),
        }
        depends_on = {
            **machine,
            **identity_of(family),
            "precision": self.precision,
            "shapes": self._ranges,
        }
        timings = artifact_path(settings.cache_dir, "tensorrt-timings", machine).with_suffix(".cache")
        arguments = (family, profile, self.precision, self._ranges, timings)
        self.artifact, _ = load_artifact(
            self._load, settings.cache_dir, "tower-tensorrt", depends_on, f"{__name__}:build_plan", *arguments
        )

    def run(self, inputs: Inputs) -> Embeddings:
        context, device = self._context, self._profile.torch_device
        with self._profile.torch_api.stream(self._stream):
            tensors = dict(zip(inputs, to_tensors(inputs, device), strict=True))
            for name in self._input_names:
                shape = tuple(tensors[name].shape)
                if not context.set_input_shape(name, shape):
                    least, _, greatest = self._ranges[name]
                    raise RuntimeError(f"TensorRT takes {name} from {least} to {greatest}, not {shape}")
            # A new buffer for each pass, so that no result is overwritten by the next.
            output = tensors[_OUTPUT] = torch.empty(
                tuple(context.get_tensor_shape(_OUTPUT)), dtype=DTYPES[self.precision], device=device
            )
            for name in (*self._input_names, _OUTPUT):
                _require(context.set_tensor_address(name, tensors[name].data_ptr()), f"bind {name}")
            _require(context.execute_async_v3(self._stream.cuda_stream), "run the engine")
            self._stream.synchronize()
            return to_numpy(output)

    def close(self) -> None:
        del self._context, self._engine, self._runtime

    def _load(self, folder: Path) -> None:
        # The context needs the runtime and the engine to outlive it.
        self._runtime = trt.Runtime(_LOGGER)
        plan = (folder / "tower.plan").read_bytes()
        self._engine = _require(self._runtime.deserialize_cuda_engine(plan), "read the plan")
        self._context = _require(self._engine.create_execution_context(), "make a context")
        names = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        self._input_names = [name for name in self._ranges if name in names]  # an export drops unused ones
        dtype = {"fp32": trt.float32, "fp16": trt.float16, "bf16": trt.bfloat16}[self.precision]
        _require(self._engine.get_tensor_dtype(_OUTPUT) == dtype, f"give the output in {self.precision}")


def shape_ranges(family: Tower, settings: Settings, max_batch: int) -> Ranges:
    """The optimisation profile: any batch of tiles or pack of texts, or every size of the server's plans."""
    if isinstance(family, TextTower):
        usual_tokens, most_tokens = FULL_PACK_TOKENS, family.most_tokens
        return {
            "tokens": ((1, 3), (usual_tokens, 3), (most_tokens, 3)),
            "owners": ((1,), (usual_tokens,), (most_tokens,)),
            "shares": ((1, 1), (16, usual_tokens), (FULL_PACK_TEXTS, most_tokens)),
        }
    planner = Planner(family, settings)

    def shapes(width: int, height: int) -> dict[str, Shape]:
        inputs = family.tower_inputs(np.zeros((height, width, 3), np.uint8))
        return {name: array.shape for name, array in inputs.items()}

    def planned(width: int, height: int, max_pixels: int = 0) -> dict[str, Shape]:
        plan = planner.plan(width, height, ImageSource(detail=DETAIL_HIGH, max_pixels=max_pixels))
        return shapes(*piece_size(plan.pieces[0]))

    least = planned(1, 1, max_pixels=1)
    if is_batched(family):
        return {name: (one, (max_batch, *one[1:]), (max_batch, *one[1:])) for name, one in least.items()}
    # A square has the most patches and a thin strip the most windows, give or take their rounding.
    usual = planned(1024, 768)
    extremes = [usual, planned(16384, 16384), planned(1 << 20, 1)]
    extremes += [shapes(*size) for size in family.sample_piece_sizes()]  # checks ignore the server's limit
    ranges = {}
    for name, unit in least.items():
        greatest = list(unit)
        for axis in family.tower_axes[name]:
            units = max(extreme[name][axis] for extreme in extremes) // unit[axis]
            greatest[axis] = (units + units // 8) * unit[axis]
        ranges[name] = (unit, usual[name], tuple(greatest))
    return ranges


def build_plan(
    folder: Path, family: Tower, profile: DeviceProfile, precision: str, ranges: Ranges, timings: Path
) -> None:
    """Writes tower.plan. It runs in a subprocess, where a native crash harms nobody."""
    from intarsia_vision.encoders.export import export_onnx

    profile.torch_api.set_device(profile.index)
    builder = trt.Builder(_LOGGER)  # before the slow export: with no usable driver, this raises
    onnx_folder = folder / "onnx"
    onnx_folder.mkdir()
    export_onnx(onnx_folder, family, precision, profile.torch_device)
    torch.cuda.empty_cache()

    # Version 11 has no precision flags: in a strongly typed network, the graph's own types decide.
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = _require(builder.create_network(flags), "make a network")
    parser = trt.OnnxParser(network, _LOGGER)
    if not parser.parse_from_file(str(onnx_folder / "tower.onnx")):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise RuntimeError(f"TensorRT could not parse the tower: {errors}")
    config = _require(builder.create_builder_config(), "make a configuration")
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)
    shapes = _require(builder.create_optimization_profile(), "make a profile")
    for name in (network.get_input(index).name for index in range(network.num_inputs)):
        shapes.set_shape(name, *ranges[name])
    _require(config.add_optimization_profile(shapes) >= 0, "accept the profile")
    timing_cache = _attach_timing_cache(config, timings)
    plan = _require(builder.build_serialized_network(network, config), "build the engine")

    (folder / "tower.plan").write_bytes(plan)
    draft = folder / "timings"  # renamed, as another build may be reading the file
    draft.write_bytes(_require(timing_cache.serialize(), "save its timings"))
    draft.replace(timings)
    (onnx_folder / REFERENCE).rename(folder / REFERENCE)
    shutil.rmtree(onnx_folder)


def _attach_timing_cache(config: Any, path: Path) -> Any:
    if path.exists():
        cache = config.create_timing_cache(path.read_bytes())
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
        log.warning("TensorRT refused the timings in %s, so it measures them again", path)
    cache = _require(config.create_timing_cache(b""), "make a timing cache")
    _require(config.set_timing_cache(cache, False), "use a timing cache")
    return cache


def _require(result: Any, action: str) -> Any:
    """TensorRT reports most failures by returning False or None."""
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}")
    return result
