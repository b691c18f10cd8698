"""Values that the model writes as they are printed, and what the table gets for them."""

import datetime
import json
import random
import re
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from intarsia_pipelines.catalogues.printed import NUMBER_PATTERN, Conventions, Unclear
from intarsia_pipelines.catalogues.schema import Schema
from intarsia_pipelines.catalogues.values import Converter

PLAIN = Conventions()


def converted(schema, answer, conventions=PLAIN):
    """The answer must be one that the model could give."""
    parsed, notes = Schema.parse(json.dumps(schema)), []
    jsonschema.validate(answer, parsed.asked)
    return Converter(parsed.root, conventions, notes).convert(answer, [parsed.root], ""), notes


@pytest.mark.parametrize(
    "text",
    [
        *("03/14/2026", "14/03/2026", "14.03.2026", " 3-14-26", "2026-03-14", "2026/3/14", "20260314"),
        *("March 14, 2026", "Sat 14 Mar 2026", "14. März 2026", "2026年3月14日", "03/14/2026 2:30 PM"),
    ],
)
def test_a_date_with_one_reading_needs_no_order_and_heeds_none(text):
    assert {Conventions(order).date(text) for order in (None, "dmy", "mdy", "ymd")} == {"2026-03-14"}


def test_a_date_with_several_readings_needs_its_order():
    with pytest.raises(Unclear, match=r"could be 2026-03-04 or 2026-04-03 \(--date-order\)"):
        PLAIN.date("03/04/2026")
    with pytest.raises(Unclear, match="could be"):
        Conventions("ymd").date("03/04/2026")
    found = [Conventions(order).date("03/04/05") for order in ("dmy", "mdy", "ymd")]
    assert found == ["2005-04-03", "2005-03-04", "2003-04-05"]
    assert [PLAIN.date(text) for text in ("2026/03/04", "04/04/2026")] == ["2026-03-04", "2026-04-04"]


@pytest.mark.parametrize(
    "text",
    ["", "N/A", "today", "March 2026", "14 March", "03/14", "31/02/2026", "0314-12-20", "2026-14-03", "12"],
)
def test_no_part_of_a_date_is_made_up(text):
    with pytest.raises(Unclear):
        PLAIN.date(text)


def test_a_printed_date_is_read_rightly_or_not_at_all():
    rng = random.Random(0)
    for _ in range(150):
        day = datetime.date(2000, 1, 1) + datetime.timedelta(rng.randrange(12_000))
        order, form = rng.choice(
            [
                ("mdy", "%m/%d/%Y"),
                ("dmy", "%d.%m.%y"),
                ("ymd", "%y/%m/%d"),
                ("dmy", "%d-%b-%y"),
                ("ymd", "%Y.%m.%d"),
            ]
        )
        assert Conventions(order).date(day.strftime(form)) == day.isoformat()
        try:
            assert PLAIN.date(day.strftime(form)) == day.isoformat()
        except Unclear as error:
            assert day.isoformat() in str(error)


def test_times():
    texts = ("2:30 PM", "14:30", "2:30pm", "14h30", "03/04/2026 14:30")
    assert {PLAIN.time(text) for text in texts} == {"14:30:00"}
    assert [PLAIN.time(text) for text in ("12:05 AM", "09:00:01+02:00")] == ["00:05:00", "09:00:01+02:00"]
    assert PLAIN.date_time("03/14/2026 2:30 PM") == "2026-03-14T14:30:00"
    assert PLAIN.date_time("2026-03-14T14:30:00Z") == "2026-03-14T14:30:00+00:00"
    for read, text in ((PLAIN.time, "25:61"), (PLAIN.time, "2026-03-14"), (PLAIN.date_time, "03/14/2026")):
        with pytest.raises(Unclear):
            read(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *(
            (text, 1234.5)
            for text in ("1234.5", "$1,234.50", "1.234,50 €", "1 234,50", "1'234.50 CHF", "1.2345e3")
        ),
        *((text, -12.5) for text in ("-12.50", "−12,50", "($12.50)", "12.50-", "-$12.50", "$-12.50")),
        *(("1,234,567", 1234567), ("12,34,567.5", 1234567.5), ("0.125", 0.125), ("12.", 12)),
        *(("1234.567", 1234.567), ("12.5%", 12.5), ("3 people", 3)),
    ],
)
def test_a_number_with_one_reading(text, value):
    assert re.fullmatch(NUMBER_PATTERN, text)
    assert PLAIN.number(text) == value


