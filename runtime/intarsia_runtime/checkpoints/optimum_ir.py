"""Folders that hold OpenVINO IR as Optimum exports it, which is used as it is."""

import logging
import math
from collections import Counter
from typing import Any

import numpy as np

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.models.base import Family, TowerFamily
from intarsia_runtime.openvino_runtime import import_openvino

log = logging.getLogger(__name__)

_PRECISIONS = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4"}


def read_part(core: Any, family: Family, part: str) -> Any:
    path = family.checkpoint.folder / f"openvino_{part}_model.xml"
    for needed in (path, path.with_suffix(".bin")):
        if not needed.is_file():
            raise ConfigError(f"{path.parent} lacks {needed.name}")
    try:
        return core.read_model(path, path.with_suffix(".bin"))
    except RuntimeError:
        raise ConfigError(f"{path} or its .bin is damaged, or from a newer OpenVINO") from None


def precision_of(model: Any, settings: Settings, part: str) -> str:
    """The type of most of a model's weights, as `--precision` spells it. Warns if that flag names another."""
    counts: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant":
            counts[node.get_element_type().get_type_name()] += math.prod(node.get_output_shape(0))
    # 4-bit exports keep some layers in 8 bits, and in a small model those can be the most.
    name = next((name for name in ("u4", "i4") if counts[name]), counts.most_common(1)[0][0])
    actual = _PRECISIONS.get(name, name)
    if settings.precision not in ("auto", actual):
        log.warning(
            "--precision %s does not apply: the %s is already IR in %s", settings.precision, part, actual
        )
    return actual


def read_tower(core: Any, family: TowerFamily) -> Any:
    """Optimum's vision models joined into one that takes `family.tower_inputs`, like the project's export."""
    if family.name not in ("idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"):
        raise ConfigError(f"Optimum's IR is not supported for {family.name}; use the original checkpoint")
    ov = import_openvino()
    inputs = {}
    width, height = family.sample_piece_sizes()[0]
    for name, example in family.tower_inputs(np.zeros((height, width, 3), np.uint8)).items():
        shape = [-1 if axis in family.tower_axes[name] else size for axis, size in enumerate(example.shape)]
        inputs[name] = ov.opset13.parameter(shape, example.dtype, name=name)
        inputs[name].output(0).get_tensor().set_names({name})
    joiner = _TowerJoiner(core, family, inputs)
    return ov.Model([joiner.tiled() if "pixels" in inputs else joiner.whole_image()], list(inputs.values()))


class _TowerJoiner:
    """Builds, as graph nodes, the inputs that Optimum's own runtime computes in Python."""

    def __init__(self, core: Any, family: Any, inputs: dict[str, Any]) -> None:
        self._core, self._family, self._inputs = core, family, inputs
        self._ops = import_openvino().opset13

    def tiled(self) -> Any:
        ops, pixels = self._ops, self._inputs["pixels"]
        given = {"pixel_values": ops.transpose(self._normalised(pixels), [0, 3, 1, 2])}
        if self._family.name == "idefics3":
            patch = self._family.checkpoint.config["vision_config"].get("patch_size", 32)
            side = self._family.tile_size // patch
            given["patch_attention_mask"] = self._for_each(pixels, np.ones((side, side), np.bool_))
            given["patch_position_ids"] = self._for_each(pixels, np.arange(side**2, dtype=np.int64))
        return self._call("vision_embeddings", **given)[0]

    def whole_image(self) -> Any:
        ops, inputs, family = self._ops, self._inputs, self._family
        frames = ops.transpose(self._normalised(inputs["patches"]), [0, 2, 1])  # colours come first there
        hidden = self._call("vision_embeddings", hidden_states=ops.reshape(frames, [0, -1], True))[0]
        if "corners" in inputs:
            corners = ops.convert(ops.transpose(inputs["corners"], [1, 0]), np.int64)
            weights = ops.unsqueeze(ops.transpose(inputs["corner_weights"], [1, 0]), 2)
            learned = self._call("vision_embeddings_pos", input=corners)[0]
            hidden = ops.add(hidden, ops.reduce_sum(ops.multiply(learned, weights), [0]))

        cos, sin, count = inputs["cos"], inputs["sin"], self._length(inputs["cos"])
        half_turns = ops.select(ops.less(cos, np.float32(0)), np.float32(np.pi), np.float32(0))
        given = {
            "hidden_states": hidden,
            "rotary_pos_emb": ops.add(ops.atan(ops.divide(sin, cos)), half_turns),
            "attention_mask": ops.broadcast(
                np.float32(0), ops.concat([np.ones(1, np.int64), count, count], 0)
            ),
        }
        if "patch_slots" in inputs:
            # The mask alone makes the windows, so the cells keep their order.
            slots = ops.convert(inputs["patch_slots"], np.int64)
            windows = ops.subtract(slots, ops.floor_mod(slots, np.int64(family.window_side**2)))
            together = ops.equal(
                ops.reshape(windows, [1, -1, 1], False), ops.reshape(windows, [1, 1, -1], False)
            )
            given["window_attention_mask"] = ops.select(together, np.float32(0), np.float32(-np.inf))
            cells = ops.divide(ops.squeeze(count, 0), np.int64(family.merge**2))
            given["window_index"] = ops.range(np.int64(0), cells, np.int64(1), "i64")
        rows, *deepstack = self._call("vision_embeddings_merger", **given)
        features = [ops.reshape(ops.transpose(part, [1, 0, 2]), [0, -1], True) for part in deepstack]
        return ops.unsqueeze(ops.concat([rows, *features], 1), 0)

    def _call(self, part: str, **given: Any) -> list[Any]:
        """The part's outputs, with `given` in place of its inputs."""
        model = read_part(self._core, self._family, part)
        for port in model.inputs:
            name = next((name for name in port.get_names() if name in given), None)
            if name is None:
                raise ConfigError(f"openvino_{part}_model.xml has an unknown input, {port.get_any_name()}")
            source = self._ops.convert(given[name], port.get_element_type())
            for reader in port.get_target_inputs():
                reader.replace_source_output(source.output(0))
        return [result.input_value(0) for result in model.get_results()]

    def _normalised(self, pixels: Any) -> Any:
        ops = self._ops
        mean, std = (
            255 * np.array(values, np.float32) for values in (self._family.pixel_mean, self._family.pixel_std)
        )
        return ops.divide(ops.subtract(ops.convert(pixels, np.float32), mean), std)

    def _for_each(self, batch: Any, value: Any) -> Any:
        shape = self._ops.concat([self._length(batch), np.array(value.shape, np.int64)], 0)
        return self._ops.broadcast(self._ops.constant(value), shape)

    def _length(self, node: Any) -> Any:
        return self._ops.gather(self._ops.shape_of(node), [0], 0)
