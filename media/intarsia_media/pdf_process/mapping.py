"""Whether a font's letters are what the layer says they are."""

import re
import unicodedata

from intarsia_media.pdf_process.letters import UNKNOWN, Letter, Letters
from intarsia_media.pdf_process.typefaces import Typeface

# Office programs write these fonts' own codes, or those codes plus 0xF000.
_SYMBOL = dict(zip("abgdezhqiklmnxoprVstufcyw", "αβγδεζηθικλμνξοπρςστυφχψω", strict=True))
_SYMBOL |= {code.upper(): letter.upper() for code, letter in _SYMBOL.items() if code != "V"}
_SYMBOL |= dict(zip("-£¥¬®°±³´¶·¸¹º»ÖÎåò", "−≤∞←→°±≥×∂•÷≠≡≈√∈∑∫", strict=True))
_SYMBOL |= {same: same for same in " !%()+,./0123456789:;<=>?[]{|}"}
_WINGDINGS = dict(zip(" lmnopqruvx\x9f¡§¨Øàèûüýþ", " ●○■☐☐☐☐◆❖☒•○▪☐➢→➔✗✓☒☑", strict=True))
_WINGDINGS_2 = dict(zip(" OPQRST£\x97", " ✗✓☒☑☒☒☐•", strict=True))
_SYMBOL_FONTS = {r"wingdings.?2": _WINGDINGS_2, r"wingdings(?!.?3)": _WINGDINGS, r"symbol": _SYMBOL}

# Whether a letter rises above the small ones, and whether it hangs below the line.
_SHAPES = {
    **dict.fromkeys("acemnorsuvwx.-+=", (False, False)),
    **dict.fromkeys("bdhklABCDEFGHIKLMNOPRSTUVWXYZ!\"%&'?68", (True, False)),
    **dict.fromkeys("gpqy", (False, True)),
    **dict.fromkeys("j()[]", (True, True)),
}
_ENOUGH_SHAPES, _MISSHAPEN_SHARE = 8, 0.35  # shuffled letters get over half wrong
_ENOUGH_LETTERS, _ACCENTED_SHARE = 20, 0.7
_UNSPOKEN = "\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"


def check_mapping(layer: Letters) -> None:
    """Spells each letter as a reader would, or as UNKNOWN."""
    for face, letters in layer.by_face.items():
        samples = {letter.text: letter for letter in letters}
        table = next((t for name, t in _SYMBOL_FONTS.items() if re.search(name, face.name.lower())), {})
        if not table and (_is_misshapen(layer, face, samples) or _is_mojibake(letters, samples)):
            spellings = dict.fromkeys(samples, UNKNOWN)
        else:
            spellings = {text: spelt for text in samples if (spelt := _spelt(text, table)) != text}
        for letter in letters if spellings else ():
            letter.text = spellings.get(letter.text, letter.text)


def _spelt(text: str, table: dict[str, str]) -> str:
    if table and ("\uf000" <= text <= "\uf0ff" or (table is not _SYMBOL and text <= "\xff")):
        return table.get(chr(ord(text) & 0xFF), UNKNOWN).strip()
    if text in _UNSPOKEN:
        return ""
    if text == "\xad":  # a soft hyphen that is drawn is a hyphen
        return "-"
    # Ligatures, the joined forms of Arabic, and radicals that stand in for the letters they look like.
    if "\ufb00" <= text <= "\ufdff" or "\ufe70" <= text <= "\ufefc" or "\u2f00" <= text <= "\u2fd5":
        return unicodedata.normalize("NFKC", text).strip()
    return UNKNOWN if unicodedata.category(text) in ("Cc", "Co", "Cs") else text


def _is_misshapen(layer: Letters, face: Typeface, samples: dict[str, Letter]) -> bool:
    """Whether too many outlines are tall or deep where their letters are not."""
    known = {text: letter for text, letter in samples.items() if text in _SHAPES and letter.run.size}
    if len(known) < _ENOUGH_SHAPES or face.math:
        return False
    rises, depths = {}, {}
    for text, letter in known.items():
        if letter.run.angle % 90 or letter.run.is_column:
            return False
        ink, run = layer.ink(letter), letter.run
        rises[text], depths[text] = (
            (run.baseline - ink.top) / run.size,
            (ink.bottom - run.baseline) / run.size,
        )
    tall = 0.86 * sorted(rises.values())[-2]
    small = [rise for text, rise in rises.items() if text.islower()]
    if small and max(small) - min(small) < 0.06:  # a font of capitals, large or small
        known = {text: letter for text, letter in known.items() if not text.islower()}
    num_wrong = sum(_SHAPES[text] != (rises[text] > tall, depths[text] > 0.1) for text in known)
    return num_wrong > _MISSHAPEN_SHARE * max(len(known), _ENOUGH_SHAPES)


def _is_mojibake(letters: list[Letter], samples: dict[str, Letter]) -> bool:
    """Another alphabet's codes, taken for Latin-1, give words of nothing but accented letters."""
    if sum("\xc0" <= text <= "\xff" for text in samples) < _ENOUGH_SHAPES:
        return False
    alphabetic = [letter.text for letter in letters if letter.text.isalpha()]
    num_accented = sum("\xc0" <= text <= "\xff" for text in alphabetic)
    return num_accented > _ACCENTED_SHARE * max(len(alphabetic), _ENOUGH_LETTERS)
