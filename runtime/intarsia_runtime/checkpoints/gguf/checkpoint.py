"""The tensors of GGUF files as floats, under Transformers' names."""

import logging
import math
import re
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, Rounding
from intarsia_runtime.checkpoints.gguf.index import Entry, Stored, Swap
from intarsia_runtime.checkpoints.gguf.source import INDEX_FILE, NOTES_FILE, Source, describe

log = logging.getLogger(__name__)

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_EVEN_KINDS = re.compile("Q[45]_[01K]")
_BITS = re.compile(r"(?:I?Q|TQ|MXFP|NVFP)(\d)")
_SLAB_VALUES = 1 << 17  # the library's temporary arrays then stay in the cache
_MOST_FP32_VALUES = 1 << 27  # a larger tensor is a vocabulary's table, and is read as fp16
_MOST_HELD_VALUES = 1 << 30  # a larger one is mapped, so that the system can take its memory back


class GgufCheckpoint(Checkpoint):
    """`folder` is in the cache, and has the configuration and the tokenizer."""

    def __init__(self, source: Source, cache_dir: Path) -> None:
        super().__init__(describe(source, cache_dir), cache_dir / "digests")
        self._first_file, self._name, self._cache_dir = source.parts[0], source.name, cache_dir
        self._notes = self.read_json(NOTES_FILE)
        for warning in self._notes["warnings"]:
            log.warning("%s %s", source.name, warning)
        self._entries = {
            name: Entry([Stored(*piece) for piece in pieces], axis, swap and Swap(*swap), undo)
            for name, (pieces, axis, swap, undo) in self.read_json(INDEX_FILE).items()
        }

    @property
    def place(self) -> Path:
        return self._first_file

    def chat_template(self) -> str | None:
        if reason := self._notes.get("no_template"):
            raise ConfigError(f"cannot load {self._name}: {reason}; pass the original's as --chat-template")
        if name := self._notes.pop("stand_in", None):
            log.warning(
                "%s has no Jinja template, so it gets the usual format of %s; --chat-template gives another",
                self._name,
                name,
            )
        return super().chat_template()

    @cached_property
    def weight_map(self) -> dict[str, str]:
        return {name: entry.pieces[0].path for name, entry in self._entries.items()}

    @property
    def weight_files(self) -> list[Path]:
        """In an order that their names do not change, since that of their hashes is in the fingerprint."""
        return [*map(Path, dict.fromkeys(self.weight_map.values()))]

    @cached_property
    def roundings(self) -> dict[str, Rounding]:
        kinds = {name: entry.pieces[0].kind for name, entry in self._entries.items()}
        return {
            name: Rounding(int(bits[1]), bool(_EVEN_KINDS.fullmatch(kind)))
            for name, kind in kinds.items()
            if (bits := _BITS.match(kind))
        }

    def count_parameters(self) -> int:
        return sum(math.prod(piece.shape) for entry in self._entries.values() for piece in entry.pieces)

    def tensors(self, prefix: str | tuple[str, ...] = "") -> Iterator[tuple[str, NDArray[Any]]]:
        for name in sorted(name for name in self._entries if name.startswith(prefix)):
            yield name, _restore(self._entries[name], self._cache_dir)


def _restore(entry: Entry, scratch: Path) -> NDArray[Any]:
    pieces = [_read(piece, scratch) for piece in entry.pieces]
    tensor = np.concatenate(pieces, entry.axis, dtype=np.float32) if len(pieces) > 1 else pieces[0]
    if swap := entry.swap:
        order = np.arange(tensor.shape[swap.axis])
        swapped = order[swap.start :].reshape(-1, swap.first, swap.second, swap.size).swapaxes(1, 2)
        order[swap.start :] = swapped.flatten()
        tensor = tensor.take(order, swap.axis)
    if entry.undo:
        tensor = tensor.astype(np.float32)
        tensor = tensor - 1 if entry.undo == "plus one" else np.log(-tensor)
    return tensor


def _read(stored: Stored, scratch: Path) -> NDArray[Any]:
    count = math.prod(stored.shape)
    if stored.kind in _FLOATS and count > _MOST_HELD_VALUES:
        return np.memmap(stored.path, _FLOATS[stored.kind], "r", stored.offset, tuple(stored.shape))
    if stored.kind in _FLOATS:
        return np.fromfile(stored.path, _FLOATS[stored.kind], count, offset=stored.offset).reshape(
            stored.shape
        )
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

    kind = GGMLQuantizationType[stored.kind]
    block_values, block_bytes = GGML_QUANT_SIZES[kind]
    if count > _MOST_HELD_VALUES:
        with tempfile.TemporaryFile(dir=scratch) as room:
            values: NDArray[Any] = np.memmap(room, np.float16, "w+", shape=count)
    else:
        values = np.empty(count, np.float32 if count <= _MOST_FP32_VALUES else np.float16)
    with Path(stored.path).open("rb") as file:
        file.seek(stored.offset)
        for start in range(0, count, _SLAB_VALUES):
            slab = values[start : start + _SLAB_VALUES]
            slab[:] = dequantize(np.fromfile(file, np.uint8, len(slab) // block_values * block_bytes), kind)
    return values.reshape(stored.shape)
