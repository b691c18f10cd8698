"""What the made-up forms say in each language, and how each country writes. A `/` parts alternatives."""

import csv
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Country:
    language: str
    marks: str  # between thousands, and before decimals
    money: str
    dates: str  # parted by |
    companies: str
    street: str
    town: str


def _table(name):
    lines = Path(__file__).with_name(name).read_text("utf-8").splitlines()
    return {row.pop("key"): row for row in csv.DictReader(lines, delimiter="\t")}


WORDS = {
    key: {language: text.split("/") for language, text in row.items()}
    for key, row in _table("words.tsv").items()
}
COUNTRIES = {code: Country(**row) for code, row in _table("countries.tsv").items()}
