"""A family's inputs for one piece, as the rows that a described tower reads."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.checkpoints.tower_weights import by_cell
from intarsia_runtime.models.tower_layers import Patches
from intarsia_vision.encoders.base import Inputs


@dataclass(frozen=True)
class Piece:
    """Arrays have a row for each patch. Patches go window by window, and cell by cell within a window."""

    patches: NDArray[np.uint8]
    angles: FloatArray | None = None  # cosines, then sines
    corners: IntArray | None = None  # four rows of the table of positions
    corner_weights: FloatArray | None = None
    windows: tuple[int, ...] = ()  # how many patches each has
    cells: NDArray[np.intp] | None = None  # if windows moved them: where each row of the embedding is


def piece_of(patches: Patches, inputs: Inputs) -> Piece:
    if side := patches.side:
        size = patches.size
        grid = inputs["pixels"][0, : side * size, : side * size].reshape(side, size, side, -1)
        return Piece(by_cell(grid.swapaxes(1, 2), patches.cell))
    order: slice | NDArray[np.intp] = slice(None)
    if (slots := inputs.get("patch_slots")) is not None:
        window = slots // inputs["window_mask"].shape[1]
        order = np.argsort(window, kind="stable")
    rows = inputs["patches"][order]
    piece = Piece(rows.reshape(len(rows), -1), np.hstack([inputs["cos"], inputs["sin"]])[order])
    if patches.positions:
        corners = inputs["corners"][order].astype(np.int32)
        piece = replace(piece, corners=corners, corner_weights=inputs["corner_weights"][order])
    if isinstance(order, slice):
        return piece
    cells = np.argsort(order[:: patches.cell**2])
    return replace(piece, windows=tuple(np.bincount(window).tolist()), cells=cells)
