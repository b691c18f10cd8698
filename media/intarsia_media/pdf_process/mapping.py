"""Whether a font's letters are what the layer says they are."""

import re
import unicodedata
from statistics import median
from string import ascii_uppercase

from intarsia_media.pdf_process import large_signs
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

# Whether an outline rises above the small letters', and whether it floats, stands on the line or hangs below.
_TALL = dict.fromkeys("acemnorsuvwxgpqy.,-", False) | dict.fromkeys(
    "bdhklj!\"%&'?68()[]" + ascii_uppercase, True
)
_FOOT = {
    **dict.fromkeys("\"'-^", -1),
    **dict.fromkeys("abcdehiklmnorstuvwxABCDEFGHIKLMNOPRSTUVWXYZ.!?&01268", 0),
    **dict.fromkeys("gjpqy()[]", 1),
}
_OFF_THE_LINE = 0.1  # of a font's size
_FEWEST_WRONG, _WRONG_SHARE = 3, 0.35  # shuffled letters get over half wrong
_ENOUGH_LETTERS, _ACCENTED_SHARE = 20, 0.7
_TEX_MATH = re.compile(r"(?i)^cm(mi|sy)|^LMMath(Italic|Symbols)")
_NOT_IN_MATH = re.compile("(?![§¬°±µ¶·×÷])[\xa1-\xff]")
_LIGATURE_ENDS = {"f": 1.6, "h": 1.8, "i": 1.8, "l": 1.8}  # and the least width, in that of the letter
_UNSPOKEN = "\u200b\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2060\ufeff"


def check_mapping(layer: Letters) -> None:
    """Spells each letter as a reader would, or as UNKNOWN."""
    for face, letters in layer.by_face.items():
        if large_signs.FONT.search(face.name):
            large_signs.settle(layer, letters)
        samples = {letter.text: letter for letter in letters}
        table = next((t for name, t in _SYMBOL_FONTS.items() if re.search(name, face.name.lower())), {})
        if not table and (_is_misshapen(layer, face, samples) or _is_mojibake(letters, samples)):
            spellings = dict.fromkeys(samples, UNKNOWN)
        else:
            spellings = {text: spelt for text in samples if (spelt := _spelt(text, table)) != text}
        if _TEX_MATH.search(face.name):  # some programs give its Greek letters the codes of Latin-1
            spellings |= {text: UNKNOWN for text in samples if _NOT_IN_MATH.match(text)}
        for letter in letters if spellings else ():
            letter.text = spellings.get(letter.text, letter.text)
        for letter in _cut_ligatures(letters) if not (face.monospace or face.is_drawn) else ():
            letter.text = UNKNOWN


def _cut_ligatures(letters: list[Letter]) -> list[Letter]:
    """Some layers give "fi" or "Th" as its last letter alone, which is then twice as wide as its like."""

    def width(letter: Letter) -> float:
        return (letter.end - letter.start) / (letter.run.size or 1)

    widths = [(at, each.text, width(each)) for at, each in enumerate(letters) if each.text in _LIGATURE_ENDS]
    usual = {end: median([w for _, text, w in widths if text == end] or [0]) for end in _LIGATURE_ENDS}
    found = []
    for at, text, own in widths:
        if 0 < _LIGATURE_ENDS[text] * usual[text] < own < 3.5 * usual[text] and not letters[at].run.angle:
            letter = letters[at]
            near = [x for x in letters[max(at - 1, 0) : at + 2] if x is not letter]
            is_spelt_out = any(abs(x.start - letter.start) < 0.01 for x in near)  # its letters share a box
            found += [letter] * (not is_spelt_out)
    return found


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
    rises, feet = {}, {}
    for text, letter in samples.items():
        run = letter.run
        if (
            (text in _TALL or text in _FOOT)
            and run.size
            and not (run.angle % 90 or run.is_column or face.math)
        ):
            ink = layer.ink(letter)
            rises[text], depth = (run.baseline - ink.top) / run.size, (ink.bottom - run.baseline) / run.size
            feet[text] = (depth > _OFF_THE_LINE) - (depth < -_OFF_THE_LINE)
    small = [rise for text, rise in rises.items() if text.islower()]
    is_capitals = len(small) > 3 and max(small) - min(small) < 0.06  # large or small ones, for all letters
    texts = [text for text in rises if rises[text] and not (is_capitals and text.islower())]
    heights = sorted(rises[text] for text in texts if not feet[text] and rises[text] > 0.3) or [0]
    tall = 0.84 * heights[len(heights) * 4 // 5]
    wrong = {text for text in texts if _FOOT.get(text, feet[text]) != feet[text]}
    if heights[0] < tall:  # or else there is nothing to tell heights by
        wrong |= {text for text in texts if _TALL.get(text, rises[text] > tall) != (rises[text] > tall)}
    return len(wrong) >= _FEWEST_WRONG and len(wrong) > _WRONG_SHARE * len(texts)


def _is_mojibake(letters: list[Letter], samples: dict[str, Letter]) -> bool:
    """Another alphabet's codes, taken for Latin-1, give words of nothing but accented letters."""
    if sum("\xc0" <= text <= "\xff" for text in samples) < _FEWEST_WRONG:
        return False
    alphabetic = [letter.text for letter in letters if letter.text.isalpha()]
    num_accented = sum("\xc0" <= text <= "\xff" for text in alphabetic)
    return num_accented > _ACCENTED_SHARE * max(len(alphabetic), _ENOUGH_LETTERS)
