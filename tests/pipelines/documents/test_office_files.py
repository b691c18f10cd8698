"""DOCX, PPTX, XLSX and HTML, which need no model."""

import base64
import datetime
import io
import zipfile
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from docling_core.types.doc.document import DoclingDocument
from PIL import Image

from intarsia.settings import load_settings
from intarsia_cli.summaries import run_convert
from intarsia_pipelines import convert
from intarsia_pipelines.documents.options import Options
from testbed.image_origin import image_origin
from tests.gateway.calls import file_of

SAMPLES = Path(__file__).parents[4] / "shared" / "office"
RED = file_of(Image.new("RGB", (60, 40), "red"))
LETTER = "a%20b"


def write_letter(path):
    letter = docx.Document()
    letter.sections[0].footer.paragraphs[0].text = "IBAN NL50"
    letter.add_heading("Harbour report", 0)
    paragraph = letter.add_paragraph("It held 10")
    paragraph.add_run("6").font.superscript = True
    paragraph.add_run(" cells, ")
    paragraph.add_run("all red").bold = True
    paragraph.add_run(" 9356").font.hidden = True
    letter.add_paragraph("<script>alert(1)</script> *plain*")
    letter.add_paragraph("Ropes", "List Bullet")
    letter.add_paragraph("Sails ", "List Bullet").add_run("mended").italic = True
    letter.add_picture(io.BytesIO(RED))
    table = letter.add_table(2, 2)
    for cell, text in zip(table._cells, ["Port", "Ships", "Oslo", ""], strict=True):
        cell.text = text
    table.cell(1, 1).paragraphs[0].add_run("12").bold = True
    letter.save(path)


def write_slides(path):
    slides = pptx.Presentation()
    for title in ("First", "Hidden", "Third"):
        slide = slides.slides.add_slide(slides.slide_layouts[1])
        slide.shapes.title.text, slide.placeholders[1].text = title, f"{title} point"
    slides.slides[1]._element.set("show", "0")
    slide.notes_slide.notes_text_frame.text = "Speak slowly"
    slides.save(path)


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.title = "Sales"
    book.active.append(["Day", "Share"])
    book.active.append([datetime.date(2024, 3, 9), 0.125])
    book.active["B2"].number_format = "0.0%"
    book.create_sheet("Secret").append(["9356", "9356"])
    book["Secret"].sheet_state = "hidden"
    book.create_sheet("Costs").append(["Rent", 700, "=B1*12"])
    book.save(path)


