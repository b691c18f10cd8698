"""`convert` as it reads by default: what goes to the model, what is marked, and what a later run keeps."""

import io
import json
from dataclasses import replace

import pytest
from PIL import Image

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_cli.summaries import run_convert
from intarsia_media.page_reader import PageReader
from intarsia_pipelines.documents import documents
from intarsia_pipelines.documents.copying import LAYOUT_DOUBT, copy_page
from intarsia_pipelines.documents.layout.page import Layout
from intarsia_pipelines.documents.model.hard_parts import UNCHECKED_TABLE
from intarsia_pipelines.documents.model.placing import DISAGREEMENT, placed_table
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs.journal import Journal, open_journal
from tests.media.samples import pdf_stream, raw_pdf
from tests.pipelines.documents.scripted_worker import ScriptedWorker
from tests.pipelines.documents.test_layout import cells, page_of, prose
from tests.support.text_pdfs import text_pdf

MATH = {"math": True}
ROOT = page_of(*prose(100, 3), ("y = √ 2 x", 150, 200, MATH))


@pytest.fixture
def worker(redis_url):
    with ScriptedWorker(redis_url).running() as worker:
        yield worker


@pytest.fixture
def convert(tmp_path, capsys):
    """Of in/a.pdf, unless the folder has other files. Returns the exit status and the summary."""
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.pdf").write_bytes(text_pdf(["A plain page"]))

    def call(settings=None, **options):
        options = Options((str(tmp_path / "in"),), tmp_path / "out", **options)
        return run_convert(options, settings or load_settings()), capsys.readouterr().err

    return call


@pytest.fixture
def has_words(monkeypatch):
    """Has every page read as the one that is given."""

    def patch(page):
        async def read(*_, **__):
            return page

        monkeypatch.setattr(PageReader, "read", read)

    return patch


def with_picture(text, colour, top):
    data = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(data, "JPEG")
    kind = b"/Subtype/Image/Width 8/Height 8/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter/DCTDecode"
    return raw_pdf(
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 500 500]/Contents 4 0 R/Resources<</XObject<</I 5 0 R>>"
        b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>",
        pdf_stream(b"BT /F 12 Tf 50 400 Td (%s) Tj ET 30 0 0 30 50 %d cm /I Do" % (text.encode(), 470 - top)),
        b"<<%s/Length %d>>\nstream\n%s\nendstream" % (kind, data.tell(), data.getvalue()),
    )


def test_only_a_crop_of_the_hard_part_goes_to_the_model(convert, worker, has_words, tmp_path):
    has_words(ROOT)
    worker.answer = lambda _: r"<formula>y = \sqrt { 2 x }</formula>"
    status, summary = convert(worker.settings)
    assert status == 0 and "0 with marked doubts" in summary
    assert [(asked.prompt, asked.layer) for asked in worker.asked] == [
        ("Convert formula to LaTeX.", "y = √ 2 x")
    ]
    assert (tmp_path / "out" / "a.md").read_text().endswith("ports\n\n$$y = \\sqrt { 2 x }$$\n")


@pytest.mark.parametrize(
    ("answer", "doubt", "shown"),
    [(r"y = \sqrt { 3 x }", "differ in: 2 3", "3 x"), ("a + b + c + d", "given in a row", "2 x")],
)
def test_a_formula_that_the_page_does_not_bear_out_is_marked_in_every_format(
    convert, worker, has_words, tmp_path, answer, doubt, shown
):
    has_words(ROOT)
    worker.answer = lambda _: answer
    assert all(doubt in convert(worker.settings, to=kind)[1] for kind in ("md", "html", "json"))
    *_, note, formula = (tmp_path / "out" / "a.md").read_text().split("\n\n")
    assert doubt in note and shown in formula
    listed, _, page = (tmp_path / "out" / "a.html").read_text().partition("</nav>")
    assert '<a href="#page-1">' in listed and doubt in page
    assert (
        doubt
        in json.loads((tmp_path / "out" / "a.json").read_text())["texts"][-1]["meta"]["intarsia__doubts"][0]
    )


