"""Stand-ins for the fonts that a PDF does not embed, and the letters that none of them has."""

import ctypes
import re
import sys
import unicodedata
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.pdf_process.appearances import appearances

# Some builds of PDFium add a style other than "Regular" to the name.
_FALLBACKS = (b"DejaVu Sans", b"DejaVu Sans Book", b"Liberation Sans")
_INVISIBLE = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)  # such as a scan's OCR
_MAX_SHOWN = 8
_SIGNS = ("Sm", "Sc", "Pd")  # Unicode's classes for mathematics, currencies and dashes
_MARKS = "☐☑☒✓✔✕✖✗✘′″℃℉"
_STANDARD_FONT = re.compile(
    r"(Helvetica|Arial|Times(NewRoman)?|Courier(New)?|Symbol|ZapfDingbats)(PS)?"
    r"[-,]?(Roman|Bold|Italic|Oblique)*(MT)?"
)


class Fonts(pdfium.PdfSysfontBase):  # type: ignore[misc]
    """For a letter that a font lacks PDFium tries Helvetica, and its own has only Western European ones.

    So that request, and no other, is given a fuller font of the system's.
    """

    _is_falling_back = False

    def MapFont(self, this: Any, *wanted: Any) -> Any:
        found = super().MapFont(this, *wanted)
        for name in _FALLBACKS if self._is_falling_back else ():
            found = found or self.GetFont(this, name)
        return found

    def complete(self, page: pdfium.PdfPage) -> tuple[str, str] | None:
        """Loads the page's fallbacks. Returns a font whose letters would still be lost, and a few of them."""
        missing: dict[str, str] = {}
        characters = _substituted_characters(page)
        self._is_falling_back = True
        for font, code, is_unicode in characters:
            letter = chr(min(code, sys.maxunicode))
            # A code that is not Unicode is a glyph's number in the absent font, and draws another letter.
            if raw.FPDFFont_GetGlyphPath(font, code, 12) or not _is_needed(letter, font, is_unicode):
                continue
            if is_unicode or not _is_undefined_byte(font, code):
                name = _name(font)
                missing[name] = (missing.get(name, "") + (letter if is_unicode else "?"))[:_MAX_SHOWN]
        self._is_falling_back = False
        return next(iter(missing.items()), None)

    def complete_annotations(
        self, page: pdfium.PdfPage, flat: pdfium.PdfPage, held: ExitStack
    ) -> tuple[str, str] | None:
        """The same for fields and comments, which are a part of `flat`. Their fallbacks last while `held`."""
        if missing := self.complete(flat):
            return missing
        letters = {chr(code) for _, code, is_unicode in _substituted_characters(flat) if is_unicode}
        foreign = [letter for letter in letters if not _is_western(letter)]
        for objects, value in appearances(page, held):
            texts = [each for each in objects if raw.FPDFPageObj_GetType(each) == raw.FPDF_PAGEOBJ_TEXT]
            fonts = [raw.FPDFTextObj_GetFont(text) for text in texts if _is_substituted(text)]
            self._is_falling_back = True
            for font in {_address(font): font for font in fonts}.values():
                for letter in foreign:
                    raw.FPDFFont_GetGlyphPath(font, ord(letter), 12)
            self._is_falling_back = False
            # Where PDFium writes a field's value out, it leaves out what the font has no code for.
            if len(fonts) == len(texts) and (fonts or not objects):
                shown = unicodedata.normalize("NFKC", "".join(letters))
                lost = (each for each in value if each not in letters and each not in shown)
                if needed := "".join(each for each in lost if not _is_western(each) and _has_meaning(each)):
                    return _name(fonts[0]) if fonts else "of a form field", needed[:_MAX_SHOWN]
        return None


def _is_needed(letter: str, font: Any, is_unicode: bool) -> bool:
    """PDFium has the two standard fonts of symbols, but does not find every glyph of theirs by its letter."""
    if letter.isalnum():
        return True
    is_at_risk = is_unicode and not _is_western(letter) and _name(font) not in ("Symbol", "ZapfDingbats")
    return is_at_risk and _has_meaning(letter)


def _has_meaning(letter: str) -> bool:
    """A page says the same without an ornament or a bullet."""
    return letter.isalnum() or letter in _MARKS or unicodedata.category(letter) in _SIGNS


def _is_western(letter: str) -> bool:
    return bool(letter.encode("cp1252", "ignore"))


def _is_undefined_byte(font: Any, code: int) -> bool:
    """Whether a code that is not Unicode is a gap in a standard font's encoding, which no viewer draws."""
    # Each such font has a digit or a tick, which is not found if its codes are glyphs' numbers.
    has_encoding = any(raw.FPDFFont_GetGlyphPath(font, ord(each), 12) for each in "0\u2713")
    return 128 <= code < 256 and has_encoding and bool(_STANDARD_FONT.fullmatch(_name(font)))


def _substituted_characters(page: pdfium.PdfPage) -> Iterable[tuple[Any, int, bool]]:
    """Each distinct one in a font that is not embedded: the font, the code, and whether that is Unicode."""
    texts = [text for text in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]) if _is_substituted(text)]
    if not texts:
        return ()
    # The text layer skips a text of no width, which one missing letter is. An outline gives it some.
    empty = [text for text in texts if _is_filled_and_empty(text)]
    _set_mode(empty, raw.FPDF_TEXTRENDERMODE_STROKE)
    layer = page.get_textpage()
    _set_mode(empty, raw.FPDF_TEXTRENDERMODE_FILL)
    fonts, found = {_address(text.raw): raw.FPDFTextObj_GetFont(text) for text in texts}, {}
    for index in range(layer.count_chars()):
        if font := fonts.get(_address(raw.FPDFText_GetTextObject(layer, index))):
            code = raw.FPDFText_GetUnicode(layer, index)
            found[_address(font), code] = font, code, not raw.FPDFText_HasUnicodeMapError(layer, index)
    layer.close()
    return found.values()


def _is_substituted(text: Any) -> bool:
    font, size = raw.FPDFTextObj_GetFont(text), ctypes.c_size_t()
    if raw.FPDFTextObj_GetTextRenderMode(text) in _INVISIBLE or raw.FPDFFont_GetIsEmbedded(font):
        return False
    raw.FPDFFont_GetFontData(font, None, 0, size)
    return size.value > 0  # a Type 3 font has no file: the PDF itself draws its letters


def _is_filled_and_empty(text: pdfium.PdfObject) -> bool:
    left, _, right, _ = text.get_bounds()
    return bool(left == right and raw.FPDFTextObj_GetTextRenderMode(text) == raw.FPDF_TEXTRENDERMODE_FILL)


def _set_mode(texts: Iterable[pdfium.PdfObject], mode: int) -> None:
    for text in texts:
        raw.FPDFTextObj_SetTextRenderMode(text, mode)
        raw.FPDFPageObj_SetStrokeWidth(text, 1)
        raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)  # has it measured again


def _name(font: Any) -> str:
    name = ctypes.create_string_buffer(128)
    raw.FPDFFont_GetBaseFontName(font, name, len(name))
    return repr(name.value)[2:-1] or "with no name"


def _address(pointer: Any) -> int | None:
    return ctypes.cast(pointer, ctypes.c_void_p).value
