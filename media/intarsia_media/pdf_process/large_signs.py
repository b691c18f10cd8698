"""TeX's font of large brackets, sums and roots, whose letters often have no Unicode."""

import re

from intarsia_media.pdf_process.letters import UNKNOWN, Letter, Letters

FONT = re.compile(r"(?i)^(cm|lm|r?[tp]x)ex\d*$|MathExtension")
_BY_CODE = (
    "()[]⌊⌋⌈⌉{}⟨⟩|‖/\\()()[]⌊⌋⌈⌉{}⟨⟩/\\()[]⌊⌋⌈⌉{}⟨⟩/\\/\\⎛⎞⎡⎤⎣⎦⎢⎥⎧⎫⎩⎭⎨⎬⎪⏐"
    "⎝⎠⎜⎟⟨⟩⨆⨆∮∮⨀⨀⨁⨁⨂⨂∑∏∫⋃⋂⨄⋀⋁∑∏∫⋃⋂⨄⋀⋁∐∐ˆˆˆ˜˜˜[]⌊⌋⌈⌉{}√√√√√"
)
_AXIS = 0.25  # of a font's size: the height above the baseline on which such a sign is centred


def settle(layer: Letters, letters: list[Letter]) -> None:
    """Spells them, and puts them on their line: each hangs from a baseline of its own, far above it."""
    for letter in letters:
        if letter.text in (UNKNOWN, "\0") and (code := layer.code(letter)) < len(_BY_CODE):
            letter.text = _BY_CODE[code]
    for run, letter in {letter.run: letter for letter in letters if letter.text not in "ˆ˜"}.items():
        ink = layer.ink(letter)
        if ink.bottom - run.baseline > run.size / 2:
            run.baseline = (ink.top + ink.bottom) / 2 + _AXIS * run.size
