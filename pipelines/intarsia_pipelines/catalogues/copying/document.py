"""What is known of a file before a model is asked: its words, its possible values and its habits."""

import asyncio
import io
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, islice, pairwise

from intarsia_media.page_reader import PageReader
from intarsia_media.words import Box, PageWords
from intarsia_pipelines.catalogues.copying.habits import habits_of, language_of
from intarsia_pipelines.catalogues.copying.phrases import as_label, lines_of_phrases, text_of
from intarsia_pipelines.catalogues.copying.spans import Span, spans_of
from intarsia_pipelines.catalogues.printed import Unclear
from intarsia_pipelines.documents.layout.lines import overlap

LEAST_WORDS = 12  # a picture with fewer is a photo, with at most a sign in it
MAX_PAGES, MAX_WORDS = 16, 6000  # that are read of a file
MAX_TEXT_BYTES = 6000  # that a model is shown
MAX_LOGOS = 3
_LOGO_DPI = 200
_MAX_ADDENDS, _MAX_ADJUSTMENTS = 40, 3
_PROSE_WORDS = 12
_DOMAIN = re.compile(r"(?:@|www\.|://)((?:[\w-]+\.)+)\w+|\b([\w-]{3,}\.)(?:com|net|org|[a-z]{2})\b")


class Document:
    def __init__(self, pages: list[PageWords], is_whole: bool = True) -> None:
        self.pages, self.is_whole = pages, is_whole
        lines = [line for page in pages for line in lines_of_phrases(page)]
        self._lines = text_of(lines)
        self.text = "\n".join(self._lines)
        self.spans = spans_of([phrase for line in lines for phrase in line])
        dates, numbers = ([span.text for span in self.spans[kind]] for kind in ("date", "number"))
        self.proven, self.likely = habits_of(self.text, dates, numbers)
        self.conventions = self.proven.or_else(self.likely)

    @property
    def is_photo(self) -> bool:
        is_typed = any(page.verdict == "sound" for page in self.pages)
        return not is_typed and sum(len(page.words) for page in self.pages) < LEAST_WORDS

    def abridged(self, max_bytes: int) -> str:
        """Without repeated lines. If it must be shorter, prose goes first, and then the middle."""
        lines = [*dict.fromkeys(self._lines)]
        if _size(lines) > max_bytes // 3:
            lines = [line for line in lines if len(line.split()) < _PROSE_WORDS or re.search(r"\d|: ", line)]
        while _size(lines) > max_bytes:
            del lines[len(lines) * 5 // 8 : len(lines) * 11 // 16 + 1]
        return "\n".join(lines)

    @cached_property
    def letters(self) -> str:
        return plain(self.text)

    @cached_property
    def title_words(self) -> set[str]:
        """The beginnings of the words that name this kind of form, and so label its own number and date.

        They stand out on the first page, and are in labels too. Failing that, one labels a date and a code.
        """
        of_dates = {stem for span in self.spans["date"] for stem in stems_of(span.label)}
        codes = (s for s in self.spans["text"] if not (s.is_name or " " in s.text) and s.starts_cleanly)
        of_codes = {stem for span in codes if not span.is_date_or_amount for stem in stems_of(span.label)}
        phrases = dict.fromkeys(
            span.phrase for span in self.spans["text"] if span.phrase.page is self.pages[0]
        )
        for phrase in sorted(
            (each for each in phrases if each.stands_out), key=lambda each: -each.prominence
        ):
            stems = stems_of(as_label(phrase.text))
            if len(stems) < 4 and (found := {*stems} & (of_dates | of_codes)):
                return found
        return of_dates & of_codes if len(of_dates & of_codes) == 1 else set()

    @cached_property
    def domains(self) -> list[str]:
        """Of its web and mail addresses, in plain letters: each from every one of its parts on."""
        names = (re.split(r"[.-]", match[1] or match[2]) for match in _DOMAIN.finditer(self.text))
        return [plain("".join(parts[at:])) for parts in names for at in range(len(parts))]

    @cached_property
    def is_english(self) -> bool:
        """Then a model knows what its labels mean."""
        return language_of(self.text) == "en"

    @cached_property
    def amounts(self) -> dict[Span, float]:
        """The numbers that have one reading, and are no rates."""
        found = {}
        for span in self.spans["number"]:
            with suppress(Unclear):
                if not span.is_rate:
                    found[span] = float(self.conventions.number(span.text))
        return found

    @cached_property
    def sums(self) -> set[float]:
        """The amounts that add up those above them."""
        sums, earlier = set(), deque[tuple[Span, float]](maxlen=4 * _MAX_ADDENDS)
        for span, amount in self.amounts.items():
            column = [each for other, each in earlier if overlap(other.phrase.run, span.phrase.run) > 0]
            for above in (column, [each for other, each in earlier if other.has_cents]):
                totals = islice(accumulate(reversed(above)), 1, _MAX_ADDENDS)
                if amount and any(abs(total - amount) < 0.011 for total in totals):
                    sums.add(amount)
            earlier.append((span, amount))
        return sums

    @cached_property
    def greatest_sum(self) -> float | None:
        return max(self.sums, key=abs, default=None)

    @cached_property
    def last_sums(self) -> set[float]:
        """The greatest sum, and what it comes to with the next amounts, of which a discount has no sign."""
        if (greatest := self.greatest_sum) is None:
            return set()
        found, amounts = {greatest}, [each for span, each in self.amounts.items() if span.has_cents and each]
        for at in (at for at, amount in enumerate(amounts) if amount == greatest):
            totals = {greatest}
            for step, following in pairwise(amounts[at + 1 : at + 2 + _MAX_ADJUSTMENTS]):
                totals = {round(total + sign * step, 2) for total in totals for sign in (1, -1)}
                found |= {following} & totals
        return found

    @cached_property
    def addends(self) -> set[float]:
        """The amounts that make the greatest sum together with one other."""
        amounts = {amount for amount in self.amounts.values() if amount}
        return {each for each in amounts if round((self.greatest_sum or 0) - each, 2) in amounts}

    @cached_property
    def greatest_amount(self) -> float | None:
        return max((each for span, each in self.amounts.items() if span.has_cents), key=abs, default=None)

    def value_of(self, span: Span, kind: str) -> object:
        """Equal for two spans that say the same."""
        with suppress(Unclear):
            if kind != "text":
                return getattr(self.conventions, kind.replace("-", "_"))(span.text)
        return plain(span.text)


def plain(text: str) -> str:
    """Its letters and digits, in lower case."""
    return re.sub(r"[\W_]+", "", text.casefold())


def stems_of(text: str) -> list[str]:
    return [word[:6] for word in re.findall(r"[^\W\d_]{4,}", text.casefold())]


async def read_document(
    reader: PageReader, data: bytes, numbers: Sequence[int], with_logos: bool
) -> Document:
    """Of a long file it reads the first page, the last, and as many others as the limits allow."""
    pages: list[PageWords] = []
    for number in [*dict.fromkeys([numbers[0], numbers[-1], *numbers])][:MAX_PAGES]:
        if len(pages) < 2 or sum(len(page.words) for page in pages) < MAX_WORDS:
            pages.append(await reader.read(data, number))
    if with_logos and pages[0].verdict == "sound":
        await _read_logos(reader, data, pages[0])
    is_whole = len(pages) == len(set(numbers)) and all(len(page.words) <= MAX_WORDS for page in pages)
    pages = [replace(page, words=page.words[:MAX_WORDS]) for page in pages]
    return await asyncio.to_thread(Document, sorted(pages, key=lambda page: page.number), is_whole)


def _size(lines: list[str]) -> int:
    return sum(len(line.encode(errors="replace")) + 1 for line in lines)


async def _read_logos(reader: PageReader, data: bytes, page: PageWords) -> None:
    """A letterhead is often a picture, and then the only place that has the sender's name."""
    boxes = [
        box
        for box in page.pictures
        if box.width > 40 and box.height > 10 and not any(box.holds_middle_of(w.box) for w in page.words)
    ]
    for box in sorted(boxes, key=lambda box: -box.width * box.height)[:MAX_LOGOS]:
        picture = await reader.draw(data, page, _LOGO_DPI, box)
        await asyncio.to_thread(picture.save, file := io.BytesIO(), "PNG", compress_level=1)
        logo = await reader.read(file.getvalue())
        scale, first_line = box.width / logo.width, 1 + max((word.line for word in page.words), default=0)
        for word in logo.words if abs(logo.turn) < 10 else ():
            moved = Box(*(start + edge * scale for start, edge in zip(box[:2] * 2, word.box, strict=True)))
            sizes = {"baseline": box.top + word.baseline * scale, "size": word.size * scale}
            page.words.append(word._replace(box=moved, line=first_line + word.line, **sizes))  # type: ignore[arg-type]
