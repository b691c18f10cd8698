"""Values that are copied from a document's words: their labels, habits, places and tables."""
# ruff: noqa: F811

import csv
import json
import random
from contextlib import closing

import openpyxl
import pytest
from PIL import Image

from intarsia.errors import ConfigError
from intarsia.jobs.results import Choice
from intarsia_media.page_reader import PageReader
from intarsia_media.words import Box, PageWords, Word
from intarsia_pipelines.catalogues.copying.copier import Copier
from intarsia_pipelines.catalogues.copying.document import Document, read_document
from intarsia_pipelines.catalogues.copying.evidence import likeness_to_a_sender
from intarsia_pipelines.catalogues.copying.finder import Finder
from intarsia_pipelines.catalogues.copying.grid import Grid, Line
from intarsia_pipelines.catalogues.copying.habits import habits_of
from intarsia_pipelines.catalogues.copying.interpreter import Glossary, Intent, intent_of
from intarsia_pipelines.catalogues.copying.lists import find_list
from intarsia_pipelines.catalogues.copying.phrases import place_of
from intarsia_pipelines.catalogues.copying.spans import dates_in, numbers_in
from intarsia_pipelines.catalogues.fields import fields_of
from intarsia_pipelines.catalogues.found import Found
from intarsia_pipelines.catalogues.printed import Conventions, Unclear
from tests.cli.commands import run
from tests.pipelines.catalogues.batch_inputs import SETTINGS, form_pdf, options_for, records
from tests.pipelines.catalogues.test_batch_command import batch  # noqa: F401

TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}
ITEMS = {"type": "array", "items": {"properties": {"name": TEXT, "quantity": NUMBER, "amount": NUMBER}}}
HEAD = "Artikel|Menge|Preis|Betrag\n"
TABLE = HEAD + "=Lampe|2|1.200,00|2.400,00\nKabel|3|1,50|4,50\nSumme|||2.404,50\nSteuer|||456,86"


class Indifferent:
    """A model to which all answers are alike, so that only the rules decide."""

    async def write(self, turns):
        return Choice(0)

    async def score(self, turns, options):
        return dict.fromkeys(options, -2.0)


@pytest.fixture(scope="module")
def document_of():
    async def read(*pages):
        with closing(PageReader(SETTINGS)) as reader:
            return await read_document(reader, form_pdf(*pages), range(1, len(pages) + 1), False)

    return read


async def list_of(document, node=ITEMS):
    [field] = fields_of({"properties": {"amounts": node}})
    return await find_list(document, field, Indifferent(), Glossary())


async def test_a_label_may_stand_before_beside_or_above(document_of):
    document = await document_of(
        "Ticket n°4711 du 2 juillet 2015\n\nSeat:||||12F\n\n"
        "Flight|Gate\nXY123|B17\n\nGuest:||||Thank you\nAna Hale"
    )
    labels = {span.text: span.label for spans in document.spans.values() for span in spans}
    wanted = {"4711": "Ticket n°", "12F": "Seat", "XY123": "Flight", "B17": "Gate", "Ana Hale": "Guest"}
    assert {text: labels[text] for text in wanted} == wanted
    assert labels["2 juillet 2015"] == "Ticket du"


async def test_two_fields_do_not_take_one_value_and_an_absent_one_is_no_value(document_of):
    document = await document_of("Notes", "Arrival date: 14 May 2021\nBooking code: KX-5512")
    fields = fields_of({"properties": {"arrival_date": DATE, "departure_date": DATE, "deposit": NUMBER}})
    finder = Finder(document, Indifferent(), Glossary(), "")
    arrival, departure, deposit = await finder.find(fields, [Intent()] * 3)
    assert (arrival.value, arrival.page) == ("14 May 2021", 2) and arrival.probability > arrival.least
    assert arrival.box == pytest.approx([85 / 600, 51 / 600, 142 / 600, 62 / 600], abs=0.006)
    assert departure.probability < departure.least
    assert deposit == Found(None, note="not found in the document")


def test_a_box_is_on_the_page_as_a_viewer_shows_it():
    upright = PageWords(1, 100, 200, "absent", turn=90)  # it was shown lying on its left side
    assert place_of(Box(0, 0, 10, 50), upright) == [0, 0.9, 0.25, 1]


