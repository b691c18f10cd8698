"""Puts what OCR read together with what a page's text layer says."""

from dataclasses import replace
from itertools import groupby
from statistics import fmean

from intarsia_media.boxes import area, clusters, common, grown
from intarsia_media.turning import turned
from intarsia_media.words import SURE, Box, PageWords, Word

_SCAN_SHARE, _STAMP_LETTERS = 0.6, 400  # of a page under pictures, and the most that is added to a scan
_LOWEST_PICTURE, _NARROWEST_PICTURE = 8, 36  # points; a smaller one is an icon
_MAX_AREAS = 16  # of a page; more are read as one
_MARGIN = 4


def may_be_scan(page: PageWords) -> bool:
    """Although it has sound words: a scanner or a court may have stamped it."""
    is_covered = sum(map(area, page.pictures)) > _SCAN_SHARE * page.width * page.height
    return is_covered and num_letters(page) < _STAMP_LETTERS


def num_letters(page: PageWords) -> int:
    return sum(len(word.text) for word in page.words)


def areas_to_read(page: PageWords, lettering: list[Box]) -> list[Box]:
    whole = Box(0, 0, page.width, page.height)
    large = [
        b for b in page.pictures + lettering if b.height >= _LOWEST_PICTURE and b.width >= _NARROWEST_PICTURE
    ]
    areas = [common(box, whole) for box in clusters((grown(box, _MARGIN) for box in large), 0)]
    return [box for box in areas if area(box)] if len(areas) <= _MAX_AREAS else [whole]


def is_misspelt(word: Word) -> bool:
    """Whether OCR could do better. It cannot with a lone symbol."""
    return not (word.confidence or word.math or word.angle or word.rtl) and len(word.text) > 1


def with_scan(layer: PageWords, scan: PageWords) -> PageWords:
    """The layer's words take the place of what OCR made of them, if they are known."""
    layer = turned(layer, scan.turn)
    known = [word for word in layer.words if word.confidence]
    is_digital = layer.verdict == "unmapped" or (layer.drawings and not layer.pictures)
    page = (
        layer
        if is_digital
        else replace(layer, rules=scan.rules, fills=[], pictures=scan.pictures, drawings=[])
    )
    verdict = "blank" if scan.verdict == "blank" and not known else layer.verdict.replace("sound", "absent")
    words = _joined(_apart_from(scan.words, known), known)
    boxes = [one for one in scan.fields if not any(f.box.holds_middle_of(one.box) for f in layer.fields)]
    return replace(page, verdict=verdict, words=words, fields=layer.fields + boxes, structure=[])  # type: ignore[arg-type]


def with_picture_words(page: PageWords, found: list[Word], x: float = 0, y: float = 0) -> PageWords:
    """Of a picture whose top left is at (x, y). Doubtful lines are left out: any photo has some."""
    words = []
    for _, run in groupby(found, lambda word: word.line):
        line = list(run)
        if fmean(w.confidence for w in line) >= SURE and sum(c.isalnum() for w in line for c in w.text) > 1:
            words += line
    moved = [
        word._replace(
            box=Box(word.box.left + x, word.box.top + y, word.box.right + x, word.box.bottom + y),
            baseline=word.baseline + (x if word.angle % 180 else y),
        )
        for word in words
    ]
    return replace(page, words=_joined(page.words, _apart_from(moved, page.words)))


def _apart_from(words: list[Word], others: list[Word]) -> list[Word]:
    def is_taken(box: Box) -> bool:
        near = (other.box for other in others if other.box[1] < box[3] and box[1] < other.box[3])
        return sum(area(common(box, other)) for other in near) > area(box) / 3

    return [word for word in words if not is_taken(word.box)]


def _joined(first: list[Word], second: list[Word]) -> list[Word]:
    start = max((word.line + 1 for word in first), default=0)
    return first + [word._replace(line=start + word.line) for word in second]
