"""How a document writes its dates and numbers, as far as it shows that itself."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from intarsia_pipelines.catalogues.printed import Conventions, date_readings

_YEAR_FIRST = {"ja", "zh", "ko", "hu", "lt", "sv", "mn"}
_DECIMAL_POINT = {"en", "ja", "zh", "ko", "th", "he", "hi", "ms"}
# Spanish has both marks, and so has Swiss German, which shows itself by its currency.
_DECIMAL_COMMA = set(
    re.findall(r"\w+", "de fr nl it pt pl cs sk sv da no fi hu ro ru uk bg hr sl el tr id vi lt lv et")
)
_LEAST_LETTERS, _SURE_OF_LANGUAGE = 60, 0.9
_US_ADDRESS = re.compile(
    r"[a-zA-Z],? (?:A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|PA|RI|S[CD]"
    r"|T[NX]|UT|V[AT]|W[AIVY]),? \d{5}\b"
)
_DAY_FIRST_MONEY = re.compile(r"[€£₹]|\b(?:EUR|GBP|INR|CHF|AUD|NZD|Rs)\b")


def habits_of(text: str, dates: Sequence[str], numbers: Sequence[str]) -> tuple[Conventions, Conventions]:
    """What its own dates and numbers prove, and what its language and money suggest."""
    order, mark = _proven_order(dates), _proven_mark(numbers)
    needs_order = not order and any(len(set(date_readings(date).values())) > 1 for date in dates)
    needs_mark = not mark and any(re.fullmatch(r"-?\d{1,3}[.,]\d{3}", number) for number in numbers)
    language = language_of(text) if needs_order or needs_mark else ""
    likely_mark = "." if language in _DECIMAL_POINT else "," if language in _DECIMAL_COMMA else None
    likely_order = _likely_order(text, dates, language, mark) if needs_order else None
    return Conventions(order, mark), Conventions(likely_order, None if "CHF" in text else likely_mark)


def _proven_order(dates: Sequence[str]) -> str | None:
    """The one order that fits all dates in digits, or that makes one of them a date that is spelt out."""
    readings = {date: date_readings(date) for date in dates}
    in_digits = [each for date, each in readings.items() if re.fullmatch(r"\d\d?\W+\d\d?\W+\d+", date)]
    orders = {order for order in ("dmy", "mdy", "ymd") if all(order in each for each in in_digits)}
    if len(orders) > 1:
        plain = {day for each in readings.values() if len(set(each.values())) == 1 for day in each.values()}
        unclear = [each for each in in_digits if len(set(each.values())) > 1]
        orders = {order for order in orders if any(each[order] in plain for each in unclear)}
    return orders.pop() if len(orders) == 1 else None


def _proven_mark(numbers: Sequence[str]) -> str | None:
    """A stray number in another style, as in a product's name, does not count against the rest."""
    ends = (re.search(r"([.,])\d\d$|[.,]\d{3}([.,])\d{1,2}$", number) for number in numbers)
    votes = Counter(match[1] or match[2] for match in ends if match)
    return next((mark for mark, count in votes.items() if count >= 0.75 * votes.total()), None)


def _likely_order(text: str, dates: Sequence[str], language: str, mark: str | None) -> str | None:
    """Only if all signs agree. English alone says nothing, and nor does a dollar."""
    signs = set()
    if language not in ("", "en"):
        signs.add("ymd" if language in _YEAR_FIRST else "dmy")
    elif mark == "," or _DAY_FIRST_MONEY.search(text) or any(re.match(r"\d\d?\.\s?\d", d) for d in dates):
        signs.add("dmy")
    if _US_ADDRESS.search(text) and (language in ("", "en") or "$" in text):
        signs.add("mdy")
    return signs.pop() if len(signs) == 1 else None


def language_of(text: str) -> str:
    words = " ".join(re.findall(r"(?<![\w@./])[^\W\d_]{2,}(?![\w@/])", text)).lower()
    if len(words.encode()) < _LEAST_LETTERS:
        return ""
    language, probability = _identifier().classify(words)
    return str(language) if probability > _SURE_OF_LANGUAGE else ""


@cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages({"es", *_YEAR_FIRST, *_DECIMAL_POINT, *_DECIMAL_COMMA} & set(identifier.labels))
    return identifier
