"""From lines to styled text: words in logical order, with exponents, links and joined hyphens."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from intarsia_media.words import SURE
from intarsia_pipelines.documents.blocks import BOLD, CODE, ITALIC, LOWERED, RAISED, STRUCK, UNSURE, Span
from intarsia_pipelines.documents.layout.lines import Run, Token, are_spaced, is_unspaced

_HYPHENS = "-\u2010\u00ad"
PUNCTUATION = ".,;:!?()[]\"'“”‘’"
# These keep their hyphen far more often than they are a word's first syllable.
_PREFIXES = frozenset({"non", "self", "well", "half", "cross", "long", "short", "high", "low", "third"})
_SUFFIXES = frozenset(
    {"based", "related", "specific", "driven", "oriented", "known", "term", "scale", "free"}
)
# These mean one thing with the hyphen and another without.
_TWO_SENSES = re.compile(r"(?i)re-(?:sign(?:s|ed|ing)?|sent|sort(?:ed)?|creat(?:e|ion)|cover|form)|co-op")
_ADDRESS = re.compile(r"https?://|www\.")


class Speller:
    """Knows a page's words, which tell a hyphen that belongs to a word from one that only breaks it."""

    def __init__(self, words: Iterable[str], is_tagged: bool) -> None:
        self._known = {word.strip(PUNCTUATION).casefold() for word in words}
        self._is_tagged = is_tagged  # word processors and browsers seldom break words
        self.guesses: set[str] = set()  # words that lost their hyphen, though the page did not show it

    def spans(self, lines: Sequence[Run], breaks: Sequence[bool] = (), plain: str = "") -> list[Span]:
        """`breaks` says which lines start anew. The styles in `plain` are left out."""
        found: list[Span] = []
        for index, line in enumerate(lines):
            following = line_spans(line, plain)
            found = self.joined(found, following, bool(breaks) and breaks[index])
        return merged(found)

    def joined(self, spans: list[Span], following: list[Span], is_break: bool = False) -> list[Span]:
        if not spans or not following:
            return spans + following
        last, start = spans[-1], following[0].text.split(" ")[0]
        end = "".join(span.text for span in spans[-2:]).rsplit(" ", 1)[-1]
        if len(end) > 1 and end[-1] in _HYPHENS and end[-2].isalnum():
            if start in ("and", "or", "und", "oder"):  # as in "pre- and post-war"
                return [*spans, Span(" "), *following]
            if self._only_breaks(end, start):
                word = (end + start).strip(PUNCTUATION)
                if (word.replace(end[-1], "")).casefold() not in self._known:
                    if _TWO_SENSES.fullmatch(word):
                        return _with_doubt(spans, following, start)
                    self.guesses.add(word)
                last = last._replace(text=last.text[:-1])
            return [*spans[:-1], last, *following]
        is_address = _ADDRESS.search(end) and end[-1] in "/_=" and start[:1].islower() and "/" in start
        is_dash = len(end) > 1 and end[-1] in "—–"
        if not is_break and (is_address or is_dash or (is_unspaced(end[-1:]) and is_unspaced(start[:1]))):
            return spans + following
        return [*spans, Span("\n" if is_break else " "), *following]

    def _only_breaks(self, end: str, start: str) -> bool:
        first, second = end[:-1].strip(PUNCTUATION), start.strip(PUNCTUATION)
        if end[-1] == "\u00ad" or (first + second).casefold() in self._known:
            return True
        if not (first[-1:].isalpha() and second[:1].isalpha()) or _ADDRESS.search(end):
            return False
        if second[0].isupper() and not (first + second).isupper():
            return False
        first, second = first.casefold(), second.casefold()
        if f"{first}-{second}" in self._known or first in _PREFIXES or second in _SUFFIXES or len(first) < 2:
            return False
        return not (self._is_tagged and end[-1] == "-") and "-" not in first


def _with_doubt(spans: list[Span], following: list[Span], start: str) -> list[Span]:
    """Joined as they are printed, with the word's second half marked."""
    first = following[0]
    marked = first._replace(text=start, style=first.style.replace(UNSURE, "") + UNSURE)
    return [*spans, marked, first._replace(text=first.text[len(start) :]), *following[1:]]


def line_spans(line: Run, plain: str = "") -> list[Span]:
    spans: list[Span] = []
    tokens = in_logical_order(line)
    places = {token: index for index, token in enumerate(line.tokens)}
    for before, token in zip([None, *tokens], tokens, strict=False):
        if before:
            is_beside = abs(places[before] - places[token]) == 1
            is_next = token.order - before.order == 1
            is_index = shift_of(token, line) and token.left - before.right < 0.1 * line.size
            if not is_index and (
                are_spaced(before, token) if is_beside else not (is_next and token.word.glued)
            ):
                spans.append(Span(" "))
        style = "".join(each for each in _style(token, line) if each not in plain)
        spans.append(Span(token.text, style, token.link))
    return spans


def in_logical_order(line: Run) -> list[Token]:
    if not any(token.word.rtl for token in line.tokens):
        return line.tokens
    is_rtl = line.is_rtl
    tokens = line.tokens[::-1] if is_rtl else line.tokens
    # Words of the other direction are turned back, with whatever has no direction between them.
    strong = [(i, t.word.rtl != is_rtl) for i, t in enumerate(tokens) if any(map(str.isalpha, t.text))]
    ordered = list(tokens)
    for is_against, group in groupby(strong, key=lambda each: each[1]):
        if is_against:
            places = [index for index, _ in group]
            ordered[places[0] : places[-1] + 1] = tokens[places[0] : places[-1] + 1][::-1]
    return ordered


def shift_of(token: Token, line: Run) -> str:
    """RAISED, LOWERED or nothing."""
    if token.word.source != "layer" or token.word.angle or token.latex or token.size > 0.92 * line.size:
        return ""
    rise = (line.baseline - token.baseline) / line.size
    return RAISED if rise > 0.2 else LOWERED if rise < -0.08 else ""


def merged(spans: Sequence[Span]) -> list[Span]:
    """With a space taking the style of the words around it, if they agree."""
    keys = [span[1:] for span in spans]
    for index in range(1, len(spans) - 1):
        if spans[index].text == " " and keys[index - 1] == keys[index + 1]:
            keys[index] = keys[index - 1]
    groups = groupby(zip(keys, spans, strict=True), key=lambda pair: pair[0])
    texts = (("".join(span.text for _, span in group), key) for key, group in groups)
    return [Span(text, *key) for text, key in texts if text]


def _style(token: Token, line: Run) -> str:
    word = token.word
    return (
        BOLD * (word.bold and word.source != "ocr")  # OCR can tell a bold heading, but not a bold word
        + ITALIC * (word.italic and not word.math)
        + CODE * word.monospace
        + shift_of(token, line)
        + STRUCK * token.struck
        + UNSURE * (word.confidence < SURE or (token.struck and word.source == "ocr"))  # it may be a smear
    )
