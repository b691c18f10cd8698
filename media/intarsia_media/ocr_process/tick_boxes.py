"""A scanned form's boxes, which OCR skips or takes for letters."""

import re

import cv2
import numpy as np

from intarsia_media.boxes import grown, pixels
from intarsia_media.ocr_process.engine import Pixels
from intarsia_media.ocr_process.marks import ink_of, straight_parts
from intarsia_media.words import Box, Field, Word

_SIDES = 0.6, 1.8  # in heights of the page's usual print
_LEAST_OUTLINE = 0.75  # of each side, since corners may be round
_TICKED, _SOLID = 0.08, 0.9  # the share of ink inside
_MOST_AROUND = 0.12  # a QR code's corners have more
_IDEOGRAPH = re.compile("[\u3040-\u9fff\uac00-\ud7af]")
_WRITTEN = re.compile("[0-9A-LN-UWYZa-uwyz]+")  # M, V and X are what OCR makes of ticks


def find_tick_boxes(image: Pixels, words: list[Word], scale: float) -> list[Field]:
    """None in Chinese and the like, which have letters that are boxes."""
    if sum(len(_IDEOGRAPH.findall(word.text)) > 1 for word in words) > len(words) / 20 or not words:
        return []
    ink, unit = ink_of(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), words, scale)
    # Without slanted strokes, since a pen's tick runs out of its box.
    straight = np.bitwise_or(*straight_parts(ink, int(0.5 * unit) | 1))
    found = []
    for x, y, width, height, _ in cv2.connectedComponentsWithStats(straight)[2][1:].tolist():
        if not (_SIDES[0] * unit < width < _SIDES[1] * unit and abs(width - height) < 0.15 * width):
            continue
        box, own = Box(x, y, x + width, y + height), ink[y : y + height, x : x + width]
        edge, inset = max(2, width // 14), max(1, round(width / 5))
        sides = own[:edge].any(0), own[-edge:].any(0), own[:, :edge].any(1), own[:, -edge:].any(1)
        left, top, right, bottom = pixels(grown(box, inset + 1), 1, (ink.shape[1], ink.shape[0]))
        near = ink[top:bottom, left:right]
        is_clear = int(near.sum()) - int(own.sum()) < _MOST_AROUND * (near.size - own.size)
        inside, box = float(own[inset:-inset, inset:-inset].mean()), Box(*(side / scale for side in box))
        if min(side.mean() for side in sides) < _LEAST_OUTLINE or not is_clear or inside > _SOLID:
            continue
        held = (word for word in words if box.holds_middle_of(word.box))
        if inside <= _TICKED or not any(_WRITTEN.fullmatch(word.text) for word in held):
            found.append(Field(box, "checkbox", "", "", "", inside > _TICKED))
    return found


def without(image: Pixels, boxes: list[Field], scale: float) -> Pixels:
    """With paper in their place."""
    image, size = image.copy(), (image.shape[1], image.shape[0])
    for each in boxes:
        left, top, right, bottom = pixels(grown(each.box, 0.15 * each.box.width), scale, size)
        part = image[top:bottom, left:right]
        part[:] = np.percentile(part, 85, axis=(0, 1))
    return image
