"""The order in which a line of Arabic or Hebrew is read, from where its letters stand.

Programs write such lines in either direction, and PDFium's own reordering suits only some of them.
"""

import re
import unicodedata
from dataclasses import replace
from itertools import pairwise

from intarsia_media.pdf_process.letters import WRITTEN_SPACE, Letter

RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]")

_SPACE, _NARROW_SPACE, _WIDE_SPACE = 0.17, 0.08, 0.21  # in font sizes
# A line is spelt in these classes: Rightwards (L), leftwards (R), Digit, Separator, Unit, space and other.
_CLASSES = {"L": "L", "R": "R", "AL": "R", "EN": "D", "AN": "D", "CS": "S", "ES": "S", "ET": "U"}
_NUMBER = r"U*D+(?:SD+)*[UP]*"  # a Percent sign follows its number, on whichever side it stands
_SIGNS = {" ": " ", "%": "P"}
_RIGHTWARDS = re.compile(rf"(?:{_NUMBER})?L(?:[^R]*L)?(?:[ S]?{_NUMBER})?|{_NUMBER}")
_LEFTWARDS = re.compile(r"R(?:[^L]*R)?")
_LAM_ALEF = re.compile("\u0644[\u0622\u0623\u0625\u0627]")
_OPENING, _CLOSING = "([{«", ")]}»"

_Glyph = list[Letter]  # with its marks, or the letters of a ligature; empty for a space


def in_reading_order(line: list[Letter]) -> list[tuple[Letter, bool]]:
    """Each letter, and whether a space comes before it."""
    glyphs = _from_the_left(line)
    classes = _classes(glyphs)
    is_leftwards = classes.count("R") >= classes.count("L") or classes[0] == classes[-1] == "R"
    spans = [(0, len(glyphs))] if is_leftwards else [found.span() for found in _LEFTWARDS.finditer(classes)]
    for start, end in spans:
        part = glyphs[start:end]
        for found in _RIGHTWARDS.finditer(classes[start:end]):
            part[found.start() : found.end()] = part[found.start() : found.end()][::-1]
        glyphs[start:end] = part[::-1]
    classes = f" {_classes(glyphs)} "
    return [
        (_facing_its_word(letter, classes[at], classes[at + 2]), classes[at] == " " and not place)
        for at, glyph in enumerate(glyphs)
        for place, letter in enumerate(glyph)
    ]


def _classes(glyphs: list[_Glyph]) -> str:
    firsts = (glyph[0].text[0] if glyph else " " for glyph in glyphs)
    return "".join(_SIGNS.get(each) or _CLASSES.get(unicodedata.bidirectional(each), "O") for each in firsts)


def _from_the_left(line: list[Letter]) -> list[_Glyph]:
    bases: list[_Glyph] = []
    marks = []
    for letter in line:
        if unicodedata.combining(letter.text[0]):
            marks.append(letter)
        elif bases and (bases[-1][0].start, bases[-1][0].end) == (letter.start, letter.end):
            if letter.run is bases[-1][0].run:  # or else it is drawn twice, to look bold
                bases[-1].append(letter)
        else:
            bases.append([letter])
    for glyph in bases:  # PDFium reverses a ligature's letters, unless it spelt them out itself
        if RIGHT_TO_LEFT.match(glyph[0].text) and not _LAM_ALEF.fullmatch(
            "".join(each.text for each in glyph)
        ):
            glyph.reverse()
    bases = sorted(bases or [[marks.pop()]], key=lambda glyph: glyph[0].start + glyph[0].end)
    for mark in marks:
        middle = (mark.start + mark.end) / 2
        base = min(bases, key=lambda glyph: max(glyph[0].start - middle, middle - glyph[0].end))
        base.append(replace(mark, run=base[0].run))
    after_space = {letter.index for letter in line if letter.space == WRITTEN_SPACE}
    gaps = ((right[0].start - left[0].end) / (right[0].run.size or 1) for left, right in pairwise(bases))
    spaces = sorted(gap for gap in gaps if gap > _SPACE)
    # In a font with wide spaces, the boxes of one word's letters may be as far apart as another font's words.
    space = _WIDE_SPACE if len(spaces) > 3 and spaces[len(spaces) // 4] > 1.4 * _WIDE_SPACE else _SPACE
    glyphs = [bases[0]]
    for glyph in bases[1:]:
        left, right = glyphs[-1], glyph
        later = max(left, right, key=lambda each: each[0].index)
        is_written = any(letter.index in after_space for letter in later)
        is_apart = right[0].start - left[0].end > (_NARROW_SPACE * is_written or space) * right[0].run.size
        # Word may draw the space that follows a Latin word on its other side.
        if is_apart or _classes([left, right]) == "RL":
            glyphs.append([])
        glyphs.append(glyph)
    return glyphs


def _facing_its_word(letter: Letter, before: str, after: str) -> Letter:
    """A mirrored bracket is spelt by its look in some files, and by its sense in others."""
    if letter.text in _CLOSING and before == " " and after in "RLD":
        return replace(letter, text=_OPENING[_CLOSING.index(letter.text)])
    if letter.text in _OPENING and before != " " and after in " SO":
        return replace(letter, text=_CLOSING[_OPENING.index(letter.text)])
    return letter
