"""The metadata and the list of tensors in a GGUF file, read with the `gguf` package."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType, dequantize
from gguf.constants import GGML_QUANT_SIZES

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.index import Stored


class _Reader(GGUFReader):
    """Reads a list in one go. The package makes arrays of each item, a million for Gemma's vocabulary."""

    def metadata(self) -> dict[str, Any]:
        return {
            name: field.parts[-1].tolist() if field.types == [GGUFValueType.ARRAY] else field.contents()
            for name, field in self.fields.items()
        }

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if kind != GGUFValueType.STRING:
            numbers: Any = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, at)
            return 12 + numbers.nbytes, [numbers], [0], [GGUFValueType.ARRAY]
        texts = []
        for _ in range(count):
            (size,) = struct.unpack_from("<Q", data, at)
            texts.append(str(data[at + 8 : at + 8 + size], "utf-8"))
            at += 8 + size
        return at - orig_offs, [np.array(texts, object)], [0], [GGUFValueType.ARRAY]


class GgufFile:
    """The parts of a split file count as one. Tensors are taken out as they find a use."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Stored] = {}
        for path in reversed(parts):  # the first has the last word
            self._read(path)
        if (count := self.metadata.get("split.count") or len(parts)) != len(parts):
            raise ConfigError(
                f"it is one of {count} parts, whose names must end as -00001-of-{count:05}.gguf does"
            )
        self.architecture: str = self.metadata.get("general.architecture", "")

    def section(self, prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): each for key, each in self.metadata.items() if key.startswith(prefix)
        }

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ConfigError(
                    f"{path} is not a GGUF file; it may be a Git LFS pointer, or an older format"
                )
        try:
            reader = _Reader(path)
            self.metadata |= reader.metadata()
        except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
            if "GGMLQuantizationType" in str(error) or "version" in str(error):
                raise ConfigError(
                    f"{path} has a version or a type of tensor that is unknown: {error}"
                ) from None
            raise ConfigError(f"{path} is cut short or damaged; download it again") from None
        if reader.byte_order != "I":
            raise ConfigError(f"{path} is big-endian, which is not supported")
        for kind in {tensor.tensor_type for tensor in reader.tensors}:
            try:
                dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
            except NotImplementedError:
                raise ConfigError(f"it has tensors of the type {kind.name}, which is not supported") from None
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            place = str(path), int(each.data_offset), int(each.n_bytes)
            self.tensors[each.name] = Stored(*place, each.tensor_type.name, shape)
