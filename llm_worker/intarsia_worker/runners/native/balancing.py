"""Rescales an MLP's inner values so that rounding `down` costs less. It needs no data and changes no output.

Mixing gives every weight of a group the same error, which is then multiplied by that weight's input. The sum
of the squared errors is least if each input is as large as its column of weights. How large an input will be
is judged from the rows of `gate` and `up` that make it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Part = tuple[str, slice, NDArray[Any]]  # as `weight_parts` gives them

_PARTS = {"down": 1, "gate_up": 2}  # that one MLP has in each of its weights
_MOST_FROM_MEDIAN = 16


def balance_mlps(parts: Iterable[Part]) -> Iterator[Part]:
    """The same parts. Those of an MLP or an expert are held back until all have come, and its norm."""
    norms: dict[str, NDArray[Any]] = {}
    waiting: dict[str, dict[tuple[str, int], list[Part]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        name, rows, tensor = part
        layer, (owner, _, kind) = name.partition(".")[0], name.rpartition(".")
        if kind in _PARTS:
            waiting[layer][owner, rows.start // len(tensor) // _PARTS[kind]].append(part)
        else:
            yield part
        if kind == "mlp_norm":
            norms[layer] = np.square(tensor, dtype=np.float32)
        for key in [key for key, held in waiting[layer].items() if layer in norms and len(held) == 3]:
            mlp = sorted(waiting[layer].pop(key), key=lambda part: (part[0], part[1].start))
            yield from _balance(norms[layer], *mlp)


def _balance(gains: NDArray[Any], down: Part, gate: Part, up: Part) -> Iterator[Part]:
    """`gains` are the norm's, squared."""
    gate_sizes = np.sqrt(np.square(gate[2], dtype=np.float32) @ gains)
    ups, downs = up[2].astype(np.float32), down[2].astype(np.float32)
    inputs = gate_sizes * np.sqrt(np.einsum("oi,oi,i->o", ups, ups, gains))
    scales = np.sqrt(_relative(inputs) / _relative(np.sqrt(np.einsum("oi,oi->i", downs, downs))))
    ups /= scales[:, None]
    downs *= scales
    yield from (gate, (*up[:2], ups), (*down[:2], downs))


def _relative(sizes: NDArray[Any]) -> NDArray[Any]:
    median = max(float(np.median(sizes)), 1e-30)
    return np.asarray(sizes / median).clip(1 / _MOST_FROM_MEDIAN, _MOST_FROM_MEDIAN)
