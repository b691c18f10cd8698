"""Reads a page's visible words, and all that stands around them, from the PDF itself."""

import unicodedata
from collections.abc import Callable
from contextlib import closing
from typing import Literal

import pypdfium2 as pdfium

from intarsia_media.boxes import Matrix, area, clusters, grown, rotation
from intarsia_media.pdf_process.annotations import add_annotations
from intarsia_media.pdf_process.fonts import Fonts
from intarsia_media.pdf_process.graphics import Graphics
from intarsia_media.pdf_process.letters import UNKNOWN, WRITTEN_SPACE, Letter, Letters
from intarsia_media.pdf_process.lines import Piece, find_lines
from intarsia_media.pdf_process.mapping import check_mapping
from intarsia_media.pdf_process.right_to_left import RIGHT_TO_LEFT
from intarsia_media.pdf_process.structure import read_structure
from intarsia_media.pdf_process.visibility import Sight
from intarsia_media.words import Box, PageWords, Verdict, Word

_ASCENT, _DESCENT = 0.8, 0.2
_UNKNOWN_SHARE = 0.3  # of the words; with fewer, only those are read by OCR
_MAX_RULES_CHECKED = 2000
_SIDEWAYS_SHARE = 0.7  # of the letters


def read_layer(page: pdfium.PdfPage, flat: pdfium.PdfPage, number: int, fonts: Fonts) -> dict[str, object]:
    """`flat` is the same page, with what its annotations show as a part of it.

    Gives the page as a viewer shows it, the turn that its text asks for, and where else text may be drawn.
    """
    width, height = page.get_size()
    shown, found = _as_shown(page), PageWords(number, width, height, "sound")
    add_annotations(found, page, shown)
    found.structure = read_structure(page)
    graphics = Graphics(flat, shown)
    with closing(Letters(flat, shown)) as layer:
        is_undrawable = _undrawable(layer, flat, fonts)
        check_mapping(layer)
        sight, lines = Sight(flat, graphics.texts), find_lines(layer.all)
        hidden, left_out = sight.unseen(layer, lines)
        hidden = [piece for piece in hidden if not is_undrawable(piece)]
        if left_out := left_out | {letter for piece in hidden for letter in piece.letters}:
            lines = find_lines(_without(layer.all, left_out, hidden))
    found.words = [_word(piece, at) for at, line in enumerate(lines) for piece in line]
    if flat is not page:
        found.words = [word._replace(source=_source(word, found)) for word in found.words]
    found.num_hidden = sum(piece.letters[0].text != UNKNOWN for piece in hidden)
    rules = [rule for rule in graphics.rules if min(rule.width, rule.height) >= 0]
    found.rules = [r for r in rules if len(rules) > _MAX_RULES_CHECKED or sight.has_ink(grown(r, 1.5))]
    found.fills = graphics.fills
    drawn = graphics.radio_buttons()
    found.fields += [one for one in drawn if not any(f.box.holds_middle_of(one.box) for f in found.fields)]
    found.pictures = [box for box in graphics.pictures() if sight.has_ink(grown(box, 1.5))]
    found.drawings = [box for box in graphics.drawings() if sight.has_ink(grown(box, 1.5))]
    found.verdict = _verdict(found, sight)
    # Hidden text over ink often spells what is drawn there in some other way.
    spelt = [_word(piece, 0).box for piece in hidden] if found.verdict == "sound" else []
    lettering = graphics.lettering() if found.verdict == "sound" else []
    lettering += [grown(box, box.height / 2) for box in spelt if area(box) and sight.has_ink(box)]
    return {"page": vars(found), "turn": _turn(lines), "lettering": clusters(lettering, 0)}


def _as_shown(page: pdfium.PdfPage) -> Matrix:
    matrix = Matrix(d=-1).then(rotation(page.get_rotation()))
    whole = matrix.box(*page.get_bbox())
    return matrix._replace(e=-whole.left, f=-whole.top)


