"""A scan's rules and pictures."""

import cv2
import numpy as np

from intarsia_media.boxes import area, clusters, common, grown, pixels
from intarsia_media.ocr_process.engine import Pixels
from intarsia_media.words import Box, PageWords

# Lengths are in heights of the page's usual print.
_SHORTEST_RULE, _THICKEST_RULE, _SMALLEST_PICTURE = 2.5, 0.5, 4
_INK_SHARE = 0.04  # of a picture's area, at least
_PRINT_SHARE = 0.15  # and at most


def add_marks(page: PageWords, image: Pixels, scale: float) -> None:
    """A page with no words is one picture, or blank."""
    grey, whole = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), Box(0, 0, page.width, page.height)
    unit = max(float(np.median([word.size for word in page.words] or [10])) * scale, 4)
    ink = cv2.adaptiveThreshold(
        grey, 1, cv2.ADAPTIVE_THRESH_MEAN_C, cv2.THRESH_BINARY_INV, int(2 * unit) | 1, 20
    )
    if not page.words:
        height, width = grey.shape
        inner = grey[
            height // 12 : height - height // 12, width // 12 : width - width // 12
        ]  # a scan has dark edges
        is_blank = np.mean(cv2.absdiff(inner, np.full_like(inner, np.median(inner))) > 40) < 0.002
        page.verdict, page.pictures = ("blank", []) if is_blank else ("absent", [whole])
        return
    length, inside = int(_SHORTEST_RULE * unit) | 1, grown(whole, -unit / scale)
    for shape in ((1, length), (length, 1)):
        lines = cv2.morphologyEx(ink, cv2.MORPH_OPEN, np.ones(shape, np.uint8))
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


def _blots(mask: Pixels, scale: float) -> list[tuple[Box, int]]:
    """Each one's box in points, and its number of pixels."""
    stats = cv2.connectedComponentsWithStats(mask)[2][1:].tolist()
    return [
        (Box(x / scale, y / scale, (x + w) / scale, (y + h) / scale), count) for x, y, w, h, count in stats
    ]


def _middle_line(box: Box) -> Box:
    x, y = (box.left + box.right) / 2, (box.top + box.bottom) / 2
    return Box(box.left, y, box.right, y) if box.width > box.height else Box(x, box.top, x, box.bottom)
