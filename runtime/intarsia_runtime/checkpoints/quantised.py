"""FP8, AWQ, GPTQ and compressed-tensors checkpoints, whose matrices are read as floats."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding

Parts = Mapping[str, NDArray[Any]]  # of one matrix, by their roles

_PART = re.compile(
    r"(.*)\.(?:(qweight|qzeros|scales|g_idx)|weight_(packed|shape|scale_inv|scale|zero_point|g_idx))"
    r"|(.*_proj)_(scale_inv|scale)"  # of stacked experts
)
# These say how other programs may round activations. The weights do not depend on them.
_FOR_ACTIVATIONS = re.compile(r".*[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)")
_SPARE_BIAS = re.compile(r"(?!.*vision).*layers\.\d+\..*\.bias")
_SCALED = [{"weight", "scale"}, {"weight", "scale_inv"}]
_PACKED = {"qweight", "qzeros", "scales"}
_ROLES = {
    "fp8": _SCALED,
    "awq": [_PACKED],
    "gptq": [_PACKED, _PACKED | {"g_idx"}],
    "compressed-tensors": [
        levels | {"scale"} | zeros | order
        for levels in ({"weight"}, {"packed", "shape"})
        for zeros in (set(), {"zero_point"})
        for order in (set(), {"g_idx"})
    ],
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mixed-precision",
)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies in it


@dataclass(frozen=True)
class Scheme:
    method: str
    rounding: Rounding  # that of its finest matrices
    block: tuple[int, int] | None = None  # of weights that share a scale
    zeros_less_one: bool = False


def scheme_of(config: Mapping[str, Any], model: str) -> Scheme | None:
    """None if the model is not quantised. Raises ConfigError for a scheme that cannot be read."""
    sections = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config", "quantization")
    if not (own := next((each[key] for each in sections for key in keys if each.get(key)), None)):
        return None
    method, bits = str(own.get("quant_method", "an unnamed method")).lower(), own.get("bits", 4)
    layout = str(own.get("checkpoint_format") or own.get("format") or own.get("version") or "").lower()
    # A group of -1, or of none, is a whole row.
    is_even = max(own.get("group_size") or 0, 0) % 32 == 0 and not own.get("desc_act")
    if method == "fp8":
        block = own.get("weight_block_size")
        return Scheme(method, Rounding(8), block and (block[0], block[1]))
    if method == "awq" and layout in ("", "gemm") and bits == 4:
        return Scheme(method, Rounding(4, is_even))
    if method == "gptq" and layout in ("", "gptq", "gptq_v2"):
        widths = {bits, *(each.get("bits", bits) for each in (own.get("dynamic") or {}).values())}
        if widths <= {2, 4, 8} and not own.get("is_marlin_format") and not own.get("rotation"):
            return Scheme(method, Rounding(max(widths), is_even), zeros_less_one=layout != "gptq_v2")
    if method == "compressed-tensors" and (scheme := _compressed_scheme(own)):
        return scheme
    details = [layout, f"{bits} bits" if "bits" in own else ""] if method in _ROLES else []
    details += [key for key in ("transform_config", "sparsity_config") if own.get(key)]
    named = f"{method.upper()} ({', '.join(filter(None, details))})" if any(details) else method.upper()
    raise ConfigError(
        f"{model} is quantised with {named}, which is not supported; "
        "use the original checkpoint, a GGUF file, or FP8, AWQ or GPTQ"
    )


def _compressed_scheme(own: Mapping[str, Any]) -> Scheme | None:
    groups = [each["weights"] for each in (own.get("config_groups") or {}).values() if each.get("weights")]
    kinds = {(each.get("type", "int"), each.get("num_bits", 8)) for each in groups}
    is_plain = (own.get("sparsity_config") or {}).get("format", "dense") == "dense" and not own.get(
        "transform_config"
    )
    if not (kinds and kinds <= {("int", 4), ("int", 8), ("float", 8)} and is_plain):
        return None
    if own.get("format") not in _COMPRESSED_FORMATS:
        return None
    is_even = all(
        (each.get("group_size") or 0) % 32 == 0 and each.get("actorder") not in (True, "group", "dynamic")
        for each in groups
    )
    block = next((each["block_structure"] for each in groups if each.get("block_structure")), None)
    rounding = Rounding(max(bits for _, bits in kinds), is_even)
    return Scheme("compressed-tensors", rounding, block and (block[0], block[1]))


class _StoredTensors(Checkpoint):
    reads_levels = True


class QuantisedCheckpoint(Checkpoint):
    """The tensors that make a matrix appear as one, called `weight`."""

    def __init__(self, folder: Path, digest_dir: Path | None, scheme: Scheme) -> None:
        super().__init__(folder, digest_dir)
        self._stored, self._scheme = _StoredTensors(folder), scheme
        self._matrices = self._match_tensors()
        self._uses = {
            own: (name, role) for name, roles in self._matrices.items() for role, own in roles.items()
        }

    @cached_property
    def weight_map(self) -> dict[str, str]:
        stored = self._stored.weight_map
        # AutoGPTQ gave every matrix a bias, of zeros where the model has none.
        biases = (
            [name for name in stored if _SPARE_BIAS.fullmatch(name)] if self._scheme.method == "gptq" else []
        )
        spare = {name for name, bias in self._stored.tensors(tuple(biases)) if not bias.any()}
        return {
            self._uses.get(name, (name,))[0]: shard
            for name, shard in stored.items()
            if name not in spare and not _FOR_ACTIVATIONS.fullmatch(name)
        }

    @property
    def weight_files(self) -> list[Path]:
        return self._stored.weight_files

    @cached_property
    def roundings(self) -> dict[str, Rounding]:
        return dict.fromkeys(self._matrices, self._scheme.rounding)

    def count_parameters(self) -> int:
        sizes = self._stored.tensor_sizes()
        packed = sum(sizes[own] for own, (_, role) in self._uses.items() if role in ("qweight", "packed"))
        plain = sum(size for name, size in sizes.items() if name in self.weight_map)
        return plain + packed * 32 // self._scheme.rounding.bits

    def tensors(self, prefix: str | tuple[str, ...] = "") -> Iterator[tuple[str, NDArray[Any]]]:
        prefixes = (prefix,) if isinstance(prefix, str) else prefix
        waiting: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
        for own, tensor in self._stored.tensors(tuple(each.removesuffix("weight") for each in prefixes)):
            name, role = self._uses.get(own, (own, ""))
            if name not in self.weight_map or not name.startswith(prefix):
                continue
            if not role:
                if tensor.itemsize == 1 or tensor.dtype == np.int32:
                    raise ConfigError(f"{own} in {self.folder} is {tensor.dtype}, and has no scale")
                yield name, tensor
                continue
            waiting[name][role] = tensor
            if len(waiting[name]) == len(self._matrices[name]):
                try:
                    matrix = _dequantise(waiting.pop(name), self._scheme)
                except (ValueError, IndexError, ZeroDivisionError) as error:
                    raise ConfigError(f"the parts of {name} in {self.folder} do not fit: {error}") from None
                yield name, matrix

    def _match_tensors(self) -> dict[str, dict[str, str]]:
        """For each quantised matrix, the stored tensors by their roles."""
        matrices: dict[str, dict[str, str]] = defaultdict(dict)
        names = [name for name in self._stored.weight_map if not _FOR_ACTIVATIONS.fullmatch(name)]
        for part in filter(None, map(_PART.fullmatch, names)):
            matrices[part[4] or f"{part[1]}.weight"][part[2] or part[3] or part[5]] = part[0]
        for name in (name for name in names if not _PART.fullmatch(name)):
            module, _, role = name.rpartition(".")
            if name in matrices:
                matrices[name]["weight"] = name
            elif f"{module}.weight" in matrices and role != "bias":
                matrices[f"{module}.weight"][name] = name
        for name, roles in matrices.items():
            if roles.keys() not in _ROLES[self._scheme.method]:
                raise ConfigError(
                    f"{self.folder} stores {name} as {', '.join(sorted(roles.values()))}, "
                    f"which is no known form of {self._scheme.method.upper()}"
                )
        return dict(matrices)


def _dequantise(parts: Parts, scheme: Scheme) -> FloatArray:
    if "qweight" in parts:
        return _awq_or_gptq(parts, scheme)
    scales = parts.get("scale", parts.get("scale_inv"))
    assert scales is not None
    zeros = parts.get("zero_point")
    if "packed" in parts:
        outputs, inputs = parts["shape"].tolist()
        bits = 4 if parts["packed"].shape[1] == -(-inputs // 8) else 8
        values: FloatArray = _unpack(parts["packed"], bits)[:, :inputs].astype(np.float32) - 2 ** (bits - 1)
        if zeros is not None and zeros.dtype == np.int32:
            zeros = _unpack(zeros.T, bits).T[:outputs].astype(np.float32) - 2 ** (bits - 1)
    else:
        values = parts["weight"].astype(np.float32)
    order = parts.get("g_idx")
    if zeros is not None:
        values -= _spread(zeros, values.shape, scheme.block, order)
    values *= _spread(scales, values.shape, scheme.block, order)
    return values


def _spread(
    factors: NDArray[Any], shape: tuple[int, ...], block: tuple[int, int] | None, order: NDArray[Any] | None
) -> FloatArray:
    """One for a matrix, a row, a group or a block, in a form that broadcasts over the weights."""
    spread: FloatArray = factors.astype(np.float32).reshape(
        factors.shape + (1,) * (len(shape) - factors.ndim)
    )
    for axis in (-2, -1):
        length, count = shape[axis], int(spread.shape[axis])
        if axis == -1 and order is not None and order.min() >= 0:  # -1 means that it was never set
            spread = spread.take(order, axis)
        elif count not in (1, length):
            size = block[axis] if block and -(-length // block[axis]) == count else length // count
            if -(-length // size) != count:
                raise ValueError(f"it has {count} scales for {length} weights")
            spread = spread.take(np.arange(length) // size, axis)
    return spread


def _awq_or_gptq(parts: Parts, scheme: Scheme) -> FloatArray:
    """Both store [inputs, outputs]. AWQ packs along the outputs, and GPTQ along the inputs."""
    groups, outputs = parts["scales"].shape
    bits = 32 * parts["qzeros"].shape[1] // outputs
    zeros: NDArray[Any] = _unpack(parts["qzeros"], bits)
    if scheme.method == "awq":
        levels = _unpack(parts["qweight"], bits)
        levels, zeros = (each.reshape(-1, 8)[:, _AWQ_ORDER].reshape(each.shape) for each in (levels, zeros))
        levels = levels.T
    else:
        levels, zeros = _unpack(parts["qweight"].T, bits), zeros + np.float32(scheme.zeros_less_one)
    values: FloatArray = levels.astype(np.float32, order="C")
    values -= _spread(zeros.reshape(groups, outputs).T, values.shape, None, parts.get("g_idx"))
    values *= _spread(parts["scales"].T, values.shape, None, parts.get("g_idx"))
    return values


def _unpack(words: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Each word's levels take its place in the row, the lowest bits first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    levels = np.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], axis=-1)
    return levels.reshape(len(words), -1)
