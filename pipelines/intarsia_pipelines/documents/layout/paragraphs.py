"""Turns the lines of one column into paragraphs, headings, lists, formulas and code."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from statistics import median

from intarsia_media.words import SURE
from intarsia_pipelines.documents.blocks import BOLD, CODE, ITALIC, TICKED, UNTICKED, Block, Kind, Span
from intarsia_pipelines.documents.layout.formulas import formula_at, formula_block
from intarsia_pipelines.documents.layout.lines import (
    BOXES,
    BULLETS,
    Run,
    Token,
    are_spaced,
    around,
    is_marker,
    is_number,
    is_rtl,
    is_scanned,
    share,
    tokens_of,
)
from intarsia_pipelines.documents.layout.spans import Speller, in_logical_order, shift_of

CAPTION = re.compile(
    r"(?i)(?:tab(?:le|elle|leau|la|\.)|fig(?:ure|ura|\.)?|abb(?:ildung|\.)|listing|algorithm|exhibit|chart|[图表])"
    r" ?[A-Z]?\d+(?:[.-]\d+)*(?:[.:]| [-–—|]| (?-i:[A-Z])|$)"
)
SENTENCE_END = re.compile(r"[.!?:。！？؟][\"'”’)\]]*\d*$")
_SECTION = re.compile(r"\d{1,2}(?:\.\d{1,2})+\.? \D")
_CODE_LINE = re.compile(
    r"[;{}]$|^(?:def|class|for|if|while|elif|else|try)\b.*:$"
    r"|^(?:import|return|#include|\$ |>>> )|\w\(.*\)$| = "
)
_UNSURE_SHARE = 0.35  # of a paragraph's letters: more is handwriting, or print that OCR cannot read


@dataclass(frozen=True)
class Style:
    """Of a page's body text."""

    em: float
    speller: Speller
    is_bold: bool = False
    is_typed: bool = False
    font: str = ""


@dataclass
class _Paragraph:
    lines: list[Run]
    marker: Token | None = None