def test_handwriting_is_read_by_the_model_and_marked(convert, worker, has_words, tmp_path):
    unsure = {"source": "ocr", "confidence": 0.6}
    page = page_of(("Deor Sir, plese send", 50, 200, unsure), ("tbe 12 crates by Mondy", 50, 212, unsure))
    page.verdict = "absent"
    has_words(page)
    worker.answer = lambda _: "Dear Sir, please send the 17 crates by Monday"
    assert "1 with marked doubts, 1 with no text layer" in convert(worker.settings)[1]
    note, text = (tmp_path / "out" / "a.md").read_text().split("\n\n")
    assert "the model read it" in note and text == "Dear Sir, please send the 17[?] crates by Monday\n"


def test_what_a_model_makes_up_for_handwriting_is_not_taken(convert, worker, has_words, tmp_path):
    has_words(page_of(("Deor Sir, plese send crates", 50, 200, {"source": "ocr", "confidence": 0.6})))
    worker.answer = lambda _: "Minutes of the annual meeting"
    assert "OCR was unsure of this text" in convert(worker.settings)[1]
    assert "plese send crates[?]" in (tmp_path / "out" / "a.md").read_text()


def test_the_model_gives_a_tables_shape_and_the_page_its_values():
    rows = [("Item", "Count", "Price"), ("Rakes", "12", "8.50"), ("Hoses", "", "6.75"), ("Pots", "3", "1.25")]
    layout = Layout(
        page_of(*((t, 50 + 60 * x, 200 + 14 * y) for y, r in enumerate(rows) for x, t in enumerate(r)))
    )
    answer = "".join("".join(f"<fcel>{t}" if t else "<ecel>" for t in row) + "<nl>" for row in rows)
    table = placed_table(answer.replace("8.50", "8.60"), layout.tokens, layout.style)
    assert table.rows() == list(map(list, rows))
    assert placed_table("<fcel>Oslo<fcel>1<nl><fcel>Riga<fcel>2<nl>", layout.tokens, layout.style) is None


def test_a_models_table_that_skips_a_row_is_dropped_and_one_that_moves_a_word_is_marked():
    rows = [("Item", "Kind", "Price"), *((f"Pot{n}", f"Clay{n}", f"$ {n}.50") for n in range(9))]
    layout = Layout(
        page_of(*((t, 50 + 60 * x, 200 + 14 * y) for y, r in enumerate(rows) for x, t in enumerate(r)))
    )
    lines = ["".join(f"<fcel><i>{text.replace(' ', '')}</i>" for text in row) + "<nl>" for row in rows]
    table = placed_table("".join(lines), layout.tokens, layout.style)
    assert (table.rows(), table.doubt) == (list(map(list, rows)), "")
    assert placed_table("".join(lines[:-1]), layout.tokens, layout.style) is None
    moved = "".join(lines).replace("Clay3", "").replace("Pot4", "Pot4 Clay3").replace("Clay5", "Clay5 Clay3")
    assert placed_table(moved, layout.tokens, layout.style).doubt == DISAGREEMENT


@pytest.mark.parametrize("is_same", [True, False])
def test_a_hard_table_stays_marked_unless_the_model_gives_the_same(
    convert, worker, has_words, monkeypatch, is_same
):
    rows = [("Port", "Ships", "Fees"), ("Oslo", "12", "80"), ("Riga", "14", "90"), ("Bari", "16", "70")]
    has_words(page_of(*cells(200, *rows)))
    blocks = Layout.blocks
    monkeypatch.setattr(Layout, "blocks", lambda layout: [replace(b, hard=True) for b in blocks(layout)])
    given = rows if is_same else [(port, f"{ships} {fees}") for port, ships, fees in rows]
    worker.answer = lambda _: "".join("".join(f"<fcel>{text}" for text in row) + "<nl>" for row in given)
    summary = convert(worker.settings)[1]
    assert len(worker.asked) == 1 and (UNCHECKED_TABLE in summary) != is_same
    assert f"{int(not is_same)} with marked doubts" in summary