@pytest.mark.parametrize(
    ("text", "date", "number"),
    [
        ("8-9-2022 22-9-2022 4.904 12,50", "2022-09-08", 4904),
        ("8/9/2022 9/22/2022 4.904 1,200.50", "2022-08-09", 4.904),
        ("8/9/2022 August 9, 2022 4.904", "2022-08-09", None),
        ("8/9/2022 Dayton, OH 45402 4.904", "2022-08-09", None),
        (
            "8-9-2022 4.904 Wij verzoeken u het bedrag binnen twee weken over te maken op onze rekening",
            "2022-09-08",
            4904,
        ),
        (
            "8/9/2022 4.904 $ Please keep this document, and contact us if any of the details are wrong",
            None,
            4.904,
        ),
        ("8/9/2022 22/9/2022 9/22/2022 4.904 1,50 1.50", None, None),
    ],
)
def test_a_document_settles_its_own_dates_and_numbers_or_leaves_them(text, date, number):
    dates = [match[0] for match in dates_in(text)]
    proven, likely = habits_of(text, dates, [each for _, each in numbers_in(text)])
    habits = proven.or_else(likely)
    for read, printed, expected in ((habits.date, dates[0], date), (habits.number, "4.904", number)):
        if expected:
            assert read(printed) == expected
        else:
            with pytest.raises(Unclear, match="could be"):
                read(printed)


def test_a_flag_yields_to_proof_and_not_to_a_hint():
    found = Found("", proven=Conventions("dmy", None), likely=Conventions(None, ","))
    assert Found.from_json(found.as_json()).conventions(Conventions("mdy", ".")) == Conventions("dmy", ".")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("€ -9,32 and -$4.11 or (12.50) 7,00-", ["-9,32", "-4.11", "-12.50", "-7,00"]),
        ("1 234,50 € Rs1,939 12kg", ["1 234,50", "1,939", "12"]),
        ("INV/2023/03 NL810433941B01 KX-5512", []),
    ],
)
def test_numbers_keep_their_signs_and_codes_are_none(text, expected):
    assert [printed for _, printed in numbers_in(text)] == expected


async def test_items_leave_out_sums_and_go_on_over_pages(document_of):
    found = await list_of(
        await document_of(HEAD + "Tisch|1|5,00|5,00\nStuhl|4|2,00|8,00\nÜbertrag|||13,00", TABLE)
    )
    assert [[*item.values()] for item in found.value] == [
        ["Tisch", "1", "5,00"],
        ["Stuhl", "4", "8,00"],
        ["=Lampe", "2", "2.400,00"],
        ["Kabel", "3", "4,50"],
    ]
    assert "add up to no number" in found.note and found.probability <= 0.5
    found = await list_of(await document_of(TABLE))
    assert (len(found.value), found.note) == (2, None) and found.probability > 0.8
    assert "no table" in (await list_of(await document_of("Nothing here"))).note


@pytest.mark.parametrize("seed", range(6))
async def test_any_slip_gives_its_amounts(document_of, seed):
    rng = random.Random(seed)
    cents = [rng.choice([250, rng.randrange(100, 9000)]) for _ in range(rng.randint(2, 6))]
    rows = [*(("Goods", each) for each in cents), ("Sum", sum(cents)), ("Cash", 60000), ("Tax", 99)]
    document = await document_of("\n".join(f"{name}||{each / 100:.2f}" for name, each in rows))
    found = await list_of(document, {"type": "array", "items": NUMBER})
    assert (found.value, found.note) == ([f"{each / 100:.2f}" for each in cents], None)


async def test_a_long_text_is_cut_to_the_room_and_keeps_its_ends(document_of):
    document = await document_of(*("\n".join(f"Line {page}.{n}" for n in range(25)) for page in range(18)))
    text = document.abridged(200)
    assert len(text) <= 200 and text.startswith("Line 0.0") and text.endswith("Line 17.24")
    assert not document.is_whole and document.abridged(0) == ""
    fields = fields_of({"properties": {"date": DATE}})
    [date] = await Finder(document, Indifferent(), Glossary(), "").find(fields, [Intent()])
    assert date.note == "not found, but not all pages were read"


