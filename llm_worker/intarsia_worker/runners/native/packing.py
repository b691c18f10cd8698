"""The decoder's weights as the kernels read them, packed once and then memory-mapped."""

from collections.abc import Callable, Mapping, Set
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from intarsia.tensors import IntArray
from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE, Shape, Weight, weight_parts, weights_of
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.kernels.formats import (
    GROUP,
    Matrix,
    groups_in,
    pack_bias,
    padded,
    spread_heads,
)
from intarsia_runtime.kernels.kept_formats import kept_type
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.memory import Layout, create_arrays, map_arrays, map_for_lookups
from intarsia_runtime.kernels.narrow_formats import matrix_type, read_rows
from intarsia_runtime.kernels.packer import Packer
from intarsia_runtime.kernels.targets import Target
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_worker.runners.native.balancing import balance_mlps
from intarsia_worker.runners.native.precision import STORED, matrix_bits, stored_bits
from intarsia_worker.runners.native.reference import with_reference

_WEIGHTS_FILE = "weights.bin"
_EMBEDDING_FILE = "embedding.npy"  # apart, since only the rows that are looked up need memory
_LAYER_TABLE_FILE = "layer_table.npy"  # likewise
_TABLE_ROWS = 1024  # converted at a time
_BIAS = "_bias"


def load_weights(
    family: DecoderFamily, precision: str, cache_dir: Path, target: Target
) -> tuple[Path, dict[str, NDArray[Any]]]:
    """Their folder, and each by name. A model with a tied head has no "embedding"."""
    spec, (bits, kept) = family.decoder, _formats(family, precision)
    depends_on = {
        "weights": family.checkpoint.fingerprint,
        "decoder": spec,
        "bits": bits,
        "kept": sorted(kept),
    }

    def read(folder: Path) -> dict[str, NDArray[Any]]:
        arrays = map_arrays(folder / _WEIGHTS_FILE, _layout(spec, bits, kept))
        if not spec.tied_head:
            arrays["embedding"] = np.asarray(np.load(folder / _EMBEDDING_FILE, mmap_mode="r"))
        if spec.own_input:
            arrays[LAYER_TABLE] = map_for_lookups(folder / _LAYER_TABLE_FILE)
        return arrays

    arguments = (family, precision, cache_dir, target)
    return load_artifact(read, cache_dir, "native-decoder", depends_on, f"{__name__}:build", *arguments)


def embed(weights: Mapping[str, NDArray[Any]], token_ids: IntArray) -> NDArray[Any]:
    """The tokens' rows of the embedding table, perhaps with padding."""
    table = weights.get("embedding", weights["head"])
    return read_rows(table, token_ids) if table.dtype.names else table[token_ids]


def build(folder: Path, family: DecoderFamily, precision: str, cache_dir: Path, target: Target) -> None:
    spec, weights = family.decoder, weights_of(family.decoder)
    bits, kept = _formats(family, precision)
    pack = Packer(load_library(cache_dir, target, precision == STORED), allowed_cores()).pack
    parts = with_reference(weight_parts(family), spec, folder)
    parts = balance_mlps(parts) if precision in ("int6", "int4") else parts
    with create_arrays(folder / _WEIGHTS_FILE, _layout(spec, bits, kept)) as arrays:
        for name, rows, tensor in parts:
            if name == LAYER_TABLE:
                _save_in_fp16(folder / _LAYER_TABLE_FILE, tensor)
            elif name != "embedding":
                pack_part(pack, arrays, name, weights[name], rows.start, tensor)
            elif spec.tied_head:
                pack(arrays["head"], tensor)
            elif name in bits:
                table = np.zeros(groups_in(spec.vocab_size), matrix_type(spec.hidden_size, bits[name]))
                pack(table, tensor)
                np.save(folder / _EMBEDDING_FILE, table)
            else:
                _save_in_fp16(folder / _EMBEDDING_FILE, tensor)


def _save_in_fp16(path: Path, table: NDArray[Any]) -> None:
    with path.open("wb") as file:
        header = {"descr": np.dtype(np.float16).str, "fortran_order": False, "shape": table.shape}
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, len(table), _TABLE_ROWS):
            table[start : start + _TABLE_ROWS].astype(np.float32).astype(np.float16).tofile(file)


def _formats(family: DecoderFamily, precision: str) -> tuple[dict[str, int], set[str]]:
    if precision == STORED:
        return stored_bits(family.decoder, family.decoder_roundings())
    return matrix_bits(family.decoder, precision), set()


def pack_part(
    pack: Callable[[Matrix, NDArray[Any]], None],
    arrays: dict[str, NDArray[Any]],
    name: str,
    weight: Weight,
    start: int,
    tensor: NDArray[Any],
) -> None:
    """`tensor` is the part of `weight` that begins at row `start`."""
    part = list(accumulate((shape[0] for shape in weight.parts.values()), initial=0)).index(start)
    groups = [groups_in(shape[0]) for shape in _spread_shapes(weight)]
    first = sum(groups[:part])
    # The blocks of a pair take turns, so that one task has both.
    blocks = slice(first, first + groups[part])
    if weight.paired:
        pair = sum(groups[: part - part % 2])
        blocks = slice(pair + part % 2, pair + 2 * groups[part], 2)
    if weight.head_size:
        tensor = spread_heads(tensor, weight.head_size, weight.head_axis)
    if name.endswith(_BIAS):
        pack_bias(arrays[name.removesuffix(_BIAS)][blocks], tensor)
    elif tensor.ndim == 2:
        pack(arrays[name][blocks], tensor)
    else:
        arrays[name][first * GROUP :][: len(tensor)] = tensor


def _layout(spec: DecoderSpec, bits: Mapping[str, int], kept: Set[str]) -> Layout:
    weights = weights_of(spec)
    weights.pop(LAYER_TABLE, None)
    weights.setdefault("head", weights.pop("embedding"))
    return {
        name: layout_entry(weight, bits.get(name), name in kept)
        for name, weight in weights.items()
        if not name.endswith(_BIAS)
    }


def layout_entry(weight: Weight, bits: int | None, is_kept: bool) -> tuple[DTypeLike, Shape]:
    """A matrix is a run of blocks, which hold its bias too. Each part begins a new group of rows."""
    shapes = _spread_shapes(weight)
    groups = sum(groups_in(shape[0]) for shape in shapes)
    block_type = kept_type if is_kept else matrix_type
    return (block_type(shapes[0][1], bits), (groups,)) if bits else (np.float32, (groups * GROUP,))


def _spread_shapes(weight: Weight) -> list[list[int]]:
    """The parts' shapes once each head is padded to whole groups."""
    shapes = [list(shape) for shape in weight.parts.values()]
    if size := weight.head_size:
        for shape in shapes:
            shape[weight.head_axis] = shape[weight.head_axis] // size * padded(size)
    return shapes
