"""Compares what the model read with the page's own text layer. Small models invent numbers and skip text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.model.doctags import Box, Word

MUCH_SHARE = 0.2
MUCH_WORDS = 5
MAX_ODD_NUMBERS = 100
_INVENTED = 0.05
_WHOLE_PAGE_SHARE = 0.7
_SAMPLE = 12  # letters in a row, which seldom agree by chance

# The model spells a formula in LaTeX, and does not copy a picture's labels.
_NOT_COPIED = ("formula", "picture", "chart")
_DASH = r"[-\u2010-\u2015\u2212]"
_MINUS = rf"(?<![^\s(\[=]){_DASH}"  # unlike the dash of 3-9 or F-16
_NUMBER = re.compile(rf"(?:{_MINUS})?\d+(?:[.,]\d+)*")
_DIGITS = re.compile(r"\d+")
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W_\u2e80-\u9fff]+")  # Chinese and Japanese have no spaces


def compare(answer: str, is_doctags: bool, layer: list[Word]) -> tuple[list[str], float]:
    """The answer's numbers that the layer lacks, and the share of the layer that it misses, if much."""
    if not layer:
        return [], 0
    layer_text = "".join(word.text for word in layer)
    copied = answer
    if is_doctags:
        layer = _to_be_copied(answer, layer)
        for element in doctags.elements(answer):
            copied = copied.replace(element.text, " ") if element.tag in _NOT_COPIED else copied
        answer, copied = doctags.plain(answer), doctags.plain(copied)
    odd_numbers = numbers_lacking(copied, layer_text)
    wanted = count_words("".join(word.text for word in layer))
    num_missing = (wanted - count_words(answer)).total()
    is_much = num_missing >= max(MUCH_WORDS, MUCH_SHARE * wanted.total())
    return odd_numbers, num_missing / wanted.total() if is_much else 0


def invented_share(answer: str, layer: list[Word]) -> float:
    """Of the answer's words, those that the page lacks, if they are many."""
    for element in doctags.elements(answer):
        answer = answer.replace(element.text, " ") if element.tag in _NOT_COPIED else answer
    written, letters = count_words(doctags.plain(answer)), _letters("".join(word.text for word in layer))
    num_lacking = sum(count for word, count in written.items() if word not in letters)
    return num_lacking / written.total() if num_lacking >= max(MUCH_WORDS, _INVENTED * written.total()) else 0


def numbers_lacking(text: str, other: str) -> list[str]:
    """Those of the text that the other lacks."""
    text, other = (unicodedata.normalize("NFKC", each) for each in (text, other))
    numbers = dict.fromkeys(_NUMBER.findall(text))
    return [number for number in numbers if not _has_number(other, number)][:MAX_ODD_NUMBERS]


def unread_text(answer: str, is_doctags: bool, layer: list[Word]) -> str:
    """The layer's lines that the answer lacks, as paragraphs in DocTags.

    It must have half of a line's letters and all of its numbers. Rows are often alike, so what is found
    for one line is used up.
    """
    if is_doctags:
        layer, answer = _to_be_copied(answer, layer), doctags.plain(answer)
    read, numbers = _letters(answer), _count_digit_runs(answer)
    used: Counter[str] = Counter()
    blocks: list[list[Word]] = [[]]
    for line in _lines(layer):
        text = "".join(word.text for word in line)
        letters, wanted = _letters(text), _count_digit_runs(text)
        samples = [letters[at : at + _SAMPLE] for at in range(max(1, len(letters) - _SAMPLE + 1))]
        found = [sample for sample in samples if read.count(sample) > used[sample]]
        if 2 * len(found) >= len(samples) and wanted <= numbers:
            used.update(set(found))
            numbers -= wanted
            blocks.append([])
        elif (above := blocks[-1]) and abs(line[0].top - above[-1].bottom) < line[0].bottom - line[0].top:
            above += line
        else:
            blocks.append(line)
    texts = (("".join(word.text for word in block).strip(), block) for block in blocks if block)
    return "\n".join(doctags.paragraph(text, Box.around(block)) for text, block in texts)


def count_words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _to_be_copied(answer: str, layer: list[Word]) -> list[Word]:
    boxes = (element.box for element in doctags.elements(answer) if element.tag in _NOT_COPIED)
    # A model that calls nearly the whole page a picture has not read it.
    skipped = [box for box in boxes if (box.right - box.left) * (box.bottom - box.top) < _WHOLE_PAGE_SHARE]
    return [word for word in layer if not any(box.holds(word) for box in skipped)]


def _lines(layer: list[Word]) -> Iterator[list[Word]]:
    start = 0
    for end, word in enumerate(layer, 1):
        if word.text.endswith("\n") or end == len(layer):
            yield layer[start:end]
            start = end


def _letters(text: str) -> str:
    return "".join(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _count_digit_runs(text: str) -> Counter[str]:
    return Counter(_DIGITS.findall(unicodedata.normalize("NFKC", text)))


def _has_number(text: str, number: str) -> bool:
    """As a whole number: 0.95 is not in 0.953, nor 136 in 1,136, nor 5 in -5. Digits may be spaced."""
    is_signed = not number[0].isdigit()
    before = rf"{_DASH}\s?" if is_signed else rf"(?<!\d)(?<!\d[.,])(?<!{_MINUS})"
    digits = " ?".join(map(re.escape, number[is_signed:]))
    return bool(re.search(rf"{before}{digits}(?!\d|[.,]\d)", text))
