"""Dates, times and numbers as people print them. Text that can be read in two ways is not read at all."""

import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

# Of the names of months. Trying every language is slow, and some give one name to different months.
_LANGUAGES = re.findall(r"\w+", "en de es fr it nl pt pl cs sv da nb fi hu ro tr id ru uk el")
_MONTHS = ["january", "february", "march", "april", "may", "june", "july", "august", "september", "october"]
_MONTHS += ["november", "december"]
_WITHOUT_MONTH_NAMES = ("en", "ja", "zh", "ko")
_FIRST_YEAR = 1000
_MOST_DIGITS = 300  # that a float has room for

_SIGNS = "-−–"
_CURRENCY = "$€£¥₹₩₽₺"
# What a model may write for a number: a sign, a currency, digits with their separators, and a unit.
# No point may come first: `".` is a likely token, and would turn 8771.99 into .877199.
NUMBER_PATTERN = (
    f"^ ?[{_SIGNS}(]?([{_CURRENCY}] ?)?-?[0-9]{{1,20}}([.,'’ ][0-9]{{1,20}}){{0,6}}"
    f"([eE][-+]?[0-9]{{1,3}})?[-).% a-zA-Z{_CURRENCY}]{{0,12}}$"
)
_NUMBER = re.compile(
    rf"(?P<before>[{_SIGNS}( ]*)(?P<digits>\d([\d.,'’ ]*\d)?)(?P<power>[eE][-+]?\d+)?"
    r"(?P<after>[-) ]*)(?P<unit>[%a-zA-Z ]*)\.?"
)
_MULTIPLIER = re.compile(r"(k|m|mn|mio|mrd|b|bn|cr|hundred|thousand|\w+illion|lakh|crore)s?\b", re.IGNORECASE)
_TIME = re.compile(r"\d(:\d\d|\s*[ap]\.?m\b|h\d\d)", re.IGNORECASE)


class Unclear(ValueError):
    """Its message goes on from the text, as in `"3/4/2026" could be...`."""


@dataclass(frozen=True)
class Conventions:
    """What the user or a document says about its habits, to settle text that has two readings."""

    date_order: str | None = None  # "dmy", "mdy" or "ymd"
    decimal_mark: str | None = None

    def or_else(self, other: "Conventions") -> "Conventions":
        return Conventions(self.date_order or other.date_order, self.decimal_mark or other.decimal_mark)

    def number(self, text: str, is_whole: bool = False) -> int | float:
        plain = re.sub(f"[{_CURRENCY}]", "", unicodedata.normalize("NFKC", text))
        if not (match := _NUMBER.fullmatch(plain.strip())) or _MULTIPLIER.match(match["unit"]):
            raise Unclear("is not a plain number")
        marks = match["before"] + match["after"]
        is_negative = any(sign in marks for sign in _SIGNS) or ("(" in marks and ")" in marks)
        kind = "a whole number" if is_whole else "a number"
        readings: dict[str | None, int | float] = {}
        for mark in ".,":
            if digits := _without_groups(match["digits"], mark):
                digits += match["power"] or ""
                value = int(digits) if digits.isdecimal() and len(digits) < _MOST_DIGITS else float(digits)
                if math.isfinite(value) and not (is_whole and value % 1):
                    readings[mark] = (int(value) if is_whole else value) * (-1 if is_negative else 1)
        # Against the user's word, only the like of 12.50 is plain. 1,941,473 may be a misread 1.941,47.
        is_contrary = self.decimal_mark and readings and self.decimal_mark not in readings
        if is_contrary and not re.search(r"[.,]\d\d?$", match["digits"]):
            raise Unclear(f'is not {kind} with "{self.decimal_mark}" as its decimal mark')
        if is_whole and len(readings) == 2:  # nobody prints 12 as 12.000 where a whole number is meant
            return max(readings.values(), key=abs)
        return _only_reading(readings, self.decimal_mark, kind, "--decimal-mark")  # type: ignore[no-any-return]

    def date(self, text: str) -> str:
        return str(_only_reading(date_readings(text), self.date_order, "a whole date", "--date-order"))

    def date_time(self, text: str) -> str:
        moments = _moments(text) if _TIME.search(text) else {}
        readings = {order: moment.isoformat() for order, moment in moments.items()}
        return str(_only_reading(readings, self.date_order, "a date with a time", "--date-order"))

    def time(self, text: str) -> str:
        moments = (_moments(f"2000-01-01 {text}") or _moments(text)) if _TIME.search(text) else {}
        if not moments:
            raise Unclear("is not a time")
        return next(iter(moments.values())).timetz().isoformat()


