"""A scan's rules, strokes through words, and pictures."""

import cv2
import numpy as np

from intarsia_media.boxes import area, clusters, common, grown, pixels
from intarsia_media.ocr_process.engine import Pixels
from intarsia_media.words import Box, PageWords, Word

# Lengths are in heights of the page's usual print.
_SHORTEST_RULE, _THICKEST_RULE, _SMALLEST_PICTURE = 2.5, 0.5, 4
_INK_SHARE = 0.04  # of a picture's area, at least
_PRINT_SHARE = 0.15  # and at most
_STRUCK, _BETWEEN_LETTERS = 0.92, 0.1  # of a word's width


def ink_of(grey: Pixels, words: list[Word], scale: float) -> tuple[Pixels, float]:
    """1 where there is any. Also the height of the usual print, in pixels."""
    unit = max(float(np.median([word.size for word in words] or [10])) * scale, 4)
    reach = int(2 * unit) | 1
    return cv2.adaptiveThreshold(grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, reach, 20), unit


def add_marks(page: PageWords, image: Pixels, scale: float) -> None:
    """A page with no words is one picture, or blank."""
    grey, whole = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), Box(0, 0, page.width, page.height)
    ink, unit = ink_of(grey, page.words, scale)
    if not page.words:
        height, width = grey.shape
        inner = grey[
            height // 12 : height - height // 12, width // 12 : width - width // 12
        ]  # a scan has dark edges
        is_blank = np.mean(cv2.absdiff(inner, np.full_like(inner, np.median(inner))) > 40) < 0.002
        page.verdict, page.pictures = ("blank", []) if is_blank else ("absent", [whole])
        return
    length, inside = int(_SHORTEST_RULE * unit) | 1, grown(whole, -unit / scale)
    page.rules += [stroke for word in page.words if (stroke := _stroke_through(word, ink, scale))]
    for lines in straight_parts(ink, length):
        for box, count in _blots(lines, scale):
            is_thin = count < _THICKEST_RULE * unit * max(box.width, box.height) * scale
            is_letter = any(area(common(word.box, box)) > area(box) / 2 for word in page.words)
            if is_thin and not is_letter and inside.holds_middle_of(box):
                page.rules.append(_middle_line(box))
        ink[cv2.dilate(lines, np.ones((3, 3), np.uint8)) > 0] = 0
    for word in page.words:
        left, top, right, bottom = pixels(grown(word.box, word.size / 4), scale, (ink.shape[1], ink.shape[0]))
        ink[top:bottom, left:right] = 0
    joined = cv2.morphologyEx(ink, cv2.MORPH_CLOSE, np.ones((int(unit) | 1,) * 2, np.uint8))
    large = [
        box
        for box, count in _blots(joined, scale)
        if min(box.width, box.height) * scale > _SMALLEST_PICTURE * unit
        and count > _INK_SHARE * area(box) * scale**2
    ]
    for box in clusters([box for box in large if area(box) < 0.7 * area(whole)], unit / scale):
        printed = sum(area(common(word.box, box)) for word in page.words)
        if printed < _PRINT_SHARE * area(box) and area(common(box, inside)) == area(box):
            page.pictures.append(box)
    page.rules = [rule for rule in page.rules if not any(box.holds_middle_of(rule) for box in page.pictures)]


def straight_parts(ink: Pixels, length: int) -> list[Pixels]:
    """The level ones, and the upright ones."""
    return [cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones(s, np.uint8)) for s in ((1, length), (length, 1))]


def _stroke_through(word: Word, ink: Pixels, scale: float) -> Box | None:
    """A thin line at half the height of small letters, which stands alone in the gaps between them."""
    if word.angle or sum(letter.isalnum() and letter < "\u0530" for letter in word.text) < 2:
        return None
    band = word.box._replace(top=word.baseline - 0.55 * word.size, bottom=word.baseline - 0.1 * word.size)
    left, top, right, bottom = pixels(band, scale, (ink.shape[1], ink.shape[0]))
    rows = ink[top:bottom, left:right]
    if len(rows) < 8 or not rows.size:
        return None
    reach = len(rows) // 5
    full = np.flatnonzero(rows[reach:-reach].mean(axis=1) >= _STRUCK)
    if not len(full):
        return None
    at = reach + int(full[len(full) // 2])
    is_alone = rows.sum(axis=0) == rows[at - reach : at + reach + 1].sum(axis=0)
    if np.mean(is_alone & (rows[at] > 0)) < _BETWEEN_LETTERS:
        return None
    y = word.baseline - 0.3 * word.size
    return Box(band.left, y, band.right, y)


def _blots(mask: Pixels, scale: float) -> list[tuple[Box, int]]:
    """Each one's box in points, and its number of pixels."""
    stats = cv2.connectedComponentsWithStats(mask)[2][1:].tolist()
    return [
        (Box(x / scale, y / scale, (x + w) / scale, (y + h) / scale), count) for x, y, w, h, count in stats
    ]


def _middle_line(box: Box) -> Box:
    x, y = (box.left + box.right) / 2, (box.top + box.bottom) / 2
    return Box(box.left, y, box.right, y) if box.width > box.height else Box(x, box.top, x, box.bottom)
