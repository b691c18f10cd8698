"""A page as phrases, each with the label that stands beside or above it."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from intarsia_media.words import Box, PageWords
from intarsia_pipelines.catalogues.printed import is_month
from intarsia_pipelines.documents.layout.chunks import chunks_of
from intarsia_pipelines.documents.layout.lines import (
    Run,
    Token,
    are_level,
    are_spaced,
    around,
    is_number,
    overlap,
    pieces_of,
    tokens_of,
    usual_size,
)

LABEL_WORDS = 5
_NEAR_LINES = 5  # that are searched for a phrase's neighbours
_GAP_ABOVE, _FAR_BESIDE = 1.6, 8  # ems


@dataclass(eq=False, repr=False)
class Phrase:
    """Words on one line, with no wide gap among them."""

    run: Run
    page: PageWords
    prominence: float  # the logarithm of its size over the page's usual one
    text: str
    before: "Phrase | None" = None
    above: "Phrase | None" = None
    below: "Phrase | None" = None
    source: "Phrase | None" = None  # of its label
    is_label_sure: bool = False  # it has a colon, or is one of a row of headings
    is_source: bool = False  # of a sure label, or of a number's, a code's or a date's
    is_in_row: bool = False  # of a table: its line has words, and numbers side by side

    @property
    def label(self) -> str:
        return as_label(self.source.text) if self.source else ""

    @property
    def is_in_picture(self) -> bool:
        """On a page that has a text layer too."""
        return self.page.verdict == "sound" and self.run.tokens[0].word.source == "ocr"

    @property
    def stands_out(self) -> bool:
        """By its size, which OCR only estimates."""
        return not self.is_in_picture and self.prominence > (0.12 if self.page.verdict == "sound" else 0.35)

    def tokens(self, start: int, end: int) -> list[Token]:
        """Those that hold any of `text[start:end]`."""
        found, at = [], 0
        for token in _in_reading_order(self.run):
            at = self.text.index(token.text, at) + len(token.text)
            if at > start and at - len(token.text) < end:
                found.append(token)
        return found


def lines_of_phrases(page: PageWords) -> list[list[Phrase]]:
    """From the top down."""
    tokens = [Token.of(word, order) for order, word in enumerate(page.words) if word.text.strip()]
    em, lines = usual_size(tokens), list[list[Phrase]]()
    for whole in _on_baselines(pieces_of(token for token in tokens if not token.word.angle)):
        runs = chunks_of(whole, page.rules)[:: -1 if whole.is_rtl else 1]
        lines.append([Phrase(run, page, math.log(run.size / em), _text_of(run)) for run in runs])
    for at, line in enumerate(lines):
        near = [each for other in lines[max(0, at - _NEAR_LINES) : at + _NEAR_LINES] for each in other]
        has_numbers = any(is_number(one.text) and is_number(other.text) for one, other in pairwise(line))
        is_row = has_numbers and not all(map(_is_value, line))
        for phrase in line:
            phrase.before, phrase.above, phrase.is_in_row = _before(phrase, near), _over(phrase, near), is_row
            if phrase.above and not phrase.above.below:
                phrase.above.below = phrase
    _label(lines)
    return lines


def text_of(lines: list[list[Phrase]]) -> list[str]:
    """For a model, which sees no places: each value follows its label, wherever that stands."""
    joined = {phrase for line in lines for phrase in line if _is_one_with_label(phrase)}
    moved, texts = {phrase.source for phrase in joined}, []
    for line in lines:
        rest = [phrase for phrase in line if phrase not in moved and phrase not in joined]
        texts += [" | ".join(phrase.text for phrase in rest)] if rest else []
        texts += [f"{p.source.text.rstrip(' :：')}: {p.text}" for p in line if p in joined and p.source]
    return texts


def as_label(text: str) -> str:
    """Its last words, if they could name a value."""
    words = re.split(r"[:;|·•]\s", text.strip(" :：=#"))[-1].split()
    label = " ".join([word for word in words if not re.search(r"\d", word)][-LABEL_WORDS:])
    return label.strip(" :：,(-*%") if sum(map(str.isalpha, label)) > 1 or "°" in label else ""


def place_of(box: Box, page: PageWords) -> list[float]:
    """Left, top, right and bottom, as shares of the page that a viewer shows."""
    cos, sin = math.cos(math.radians(page.turn)), math.sin(math.radians(page.turn))
    width, height = (page.width, page.height) if abs(cos) > abs(sin) else (page.height, page.width)
    corners = [(x - page.width / 2, y - page.height / 2) for x in box[::2] for y in box[1::2]]
    xs = [(x * cos + y * sin) / width + 0.5 for x, y in corners]
    ys = [(y * cos - x * sin) / height + 0.5 for x, y in corners]
    return [round(min(max(edge, 0), 1), 4) for edge in (min(xs), min(ys), max(xs), max(ys))]


def box_of(tokens: list[Token]) -> Box:
    return around([token.word.box for token in tokens])


def _on_baselines(pieces: list[Run]) -> list[Run]:
    """A title may stand level with two lines, and does not join them."""
    groups: list[list[Run]] = []
    for piece in sorted(pieces, key=lambda piece: piece.baseline):
        if not groups or piece.baseline - groups[-1][0].baseline > 0.45 * min(piece.size, groups[-1][0].size):
            groups.append([])
        groups[-1].append(piece)
    return [Run(tokens_of(group)) for group in groups]


def _is_one_with_label(phrase: Phrase) -> bool:
    if not (source := phrase.source) or phrase.is_in_row:
        return False
    return phrase.is_label_sure or (source is phrase.before and _names(source) and _is_value(phrase))


def _in_reading_order(run: Run) -> list[Token]:
    return sorted(run.tokens, key=lambda token: token.order) if run.is_rtl else run.tokens


def _text_of(run: Run) -> str:
    tokens = _in_reading_order(run)
    return tokens[0].text + "".join(" " * are_spaced(a, b) + b.text for a, b in pairwise(tokens))


def _before(phrase: Phrase, near: list[Phrase]) -> Phrase | None:
    run = phrase.run
    side = -1 if any(each.run.is_rtl and are_level(each.run, run) for each in near) else 1
    beside = (p for p in near if are_level(p.run, run) and overlap(p.run, run) < 1 and p is not phrase)
    earlier = (each for each in beside if side * each.run.left < side * run.left)
    return max(earlier, key=lambda each: overlap(each.run, run), default=None)


def _over(phrase: Phrase, near: list[Phrase]) -> Phrase | None:
    run = phrase.run
    over = (each for each in near if overlap(each.run, run) > 0 and each.run.baseline < run.top + 1)
    nearest = max(over, key=lambda each: (round(each.run.baseline / 2), overlap(each.run, run)), default=None)
    return nearest if nearest and run.top - nearest.run.bottom < _GAP_ABOVE * run.size else None


def _has_digits(phrase: Phrase) -> bool:
    return bool(re.search(r"\d", re.sub(r"\d[\d.,]*\s?%", "", phrase.text)))  # a rate may be part of a label


def _is_value(phrase: Phrase) -> bool:
    """A number, a code or a date."""
    return _has_digits(phrase) and all(map(is_month, re.findall(r"(?<!\S)[^\W\d_]{4,}(?!\S)", phrase.text)))


def _asks(phrase: Phrase) -> bool:
    return phrase.text.endswith((":", "："))


def _is_open(phrase: Phrase) -> bool:
    """Whether it has no label of its own, and is none."""
    return not _asks(phrase) and not re.search(r"\w ?: ", phrase.text)


def _names(phrase: Phrase | None) -> bool:
    """Whether it could be a label that has no value yet."""
    return bool(phrase and as_label(phrase.text) and not _has_digits(phrase) and ": " not in phrase.text)


def _is_answered_below(label: Phrase, beside: Phrase) -> bool:
    """Whether the text far beside a label is only another column."""
    is_far = -overlap(label.run, beside.run) > _FAR_BESIDE * label.run.size
    return is_far and not _is_value(beside) and bool(label.below and _is_open(label.below))


def _under_headings(line: list[Phrase]) -> list[Phrase]:
    """A row of headings has a value under each. In a list of labels and values, the row above has one too."""
    heads = {p.above: p for p in line if p.above and _names(p.above) and _is_open(p) and not p.source}
    headed = [phrase for head, phrase in heads.items() if not head.source]
    num_values = sum(map(_is_value, headed))
    is_marked = len(headed) == len(line) > 1 and (len(line) > 2 or all(head.run.is_bold for head in heads))
    return headed if num_values > 1 or (num_values and is_marked) else []


def _label(lines: list[list[Phrase]]) -> None:
    """The surest signs go first, and a label that they use is not used again."""
    phrases = [phrase for line in lines for phrase in line if _is_open(phrase)]

    def give(phrase: Phrase, source: Phrase, is_sure: bool) -> None:
        if not (phrase.source or source.is_source or source.is_label_sure) and as_label(source.text):
            phrase.source, phrase.is_label_sure = source, is_sure
            source.is_source = is_sure or (_is_value(phrase) and source is phrase.before)

    for phrase in phrases:
        if (before := phrase.before) and _asks(before) and not _is_answered_below(before, phrase):
            give(phrase, before, True)
    for phrase in phrases:
        if phrase.above and _asks(phrase.above):
            give(phrase, phrase.above, True)
    for line in lines:
        for phrase in _under_headings(line):
            give(phrase, cast(Phrase, phrase.above), True)
    for phrase in phrases:
        is_better_above = _names(phrase.above) and not _names(phrase.before)
        if phrase.before and _is_value(phrase) and not _is_value(phrase.before) and not is_better_above:
            give(phrase, phrase.before, False)
    for phrase in phrases:
        before, above = phrase.before, phrase.above
        if before and _names(before) and -overlap(before.run, phrase.run) < _FAR_BESIDE * phrase.run.size:
            give(phrase, before, False)
        if above and _names(above) and len(above.text.split()) <= LABEL_WORDS:
            give(phrase, above, False)
        if before and _names(before):
            give(phrase, before, False)