@lru_cache(maxsize=4096)
def date_readings(text: str) -> dict[str | None, str]:
    """In ISO 8601, for each order that the text could have."""
    return {order: moment.date().isoformat() for order, moment in _moments(text).items()}


def is_month(word: str) -> bool:
    return word.lower() in _months()


def _only_reading(readings: dict[str | None, Any], preferred: str | None, kind: str, flag: str) -> Any:
    values = sorted(set(readings.values()))
    if not values:
        raise Unclear(f"is not {kind}")
    if len(values) > 1 and preferred not in readings:
        raise Unclear(f"could be {' or '.join(map(str, values))} ({flag})")
    return readings.get(preferred, values[0])


def _without_groups(digits: str, mark: str) -> str:
    """In Python's spelling, if `mark` can be the decimal mark. India has groups of two."""
    whole, found, fraction = digits.partition(mark)
    is_grouped = re.fullmatch(r"\d*|[1-9]\d{0,2}(\D)(\d{3}\1)*\d{3}|[1-9]\d?,(\d\d,)+\d{3}", whole)
    if not is_grouped or (found and not fraction.isdecimal()):
        return ""
    return re.sub(r"\D", "", whole) + (f".{fraction}" if found else "")


def _moments(text: str) -> dict[str | None, datetime]:
    """The text's reading in each order that it could have."""
    text = text.strip()
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).year >= _FIRST_YEAR and "W" not in text:
            return {None: moment}
    if re.match(r"\d{4}[-./](1[3-9]|[2-9]\d)", text):  # dateparser would swap its month and day
        return {}
    has_long_year = re.search(r"\d{4}", text)
    orders = ("dmy", "mdy") if has_long_year else ("dmy", "mdy", "ymd")
    if digits := re.fullmatch(r"(\d{1,2}) ?[-./] ?(\d{1,2}) ?[-./] ?(\d\d|\d{4})", text):
        found = {order: _in_order(digits.groups(), order) for order in orders}
    else:
        text = re.sub(r" ,", ",", text)
        spoken = (_months().get(word.lower(), ()) for word in re.findall(r"[^\W\d_]+", text))
        languages = next(filter(None, spoken), _WITHOUT_MONTH_NAMES)
        if languages is not _WITHOUT_MONTH_NAMES and re.match(r"\d\d?\D", text):
            orders = orders[:2]  # as in 05-Mar-21, where the day comes first
        found = {order: _parser(order, languages).get_date_data(text).date_obj for order in orders}
    return {order: moment for order, moment in found.items() if moment and moment.year >= _FIRST_YEAR}


def _in_order(digits: tuple[str, ...], order: str) -> datetime | None:
    """Unlike dateparser, it never tries another order."""
    day, month, year = (digits[order.index(part)] for part in "dmy")
    with suppress(ValueError):
        return datetime.strptime(f"{day} {month} {year}", "%d %m %Y" if len(year) == 4 else "%d %m %y")
    return None


@cache
def _months() -> dict[str, tuple[str, ...]]:
    """The languages that have each name."""
    found: dict[str, tuple[str, ...]] = {}
    for language in _LANGUAGES:
        words = import_module(f"dateparser.data.date_translation_data.{language}").info
        for name in {name.lower() for month in _MONTHS for name in words[month]}:
            for spelling in {name, unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()}:
                found[spelling] = (*found.get(spelling, ()), language)
    return found


@cache
def _parser(order: str, languages: tuple[str, ...]) -> Any:
    from dateparser.date import DateDataParser

    # Strict, or a missing day or year would be today's.
    settings = {"DATE_ORDER": order.upper(), "STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
    return DateDataParser(list(languages), settings=settings)
