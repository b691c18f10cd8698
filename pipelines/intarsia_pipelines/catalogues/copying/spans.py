"""The stretches of a document's words that could be a value of each kind."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from intarsia_pipelines.catalogues.copying.phrases import Phrase, as_label
from intarsia_pipelines.catalogues.fields import Kind
from intarsia_pipelines.catalogues.printed import date_readings, is_month
from intarsia_pipelines.documents.layout.lines import Token

MAX_WORDS = 10  # of a part of a phrase
MAX_LINES = 4  # of an address or the like

_MONTH = r"(?P<month>[^\W\d_]{3,12})\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|er|º|\.)?"
_DATES = [
    re.compile(rf"(?<![\d/.-])(?:{pattern})(?![\d/]|[.,-]\d)")
    for pattern in (
        r"\d{4} ?[年년] ?\d{1,2} ?[月월] ?\d{1,2} ?[日일]",
        r"\d{4}(?P<mark>[-/]|\. ?)\d{1,2}(?P=mark)\d{1,2}",
        r"\d{1,2}(?P<mark> ?[-/] ?|\. ?)\d{1,2}(?P=mark)(?:\d{4}|\d\d)",
        rf"{_DAY}[-/ ]?(?:de |of )?{_MONTH} ?,?[-/ ]?(?:del? )?(?:\d{{4}}|\d\d(?!:))",
        rf"\b{_MONTH}[-/ ]?{_DAY} ?[-/, ] ?\d{{4}}",
        rf"\d{{4}}\.?[- ]{_MONTH}[- ]\d{{1,2}}",
    )
]
_TIME = re.compile(
    r"(?<![\d:])\d{1,2}(?:[:h]\d\d(?::\d\d)?(?: ?[ap]\.?m\b)?| ?[ap]\.?m\b)(?!\d)", re.IGNORECASE
)
_CURRENCY = "$€£¥₹₩₽₺₪"
_DIGITS = r"\d{1,3}(?:[ \xa0\u202f]\d{3})+(?:[.,]\d+)?(?!\d)|\d+(?:[.,'’]\d+)*"
_NUMBER = re.compile(
    rf"(?P<open>\()?(?P<sign>(?<![\w%])[-−–](?: ?[{_CURRENCY}] ?)?)?(?:[{_CURRENCY}] ?)?"
    rf"(?P<digits>{_DIGITS})(?P<close>\)|-(?![\w-]))?"
)
# Digits that are part of a code, unless the letters are a currency or a unit.
_CODE_BEFORE = re.compile(r"(?:\w[-/_]|[^\W\d]{4}|\d[^\W\d]+)$", re.ASCII)
_LONGEST_PREFIX = 5
_CODE_AFTER = re.compile(r"[-/_]\w|[^\W\d]{4}|[^\W\d]+\d", re.ASCII)
# "Nr.12" and "n°12" are two words each.
_WORD = re.compile(r"[^\W\d]{1,4}[.°º](?=\w*\d)|[^\s:：#|·•]+(?:(?<=\d):\d[^\s|]*|://\S+)?")
_FULL_STOP = re.compile(r"(?:(?<=\d)|(?<=\w{5}))\.$")  # a sentence's, and not that of "Inc."
_EDGES = ",;()[]\"'“”*"


@dataclass(frozen=True, eq=False)
class Span:
    phrase: Phrase
    start: int
    end: int
    text: str
    later: tuple[Phrase, ...] = ()  # the lines below on which it goes on

    @cached_property
    def own_label(self) -> str:
        """In its phrase."""
        before = self.phrase.text[: self.start].rstrip(f" (-{_CURRENCY}")
        is_currency = re.fullmatch(r"[A-Z]{3}|\w\w\W?", before) and self.phrase.label
        return "" if is_currency else as_label(before)

    @cached_property
    def label(self) -> str:
        return self.own_label or self.phrase.label

    @property
    def heading(self) -> str:
        """Its label if that is sure, or else that of the block in which it stands."""
        phrase = self.phrase
        for _ in range(MAX_LINES):
            if self.is_label_sure or phrase.is_label_sure or not phrase.above:
                break
            phrase = phrase.above
            if own := re.match(r"(.{1,40}?) ?[:：]", phrase.text):
                return as_label(own[1])
        return self.label if phrase is self.phrase else phrase.label or as_label(phrase.text)

    @property
    def is_label_sure(self) -> bool:
        if self.own_label:
            return self.phrase.text[: self.start].rstrip(f" {_CURRENCY}").endswith((":", "：", "#"))
        return self.phrase.is_label_sure

    @property
    def is_label(self) -> bool:
        """Of another value."""
        return self.phrase.is_source or bool(re.match(r" ?[:：]", self.phrase.text[self.end :]))

    @cached_property
    def starts_cleanly(self) -> bool:
        """At the start of its phrase, after a mark, or where words give way to a code."""
        before = self.phrase.text[: self.start].rstrip()
        is_code = not re.search(r"\d\S*$", before) and re.match(r"\S*\d", self.text)
        return not before or not (before[-1].isalnum() or before[-1] in "&.") or bool(is_code)

    @cached_property
    def ends_cleanly(self) -> bool:
        """At the end of its phrase, before a mark, or where a code gives way to words."""
        after = self.phrase.text[self.end :].lstrip()
        if re.fullmatch(r"\S*\d\S*\d\S*\d\S*\d\S*", self.text) and re.match(r"[^\W\d]+\b", after):
            return True
        return not after or not (after[0].isalnum() or after[0] in "&:：")

    @property
    def has_cents(self) -> bool:
        return bool(re.search(r"[.,]\d\d$", self.text))

    @cached_property
    def is_name(self) -> bool:
        """As against a code."""
        return reads_as_name(self.text)

    @property
    def is_date_or_amount(self) -> bool:
        """Or a part of one."""
        is_dated = any(start < self.end and self.start < end for start, end in _date_places(self.phrase.text))
        return is_dated or bool(re.search(r"\d[.,]\d\d(?![\w.,/-])|\d ?%", self.text))

    @property
    def is_rate(self) -> bool:
        return self.phrase.text[self.end :].lstrip().startswith("%")

    @cached_property
    def tokens(self) -> list[Token]:
        below = (token for phrase in self.later for token in phrase.run.tokens)
        return [*self.phrase.tokens(self.start, self.end), *below]

    def overlaps(self, other: "Span") -> bool:
        return self.phrase is other.phrase and self.start < other.end and other.start < self.end


def spans_of(phrases: Sequence[Phrase]) -> dict[Kind, list[Span]]:
    found: dict[Kind, list[Span]] = {"text": [], "number": [], "date": [], "time": [], "date-time": []}
    for phrase in phrases:
        dates = [Span(phrase, *match.span(), match[0]) for match in dates_in(phrase.text)]
        times = [Span(phrase, *match.span(), match[0]) for match in _TIME.finditer(phrase.text)]
        numbers = (Span(phrase, *match.span("digits"), text) for match, text in numbers_in(phrase.text))
        found["date"] += dates
        found["time"] += times
        found["date-time"] += [
            Span(phrase, date.start, time.end, f"{date.text} {time.text}")
            for date in dates
            for time in times
            if 0 < time.start - date.end < 8
        ]
        found["number"] += (each for each in numbers if not any(map(each.overlaps, dates + times)))
        found["text"] += (*_parts(phrase), *_blocks(phrase))
    return found


def reads_as_name(text: str) -> bool:
    """Digits in one long word make it a code."""
    num_digits, is_one_word = sum(map(str.isdigit, text)), len(text.split()) == 1 and len(text) > 6
    return 4 * num_digits < sum(map(str.isalpha, text)) and not (num_digits and is_one_word)


def dates_in(text: str) -> Iterator[re.Match[str]]:
    end = 0
    for match in sorted((m for each in _DATES for m in each.finditer(text)), key=re.Match.start):
        month = match.groupdict().get("month")
        if match.start() >= end and (not month or is_month(month)) and date_readings(match[0]):
            end = match.end()
            yield match


def numbers_in(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each with its digits and its sign."""
    for match in _NUMBER.finditer(text):
        start, end = match.span("digits")
        before = text[max(0, start - _LONGEST_PREFIX) : start]
        is_serial = before[-1:].isalpha() and re.fullmatch(r"\d{7,}", match["digits"])
        if not (is_serial or _CODE_BEFORE.search(before) or _CODE_AFTER.match(text, end)):
            is_marked = match["close"] == "-" or (match["open"] and match["close"])
            is_negative = match["sign"] or (is_marked and re.search(r"[.,]\d\d$", match["digits"]))
            yield match, "-" * bool(is_negative) + match["digits"]


