"""Tells a picture that was saved again from one that is merely alike. It needs pixels, and no model.

An embedder cannot do this: two pages of one form, or two frames of a film, get nearly the same vector.
Small sketches find the candidates, and then the pictures are compared at the size of the smaller.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter

# Raise it with any change to a sketch or a verdict.
RULES_VERSION = 1
SKETCH_BYTES = 32 * 32 + 2 * 8 * 8
SKETCHED_FROM = 384  # pixels on a side that a sketch needs
COMPARED_SIDE = 2000  # at most
CANDIDATES = 8

# All in levels of 255. Between two sketches: their mean brightness, and the root mean square.
_MOST_SHIFT, _MOST_DISTANCE = 3.0, 5.0
# Between two pictures, anywhere: a band of YCbCr, the radius of a blur, and what may be left after it.
# Compression and resampling leave fine ripples that a blur evens out, where a changed stroke stays.
_LIMITS = ((0, 1.0, 54), (0, 3.0, 22), (1, 3.0, 28), (2, 3.0, 28))
_ROWS, _COLUMNS = 512, 4096


def sketch_of(image: Image.Image) -> bytes:
    small = image.resize((32, 32), Image.Resampling.BILINEAR, reducing_gap=6)
    brightness, *colours = small.convert("YCbCr").split()
    return brightness.tobytes() + b"".join(band.reduce(4).tobytes() for band in colours)


def nearest_earlier(sketches: NDArray[np.uint8]) -> Iterator[dict[int, list[int]]]:
    """By row, the earlier rows that it may be a copy of, nearest first. Each step gives some of the rows.

    Only pictures of about one brightness are set against each other, by a matrix product.
    """
    brightness = sketches[:, : 32 * 32].mean(axis=1, dtype=np.float32)
    order = np.argsort(brightness, kind="stable")
    brightness = brightness[order]
    for start in range(0, len(order), _ROWS):
        own = brightness[start : start + _ROWS]
        first, last = np.searchsorted(brightness, [own[0] - _MOST_SHIFT, own[-1] + _MOST_SHIFT])
        yield _nearest(sketches, order[start : start + _ROWS], np.sort(order[first:last]))


def _nearest(
    sketches: NDArray[np.uint8], rows: NDArray[np.intp], others: NDArray[np.intp]
) -> dict[int, list[int]]:
    centre = np.rint(
        sketches[rows].mean(axis=0, dtype=np.float32)
    )  # or fp32 would lose the small differences
    own = sketches[rows] - centre
    own_squares = np.square(own).sum(axis=1, keepdims=True)
    limit = _MOST_DISTANCE**2 * SKETCH_BYTES
    distances = np.full((len(rows), CANDIDATES), limit, np.float32)
    found = np.full(distances.shape, -1)
    for start in range(0, len(others), _COLUMNS):
        columns = others[start : start + _COLUMNS]
        theirs = sketches[columns] - centre
        squares = (own * -2) @ theirs.T
        squares += own_squares
        squares += np.einsum("ij,ij->i", theirs, theirs)
        is_nearer = (squares < distances[:, -1:]) & (columns < rows[:, None])
        for at in np.flatnonzero(is_nearer.any(axis=1)):
            both = np.concatenate([distances[at], squares[at, is_nearer[at]]])
            kept = np.argsort(both)[:CANDIDATES]
            distances[at], found[at] = both[kept], np.concatenate([found[at], columns[is_nearer[at]]])[kept]
    return {int(row): near[near >= 0].tolist() for row, near in zip(rows, found, strict=True) if near[0] >= 0}


def is_same_picture(one: Image.Image, other: Image.Image) -> bool:
    size = min(one.width, other.width), min(one.height, other.height)
    ours, theirs = (
        each.resize(size, Image.Resampling.LANCZOS).convert("YCbCr").split() for each in (one, other)
    )
    return all(
        _greatest_difference(ours[band], theirs[band], radius) <= most for band, radius, most in _LIMITS
    )


def _greatest_difference(one: Image.Image, other: Image.Image, radius: float) -> int:
    blur = ImageFilter.GaussianBlur(radius)
    return int(np.asarray(ImageChops.difference(one.filter(blur), other.filter(blur))).max())
