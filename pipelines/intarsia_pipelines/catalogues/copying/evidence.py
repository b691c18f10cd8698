"""Weighs what speaks for a span as a field's value, and turns the weights into probabilities."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from intarsia_pipelines.catalogues.copying.document import Document, plain, stems_of
from intarsia_pipelines.catalogues.copying.interpreter import Intent
from intarsia_pipelines.catalogues.copying.spans import Span
from intarsia_pipelines.catalogues.fields import Field

T = TypeVar("T")
Signs = dict[str, float]

# Log odds against "it is not in the document". `python -m benchmarks.forms.fit` gives them.
WEIGHTS: Signs = {
    "behind the best label": 0.35,
    "behind the best meaning": 0.34,
    "bold": 0.06,
    "code": -0.87,
    "code in small print": -0.12,
    "code of words": -1.13,
    "code with no label": -0.14,
    "date": 0.89,
    "date or amount": -1.14,
    "date with no label": 0.77,
    "field in label": -0.43,
    "first date": 0.59,
    "holds the label": -0.24,
    "in a row": -1.65,
    "in prose": -0.73,
    "is a label": -0.57,
    "label": 0.15,
    "label has the title": 1.21,
    "label in field": 2.02,
    "label is field": 1.6,
    "likeliest": 0.2,
    "likelihood": 1.06,
    "meaning": 0.64,
    "name": 0.64,
    "number": 1.07,
    "other: in a domain": -1.49,
    "other: labelled": 0.72,
    "part: the greatest sum": -2.23,
    "probability": -0.18,
    "ragged": -1.46,
    "rate": -1.13,
    "sender: a company's form": 0.35,
    "sender: at the top": 1.69,
    "sender: heads an address": -0.09,
    "sender: in a domain": 3.28,
    "sender: labelled": 0.94,
    "sender: large": -0.75,
    "sender: no plain name": -0.35,
    "sender: repeated": 0.68,
    "short": -0.86,
    "sure label": -0.14,
    "unlike the answer": -1.24,
    "whole: cents": 1.25,
    "whole: less than a sum": -0.87,
    "whole: the greatest amount": 0.59,
    "whole: the greatest sum": 2.23,
}

_LEAST_LIKELIHOOD = -12
# As in "Inc.", "B.V.", "GmbH" or "Ltd": a company's form, in whatever country.
_ABBREVIATED_END = re.compile(
    r"\w,? (?:(?:\w{1,3}\.){2,}\w?|[A-Z][a-z]{1,3}\.|[A-Z]\w{0,2}[A-Z]|[A-Za-z][^\Waeiou\d]{2})$"
)


@dataclass(frozen=True)
class Opinion:
    """What the model made of a field on this document."""

    answer: str  # its free one
    likelihoods: Mapping[Span, float]  # as its answer, in logarithms
    meanings: Mapping[str, float]  # of the spans' labels; see `Glossary`


def signs_for(document: Document, field: Field, intent: Intent, opinion: Opinion, span: Span) -> Signs:
    likelihood, best = max(opinion.likelihoods[span], _LEAST_LIKELIHOOD), max(opinion.likelihoods.values())
    signs = {
        "likelihood": likelihood / 4,
        "probability": math.exp(likelihood),
        "likeliest": float(opinion.likelihoods[span] == best),
        "bold": span.phrase.run.is_bold,
        "in a row": span.phrase.is_in_row,
        "in prose": len(span.phrase.text.split()) - len(span.text.split()) > 6,
    }
    signs |= _of_label(document, field, opinion, span)
    if field.kind == "number":
        return signs | _of_number(document, field, intent, span)
    if field.kind == "text":
        return signs | _of_text(document, field, intent, opinion, span)
    same_kind = document.spans[field.kind or "date"]
    return signs | {"date": 1, "first date": span is same_kind[0], "date with no label": not span.label}


def weigh(signs: Mapping[str, float]) -> float:
    return sum(weight * signs.get(name, 0) for name, weight in WEIGHTS.items())


def likeness_to_a_sender(document: Document, span: Span) -> float:
    return sum(_of_sender(document, span).values()) if _is_plain_name(span) else 0


def _of_label(document: Document, field: Field, opinion: Opinion, span: Span) -> Signs:
    if not span.label:
        return {}
    meaning, best = opinion.meanings[span.label], max(opinion.meanings.values())
    in_field, in_label = shared_letters(span.label, field)
    most_shared = max(sum(shared_letters(label, field)) for label in opinion.meanings)
    has_title = not document.title_words.isdisjoint(stems_of(span.label))
    return {
        "label": 1,
        "sure label": span.is_label_sure,
        "meaning": min(max(meaning, -4), 16) / 4,
        "behind the best meaning": min(best - meaning, 8) / 4,
        "label in field": in_field,
        "field in label": in_label,
        "label is field": in_field > 0.9,
        "behind the best label": most_shared - in_field - in_label,
        "label has the title": has_title * (field.kind != "number") * max(0, 1 - most_shared / 2),
    }


def _of_number(document: Document, field: Field, intent: Intent, span: Span) -> Signs:
    amount, is_whole = document.amounts.get(span), intent.whole
    is_greatest_sum = amount is not None and amount == document.greatest_sum
    return {
        "number": 1,
        "rate": span.is_rate and not re.search(r"%|\brate|percent", field.question, re.IGNORECASE),
        "whole: cents": span.has_cents * is_whole,
        "whole: the greatest sum": is_greatest_sum * is_whole,
        "part: the greatest sum": is_greatest_sum * (1 - is_whole),
        "whole: the greatest amount": (amount is not None and amount == document.greatest_amount) * is_whole,
        "whole: less than a sum": (abs(amount or 0) < abs(document.greatest_sum or 0)) * is_whole,
    }


def _of_text(document: Document, field: Field, intent: Intent, opinion: Opinion, span: Span) -> Signs:
    is_answer_a_name = 4 * sum(map(str.isdigit, opinion.answer)) < sum(map(str.isalpha, opinion.answer))
    is_named = shared_letters(span.label, field)[0] > 0.9
    signs = {
        "name" if span.is_name else "code": 1.0,
        "ragged": not (span.starts_cleanly and span.ends_cleanly),
        "unlike the answer": span.is_name != is_answer_a_name,
        "date or amount": span.is_date_or_amount and not (is_named and span.is_label_sure),
        "holds the label": max(shared_letters(word, field)[0] for word in span.text.split()) > 0.9,
        "is a label": span.is_label,
        "short": len(span.text) < 4,
        "sender: no plain name": (not _is_plain_name(span)) * intent.sender,
    }
    if not span.is_name:
        return signs | {
            "code with no label": not span.label,
            "code of words": any(len(word) > 2 and word.isalpha() for word in span.text.split()),
            "code in small print": span.phrase.prominence < -0.12 and not is_named,
        }
    own = _of_sender(document, span) if _is_plain_name(span) else {}
    over = (span.phrase, span.phrase.above)
    own |= {"labelled": any(each and each.is_label_sure for each in over) or span.is_label_sure}
    others = {
        f"other: {name}": own.get(name, 0) * (1 - intent.sender) for name in ("in a domain", "labelled")
    }
    return signs | others | {f"sender: {name}": sign * intent.sender for name, sign in own.items()}


def _is_plain_name(span: Span) -> bool:
    is_one_part = not (span.later or re.search(r"@|www|://|\d\d| [-·|] ", span.text))
    return span.is_name and is_one_part and len(span.text.split()) < 7


def _of_sender(document: Document, span: Span) -> Signs:
    phrase, words = span.phrase, span.text.split()
    stem = plain(words[0] if len(words[0]) > 3 else "".join(words[:2]))
    is_high = phrase.page is document.pages[0] and phrase.run.top < 0.15 * phrase.page.height
    is_logo = phrase.page.verdict == "sound" and phrase.run.tokens[0].word.source == "ocr"
    lower = [each.text for each in (phrase.below, phrase.below and phrase.below.below) if each]
    return {
        "in a domain": len(stem) > 3 and any(stem in domain for domain in document.domains),
        "repeated": (len(stem) > 3) * min(document.letters.count(stem) - 1, 2) / 2,
        "a company's form": bool(_ABBREVIATED_END.search(span.text)),
        "large": is_high and (is_logo or phrase.prominence > 0.2),
        "at the top": is_high and not phrase.above and not span.start,
        "heads an address": not span.start and sum(bool(re.search(r"\d|@", text)) for text in lower) / 2,
    }


def shared_letters(label: str, field: Field) -> tuple[float, float]:
    """How much of the label is in the field's name or question, and how much of its name is in the label."""
    own, name = _trigrams(label), _trigrams(field.title)
    known = name | _trigrams(f"{field.path[-1]} {field.subject}")
    return len(own & known) / max(len(own), 1), len(own & name) / max(len(name), 1)


def chances_of(scores: Sequence[Mapping[T, float]], clash: Callable[[T, T], bool]) -> list[dict[T, float]]:
    """For each field, the probability of each place. What is left of 1 is that of none.

    A place holds one field's value, so a field's odds for it shrink by the other fields' odds for it.
    """
    weights = [{place: math.exp(min(score, 50)) for place, score in each.items()} for each in scores]

    def odds(field: Mapping[T, float], place: T) -> float:
        here = sum(weight for other, weight in field.items() if clash(place, other))
        return here / (1 + max(0, sum(field.values()) - here))

    chances = []
    for own in weights:
        rivals = [each for each in weights if each is not own]
        left = {place: w / (1 + sum(odds(rival, place) for rival in rivals)) for place, w in own.items()}
        total = 1 + sum(left.values())
        chances.append({place: weight / total for place, weight in left.items()})
    return chances


@lru_cache(maxsize=4096)
def _trigrams(text: str) -> frozenset[str]:
    bare = "".join(c for c in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(c))
    words = (f" {word} " for word in re.findall(r"[^\W\d_]+", bare))
    return frozenset(word[at : at + 3] for word in words for at in range(len(word) - 2))
