"""Arithmetic on boxes, and on the maps that move them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from intarsia_media.words import Box


class Matrix(NamedTuple):
    """As in a PDF: (x, y) goes to (ax + cy + e, bx + dy + f)."""

    a: float = 1
    b: float = 0
    c: float = 0
    d: float = 1
    e: float = 0
    f: float = 0

    def point(self, x: float, y: float) -> tuple[float, float]:
        a, b, c, d, e, f = self
        return a * x + c * y + e, b * x + d * y + f

    def box(self, x0: float, y0: float, x1: float, y1: float) -> Box:
        """Around the four corners."""
        a, b, c, d, e, f = self
        x, y = (a * (x0 + x1) + c * (y0 + y1)) / 2 + e, (b * (x0 + x1) + d * (y0 + y1)) / 2 + f
        across = (abs(a * (x1 - x0)) + abs(c * (y1 - y0))) / 2
        down = (abs(b * (x1 - x0)) + abs(d * (y1 - y0))) / 2
        return Box(x - across, y - down, x + across, y + down)

    def then(self, other: "Matrix") -> "Matrix":
        a, b, c, d, e, f = self
        p, q, r, s, _, _ = other
        return Matrix(a * p + b * r, a * q + b * s, c * p + d * r, c * q + d * s, *other.point(e, f))


def rotation(degrees: float) -> Matrix:
    """Clockwise about the origin, where y runs down."""
    cos, sin = (round(part(math.radians(degrees)), 12) for part in (math.cos, math.sin))
    return Matrix(cos, sin, -sin, cos)


def around(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


def common(one: Box, other: Box) -> Box:
    """Its width or height is negative if they do not meet."""
    return Box(max(one[0], other[0]), max(one[1], other[1]), min(one[2], other[2]), min(one[3], other[3]))


def area(box: Box) -> float:
    return max(box.width, 0) * max(box.height, 0)


def grown(box: Box, margin: float) -> Box:
    return Box(box.left - margin, box.top - margin, box.right + margin, box.bottom + margin)


def pixels(box: Box, scale: float, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Those that it touches in a picture of that size; perhaps none."""
    left, top = min(max(int(box[0] * scale), 0), size[0]), min(max(int(box[1] * scale), 0), size[1])
    right, bottom = min(math.ceil(box[2] * scale), size[0]), min(math.ceil(box[3] * scale), size[1])
    return left, top, max(left, right), max(top, bottom)


def overlaps(boxes: Sequence[Box]) -> Iterator[tuple[int, int]]:
    """The indices of each pair that overlaps."""
    reaching: list[int] = []
    for index in sorted(range(len(boxes)), key=lambda at: boxes[at].top):
        left, top, right, _ = boxes[index]
        reaching = [other for other in reaching if boxes[other][3] > top]
        yield from (
            (other, index) for other in reaching if boxes[other][0] < right and left < boxes[other][2]
        )
        reaching.append(index)


def clusters(boxes: Iterable[Box], gap: float) -> list[Box]:
    """Joins boxes until no two are within `gap`."""
    found: list[Box] = []
    for box in boxes:
        while True:
            left, top, right, bottom = grown(box, gap)
            near = [b for b in found if b[1] <= bottom and top <= b[3] and b[0] <= right and left <= b[2]]
            if not near:
                break
            for each in near:
                found.remove(each)
            box = around([box, *near])
        found.append(box)
    return found
