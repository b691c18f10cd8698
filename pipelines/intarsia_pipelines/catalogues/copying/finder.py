"""Chooses each field's value among a document's spans."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from intarsia.jobs.scoring import ASK_BRIEFLY
from intarsia_media.words import SURE
from intarsia_pipelines.catalogues.copying.asking import Asker
from intarsia_pipelines.catalogues.copying.document import Document, plain
from intarsia_pipelines.catalogues.copying.evidence import (
    ADDRESSEE,
    SOMETHING_ELSE,
    Opinion,
    Signs,
    chances_of,
    signs_for,
    weigh,
)
from intarsia_pipelines.catalogues.copying.interpreter import Glossary, Intent, stretched
from intarsia_pipelines.catalogues.copying.phrases import box_of, place_of
from intarsia_pipelines.catalogues.copying.shortlist import shortlist
from intarsia_pipelines.catalogues.copying.spans import Span
from intarsia_pipelines.catalogues.fields import Field
from intarsia_pipelines.catalogues.found import Found

LEAST_PROBABILITY = 0.5
_WHAT_KIND = "What kind of document is this, in English?"
_UNSCORED = -8  # the most that an answer's log likelihood is taken to be, unless it is measured


class Finder:
    def __init__(self, document: Document, asker: Asker, glossary: Glossary, context: str) -> None:
        """`context` goes before each question, and has the document's text."""
        self._document, self._asker, self._glossary, self._context = document, asker, glossary, context

    async def find(self, fields: Sequence[Field], intents: Sequence[Intent]) -> list[Found]:
        return self.choose(fields, await self.gather(fields, intents))

    async def gather(self, fields: Sequence[Field], intents: Sequence[Intent]) -> list[dict[Span, Signs]]:
        """For each field, the signs for each span that could be its value."""
        words = filter(None, map(_first_of_several_words, fields))
        answers, kinds = await asyncio.gather(
            asyncio.gather(*map(self._ask, fields, intents)),
            self._asker.score(self._turns(_WHAT_KIND), words),
        )
        spans = [likelihoods for _, likelihoods in answers]
        wanted = [(f.title, {span.label for span in own}) for f, own in zip(fields, spans, strict=True)]
        parties = {
            span.heading for each, own in zip(intents, spans, strict=True) if each.sender for span in own
        }
        *meanings, addressing = await self._glossary.meanings(self._asker, [*wanted, (ADDRESSEE, parties)])
        opinions = (
            Opinion(*answer, meant, addressing, _ownership(field, kinds))
            for field, answer, meant in zip(fields, answers, meanings, strict=True)
        )
        return [
            {span: signs_for(self._document, field, intent, opinion, span) for span in opinion.likelihoods}
            for field, intent, opinion in zip(fields, intents, opinions, strict=True)
        ]

    def choose(self, fields: Sequence[Field], signs: Sequence[Mapping[Span, Signs]]) -> list[Found]:
        scores = [{span: weigh(own) for span, own in each.items()} for each in signs]
        return [*map(self._likeliest, fields, chances_of(scores, Span.overlaps), signs)]

    async def _ask(self, field: Field, intent: Intent) -> tuple[str, dict[Span, float]]:
        """The model's free answer, and the log likelihood of each span on the shortlist."""
        if not self._document.spans[field.kind or "text"]:
            return "", {}
        turns = self._turns(field.question)
        free = await self._asker.write(turns)
        listed = await asyncio.to_thread(shortlist, self._document, field, intent, free)
        scores = await self._asker.score(turns, (each.answer for each in listed.values() if each.answer))
        return free.text, {
            s: scores.get(answer, min(bound, _UNSCORED)) for s, (answer, bound) in listed.items()
        }

    def _turns(self, question: str) -> list[str]:
        return [f"{self._context}\n\n{question}\n{ASK_BRIEFLY}"]

    def _likeliest(self, field: Field, chances: dict[Span, float], signs: Mapping[Span, Signs]) -> Found:
        unread = None if self._document.is_whole else "not all pages were read"
        if not chances:
            return Found(None, note=f"not found, but {unread}" if unread else "not found in the document")
        by_value: dict[object, list[Span]] = defaultdict(list)
        for span in chances:
            by_value[self._document.value_of(span, field.kind or "text")].append(span)

        def support(spans: list[Span]) -> tuple[float, float]:
            own = sum(chances[span] for span in spans)
            alike = sum(
                p for span, p in chances.items() if span not in spans and _is_same_name(span, spans[0])
            )
            return own + alike, own

        same = max(by_value.values(), key=lambda spans: support(spans)[0] + 2 * support(spans)[1])
        best, (probability, _) = max(same, key=chances.__getitem__), support(same)
        confidence = max(min(token.word.confidence for token in span.tokens) for span in same)
        if confidence < SURE:
            probability *= confidence**2  # it may be the right place, and misread
        probability *= 1 - 0.6 * signs[best][SOMETHING_ELSE]
        page = best.phrase.page
        place = place_of(box_of(best.tokens), page)
        note = unread if probability < LEAST_PROBABILITY else None
        return Found(best.text, round(probability, 4), LEAST_PROBABILITY, page.number, place, note)


def _first_of_several_words(field: Field) -> str:
    """As "Booking" of "Booking number", which may name the document itself."""
    return field.title.split()[0] if field.kind != "number" and len(field.title.split()) > 1 else ""


def _ownership(field: Field, kinds: Mapping[str, float]) -> float:
    """`kinds` has the log likelihood of each field's first word as the document's kind."""
    if (own := kinds.get(_first_of_several_words(field))) is None:
        return 1
    return stretched(own, -10, -6) * stretched(own - max(kinds.values()), -4, 0)


def _is_same_name(one: Span, other: Span) -> bool:
    """A name with or without its last words is one answer. A code is not."""
    short, long = sorted((plain(one.text), plain(other.text)), key=len)
    is_name = len(short) > 3 and not re.search(r"\d", long) and not (one.later or other.later)
    return is_name and long.startswith(short)
