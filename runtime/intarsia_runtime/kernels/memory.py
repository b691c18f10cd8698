"""Aligned memory for the kernels, on huge pages where the system has them."""

import math
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Each array's element type and shape, in the order in which a file holds them.
Layout = Mapping[str, tuple[DTypeLike, tuple[int, ...]]]

_CACHE_LINE = 64


def _prefer_huge_pages(memory: mmap.mmap) -> None:
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Zeros, which take memory only once they are touched."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize), mmap.MAP_PRIVATE)
    _prefer_huge_pages(memory)
    return np.frombuffer(memory, dtype, count).reshape(shape)


class Scratch:
    """Buffers by name, which grow as needed and are reused from run to run."""

    def __init__(self) -> None:
        self._buffers: dict[str, NDArray[Any]] = {}

    def take(self, name: str, rows: int, width: int, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        if name not in self._buffers or len(self._buffers[name]) < rows:
            self._buffers[name] = allocate((1 << rows.bit_length(), width), dtype)
        return self._buffers[name][:rows]


def _offsets(layout: Layout) -> list[int]:
    offsets = [0]
    for dtype, shape in layout.values():
        size = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + size + -size % _CACHE_LINE)
    return offsets


def _arrays(memory: mmap.mmap, layout: Layout) -> dict[str, NDArray[Any]]:
    return {
        name: np.frombuffer(memory, dtype, math.prod(shape), offset).reshape(shape)
        for (name, (dtype, shape)), offset in zip(layout.items(), _offsets(layout), strict=False)
    }


@contextmanager
def create_arrays(path: Path, layout: Layout) -> Iterator[dict[str, NDArray[Any]]]:
    """Zeroed arrays that are kept in a new file.

    BLAS has one thread while they are filled. More would add in another order, and so round some weights
    differently on a machine with more cores.
    """
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), path.open("w+b") as file:
        size = _offsets(layout)[-1]
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error rather than a signal
            os.posix_fallocate(file.fileno(), 0, size)
        memory = mmap.mmap(file.fileno(), size)
        _prefer_huge_pages(memory)
        yield _arrays(memory, layout)
        memory.flush()


def map_arrays(path: Path, layout: Layout) -> dict[str, NDArray[Any]]:
    """Read-only arrays, whose memory is shared by all the processes that map the file."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _prefer_huge_pages(memory)
    return _arrays(memory, layout)


def map_for_lookups(path: Path) -> NDArray[Any]:
    """A NumPy file of which few rows are read, so reading ahead would only fill the memory."""
    array = np.load(path, mmap_mode="r")
    array.base.madvise(mmap.MADV_RANDOM)
    return np.asarray(array)