def test_a_list_gets_a_sheet_and_a_second_csv_and_a_broken_file_fails_alone(batch, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.pdf").write_bytes(form_pdf(f"Signed on: 8-9-2022\nRenewal: 22-9-2023\n\n\n{TABLE}"))
    (folder / "b.pdf").write_bytes(b"%PDF-1.4 and no more")
    schema = json.dumps({"properties": {"signed_on": DATE, "lines/all": ITEMS}})
    assert (
        batch(folder, tmp_path / "o.xlsx", schema=schema)
        == batch(folder, tmp_path / "o.csv", schema=schema)
        == 3
    )
    book = openpyxl.load_workbook(tmp_path / "o.xlsx")
    header, good, bad = book["Results"].values
    cells = dict(zip(header, good, strict=True))
    assert (cells["signed_on_page"], len(json.loads(cells["signed_on_box"])), cells["error"]) == (1, 4, None)
    assert "PDF" in bad[-1]
    assert [*book["lines_all"].values] == [
        ("row", "image", "name", "quantity", "amount"),
        (1, "a.pdf", "=Lampe", 2, 2400),
        (1, "a.pdf", "Kabel", 3, 4.5),
    ]
    with (beside := tmp_path / "o.lines_all.csv").open(encoding="utf-8-sig") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=Lampe", "Kabel"]
    beside.write_text("edited")
    with pytest.raises(ConfigError, match="was edited"):
        batch(folder, tmp_path / "o.csv", schema=schema)


@pytest.mark.slow
def test_the_default_model_copies_a_foreign_form_with_no_flag(tmp_path):
    form = "Velto Design B.V.\nwww.velto.example\n\nFactuurnummer: 2022-771\n"
    form += "Factuur datum|Vervaldatum\n8-9-2022|22-9-2022"
    (tmp_path / "a.pdf").write_bytes(
        form_pdf(f"{form}\n\nSubtotaal|4.053,67\nBTW 21%|851,27\nTotaal|4.904,94")
    )
    fields = {"vendor": TEXT, "invoice_number": TEXT, "invoice_date": DATE, "total": NUMBER, "iban": TEXT}
    (tmp_path / "s.json").write_text(json.dumps({"properties": fields}))
    done = run("batch", tmp_path / "a.pdf", "--out", tmp_path / "o.jsonl", "--schema", tmp_path / "s.json")
    [row] = records(tmp_path / "o.jsonl")
    assert [row[name] for name in fields] == ["Velto Design B.V.", "2022-771", "2022-09-08", 4904.94, None]
    assert row["notes"].startswith("iban: ") and "left empty" in done.stderr


@pytest.mark.parametrize(
    ("colour", "side", "is_photo"), [("white", 1200, False), ("white", 600, True), ("red", 1200, True)]
)
async def test_a_scan_keeps_its_detail_and_a_photo_gets_one_tile(tmp_path, colour, side, is_photo):
    Image.new("RGB", (side, side), colour).save(path := tmp_path / "a.png")
    copier = Copier([], options_for(path), SETTINGS, 0)
    assert (await copier.look(path, 0)).is_plain_photo == is_photo
    await copier.close()


async def test_a_summary_that_adds_up_is_not_taken_for_the_items(document_of):
    table = HEAD + "Lampe|2|5,00|10,00\ndavon Abgabe|1||0,50\nKabel|3|1,50|4,50"
    document = await document_of(f"{table}\n\n\n\n\nNetto||12,00\nSteuer||2,50\nBrutto||14,50")
    found = await list_of(document, {"type": "array", "items": NUMBER})
    assert found.value == ["10,00", "0,50", "4,50"] and "add up to no number" in found.note


async def test_a_text_that_runs_on_stays_with_its_item(document_of):
    document = await document_of("Nothing")
    rows = [(0, ["AB-77-", "Hosting", "9.00"]), (12, ["941", "12 months", ""]), (40, ["", "Goods", ""])]
    lines = [Line(texts, document.pages[0], Box(0, top, 99, top + 10)) for top, texts in rows]
    assert [item.texts for item in Grid(document, [""] * 3, lines).items] == [
        ["AB-77- 941", "Hosting 12 months", "9.00"]
    ]


async def test_a_model_that_cannot_tell_a_sum_from_its_part_has_no_say():
    class Contrary:
        async def score(self, turns, options):
            return {option: -9.0 * ((option == "Whole") != ("subtotal" in turns[-1])) for option in options}

    [field] = fields_of({"properties": {"total": NUMBER}})
    assert (await intent_of(Contrary(), field)).whole == 0.5


async def test_a_span_has_both_of_its_brackets_and_no_sign_for_number(document_of):
    document = await document_of("Desk (oak ) and Lamp (red), too\nPhone: (937) 555-0142\nTicket n°4711")
    texts = {span.text for span in document.spans["text"]}
    assert {"Desk (oak )", "Lamp (red)", "(937) 555-0142", "4711"} <= texts
    assert texts.isdisjoint({"937) 555-0142", "n°4711"})


@pytest.mark.parametrize("discount", ["-150.00", "150.00"])
async def test_a_total_may_be_less_than_its_subtotal(document_of, discount):
    sums = f"Subtotal|1,950.00\nDiscount|{discount}\nShipping|20.00\nTotal|1,820.00"
    document = await document_of(f"Table|1,600.00\nChair|350.00\n{sums}")
    fields = fields_of({"properties": {"total": NUMBER}})
    [total] = await Finder(document, Indifferent(), Glossary(), "").find(fields, [Intent(whole=1)])
    assert total.value == "1,820.00" and total.probability > total.least


async def test_a_field_that_a_form_lacks_does_not_take_an_amount_with_another_label(document_of):
    thanks = (
        "Thank you for shopping with us, and please keep this receipt in case you wish to return anything"
    )
    document = await document_of(f"Goods|10.60\nTax|0.85\nTotal|11.45\n\n{thanks}")
    finder = Finder(document, Indifferent(), Glossary(), "")
    for name, is_there in (("tax", True), ("tip", False)):
        [found] = await finder.find(fields_of({"properties": {name: NUMBER}}), [Intent()])
        assert (found.probability > found.least) == is_there


@pytest.mark.parametrize(
    ("name", "signs"),
    [("Orla Trade Pty. Ltd.", 2), ("Bemo & Co.", 1), ("KPX", 1), ("Paid for by ABC", 0), ("Room Service", 0)],
)
async def test_what_marks_a_name_as_the_senders(document_of, name, signs):
    document = await document_of("\n" * 9 + f"{name}\n\n\nwww.my-orla.example www.kpxrooms.example")
    [span] = [each for each in document.spans["text"] if each.text == name]
    assert int(likeness_to_a_sender(document, span)) == signs


@pytest.mark.parametrize("seed", range(4))
async def test_no_page_of_odd_words_breaks_the_rules(seed):
    rng = random.Random(seed)
    marks = [*"()[]:;,.-#|%€*'/·：\xa0", "a(b", "n°1", "1,50", "-3.00", "1.234", "9" * 400, "٣,٥٠", "²", "ß"]
    odd = [*marks, "Sum", "Code:", "Inc.", "1/2/03", "31.02.2020", "May", "12:30", "0.00", "a@b.cd", "日"]
    fields = fields_of(
        {"properties": {"code": TEXT, "sum": NUMBER, "the_day": DATE, "at": TEXT | {"format": "date-time"}}}
    )
    for _ in range(15):
        words = []
        for line in range(rng.randrange(12)):
            left, top = rng.choice([10, 10, 200]), 13 * line
            for text in rng.choices(odd, k=rng.randrange(7)):
                words.append(Word(text, Box(left, top, left + 20, top + 10), top + 8, 10, line))
                left += rng.choice([20, 23, 23, 90])
        document = Document([PageWords(1, 600, 600, "sound", words)])
        finder = Finder(document, Indifferent(), Glossary(), document.abridged(100))
        found = await finder.find(fields, [Intent(sender=1), Intent(whole=1), Intent(), Intent()])
        assert all(each.value is None or (0 <= each.probability <= 1 and each.box) for each in found)
        assert (items := await list_of(document)).value or items.note


def test_a_page_that_breaks_the_rules_fails_alone(batch, tmp_path, monkeypatch):
    async def read(reader, data, *more):
        return await read_document(reader, data, *more) if data == sound else [][0]

    monkeypatch.setattr(f"{Copier.__module__}.read_document", read)
    (tmp_path / "a.pdf").write_bytes(form_pdf("Odd"))
    (tmp_path / "b.pdf").write_bytes(sound := form_pdf("Signed on: 22-9-2022"))
    schema, out = json.dumps({"properties": {"signed_on": DATE}}), tmp_path / "o.jsonl"
    assert batch(tmp_path, out, schema=schema) == 3
    odd, other = records(out)
    assert "could not be laid out" in odd["error"] and (other["error"], other["signed_on_page"]) == (None, 1)
