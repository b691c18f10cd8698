"""The metadata and the list of tensors in a GGUF file, read with the `gguf` package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFReader, dequantize
from gguf.constants import GGML_QUANT_SIZES

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.index import Stored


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
            reader = GGUFReader(path)
            self.metadata |= {name: field.contents() for name, field in reader.fields.items()}
        except (ValueError, IndexError, KeyError, OverflowError) as error:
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