def test_a_number_at_odds_with_the_given_decimal_mark():
    german = Conventions(None, ",")
    assert [german.number(text) for text in ("1.941,47", "1.941", "1941", "12.50")] == [
        1941.47,
        1941,
        1941,
        12.5,
    ]
    for text in ("1,941,473", "2.83697"):
        with pytest.raises(Unclear, match="as its decimal mark"):
            german.number(text)


def test_numbers_that_are_unclear():
    for text in ("1,234", "1.234", "1.2.3", "12 50", "1,23,4", "5k", "1.2 million", "1e999"):
        with pytest.raises(Unclear):
            PLAIN.number(text)
    assert [Conventions(None, mark).number("1,234") for mark in ".,"] == [1234, 1.234]
    assert [PLAIN.number(text, is_whole=True) for text in ("1,234", "1.234", "12.00")] == [1234, 1234, 12]
    with pytest.raises(Unclear, match="not a whole number"):
        PLAIN.number("12.5", is_whole=True)


class Item(BaseModel):
    kind: Literal["item"]
    code: int
    price: Decimal


class Remark(BaseModel):
    kind: Literal["remark"]
    code: str


class Receipt(BaseModel):
    day: datetime.date | None
    lines: list[Annotated[Item | Remark, Field(discriminator="kind")]]
    taxes: dict[str, float]
    total: float = Field(ge=0)
    stars: int = Field(ge=1, le=5)
    earlier: "Receipt | None" = None


def test_values_are_converted_wherever_pydantic_puts_them():
    lines = [{"kind": "item", "code": "1,007", "price": "4,50"}, {"kind": "remark", "code": "007"}]
    earlier = {"day": "03/04/2026", "lines": [], "taxes": {}, "total": "-1", "stars": 1}
    answer = {"day": "03/14/2026", "lines": lines, "taxes": {"VAT": "0,5"}, "total": "1.234,50", "stars": 5}
    value, notes = converted(Receipt.model_json_schema(), answer | {"earlier": earlier})
    assert value == {
        "day": "2026-03-14",
        "lines": [{"kind": "item", "code": 1007, "price": 4.5}, {"kind": "remark", "code": "007"}],
        "taxes": {"VAT": 0.5},
        "total": 1234.5,
        "stars": 5,
        "earlier": earlier | {"day": None, "total": None},
    }
    assert notes == [
        'earlier.day: "03/04/2026" could be 2026-03-04 or 2026-04-03 (--date-order)',
        'earlier.total: "-1" breaks the minimum of 0',
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" Maple Market", "Maple Market"),
        ("Maple Markets", "Maple…"),
        ("Juniper Inn and Bar", "Juniper Inn…"),
        ("東京都千代田区丸の内一丁目九番", "東京都千代田区丸の内一…"),
    ],
)
def test_text_past_its_max_length_is_cut_between_words_and_marked(text, expected):
    value, notes = converted({"properties": {"store": {"type": "string", "maxLength": 12}}}, {"store": text})
    assert (value["store"], bool(notes)) == (expected, expected.endswith("…"))


def test_what_the_grammar_can_hold_rightly_is_left_to_it():
    fields = {
        "code": {"type": "string", "minLength": 3, "maxLength": 3},
        "sku": {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 8},
        "size": {"type": "integer", "enum": [1000, 2000]},
        "score": {"type": "number", "minimum": 0, "maximum": 1},
    }
    schema = Schema.parse(json.dumps({"properties": fields}))
    assert schema.asked == schema.root
