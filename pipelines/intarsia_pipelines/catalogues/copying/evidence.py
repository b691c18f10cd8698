"""Weighs what speaks for a span as a field's value, and turns the weights into probabilities."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from intarsia_pipelines.catalogues.copying.document import Document, plain, stems_of
from intarsia_pipelines.catalogues.copying.interpreter import Intent, stretched
from intarsia_pipelines.catalogues.copying.spans import Span, reads_as_name
from intarsia_pipelines.catalogues.fields import Field

T = TypeVar("T")
Signs = dict[str, float]

# Log odds against "it is not in the document". `python -m benchmarks.forms.fit` gives them.
WEIGHTS: Signs = {
    "code": -0.21,
    "code in a foot": -0.6,
    "code of words": -1.4,
    "code with no label": 0.54,
    "date": 1.17,
    "date or amount": -0.96,
    "date with no label": 1.05,
    "first date": 0.48,
    "holds the label": -0.29,
    "in a row": -1.6,
    "in prose": -0.12,
    "is a label": -0.54,
    "label": 0.07,
    "label is field": 1.32,
    "letters shared": 0.75,
    "likelihood": 1.0,
    "meaning": 0.34,
    "name": 1.41,
    "not own: label has the title": -1.82,
    "number": 0.37,
    "other: in a domain": -1.88,
    "other: labelled": 0.63,
    "own: another label has the title": -1.37,
    "own: label has the title": 1.95,
    "part: cents": 1.51,
    "part: one of two addends": 2.31,
    "part: the greatest sum": -2.06,
    "probability": 0.91,
    "ragged": -1.21,
    "rate": -0.5,
    "sender: a company's form": 2.28,
    "sender: addressed": -2.68,
    "sender: at the top": 0.25,
    "sender: in a domain": 2.14,
    "sender: is the title": -1.51,
    "sender: labelled": 0.46,
    "sender: no plain name": -0.91,
    "sender: repeated": 0.56,
    "short": -0.77,
    "unlike the answer": -1.16,
    "whole: cents": 1.86,
    "whole: less than a sum": -0.75,
    "whole: the greatest amount": 1.3,
    "whole: the greatest sum": 2.24,
}

# It has no weight, which would lift the span's rivals. It only lowers the chosen value's probability.
SOMETHING_ELSE = "something else"

ADDRESSEE = "Customer"  # whom a sender is most often taken for
_LEAST_LIKELIHOOD = -12
# As in "Inc.", "B.V.", "GmbH" or "Ltd": a company's form, in whatever country.
_ABBREVIATED_END = re.compile(
    r"[\w&]\.?,? (?:(?:\w{1,3}\.){2,}\w?|[A-Z][a-z]{1,3}\.|[A-Z]\w{0,2}[A-Z]|[A-Za-z][^\Waeiou\d]{2})$"
)


@dataclass(frozen=True)
class Opinion:
    """What the model made of a field on this document."""

    answer: str  # its free one
    likelihoods: Mapping[Span, float]  # as its answer, in logarithms
    meanings: Mapping[str, float]  # of the spans' labels; see `Glossary`
    addressing: Mapping[str, float]  # the same of their headings, for ADDRESSEE in place of the field
    ownership: float  # from 0 to 1: that the field's name begins with the document's kind


def signs_for(document: Document, field: Field, intent: Intent, opinion: Opinion, span: Span) -> Signs:
    likelihood = max(opinion.likelihoods[span], _LEAST_LIKELIHOOD)
    signs = {
        "likelihood": likelihood / 4,
        "probability": math.exp(likelihood),
        "in a row": span.phrase.is_in_row,
        "in prose": len(span.phrase.text.split()) - len(span.text.split()) > 6,
    }
    signs |= _of_label(document, field, opinion, span)
    signs[SOMETHING_ELSE] = _is_something_else(document, field, intent, opinion, span)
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
    in_field, in_label = shared_letters(span.label, field)
    most_shared = max(sum(shared_letters(label, field)) for label in opinion.meanings)
    # A label that has the page's title is that of the form's own number or date, in any language.
    has_title = not document.title_words.isdisjoint(stems_of(span.label))
    is_untitled = not has_title and not document.title_words.isdisjoint(stems_of(" ".join(opinion.meanings)))
    can_be_own = field.kind != "number" and not (field.kind == "text" and span.is_name)
    is_own = opinion.ownership * can_be_own
    return {
        "label": 1,
        "meaning": min(max(opinion.meanings[span.label], -4), 16) / 4,
        "letters shared": (2 * in_field + in_label) / 3,
        "label is field": in_field > 0.9,
        "own: label has the title": has_title * is_own * (most_shared < 1.8),
        "own: another label has the title": is_untitled * is_own * (in_field < 0.9),
        "not own: label has the title": has_title * (1 - is_own) * can_be_own,
    }


def _is_something_else(
    document: Document, field: Field, intent: Intent, opinion: Opinion, span: Span
) -> float:
    """From 0 to 1: the model understands its label, and sees the field neither there nor in the span.

    Its place alone must not then make it the value of a field that the form lacks, as a tax that of a tip.
    """
    if not (span.is_label_sure or (span.label and field.kind == "number")) or not document.is_english:
        return 0
    likeness = max(stretched(opinion.meanings[span.label], 4, 10), *shared_letters(span.label, field))
    is_unlikely = stretched(-opinion.likelihoods[span], 1, 2)
    return (1 - likeness) * is_unlikely * (1 - intent.sender) * (1 - intent.whole)


def _of_number(document: Document, field: Field, intent: Intent, span: Span) -> Signs:
    amount, is_whole = document.amounts.get(span), intent.whole
    is_greatest_sum = amount is not None and amount == document.greatest_sum
    if is_last_sum := amount in document.last_sums:  # only labels tell a sum from what is left of it
        amount = document.greatest_sum
    return {
        "number": 1,
        "rate": span.is_rate and not re.search(r"%|\brate|percent", field.question, re.IGNORECASE),
        "part: cents": span.has_cents * (1 - is_whole) * (not field.is_whole),
        "part: one of two addends": (document.amounts.get(span) in document.addends) * (1 - is_whole),
        "whole: cents": span.has_cents * is_whole,
        "whole: the greatest sum": is_last_sum * is_whole,
        "part: the greatest sum": is_greatest_sum * (1 - is_whole),
        "whole: the greatest amount": (amount is not None and amount == document.greatest_amount) * is_whole,
        "whole: less than a sum": (abs(amount or 0) < abs(document.greatest_sum or 0)) * is_whole,
    }


def _of_text(document: Document, field: Field, intent: Intent, opinion: Opinion, span: Span) -> Signs:
    is_named = shared_letters(span.label, field)[0] > 0.9
    signs = {
        "name" if span.is_name else "code": 1.0,
        "ragged": not (span.starts_cleanly and span.ends_cleanly),
        "unlike the answer": span.is_name != reads_as_name(opinion.answer),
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
            "code in a foot": span.phrase.prominence < -0.12
            and span.phrase.run.top > 0.5 * span.phrase.page.height,
        }
    own = _of_sender(document, span) if _is_plain_name(span) else {}
    over = (span.phrase, span.phrase.above)
    own |= {"labelled": any(each and each.is_label_sure for each in over) or span.is_label_sure}
    own |= {
        "addressed": min(max(opinion.addressing.get(span.heading, 0), 0), 8) / 4,
        "is the title": set(stems_of(span.text) or [""]) <= document.title_words,
    }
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
    is_distinct = len(stem) > 3 or (len(stem) == 3 and span.text.isupper())
    is_sentence = len(words) > 2 and all(word.islower() for word in words[-3:-1]) and words[-3].isalpha()
    return {
        "in a domain": is_distinct and any(domain.startswith(stem) for domain in document.domains),
        "repeated": is_distinct * min(document.letters.count(stem) - 1, 2) / 2,
        "a company's form": not is_sentence and bool(_ABBREVIATED_END.search(span.text)),
        "at the top": is_high and not span.start and (not phrase.above or phrase.is_in_picture),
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
