"""Which of a page's hundreds of spans are worth weighing. The model's own free answer shows that."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from intarsia.jobs.results import Choice
from intarsia_pipelines.catalogues.copying.document import Document, plain, stems_of
from intarsia_pipelines.catalogues.copying.evidence import likeness_to_a_sender, shared_letters
from intarsia_pipelines.catalogues.copying.interpreter import Intent
from intarsia_pipelines.catalogues.copying.spans import Span
from intarsia_pipelines.catalogues.fields import Field

BY_MODEL, BY_LABEL, BY_PLACE = 4, 2, 6  # texts that each way of choosing adds
MAX_PLACES = 3  # of one text
_WORTH_SCORING, _SETTLED = -8, -1  # log likelihoods
_MAX_LENGTH = 200
_MAX_UNIT = 4  # characters


class Candidate(NamedTuple):
    answer: str  # that would mean its span; empty if that is too unlikely to be worth scoring
    bound: float  # of its log likelihood


def shortlist(document: Document, field: Field, intent: Intent, free: Choice) -> dict[Span, Candidate]:
    assert field.kind
    spans = [s for s in document.spans[field.kind] if len(s.text) <= _MAX_LENGTH and field.admits(s.text)]
    before, after = ("", "") if field.kind == "text" else _frame(free.text, spans)
    said, guide = plain(free.text), _Guide(free)
    bounds = {text: guide.bound(plain(before + text)) for text in {span.text for span in spans}}
    bounds |= {text: max(bounds[text], -3) for text in bounds if len(text) > 3 and plain(text) in said}

    def promise(span: Span) -> float:
        return bounds[span.text] + 2 * (span.starts_cleanly + span.ends_cleanly)

    def likeness(span: Span) -> float:
        return sum(shared_letters(span.label, field))

    spans.sort(key=lambda span: (-promise(span), span.text != free.text.strip(" ."), -len(span.text)))
    clean = [
        s for s in spans if field.kind != "text" or (s.starts_cleanly and s.ends_cleanly and not s.later)
    ]
    likeliest = _first_texts(spans, BY_MODEL)
    labelled = sorted((span for span in clean if likeness(span) > 0.5), key=likeness, reverse=True)
    labelled_texts = _first_texts(labelled, BY_LABEL)
    texts = {*likeliest, *labelled_texts}
    if any(bounds[span.text] > _SETTLED and _is_confirmed(document, field, intent, span) for span in clean):
        texts = {text for text in texts if bounds[text] > _WORTH_SCORING}  # each further label costs a job
    else:
        texts.update(_first_texts(_placed(document, field, intent, clean), BY_PLACE))
        if field.kind == "text" and intent.sender < 0.5:
            texts.update(_first_texts((span for span in clean if _is_own_code(document, span)), 1))
    candidates: dict[Span, Candidate] = {}
    for text in texts:
        answer = before + text + after
        if plain(answer) == said and len(free.text) <= _MAX_LENGTH:
            answer = free.text.strip().rstrip(".")  # the model changed its case or its marks
        is_scored = text in likeliest + labelled_texts and bounds[text] > _WORTH_SCORING
        places = [span for span in spans if span.text == text]
        places.sort(key=lambda span: (-likeness(span) - promise(span), span.phrase.is_in_row))
        candidates |= dict.fromkeys(places[:MAX_PLACES], Candidate(answer * is_scored, bounds[text]))
    return {span: candidates[span] for span in spans if span in candidates}


def _first_texts(spans: Iterable[Span], count: int) -> list[str]:
    return [*dict.fromkeys(span.text for span in spans)][:count]


def _is_confirmed(document: Document, field: Field, intent: Intent, span: Span) -> bool:
    """By the page itself."""
    is_the_sum = intent.whole > 0.9 and document.amounts.get(span, "") == document.greatest_sum
    return is_the_sum or (min(shared_letters(span.label, field)) > 0.9 and not span.phrase.is_in_row)


def _is_own_code(document: Document, span: Span) -> bool:
    """Whether its label names the form. That is worth weighing even if the model answers in words."""
    is_code = not (span.is_name or span.is_date_or_amount or " " in span.text)
    return is_code and not document.title_words.isdisjoint(stems_of(span.label))


def _placed(document: Document, field: Field, intent: Intent, spans: list[Span]) -> list[Span]:
    """Those that stand where a value would, whatever the model thinks of them."""
    if field.kind == "number":
        marked = (span for span in spans if span.label and span in document.amounts)
        return sorted(
            marked,
            key=lambda span: (
                document.amounts[span] not in (document.greatest_sum, document.greatest_amount),
                span.phrase.is_in_row,
                span.has_cents == field.is_whole,
            ),
        )
    if field.kind != "text":
        return spans
    if intent.sender > 0.5:
        likeness = {span: likeness_to_a_sender(document, span) for span in spans if not span.is_label}
        return sorted((span for span in likeness if likeness[span] >= 1), key=lambda span: -likeness[span])
    marked = (span for span in spans if span.is_label_sure or (span.label and not span.is_name))
    return sorted(
        marked,
        key=lambda span: (
            span.is_date_or_amount or span.phrase.is_in_row,
            span.is_name != spans[0].is_name,
            document.title_words.isdisjoint(stems_of(span.label)),
        ),
    )


def _frame(answer: str, spans: Sequence[Span]) -> tuple[str, str]:
    """What the model puts around a date or a number: a currency, a unit, or the start of a sentence."""
    quoted = max((span.text for span in spans if span.text in answer), key=len, default="")
    before, _, after = answer.strip().rstrip(".").partition(quoted or "\0")
    if not quoted or re.search(r"\d", before + after):
        return "".join(re.findall(r"^[^\w-] ?(?=\d)", answer.strip())), ""
    return before, after if len(after) <= _MAX_UNIT else ""


class _Guide:
    """The likeliest tokens at each step of the free answer, in plain letters."""

    def __init__(self, free: Choice) -> None:
        self._steps = [
            (
                plain(step.chosen.token_bytes.decode(errors="ignore")),
                step.chosen.logprob,
                [(plain(each.token_bytes.decode(errors="ignore")), each.logprob) for each in step.top],
            )
            for step in free.logprobs
        ]

    def bound(self, letters: str) -> float:
        """About the greatest log likelihood that an answer with these letters can have."""
        so_far, best = 0.0, -99.0
        for chosen, logprob, top in self._steps:
            fitting = (
                score
                for token, score in top
                if token != chosen and (letters.startswith(token) if token else not letters)
            )
            best = max(best, so_far + next(fitting, top[-1][1] - 2 if top else -20))
            if not letters.startswith(chosen):
                return best
            letters, so_far = letters[len(chosen) :], so_far + logprob
        return best if letters else max(best, so_far)