@lru_cache(maxsize=4096)
def _date_places(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in dates_in(text)]


def _parts(phrase: Phrase) -> Iterator[Span]:
    words, found = [*_WORD.finditer(phrase.text)], {}
    for at, first in enumerate(words):
        ends = {word.end() for word in words[at : at + MAX_WORDS]}
        if not at or ":" in phrase.text[words[at - 1].end() : first.start()]:
            ends.add(words[-1].end())
        for end in sorted(ends):
            whole = phrase.text[first.start() : end]
            text = whole.strip(_EDGES + " -–")
            if text.count("(") > text.count(")"):
                text += "".join(re.findall(r"^[^)]*\)", whole.partition(text)[2]))
            elif text.count("(") < text.count(")"):
                text = "".join(re.findall(r"\([^(]*$", whole.partition(text)[0])) + text
            text = _FULL_STOP.sub("", text)
            if any(map(str.isalnum, text)) and not re.search(r": |^[^\W\d]{1,4}[°º]\S*\d", text):
                start = first.start() + whole.index(text)
                found[start, text] = Span(phrase, start, start + len(text), text)
    yield from found.values()


def _blocks(last: Phrase) -> Iterator[Span]:
    """Lines that stand close and flush, as an address does."""
    later = [last]
    while len(later) < MAX_LINES and (first := later[0].above):
        run, below = first.run, later[0].run
        is_flush = min(abs(run.left - below.left), abs(run.right - below.right)) < 0.3 * run.size
        if not is_flush or below.top - run.bottom > 0.7 * run.size or ":" in later[0].text + first.text[-1]:
            return
        start = first.text.rfind(": ") + 2 if ": " in first.text else 0
        text = ", ".join(each.rstrip(",") for each in (first.text[start:], *(p.text for p in later)))
        yield Span(first, start, len(first.text), text, tuple(later))
        later.insert(0, first)
