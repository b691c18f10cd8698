"""Packs a matrix of any width of weight."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia_runtime.kernels.formats import GROUP, Matrix, pack_weights
from intarsia_runtime.kernels.kept_formats import is_kept, keep_levels
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.narrow_formats import groups_and_bits, round_weights
from intarsia_runtime.kernels.program import Program, Team

_SLAB_BLOCKS = 16  # converted to fp32 at a time
_ROWS_PER_TASK = 16


class Packer:
    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._team = library, Team(library, threads)

    def pack(self, blocks: Matrix, weights: NDArray[Any]) -> None:
        """Quantise [outputs, inputs] `weights` into `blocks`, and leave their bias."""
        groups, bits = groups_and_bits(blocks)
        if bits == 8:
            pack_weights(blocks, weights)
            return
        program, names = Program(self._library), {name: name for name in ("weights", "groups", "bits", "out")}
        program.add(keep_levels if is_kept(blocks) else round_weights, "rows", _ROWS_PER_TASK, **names)
        for start in range(0, len(blocks), _SLAB_BLOCKS):
            slab = blocks[start : start + _SLAB_BLOCKS]
            source = weights[start * GROUP : (start + _SLAB_BLOCKS) * GROUP]
            rows = np.zeros((len(slab) * GROUP, groups * GROUP), np.float32)
            rows[: len(source), : source.shape[1]] = source
            packed = np.empty(len(slab), slab.dtype)  # `slab` may be every other block
            values = {"rows": len(rows), "groups": groups, "bits": bits}
            self._team.run(program, {"weights": rows, "out": packed.view(np.int8), **values})
            packed["bias"] = slab["bias"]
            slab[:] = packed