class Column:
    def __init__(self, lines: Sequence[Run], style: Style, edges: tuple[float, float]) -> None:
        self._lines, self._style = lines, style
        self._left, self._right = edges
        tokens = tokens_of(lines)
        self._is_rtl = is_rtl(tokens)
        self._slack = 0.3 if is_scanned(tokens) else 0.07  # of a size, which OCR only estimates
        steps = sorted(
            (b.baseline - a.baseline) / b.size for a, b in pairwise(lines) if self._match_in_size(a, b)
        )
        steps = [step for step in steps if step > 0.8]
        self._leading = min(steps[len(steps) // 3], 2.4) if steps else 1.2  # in ems
        self._indents: list[float] = []  # of the open lists

    def blocks(self) -> Iterator[Block]:
        lines, at = self._lines, 0
        paragraph: _Paragraph | None = None
        while at < len(lines):
            if (end := self._code_at(at)) > at:
                special = code_block(lines[at:end])
            elif (end := formula_at(lines, at, self._left, self._right)) > at:
                special = formula_block(lines[at:end])
            else:
                special, end = None, at + 1
            if paragraph and (special or not self._extend(paragraph, lines[at])):
                yield self._block(paragraph)
                paragraph = None
            if special:
                yield special
            elif not paragraph:
                paragraph = _Paragraph([lines[at]], self._marker_of(lines[at]))
            at = end
        if paragraph:
            yield self._block(paragraph)

    def _marker_of(self, line: Run) -> Token | None:
        """A star that stands alone begins a footnote."""
        marker = _marker_of(line)
        is_note = marker and marker.text == "*" and sum(x.tokens[0].text == "*" for x in self._lines) < 2
        return None if is_note else marker

    def _start(self, run: Run | Token) -> float:
        """Its indent."""
        return self._right - run.right if self._is_rtl else run.left - self._left

    def _room(self, line: Run) -> float:
        """What is free at its end."""
        return line.left - self._left if self._is_rtl else self._right - line.right

    def _match_in_size(self, one: Run, other: Run) -> bool:
        return abs(one.size - other.size) <= self._slack * max(one.size, other.size)

    def _extend(self, paragraph: _Paragraph, line: Run) -> bool:
        """Adds the line, if it belongs there."""
        last, em = paragraph.lines[-1], line.size
        first, text = in_logical_order(line)[0], last.text
        step = (line.baseline - last.baseline) / em
        runs_on = _runs_on(last, line)
        is_full = self._room(last) < first.right - first.left + 1.5 * em and last.right - last.left > 12 * em
        has_ended = bool(SENTENCE_END.search(text))
        is_marked = self._marker_of(line) is not None
        old, new = last.tokens[-1].element, line.tokens[-1].element
        if not (old == new >= 0 and line.tokens[-1].role and not is_marked and step < 2.5):
            is_cut_short = is_full and not has_ended
            if old != new and min(old, new) >= 0 and not (is_cut_short and runs_on):
                return False
            leading = self._leading if runs_on or is_cut_short else min(self._leading, 1.7)
            if not self._match_in_size(last, line) or step > max(leading, 1.15) + 0.3 + 0.25 * runs_on:
                return False
            # A line of a paragraph may begin with a dash, or with a number and the sentence's stop.
            if is_marked and (paragraph.marker or not is_cut_short or first.text in BULLETS[:-4] + BOXES):
                return False
            if last.is_bold != line.is_bold and not (is_cut_short and (runs_on or len(paragraph.lines) > 1)):
                is_lead_in = is_full and last.is_bold and share(line.tokens[:1], "bold")
                if not is_lead_in:
                    return False
            if self._is_shouted(last) and not line.text.isupper() and not runs_on:
                return False
            if self._starts_anew(paragraph, line, is_full, has_ended) and not (runs_on and not has_ended):
                return False
        paragraph.lines.append(line)
        return True

    def _breaks(self, lines: list[Run]) -> list[bool]:
        """Which lines were begun on purpose, as those of an address are."""
        widest = max(line.right - line.left for line in lines)
        num_wide = sum(line.right - line.left > 0.9 * widest for line in lines)
        runs_on = [_runs_on(last, line) for last, line in pairwise(lines)]
        num_plain = sum(token.text.islower() for token in lines[0].tokens)
        is_prose = (
            any(runs_on) or num_plain > 3 or widest > 24 * lines[0].size or not any(map(_has_case, lines))
        )
        breaks = [False]
        for (last, line), is_run_on in zip(pairwise(lines), runs_on, strict=True):
            first = in_logical_order(line)[0]
            # The block may be narrower than its column, as an abstract is.
            room = min(self._room(last), widest - last.right + last.left if num_wide > 1 else inf)
            is_full = (
                is_prose and len(last.split(3)) == 1 and room < first.right - first.left + 1.5 * line.size
            )
            breaks.append(not is_full and not is_run_on)
        return breaks

    def _is_shouted(self, line: Run) -> bool:
        """In capitals, and in a font that is not the text's. Not every bold font says that it is."""
        is_apart = all(token.word.font != self._style.font and not token.word.math for token in line.tokens)
        return is_apart and line.text.isupper() and len(line.text) > 6 and not re.search(r"\d\d", line.text)

    def _starts_anew(self, paragraph: _Paragraph, line: Run, is_full: bool, has_ended: bool) -> bool:
        """By its indent, or since the line before stopped early."""
        last, em = paragraph.lines[-1], line.size
        shift = (self._start(line) - self._start(last)) / em
        if paragraph.marker:
            is_outside = self._start(line) < self._start(paragraph.lines[0]) + 0.3 * em
            return is_outside and (not is_full or shift < -0.5)
        is_centred = abs(line.left + line.right - last.left - last.right) < em
        if is_centred and abs(shift) > 0.5 and abs(self._room(line) - self._room(last)) > 0.5 * em:
            return False
        if abs(line.right - last.right) < 1 and self._room(line) < em and self._start(last) > 4 * em:
            return False  # set flush right
        if shift > 0.6:  # a first line, unless the others hang
            return has_ended or len(paragraph.lines) > 1 or not is_full
        if shift < -0.6 and len(paragraph.lines) > 1:
            return True
        return has_ended and not is_full and (len(paragraph.lines) > 1 or last.num_words > 3)

    def _block(self, paragraph: _Paragraph) -> Block:
        lines, marker, style = paragraph.lines, paragraph.marker, self._style
        tokens = tokens_of(lines)
        block = Block(
            self._kind(paragraph), around(tokens), size=round(median(line.size for line in lines), 1)
        )
        plain = BOLD * style.is_bold + CODE * style.is_typed
        breaks = [] if marker else self._breaks(lines)
        if block.kind == "heading":
            plain, breaks, role = BOLD + ITALIC + CODE, [], tokens[-1].role
            block.level = int(role[1]) if re.fullmatch("H[1-6]", role) else int(role == "Title")
        if block.kind == "item" and marker:
            lines = [Run(token for token in lines[0].tokens if token is not marker), *lines[1:]]
            if marker.text in BOXES:
                block.marker = UNTICKED if marker.text == UNTICKED else TICKED
            elif marker.text in "✓✔" or marker.text not in BULLETS:
                block.marker = marker.text
            block.level = self._depth(lines[0])
        elif block.kind != "item":
            self._indents.clear()
        block.spans = style.speller.spans(lines, breaks, plain)
        unsure = sum(len(t.text) for t in tokens if t.word.source == "ocr" and t.word.confidence < SURE)
        block.hard = unsure > max(12, _UNSURE_SHARE * sum(len(token.text) for token in tokens))
        return block

    def _depth(self, text: Run) -> int:
        indent = self._start(text)
        while self._indents and indent < self._indents[-1] - 0.8 * text.size:
            self._indents.pop()
        if not self._indents or indent > self._indents[-1] + 0.8 * text.size:
            self._indents.append(indent)
        return len(self._indents) - 1

    def _kind(self, paragraph: _Paragraph) -> Kind:
        lines, style = paragraph.lines, self._style
        role, text = lines[0].tokens[-1].role, " ".join(line.text for line in lines)
        if re.fullmatch("H[1-6]?|Title", role):
            return "heading"
        if role == "Caption" or CAPTION.match(text):
            return "caption"
        marker = paragraph.marker.text if paragraph.marker else ""
        has_bullet = marker and (marker in BULLETS + BOXES or (marker.islower() and text.islower()))
        if not has_bullet and role != "LI" and self._is_heading(lines, text):
            return "heading"
        if paragraph.marker or (role == "LI" and text[0] != "*"):
            return "item"
        is_small = lines[0].size < 0.93 * style.em
        return (
            "footnote" if role == "Note" or (is_small and shift_of(lines[0].tokens[0], lines[0])) else "text"
        )

    def _is_heading(self, lines: list[Run], text: str) -> bool:
        style, num_words = self._style, sum(line.num_words for line in lines)
        if len(lines) > 3 or not 0 < num_words <= 25 or is_number(text) or text[-1] in ",;" or len(text) < 3:
            return False
        scale = min(line.size for line in lines) / style.em
        is_sentence = text[-1] == "." and num_words > 3
        parts = lines[-1].split(3)
        if (len(parts) > 1 and is_number(parts[-1].text)) or (text[0].islower() and self._slack > 0.1):
            return False
        if scale > 1.07 + self._slack:
            return scale > 1.5 or not (is_sentence or len(lines) > 2)
        if len(lines) > 2 or num_words > 14 or is_sentence or scale < 0.75 or text[0].islower():
            return False
        if all(line.is_bold for line in lines) and not style.is_bold:
            return ":" not in text[:-1] or bool(re.search(r": \D+$", text) or _SECTION.match(text))
        is_shouted = self._slack > 0.1 and text.isupper() and len(text) > 6 and not re.search(r"\d\d", text)
        is_numbered = _SECTION.match(text) and (text.isupper() or share(tokens_of(lines), "italic") > 0.6)
        return all(map(self._is_shouted, lines)) or (len(lines) == 1 and bool(is_shouted or is_numbered))

    def _code_at(self, start: int) -> int:
        """Where the code ends that starts at that line; `start` if none does."""
        lines, end = self._lines, start
        is_plain = self._style.is_typed or self._slack > 0.1  # the font tells nothing

        def is_code(line: Run) -> bool:
            if line.tokens[-1].role == "Code":
                return True
            if is_plain:
                return bool(_CODE_LINE.search(line.text)) and not CAPTION.match(line.text)
            words = line.tokens[line.tokens[0].text.isdigit() and len(line.tokens) > 1 :]  # after its number
            return share(words, "monospace") > 0.9

        while end < len(lines) and (
            is_code(lines[end]) or (end > start and self._is_inside_code(start, end))
        ):
            if end > start and lines[end].baseline - lines[end - 1].baseline > 4 * lines[end].size:
                break
            end += 1
        if end - start == 1:
            line, above = lines[start], lines[start - 1]
            is_apart = not start or line.baseline - above.baseline > 1.5 * line.size
            return end if is_apart and not is_plain and len(line.tokens) > 1 else start
        num_signs = sum(
            len(re.findall(r"[(){}=\[\]]|^(?:def|return|elif)\b", line.text)) for line in lines[start:end]
        )
        return start if is_plain and num_signs < end - start else end

    def _is_inside_code(self, start: int, at: int) -> bool:
        line = self._lines[at]
        return self._style.is_typed and line.left > self._lines[start].left + line.size


def _runs_on(last: Run, line: Run) -> bool:
    first = in_logical_order(line)[0].text
    is_address = len(line.tokens) == 1 and ("@" in first or first.startswith(("www.", "http")))
    return (first[0].islower() and not is_address) or last.text[-1] in "-\u00ad"


def _has_case(line: Run) -> bool:
    return line.text.lower() != line.text.upper() or not line.num_words


def _marker_of(line: Run) -> Token | None:
    if len(line.tokens) < 2:
        return None
    first, second = in_logical_order(line)[:2]
    is_word_bullet = first.text == "o" and first.word.monospace and not second.word.monospace
    if is_word_bullet:
        first.text = "◦"
    if not is_marker(first.text) or not (are_spaced(first, second) or first.text in BULLETS[:-4]):
        return None
    is_sign = first.text in "-–" and is_number(line.text)
    return None if is_sign else first


def is_listing(lines: Sequence[Run]) -> bool:
    """Whether they are a program, whatever their font."""
    num_ended = sum(line.text[-1] in ";{}" for line in lines)
    return num_ended >= max(3, len(lines) / 2) and sum(bool(re.search("[{}=]", x.text)) for x in lines) > 2


def code_block(lines: Sequence[Run]) -> Block:
    """With its spaces and blank lines, counted from where its letters stand."""
    tokens = tokens_of(lines)
    width = median((token.right - token.left) / len(token.text) for token in tokens) or 1
    left, steps = min(line.left for line in lines), [b.baseline - a.baseline for a, b in pairwise(lines)]
    # A listing in a proportional font spreads each word's letters over cells of one width.
    num_apart = sum(len(a.text + b.text) == 2 and (a.text + b.text).isalpha() for a, b in pairwise(tokens))
    is_spread = share(tokens, "monospace") < 0.5 and num_apart > 1 + len(tokens) / 20
    texts = []
    for line, step in zip(lines, [0, *steps], strict=True):
        texts += [""] * (round(step / max(min(steps), line.size)) - 1 if step else 0)
        text = " " * round((line.left - left) / width) + line.tokens[0].text
        for before, token in pairwise(line.tokens):
            spaces = max(1, round((token.left - before.right) / width))
            is_letter = is_spread and token.left - before.right < 0.42 * line.size
            text += " " * spaces * (are_spaced(before, token) and not is_letter) + token.text
        texts.append(text)
    doubt = "this code was read by OCR, which may mistake its signs" if is_scanned(tokens) else ""
    return Block("code", around(tokens), [Span("\n".join(texts))], size=lines[0].size, doubt=doubt)