@pytest.mark.parametrize(
    ("boxes", "is_settled"),
    [([(30, 167), (167, 480)], True), ([(30, 480)], False), ([(30, 167)], False)],
    ids=["both columns", "one box for both", "half of the words"],
)
def test_the_model_orders_a_page_only_if_its_boxes_settle_it(
    convert, worker, has_words, tmp_path, boxes, is_settled
):
    left = [(f"the ships came in with crate a{n}", 50 + n % 2 * 30, 200 + 12 * n) for n in range(8)]
    right = [(f"and gulls flew over the quay b{n}", 202 + n % 2 * 30, 200 + 12 * n) for n in range(8)]
    page = page_of(*(run for pair in zip(left, right, strict=True) for run in pair))
    has_words(page)
    assert copy_page(page).doubt == LAYOUT_DOUBT
    worker.answer = lambda _: "".join(
        f"<text><loc_{a}><loc_110><loc_{b}><loc_190>words {a}</text>" for a, b in boxes
    )
    assert (LAYOUT_DOUBT not in convert(worker.settings)[1]) == is_settled
    text = (tmp_path / "out" / "a.md").read_text()
    assert (text.index("a7") < text.index("b0")) == is_settled


def test_a_server_with_only_smolvlm_is_not_asked_and_a_later_run_reads_what_was_left(
    convert, redis_url, has_words, caplog
):
    has_words(ROOT)
    settings, smol = load_settings(redis_url=redis_url), ScriptedWorker(redis_url)
    smol.facts.family, smol.answer = "idefics3", lambda _: r"y = \sqrt { 2 x }"
    with smol.running():
        assert "1 with marked doubts" in convert(settings)[1] and "has no model for pages" in caplog.text
        with pytest.raises(ConfigError, match="no model that reads pages"):
            convert(settings, read="model")
        assert not smol.asked
        assert "0 with marked doubts" in convert(smol.settings)[1]


def test_nothing_of_a_replaced_document_stays(convert, tmp_path):
    (tmp_path / "in" / "a.pdf").write_bytes(with_picture("The code is zebra", "red", 200))
    convert()
    (tmp_path / "in" / "a.pdf").write_bytes(with_picture("The code was withdrawn", "blue", 300))
    convert()
    files = {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert not any(b"zebra" in data for data in files.values()) and b"withdrawn" in files["a.md"]
    assert [name for name in files if name.endswith(".png")] == ["page-1-at-50-300.png"]


def test_an_edited_picture_is_kept_until_overwrite(convert, tmp_path):
    (tmp_path / "in" / "a.pdf").write_bytes(with_picture("First", "red", 200))
    convert()
    (picture := tmp_path / "out" / "a_pictures" / "page-1-at-50-200.png").write_text("mine")
    (tmp_path / "in" / "a.pdf").write_bytes(with_picture("Second", "blue", 200))
    status, summary = convert()
    assert status == 3 and "page-1-at-50-200.png was edited" in summary and picture.read_text() == "mine"
    assert convert(overwrite=True)[0] == 0 and Image.open(picture).getpixel((20, 20))[2] > 200


def test_a_name_with_a_percent_sign_gets_links_that_work(convert, tmp_path):
    (tmp_path / "in" / "a%20b.pdf").write_bytes(with_picture("Text", "red", 200))
    convert(), convert(to="json")
    assert "(a%2520b_pictures/page-1-at-50-200.png)" in (tmp_path / "out" / "a%20b.md").read_text()
    uri = json.loads((tmp_path / "out" / "a%20b.json").read_text())["pictures"][0]["image"]["uri"]
    assert (tmp_path / "out" / uri).is_file()


def test_a_second_run_reads_no_page_again(convert, tmp_path):
    (tmp_path / "in" / "a.pdf").write_bytes(text_pdf(["one"], ["two"], ["three"]))
    assert "2 read in this run" in convert(pages="1-2")[1]
    assert "3 in all, 1 read in this run" in convert()[1]


def test_naming_files_that_share_a_name_takes_a_few_steps_for_each(tmp_path, monkeypatch):
    steps, get = [], Journal.get
    monkeypatch.setattr(Journal, "get", lambda *given: steps.append(1) or get(*given))
    with open_journal(tmp_path / "journal") as journal, journal.transaction():
        for _ in range(2):
            found = [
                documents.Document("", tmp_path / f"{n}/scan.pdf", content_hash=str(n)) for n in range(300)
            ]
            documents._name(found, journal)
            assert [each.name for each in found] == ["scan", *(f"scan-{n}" for n in range(2, 301))]
    assert len(steps) < 2 * 5 * 300
