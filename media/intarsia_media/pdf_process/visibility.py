"""Which words a reader sees: those that change the page's pixels when they are drawn.

That one test finds text that is invisible, the colour of its ground, covered, clipped, off the page or in a
hidden layer.
"""

from collections import defaultdict
from collections.abc import Iterable

import pypdfium2 as pdfium
from PIL import Image, ImageChops
from pypdfium2 import raw

from intarsia_media.boxes import around, overlaps, pixels, rotation
from intarsia_media.pdf_process import calls
from intarsia_media.pdf_process.letters import Letter, Letters
from intarsia_media.pdf_process.lines import Piece
from intarsia_media.words import Box

_SIDE, _LONGEST_SIDE = 900, 3000  # pixels; the second is for a large sheet with small print
_CONTRAST = 12  # of 255, in any colour
_STANDS_OUT = [255 * (shade > _CONTRAST) for shade in range(256)] * 3
_TINY = 2  # points on an A4 page, or less on a smaller one
_MAX_LAYERS = 6
_SAME_PLACE = 0.15  # font sizes


class Sight:
    def __init__(self, page: pdfium.PdfPage, texts: list[int]) -> None:
        """`texts` are all the page's text objects."""
        self._page = page
        width, height = page.get_size()
        side = max(width, height, 1)
        self._scale = min(max(_SIDE / side, 1), _LONGEST_SIDE / side)
        self._size = max(round(width * self._scale), 1), max(round(height * self._scale), 1)
        self._tiny = _TINY * min(side / 842, 1)
        self._ground = self._draw(without=texts)

    def has_ink(self, box: Box) -> bool:
        """Whether anything but text and a plain ground is drawn there."""
        part = self._ground.crop(pixels(box, self._scale, self._size))
        shades = part.convert("L").getextrema() if part.width and part.height else (0, 0)
        return bool(shades[1] - shades[0] > _CONTRAST)  # type: ignore[operator]

    def unseen(self, layer: Letters, lines: list[list[Piece]]) -> tuple[list[Piece], set[Letter]]:
        """The words that do not show, and the letters that only repeat one beneath them."""
        probes = [[_probe(layer, piece) for piece in line] for line in lines]
        rivals = defaultdict(list)
        for one, other in overlaps(list(map(around, probes))):
            rivals[max(one, other)].append(min(one, other))
        # Lines that overlap are drawn apart, or each would vouch for the other.
        depths: list[int] = []
        for at in range(len(lines)):
            taken = {depths[rival] for rival in rivals.get(at, ())}
            depths.append(min(set(range(_MAX_LAYERS)) - taken, default=_MAX_LAYERS))
        objects: dict[int, set[int]] = defaultdict(set)
        for depth, line in zip(depths, lines, strict=True):
            objects[depth].update({letter.run.handle for piece in line for letter in piece.letters})
        # An object that PDFium took for a repeat is in no line. It may be the one that shows, so it stays.
        listed, hidden = set().union(*objects.values()), []
        for depth, drawn in objects.items():
            change = ImageChops.difference(self._draw(without=listed - drawn), self._ground)
            for at in (at for at in range(len(lines)) if depths[at] == depth):
                hidden += [
                    p for p, box in zip(lines[at], probes[at], strict=True) if not self._shows(p, box, change)
                ]
        contested, gone = sorted({*rivals, *(at for each in rivals.values() for at in each)}), set(hidden)
        return hidden, _repeats(piece for at in contested for piece in lines[at] if piece not in gone)

    def _shows(self, piece: Piece, probe: Box, change: Image.Image) -> bool:
        run = piece.letters[0].run
        ink = change.crop(pixels(probe, self._scale, self._size))
        if run.size < self._tiny or not (found := ink.getbbox() and ink.point(_STANDS_OUT).getbbox()):
            return False
        if len(piece.letters) < 3 or run.angle or not piece.letters[1].text.isalnum():
            return True
        # A cover may leave the tips of a word showing.
        return found[2] - found[0] > 0.3 * ink.width and found[3] - found[1] > 0.25 * ink.height

    def _draw(self, without: Iterable[int]) -> Image.Image:
        bitmap = pdfium.PdfBitmap.new_native(*self._size, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *self._size)
        for handle in without:
            calls.set_active(handle, False)
        raw.FPDF_RenderPageBitmap(bitmap, self._page, 0, 0, *self._size, 0, 0)
        for handle in without:
            calls.set_active(handle, True)
        return Image.frombytes("RGB", self._size, bitmap.buffer, "raw", "BGRX", bitmap.stride)


def _probe(layer: Letters, piece: Piece) -> Box:
    """Where its ink must be, and its neighbours' is not."""
    letters, run = piece.letters, piece.letters[0].run
    if len(letters) > 1 and not run.face.math and (letters[0].text.isalnum() or letters[1].text.isalnum()):
        start, end = min(letters[0].start, letters[-1].start), max(letters[0].end, letters[-1].end)
        inset = min(0.15 * run.size, (end - start) / 4)
        box = Box(start + inset, run.baseline - 0.6 * run.size, end - inset, run.baseline)
    else:
        box = around(map(layer.ink, letters))
    return rotation(run.angle).box(*box) if run.angle else box


def _repeats(pieces: Iterable[Piece]) -> set[Letter]:
    """Text is drawn twice to look bold, or to have a shadow."""
    places: dict[tuple[str, int], list[Letter]] = defaultdict(list)
    repeats = set()
    for piece in pieces:
        for letter in piece.letters:
            run, reach = letter.run, _SAME_PLACE * letter.run.size
            row = round(run.baseline / run.size)
            near = (other for each in (row - 1, row, row + 1) for other in places[letter.text, each])
            if any(abs(o.start - letter.start) < reach > abs(o.run.baseline - run.baseline) for o in near):
                repeats.add(letter)
        for letter in piece.letters:
            places[letter.text, round(letter.run.baseline / letter.run.size)].append(letter)
    return repeats
