"""A page's text layer, letter by letter."""

import ctypes
import math
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.boxes import Matrix, rotation
from intarsia_media.pdf_process import calls
from intarsia_media.pdf_process.typefaces import Typeface, typeface_of
from intarsia_media.words import Box

NO_SPACE, GUESSED_SPACE, WRITTEN_SPACE = range(3)
UNKNOWN = "\ufffd"
EAST_ASIAN = re.compile("[\u2e80-\u9fff\uac00-\ud7af\uff00-\uffef]")

_LINE_END_HYPHEN = (2, 0xFFFE)  # as PDFium writes it
_CAPITAL_HEIGHT = 0.7  # of a font's size
_SLANT = 0.15


@dataclass(eq=False, slots=True)
class Run:
    """One text object. In its frame, x runs along its line and y down from it."""

    handle: int
    face: Typeface
    size: float
    angle: int
    frame: Matrix  # from the PDF's own space
    baseline: float
    bold: bool
    italic: bool
    colour: int
    mark: int
    artifact: bool
    is_painted: bool
    is_column: bool = False  # its letters stand upright, one below the other


@dataclass(eq=False, slots=True)
class Letter:
    text: str
    start: float  # along its run's line
    end: float
    run: Run
    index: int  # in PDFium's text page
    space: int  # before it


class Letters:
    def __init__(self, page: pdfium.PdfPage, shown: Matrix) -> None:
        """`shown` leads from the PDF's own space to the page as a viewer shows it."""
        self._layer, self._shown = page.get_textpage(), shown
        self._faces: dict[int, Typeface] = {}
        self._frames: dict[int, Matrix] = {}
        self.all = self._read()
        self.by_face: dict[Typeface, list[Letter]] = defaultdict(list)
        for letter in self.all:
            self.by_face[letter.run.face].append(letter)
        for face, letters in self.by_face.items():
            if face.is_drawn:
                self._measure(letters)
            if face.monospace and any(EAST_ASIAN.match(letter.text) for letter in letters):
                face.monospace = False  # all such fonts are

    def close(self) -> None:
        self._layer.close()

    def ink(self, letter: Letter) -> Box:
        """The box of its outline, in its run's frame."""
        box = calls.outputs(raw.FPDFText_GetCharBox, ctypes.c_double, 4, self._layer, letter.index)
        return letter.run.frame.box(box[0], box[2], box[1], box[3])

    def code(self, letter: Letter) -> int:
        """In its font, if it has no Unicode."""
        return int(raw.FPDFText_GetUnicode(self._layer, letter.index))

    def _read(self) -> list[Letter]:
        layer, indices = calls.address(self._layer.raw), range(self._layer.count_chars())
        box = (ctypes.c_float * 4)()
        box_address, letter_box, is_unmapped = (
            ctypes.addressof(box),
            calls.letter_box,
            calls.letter_is_unmapped,
        )
        letters: list[Letter] = []
        runs: dict[int, Run] = {}
        space = NO_SPACE
        for index, code in enumerate(map(calls.letter_code, repeat(layer), indices)):
            text = chr(code) if code <= sys.maxunicode else UNKNOWN
            if text.isspace() and calls.letter_is_generated(layer, index):
                space = space or GUESSED_SPACE
                continue
            if is_unmapped(layer, index):
                text = UNKNOWN
            elif text.isspace():
                space = WRITTEN_SPACE
                continue
            elif code in _LINE_END_HYPHEN:
                text = "-"
            elif 0xDC00 <= code < 0xE000 and letters and "\ud800" <= letters[-1].text < "\udc00":
                letters[-1].text = (
                    (letters[-1].text + text).encode("utf-16", "surrogatepass").decode("utf-16")
                )
                continue
            if not (handle := calls.letter_object(layer, index)):
                continue
            run = runs.get(handle) or runs.setdefault(handle, self._run(handle, index, text))
            letter_box(layer, index, box_address)
            left, top, right, bottom = box[:]
            a, _, c, _, e, _ = run.frame
            middle = (a * (left + right) + c * (top + bottom)) / 2 + e
            half = (abs(a * (right - left)) + abs(c * (top - bottom))) / 2
            if math.isfinite(middle + half + run.baseline + run.size):
                letters.append(Letter(text, middle - half, middle + half, run, index, space))
            space = NO_SPACE
        return letters

    def _run(self, handle: int, index: int, text: str) -> Run:
        drawn, font = ctypes.cast(handle, raw.FPDF_PAGEOBJECT), calls.object_font(handle)
        face = self._faces.get(font) or self._faces.setdefault(font, typeface_of(font))
        [size] = calls.outputs(raw.FPDFTextObj_GetFontSize, ctypes.c_float, 1, drawn)
        matrix = calls.matrix_of(raw.FPDFText_GetMatrix, self._layer, index).then(self._shown)
        a, b, c, d = (part * size if math.isfinite(part * size) else 0 for part in matrix[:4])
        angle, stretch = round(math.degrees(math.atan2(b, a))) % 360, math.hypot(a, b) or 1
        size, slant = abs(a * d - b * c) / stretch, (a * c + b * d) / stretch
        origin = self._origin(index)
        if is_column := bool(EAST_ASIAN.match(text)) and self._runs_down(handle, index, origin):
            angle = (angle + 90) % 360
        frame = self._frames.get(angle) or self._frames.setdefault(angle, self._shown.then(rotation(-angle)))
        mode = raw.FPDFTextObj_GetTextRenderMode(drawn)
        return Run(
            handle,
            face,
            size,
            angle,
            frame,
            baseline=frame.point(*origin)[1],
            bold=face.bold or mode == raw.FPDF_TEXTRENDERMODE_FILL_STROKE,
            italic=face.italic or slant > _SLANT * size,
            colour=calls.fill_colour(drawn),
            mark=raw.FPDFPageObj_GetMarkedContentID(drawn),
            artifact=_is_artifact(drawn),
            is_painted=mode not in (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP),
            is_column=is_column,
        )

    def _origin(self, index: int) -> list[float]:
        return calls.outputs(raw.FPDFText_GetCharOrigin, ctypes.c_double, 2, self._layer, index)

    def _runs_down(self, handle: int, index: int, origin: list[float]) -> bool:
        if calls.letter_object(calls.address(self._layer.raw), index + 1) != handle:
            return False
        (x, y), matrix = self._origin(index + 1), calls.matrix_of(raw.FPDFText_GetMatrix, self._layer, index)
        x, y = x - origin[0], y - origin[1]
        return abs(x * matrix.c + y * matrix.d) > abs(x * matrix.a + y * matrix.b)

    def _measure(self, letters: list[Letter]) -> None:
        """A Type 3 font's stated size may be any multiple of its real one."""
        samples = {letter.text: letter for letter in letters if letter.run.size}.values()
        heights = sorted((each.run.baseline - self.ink(each).top) / each.run.size for each in samples)
        factor = heights[len(heights) * 9 // 10] / _CAPITAL_HEIGHT if heights else 1
        if factor > 0 and not 0.5 < factor < 2:
            for run in {letter.run for letter in letters}:
                run.size *= factor


def _is_artifact(drawn: Any) -> bool:
    name, length = (ctypes.c_ushort * 16)(), ctypes.c_ulong()
    for index in range(raw.FPDFPageObj_CountMarks(drawn)):
        raw.FPDFPageObjMark_GetName(raw.FPDFPageObj_GetMark(drawn, index), name, 32, length)
        if bytes(name)[: length.value] == "Artifact\0".encode("utf-16-le"):
            return True
    return False
