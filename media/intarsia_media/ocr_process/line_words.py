"""A line's signs as words, with their places measured from its ink."""

import re
from itertools import groupby, pairwise
from statistics import fmean

import cv2
import numpy as np
from numpy.typing import NDArray

from intarsia_media.ocr_process.engine import LINE_HEIGHT, Pixels, Quad, Sign, sides
from intarsia_media.words import Box, Word

_TALL, _TALL_HEIGHT, _SMALL_HEIGHT = re.compile(r"[^\Wacegmnopqrsuvwxyz_]"), 0.71, 0.48  # of a font's size
_SQUARE, _SQUARE_HEIGHT = re.compile("[\u3040-\u9fff]"), 0.9
_COLUMN_GAP = 0.9  # of a font's size: a gap this wide parts words, though the network spells no space


def confidence_of(signs: list[Sign]) -> float:
    """One doubtful digit makes a number doubtful, but a word's other letters vouch for one."""
    chances = [sign.confidence for sign in signs if sign.text != " "] or [0]
    return min([fmean(chances), *(sign.confidence for sign in signs if sign.text.isdigit())])


def line_words(signs: list[Sign], strip: Pixels, quad: Quad, line: int) -> tuple[list[Word], float]:
    """In the space of `quad`. Also the thickness of the line's strokes, in that space."""
    ink, (length, height) = _ink(strip), sides(quad)
    text = "".join(sign.text for sign in signs)
    top, base = _extent(ink)
    share = _SQUARE_HEIGHT if _SQUARE.search(text) else _TALL_HEIGHT if _TALL.search(text) else _SMALL_HEIGHT
    size = (base - top) / share if any(map(str.isalnum, text)) else 0.7 * LINE_HEIGHT  # in the strip's pixels
    size = min(max(size, 0.35 * LINE_HEIGHT), 1.3 * LINE_HEIGHT)
    along, down = (quad[1] - quad[0]) / strip.shape[1], (quad[3] - quad[0]) / LINE_HEIGHT
    angle = round(float(np.degrees(np.arctan2(along[1], along[0]))) / 90) * 90 % 360 if length > height else 0
    whole = fmean(sign.confidence for sign in signs)
    words = []
    for group, start, end in _spans(signs, ink[top:base].max(axis=0, initial=False), size):
        x, y = (quad[0] + along * (start + end) / 2 + down * base).tolist()
        corners = [
            quad[0] + along * at + down * (base + rise * size) for at in (start, end) for rise in (-0.8, 0.2)
        ]
        words.append(
            Word(
                "".join(sign.text for sign in group),
                Box(*np.min(corners, axis=0).tolist(), *np.max(corners, axis=0).tolist()),
                baseline=x if angle % 180 else y,
                size=size * height / LINE_HEIGHT,
                line=line,
                angle=angle,
                source="ocr",
                confidence=round(min(confidence_of(group), whole), 3),
            )
        )
    body = ink[top:base]
    edges = np.count_nonzero(np.diff(body, axis=0)) + np.count_nonzero(np.diff(body, axis=1))
    return words, 2 * int(body.sum()) / max(int(edges), 1) * height / LINE_HEIGHT


def _ink(strip: Pixels) -> NDArray[np.bool_]:
    _, light = cv2.threshold(cv2.cvtColor(strip, cv2.COLOR_RGB2GRAY), 0, 1, cv2.THRESH_OTSU)
    ink: NDArray[np.bool_] = light == (0 if light.mean() + light[[0, -1]].mean() > 1 else 1)
    if ink.shape[1] > 2 * LINE_HEIGHT:
        ink[ink.mean(axis=1) > 0.85] = False  # a rule, or an underline
    return ink


def _extent(ink: NDArray[np.bool_]) -> tuple[int, int]:
    """The row where tall letters start, and the one below the baseline."""
    rows, middle = ink.sum(axis=1), LINE_HEIGHT // 2
    most = rows[middle - 12 : middle + 12].max()
    bottom = middle + int(np.argmax(np.append(rows[middle:] <= 0.05 * most, True)))
    top = middle - int(np.argmax(np.append(rows[:middle][::-1] <= 0.05 * most, True)))
    dense = np.flatnonzero(rows[top:bottom] >= 0.4 * most)
    return (top, top + int(dense[-1]) + 1) if len(dense) else (middle - 12, middle + 12)


def _spans(signs: list[Sign], inked: NDArray[np.bool_], size: float) -> list[tuple[list[Sign], int, int]]:
    """Each word's signs, its first column, and the one after its last."""
    width, columns = len(inked), np.flatnonzero(inked)

    def gap(before: Sign, after: Sign) -> tuple[int, int]:
        """The widest between them."""
        start, end = int(before.place * width), int(after.place * width)
        stops = [start, *columns[(columns > start) & (columns < end)].tolist(), end]
        left, right = max(pairwise(stops), key=lambda pair: pair[1] - pair[0])
        return left + 1, right

    groups: list[list[Sign]] = []
    for is_space, run in groupby(signs, lambda sign: sign.text.isspace()):
        for at, sign in enumerate(() if is_space else run):
            is_far = at and (sign.place - groups[-1][-1].place) * width > _COLUMN_GAP * size
            left, right = gap(groups[-1][-1], sign) if is_far and not _SQUARE.match(sign.text) else (0, 0)
            if not at or right - left > _COLUMN_GAP * size:
                groups.append([])
            groups[-1].append(sign)
    first, last = (int(columns[0]), int(columns[-1]) + 1) if len(columns) else (0, width)
    edges = [first, *(edge for one, other in pairwise(groups) for edge in gap(one[-1], other[0])), last]
    return [
        (group, edges[2 * at], max(edges[2 * at + 1], edges[2 * at] + 1)) for at, group in enumerate(groups)
    ]