def _undrawable(layer: Letters, page: pdfium.PdfPage, fonts: Fonts) -> Callable[[Piece], bool]:
    """A word that this machine has no font for changes no pixel, yet others see it."""
    absent = [letters for face, letters in layer.by_face.items() if not face.is_embedded]
    is_foreign = any(not letter.text.encode("cp1252", "ignore") for letters in absent for letter in letters)
    if not (is_foreign and fonts.complete(page)):
        return lambda _: False
    whole = Box(0, 0, *page.get_size())

    def is_undrawable(piece: Piece) -> bool:
        run, word = piece.letters[0].run, _word(piece, 0)
        is_shown = run.is_painted and run.colour != 0xFFFFFF and whole.holds_middle_of(word.box)
        return is_shown and not run.face.is_embedded and not word.text.isascii()

    return is_undrawable


def _without(letters: list[Letter], left_out: set[Letter], hidden: list[Piece]) -> list[Letter]:
    """A space before a hidden word still parts its neighbours."""
    firsts, kept, has_space = {piece.letters[0] for piece in hidden}, [], False
    for letter in letters:
        if letter in left_out:
            has_space = has_space or (letter in firsts and letter.space == WRITTEN_SPACE)
            continue
        if has_space:
            letter.space, has_space = WRITTEN_SPACE, False
        kept.append(letter)
    return kept


def _word(piece: Piece, line: int) -> Word:
    letters, run = piece.letters, piece.letters[0].run
    text, face = "".join([letter.text for letter in letters]), run.face
    start, end, is_leftwards = letters[0].start, letters[-1].end, False
    if not text.isascii():
        is_leftwards = bool(RIGHT_TO_LEFT.search(text))
        text = unicodedata.normalize("NFC", text) if any(map(unicodedata.combining, text)) else text
    if is_leftwards or end <= start or not text[-1].isalnum() or not text[0].isalnum():
        start, end = min([letter.start for letter in letters]), max([letter.end for letter in letters])
    box = Box(start, run.baseline - _ASCENT * run.size, end, run.baseline + _DESCENT * run.size)
    baseline = run.baseline
    if run.angle:
        back = rotation(run.angle)
        box, baseline = back.box(*box), back.point((start + end) / 2, baseline)[run.angle % 180 != 90]
    return Word(
        text,
        box,
        baseline,
        round(run.size, 2),
        line,
        piece.glued,
        run.bold,
        run.italic,
        face.monospace,
        face.math,
        is_leftwards,
        run.angle,
        "layer",
        float(UNKNOWN not in text),
        run.mark,
        run.artifact,
        face.name,
        run.colour,
    )


def _source(word: Word, page: PageWords) -> Literal["layer", "field", "annotation"]:
    if any(field.box.holds_middle_of(word.box) for field in page.fields if field.value):
        return "field"
    shown = (
        each.box for each in page.annotations if each.kind in ("text", "stamp") and word.text in each.text
    )
    return "annotation" if any(box.holds_middle_of(word.box) for box in shown) else "layer"


def _verdict(page: PageWords, sight: Sight) -> Verdict:
    if not page.words:
        has_ink = sight.has_ink(Box(0, 0, page.width, page.height))
        return "blank" if not has_ink else "hidden" if page.num_hidden else "absent"
    num_unknown = sum(len(word.text) for word in page.words if not word.confidence and not word.math)
    return (
        "unmapped" if num_unknown > _UNKNOWN_SHARE * sum(len(word.text) for word in page.words) else "sound"
    )


def _turn(lines: list[list[Piece]]) -> int:
    counts = [0, 0, 0, 0]
    for line in lines:
        run = line[0].letters[0].run
        counts[(round(run.angle / 90) - run.is_column) % 4] += sum(len(piece.letters) for piece in line)
    return -90 * counts.index(max(counts)) % 360 if max(counts) > _SIDEWAYS_SHARE * sum(counts) else 0
