"""Scores every vector of a folder against one. They pass through in blocks, so memory does not grow."""

import heapq
from collections.abc import Iterator
from itertools import islice

import numpy as np

from intarsia.v1.vision_pb2 import VectorsReply

# A vector has length 1, so 16 bits keep a score to four decimals. NumPy widens them faster than it does fp16.
_SCALE, _STORED = 32767, np.dtype("<i2")
_ROWS_AT_ONCE = 256


def stored_vectors(reply: VectorsReply) -> list[bytes]:
    return [np.rint(row * _SCALE).astype(_STORED).tobytes() for row in _array(reply)]


def best(
    items: Iterator[tuple[bytes, int, bytes]], query: VectorsReply, top: int
) -> list[tuple[bytes, int, float]]:
    """The names and pages with the highest cosines, best first. Of equals, the earlier goes first."""
    wanted = _array(query)[0] / _SCALE
    kept: list[tuple[float, int, bytes, int]] = []  # a heap
    passed = 0
    while rows := list(islice(items, _ROWS_AT_ONCE)):
        block = np.frombuffer(b"".join([row[2] for row in rows]), _STORED).reshape(len(rows), -1)
        scores = np.einsum("ij,j->i", block.astype(np.float32), wanted)  # BLAS would wake a pool of threads
        for at in np.flatnonzero(scores > (kept[0][0] if len(kept) == top else -np.inf)).tolist():
            push = heapq.heappushpop if len(kept) == top else heapq.heappush
            push(kept, (float(scores[at]), -passed - at, *rows[at][:2]))
        passed += len(rows)
    return [(name, page, round(score, 4)) for score, _, name, page in sorted(kept, reverse=True)]


def _array(reply: VectorsReply) -> np.ndarray:
    return np.frombuffer(reply.vectors.data, "<f4").reshape(len(reply.rows), -1)
