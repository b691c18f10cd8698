"""A runner's KV blocks and state slots as plain bytes, which any runner of the same identity can use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


class Pool(ABC):
    """Call it between steps, on the runner's thread."""

    identity: tuple[object, ...]  # all that shapes the bits, beyond the model and the runner's own attributes
    block_bytes: int
    state_bytes: int

    @abstractmethod
    def read_block(self, block: int, out: Bytes) -> None: ...

    @abstractmethod
    def write_block(self, block: int, data: Bytes) -> None: ...

    @abstractmethod
    def read_state(self, slot: int, out: Bytes) -> None: ...

    @abstractmethod
    def write_state(self, slot: int, data: Bytes) -> None: ...


class HostPool(Pool):
    """Each of `parts` has a row for every block, and `states` has one for every slot."""

    def __init__(
        self, identity: tuple[object, ...], parts: Sequence[NDArray[Any]], states: NDArray[Any] | None = None
    ) -> None:
        self.identity = identity
        self._parts = [part.view(np.uint8) for part in parts]
        self._states = np.empty((0, 0), np.uint8) if states is None else states.view(np.uint8)
        *self._splits, self.block_bytes = np.cumsum([part.shape[1] for part in self._parts]).tolist()
        self.state_bytes = self._states.shape[1]

    def read_block(self, block: int, out: Bytes) -> None:
        np.concatenate([part[block] for part in self._parts], out=out)

    def write_block(self, block: int, data: Bytes) -> None:
        for part, row in zip(self._parts, np.split(data, self._splits), strict=True):
            part[block] = row

    def read_state(self, slot: int, out: Bytes) -> None:
        out[:] = self._states[slot]

    def write_state(self, slot: int, data: Bytes) -> None:
        self._states[slot] = data
