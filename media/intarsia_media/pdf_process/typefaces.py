"""What a font looks like, by its name, its descriptor and its own tables."""

import ctypes
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pypdfium2 import raw

from intarsia_media.pdf_process.calls import string

_BOLD = re.compile(
    r"(?i:bold|black|heavy|demi)|Medi(?!um)|^(CM|SF|EC)(SS)?BX|^CMB\d|^CMMIB|[-,.]Bd?(It?)?$|TBI?$"
)
_ITALIC = re.compile(r"(?i:ital|oblique|slant)|^(CM|SF|EC)(BX)?(TI|SL|MI)|[-,.]\w*It$|[-,.]B?I$|TB?I$")
_MONOSPACE = re.compile(
    r"(?i:mono(?!type)|courier|consol|menlo|monaco|typewriter)|NimbusMon|^(CM|SF|EC|tx)(TT|tt)"
)
_MATH = re.compile(
    r"(?i:math|^(cm|lm)(mi|b?sy|ex)|^ms[ab]m|^eu[fsre][mbx]|^r?[tp]x(mi|sy|ex)|^rsfs|^mt-?(mi|sy|ex)|^euclid)"
    r"|^MT ?Extra|^STIX(Size|Integrals)"
)
_FIXED_PITCH, _ITALIC_FLAG, _FORCE_BOLD = 1, 1 << 6, 1 << 18


@dataclass(eq=False)
class Typeface:
    name: str
    bold: bool
    italic: bool
    monospace: bool
    math: bool
    is_embedded: bool
    is_drawn: bool  # a Type 3 font, whose letters the PDF draws at any scale that it likes


def typeface_of(handle: int) -> Typeface:
    font = ctypes.cast(handle, raw.FPDF_FONT)
    name = re.sub(r"^[A-Z]{6}\+", "", string(raw.FPDFFont_GetBaseFontName, font, encoding="utf-8"))
    flags, size = max(raw.FPDFFont_GetFlags(font), 0), ctypes.c_size_t()
    raw.FPDFFont_GetFontData(font, None, 0, size)
    is_embedded = raw.FPDFFont_GetIsEmbedded(font) == 1
    style = _own_style(font, size) if is_embedded else 0
    return Typeface(
        name,
        bold=bool(_BOLD.search(name) or flags & _FORCE_BOLD or style & 1),
        italic=bool(_ITALIC.search(name) or flags & _ITALIC_FLAG or style & 2),
        monospace=bool(_MONOSPACE.search(name) or flags & _FIXED_PITCH),
        math=bool(_MATH.search(name)),
        is_embedded=is_embedded,
        is_drawn=not size.value,
    )


def _own_style(font: Any, size: ctypes.c_size_t) -> int:
    """A TrueType font's `macStyle`. Some printer drivers name their fonts only F1, F2 and so on."""
    data = (ctypes.c_uint8 * size.value)()
    raw.FPDFFont_GetFontData(font, data, len(data), size)
    with suppress(struct.error):
        kind, num_tables = struct.unpack_from(">4sH", data)
        for table in range(num_tables if kind in (b"\0\1\0\0", b"true", b"OTTO") else 0):
            tag, _, offset = struct.unpack_from(">4sII", data, 12 + 16 * table)
            if tag == b"head":
                return int(struct.unpack_from(">H", data, offset + 44)[0])
    return 0
