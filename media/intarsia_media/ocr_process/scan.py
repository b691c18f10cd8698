"""From pixels to an upright page of words."""

import math
from statistics import fmean, median

import cv2
import numpy as np

from intarsia_media.ocr_process.engine import LINE_HEIGHT, Engine, Pixels, Quad, Sign, sides, strip_of
from intarsia_media.ocr_process.line_words import confidence_of, line_words
from intarsia_media.ocr_process.marks import add_marks
from intarsia_media.ocr_process.tick_boxes import find_tick_boxes, without
from intarsia_media.turning import turning
from intarsia_media.words import SURE, PageWords, Word

_LONG = 2.5  # a line this many times longer than high shows which way it runs
_SAMPLES, _SAMPLE_LENGTH = 5, 6 * LINE_HEIGHT
_LEAST_SKEW = 0.15  # degrees
_NOISE = 0.6  # a short line read with less confidence is a speck, or part of a picture
_BOLD = 1.25  # times the thickness of the page's usual strokes, for their size
_SAME_SIZE = 1.13


def read_scan(engine: Engine, image: Pixels, scale: float) -> PageWords:
    """`scale` is pixels to a point."""
    quads = engine.find_lines(image)
    turn = _turn(engine, image, quads)
    if turn:
        matrix, width, height = turning(image.shape[1], image.shape[0], turn)
        affine = np.array(matrix, np.float32).reshape(3, 2)
        size = (round(width), round(height))
        centred = affine.T.copy()  # OpenCV's coordinates are those of pixels' middles
        centred[:, 2] += (affine[0] + affine[1] - 1) / 2
        image = cv2.warpAffine(image, centred, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)
        is_slight = min(turn, 360 - turn) < 5
        quads = [quad @ affine[:2] + affine[2] for quad in quads] if is_slight else engine.find_lines(image)
    page = PageWords(1, image.shape[1] / scale, image.shape[0] / scale, "absent", turn=turn)
    page.words = _words(engine, image, quads, scale)
    if boxes := find_tick_boxes(image, page.words, scale):
        image = without(image, boxes, scale)
        page.fields, page.words = boxes, _words(engine, image, quads, scale)
    add_marks(page, image, scale)
    return page


def read_picture(engine: Engine, image: Pixels, scale: float) -> PageWords:
    """Of a part of a page, which is upright already."""
    words = _words(engine, image, engine.find_lines(image), scale)
    return PageWords(1, image.shape[1] / scale, image.shape[0] / scale, "absent", words)


def read_boxes(engine: Engine, image: Pixels, boxes: list[list[float]]) -> list[tuple[str, float]]:
    quads = (np.array([[a, b], [c, b], [c, d], [a, d]], np.float32) for a, b, c, d in boxes)
    spelt = engine.spell(strip_of(image, quad) for quad in quads)
    return [("".join(sign.text for sign in signs).strip(), confidence_of(signs)) for signs in spelt]


def _turn(engine: Engine, image: Pixels, quads: list[Quad]) -> float:
    """Degrees clockwise. The lines' slope leaves two ways up, and one of them reads better."""
    lines = [quad if sides(quad)[0] > sides(quad)[1] else np.roll(quad, -1, axis=0) for quad in quads]
    lines = [line for line in lines if sides(line)[0] > _LONG * sides(line)[1]]
    if not lines:
        return 0
    lengths = np.array([sides(line)[0] for line in lines])
    slopes = np.degrees([math.atan2(*(line[1] + line[2] - line[0] - line[3])[::-1]) for line in lines])
    apart = (slopes - slopes[:, np.newaxis] + 90) % 180 - 90  # from each line to each
    usual = int(np.argmax((abs(apart) < 3) @ lengths))
    agree = abs(apart[usual]) < 3
    slope = float(slopes[usual] + np.average(apart[usual, agree], weights=lengths[agree] ** 2))
    samples = []
    for at in np.argsort(-lengths * agree)[: min(_SAMPLES, int(agree.sum()))]:
        is_reversed = math.cos(math.radians(slopes[at] - slope)) < 0
        samples.append(strip_of(image, np.roll(lines[at], 2 * is_reversed, axis=0))[:, :_SAMPLE_LENGTH])
    ahead, back = (_legibility(engine.spell(strip[::way, ::way] for strip in samples)) for way in (1, -1))
    if max(ahead, back) < _NOISE and abs(slope) > 45:  # nothing says that it is not upright
        return 0
    slope += 180 * (back > ahead and back > _NOISE)
    quarters = 90 * round(slope / 90)
    return round(-(quarters if abs(slope - quarters) < _LEAST_SKEW else slope) % 360, 2)


def _legibility(lines: list[list[Sign]]) -> float:
    return fmean(fmean([sign.confidence for sign in signs] or [0]) for signs in lines)


def _words(engine: Engine, image: Pixels, quads: list[Quad], scale: float) -> list[Word]:
    quads = _in_rows([np.roll(quad, -int(np.argmin(quad.sum(axis=1))), axis=0) for quad in quads])
    strips = [strip_of(image, quad) for quad in quads]
    spelt = engine.spell(strips)
    for at, quad in enumerate(quads):
        length, height = sides(quad)
        if height > 1.5 * length and (height > _LONG * length or _legibility([spelt[at]]) < SURE):
            ways = [np.roll(quad, way, axis=0) for way in (1, -1)]  # it may run up or down
            others = [strip_of(image, way) for way in ways]
            tries = [(quad, strips[at], spelt[at]), *zip(ways, others, engine.spell(others), strict=True)]
            quads[at], strips[at], spelt[at] = max(tries, key=lambda t: sum(s.confidence**4 for s in t[2]))
    lines: list[tuple[list[Word], float]] = []
    for quad, strip, signs in zip(quads, strips, spelt, strict=True):
        length, height = sides(quad)
        is_empty = not "".join(sign.text for sign in signs).strip()
        if length > 2 * _LONG * height and is_empty:  # such as a line in a script that it does not know
            signs = [Sign("\ufffd", 0.5, 0)]
        elif is_empty or (length < _LONG * height and _legibility([signs]) < _NOISE):
            continue
        lines.append(line_words(signs, strip, quad / scale, len(lines)))
    return _in_common_styles(lines)


def _in_rows(quads: list[Quad]) -> list[Quad]:
    """From the top, and from the left where they stand side by side."""
    rows: list[list[Quad]] = []
    for quad in sorted(quads, key=lambda quad: float(quad[:, 1].mean())):
        first = rows[-1][0] if rows else None
        if first is None or quad[:, 1].mean() - first[:, 1].mean() > min(*sides(quad), *sides(first)) / 2:
            rows.append([])
        rows[-1].append(quad)
    return [quad for row in rows for quad in sorted(row, key=lambda quad: float(quad[0, 0]))]


def _in_common_styles(lines: list[tuple[list[Word], float]]) -> list[Word]:
    """Measured sizes scatter, so those near a common one are taken for it."""
    left = np.array([word.size for words, _ in lines for word in words])
    sizes: dict[float, float] = {}
    while len(left):
        near = max((abs(np.log(left / size)) < math.log(_SAME_SIZE) for size in np.unique(left)), key=np.sum)
        sizes |= dict.fromkeys(left[near].tolist(), float(np.median(left[near])))
        left = left[~near]
    bold = _BOLD * median([stroke / sizes[w.size] for words, stroke in lines for w in words] or [0])
    return [
        word._replace(size=sizes[word.size], bold=stroke > bold * sizes[word.size])
        for words, stroke in lines
        for word in words
    ]
