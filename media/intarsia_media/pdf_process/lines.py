"""Letters into lines, and lines into words."""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from intarsia_media.pdf_process.letters import GUESSED_SPACE, NO_SPACE, WRITTEN_SPACE, Letter, Run
from intarsia_media.pdf_process.right_to_left import RIGHT_TO_LEFT, in_reading_order

# Distances are in font sizes.
_SAME_LINE, _SAME_BASELINE = 0.65, 0.12
_TOUCHING = 0.04  # PDFium's guess of a space is wrong within this
_SPACE = 0.19  # beyond the line's own letter spacing
_WIDEST_SPACING = 0.5
_SARA_AM = "\u0e33\u0eb3"  # of Thai and Lao: it is drawn as two glyphs, and its box may lack the second
_ACCENTS = dict(
    zip(
        "`´ˆ˜¯˘˙¨˚˝ˇ¸˛",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
        strict=True,
    )
)
_ANY_ACCENT = re.compile(f"[{''.join(_ACCENTS)}]")


@dataclass(eq=False, slots=True)
class Piece:
    """The letters of a `Word`."""

    letters: list[Letter]
    glued: bool


def find_lines(letters: list[Letter]) -> list[list[Piece]]:
    lines: list[list[Letter]] = []
    last, is_leftwards = None, False
    for letter in letters:
        if not letter.text:
            continue
        is_leftwards = is_leftwards or (letter.text >= "\u0590" and bool(RIGHT_TO_LEFT.match(letter.text)))
        if last and _follows(last, letter, is_leftwards):
            lines[-1].append(letter)
        else:
            lines.append([letter])
            is_leftwards = bool(RIGHT_TO_LEFT.match(letter.text))
        last = letter
    return list(map(_pieces, lines))


def _follows(last: Letter, letter: Letter, is_leftwards: bool) -> bool:
    before, run = last.run, letter.run
    if before is run:
        return is_leftwards or letter.start > last.start - run.size / 2
    size, step = max(before.size, run.size), abs(before.baseline - run.baseline)
    if before.angle != run.angle or step > _SAME_LINE * size:
        return False
    if is_leftwards:
        return True
    is_over = min(last.end, letter.end) - max(last.start, letter.start) > 0.7 * (letter.end - letter.start)
    if is_over and step < 0.25 * size and last.text.isalnum() and letter.text.isalnum():
        return last.text in _ACCENTS or letter.text in _ACCENTS
    return letter.start > last.start - size / 2


def _pieces(line: list[Letter]) -> list[Piece]:
    text = "".join([letter.text for letter in line])
    if _ANY_ACCENT.search(text):
        line = _with_accents_joined(line)
    spaced = in_reading_order(line) if RIGHT_TO_LEFT.search(text) else zip(line, _spaces(line), strict=True)
    pieces: list[Piece] = []
    run = line[0].run
    for letter, has_space in spaced:
        if has_space or not pieces or (letter.run is not run and _differs(run, letter.run)):
            pieces.append(Piece([letter], glued=bool(pieces) and not has_space))
        else:
            pieces[-1].letters.append(letter)
        run = letter.run
    return pieces


def _spaces(line: list[Letter]) -> list[bool]:
    """Whether one comes before each letter. PDFium's guesses miss some, and break up spaced-out titles."""
    gaps = [(b.start - a.end) / (max(a.run.size, b.run.size) or 1) for a, b in pairwise(line)]
    inner = [
        gap
        for gap, (a, b) in zip(gaps[:40], pairwise(line), strict=False)
        if b.space != WRITTEN_SPACE and a.text.isalpha() and b.text.isalpha() and not b.run.face.math
    ]
    spacing = max(median(inner), 0) if len(inner) >= 3 else 0
    spacing = spacing if spacing < _WIDEST_SPACING else 0
    wide = spacing + _SPACE if len(inner) >= 3 else _WIDEST_SPACING
    spaces = [True]
    for gap, (last, letter) in zip(gaps, pairwise(line), strict=True):
        if last.text[-1] in _SARA_AM and letter.space != WRITTEN_SPACE:
            spaces.append(gap > 2 * _WIDEST_SPACING)
        elif letter.space == NO_SPACE:
            spaces.append(gap > (wide if last.run is not letter.run else _WIDEST_SPACING + spacing))
        elif letter.space == GUESSED_SPACE and not letter.run.angle % 90:
            # An italic letter's box takes in its overhang.
            leans = last.run.italic and letter.run.italic and last.run.baseline == letter.run.baseline
            spaces.append(abs(gap - spacing) > _TOUCHING + spacing / 3 or (leans and spacing < _TOUCHING))
            spaces[-1] &= gap > spacing or leans
        else:
            spaces.append(True)
    return spaces


def _differs(before: Run, run: Run) -> bool:
    return (
        abs(before.baseline - run.baseline) > _SAME_BASELINE * run.size
        or abs(before.size - run.size) > 0.1 * run.size
        or (before.bold, before.italic, before.face.monospace, before.face.math, before.mark)
        != (run.bold, run.italic, run.face.monospace, run.face.math, run.mark)
    )


def _with_accents_joined(line: list[Letter]) -> list[Letter]:
    """TeX draws an accent and its letter apart."""
    joined, at = [], 0
    while at < len(line):
        first, *rest = line[at : at + 2]
        accent, base = (first, rest[0]) if rest and first.text in _ACCENTS else ((rest or [first])[0], first)
        is_accent = accent.text in _ACCENTS and base.text.isalpha() and base.text not in _ACCENTS
        if is_accent and base.start < (accent.start + accent.end) / 2 < base.end:
            text = unicodedata.normalize("NFC", base.text.replace("ı", "i") + _ACCENTS[accent.text])
            first, at = Letter(text, base.start, base.end, base.run, base.index, first.space), at + 1
        joined.append(first)
        at += 1
    return joined