def write_page(path, url):
    inline = f"data:image/png;base64,{base64.b64encode(RED).decode()}"
    (path.parent / ".private.png").write_bytes(file_of(Image.new("RGB", (9, 9))))
    html = f"""<meta charset=windows-1252><p>Before the café</p><h1>Title</h1><script>9356</script>
    <p hidden>9356</p>
    <p>See <a href="https://example.com/a">the list</a>, <a href="javascript:go()">not this</a>.</p>
    <ol><li>One<ul><li>Inner</ul><li>Two</ol><pre>x = 1</pre>
    <p>Paid <input type=checkbox checked> <b>in</b> <i>full</i>
    <details><summary>Why</summary>Because</details>
    <ul><li>Ask<details><summary>How</summary>So</details></ul>
    <p><img src="{inline}"><h2>More</h2>
    <img src="{url}"><img src="{path.parent}/.private.png"><img src=".private.png">"""
    path.write_bytes(html.encode("cp1252"))


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """The folder, the results by name, and what was fetched."""
    folder = tmp_path_factory.mktemp("office")
    write_letter(folder / f"{LETTER}.docx")
    write_slides(folder / "slides.PPTX")
    write_workbook(folder / "book.xlsx")
    (folder / "cut.docx").write_bytes((folder / f"{LETTER}.docx").read_bytes()[:5000])
    (folder / "locked.xlsx").write_bytes(bytes.fromhex("d0cf11e0a1b11ae1") + bytes(600))
    bomb = zipfile.ZipFile(folder / "bomb.docx", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with bomb, bomb.open("word/document.xml", "w") as part:
        for _ in range(513):
            part.write(bytes(2**20))
    for name in ("old.doc", "~$open.docx"):
        (folder / name).write_text("no")
    fetched = []
    with (
        image_origin(lambda name: fetched.append(name) or RED) as origin,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr("intarsia_pipelines.runs.own_stack.local_stack", None)
        write_page(folder / "page.html", f"{origin}/red.png")
        return folder, {Path(each.source).stem: each for each in convert(folder, folder)}, fetched


def test_a_docx_keeps_its_sense_and_its_text_stays_text(done):
    folder, results, _ = done
    text = results[LETTER].path.read_text()
    assert text.startswith("# Harbour report\n\nIt held 10<sup>6</sup> cells, **all red**\n")
    assert "&lt;script>alert(1)&lt;/script> \\*plain\\*\n\n- Ropes\n- Sails *mended*\n" in text
    assert "| Port | Ships |\n|---|---|\n| Oslo | **12** |\n" in text
    assert text.endswith("\nIBAN NL50\n") and "9356" not in text
    [picture] = (folder / f"{LETTER}_pictures").iterdir()
    assert f"![Image](a%2520b_pictures/{picture.name})" in text
    assert Image.open(picture).getpixel((5, 5))[:3] == (255, 0, 0)


def test_slides_and_sheets_are_pages_and_hidden_ones_are_empty(done):
    slides, book = (done[1][name].path.read_text() for name in ("slides", "book"))
    assert slides.endswith(
        "<!-- page 2 -->\n\n<!-- page 3 -->\n\n# Third\n\n- Third point\n\nNote: Speak slowly\n"
    )
    assert "# Sales\n\n| Day | Share |\n|---|---|\n| 2024-03-09 | 12.5% |\n" in book
    assert "<!-- page 2 -->\n\n<!-- page 3 -->\n\n# Costs\n\n| Rent | 700 |" in book
    assert "no saved value" in done[1]["book"].doubts[1][0]


def test_html_is_read_and_nothing_is_fetched(done):
    _, results, fetched = done
    text = results["page"].path.read_text()
    assert text.startswith("Before the café\n\n# Title\n\nSee [the list](https://example.com/a), not this.\n")
    assert "1. One\n   - Inner\n2. Two\n\n```\nx = 1\n```" in text and "9356" not in text
    assert "Paid ☒ **in** *full*\n\nWhy\n\nBecause\n\n- Ask How So\n" in text
    assert text.count("![Image]") == 1 and not fetched


def test_a_bad_file_fails_alone_with_its_cause(done):
    errors = {name: each.error for name, each in done[1].items() if each.error}
    assert errors.keys() == {"cut", "locked", "bomb"}
    assert "damaged" in errors["cut"] and "password" in errors["locked"] and "unpacks to" in errors["bomb"]


def test_other_formats_need_no_second_reading_and_no_input_is_replaced(done, capsys):
    folder, before = done[0], (done[0] / "page.html").read_bytes()
    for to in ("json", "html", "doctags"):
        run_convert(Options((str(folder),), folder, to=to, overwrite=True), load_settings())
        summary = capsys.readouterr().err
        assert " 0 read in this run" in summary and ("would replace the input" in summary) == (to == "html")
    assert "4 converted, 3 failed, 2 skipped" in summary and "old.doc: skipped" in summary
    assert (folder / "page.html").read_bytes() == before
    assert "data:image/png" in (folder / f"{LETTER}.html").read_text()
    document = DoclingDocument.load_from_json(folder / f"{LETTER}.json")
    assert (len(document.tables), len(document.pictures)) == (1, 1)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the samples in ../shared/office")
def test_no_word_of_a_real_file_is_lost(tmp_path, capsys):
    assert run_convert(Options((str(SAMPLES),), tmp_path), load_settings()) == 0
    assert "3 converted, 1 skipped." in capsys.readouterr().err
    for path in SAMPLES.glob("*.*x"):
        is_word = path.suffix == ".docx"
        roots = (
            [docx.Document(path).element] if is_word else [s.element for s in pptx.Presentation(path).slides]
        )
        words = {word for root in roots for run in root.iter("{*}t") for word in (run.text or "").split()}
        text = (tmp_path / f"{path.stem}.md").read_text()
        assert len(words) > 20 and [word for word in words if word not in text] == []
