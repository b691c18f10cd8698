"""What the model read reaches the reader unchanged, and what it did not read is filled in or named."""

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from intarsia_cli.summaries import run_convert
from intarsia_pipelines.documents.model import checks, doctags
from intarsia_pipelines.documents.model.doctags import Word
from intarsia_pipelines.documents.options import Options
from tests.pipelines.documents.scripted_worker import Cut, ScriptedWorker
from tests.support.text_pdfs import line_box, text_pdf

TABLE = f"<otsl>{line_box(4)}<ched>Port<ched>Ships<nl><fcel>Oslo<fcel>12<nl></otsl>"


def element(tag, text, line=0):
    return f"<{tag}>{line_box(line)}{text}</{tag}>"


@pytest.fixture
def convert(redis_url, tmp_path):
    """Returns the exit status, and the Markdown as a viewer shows it. A second try reads nothing."""

    def call(answer, page=None):
        page = page or doctags.plain(answer).split()
        if isinstance(page, Image.Image):
            page.save(path := tmp_path / "a.png")
        else:
            (path := tmp_path / "a.pdf").write_bytes(text_pdf(page))
        with ScriptedWorker(redis_url).running() as worker:
            worker.answer = lambda _: answer if len(worker.asked) == 1 else Cut("<doctag>")
            status = run_convert(Options((str(path),), tmp_path / "out", read="model"), worker.settings)
        shown = MarkdownIt("js-default").render((tmp_path / "out" / "a.md").read_text())
        return status, shown.replace(' style="text-align:right"', "").replace("\n", "")

    return call


@pytest.mark.parametrize(
    ("answer", "wanted"),
    [
        (element("otsl", "<ched><ched>2024<nl><fcel>Oslo<fcel><nl>"), "<td>Oslo</td><td></td>"),
        (element("otsl", "<nl><ched>Port<nl><nl><fcel>Oslo<nl>"), "<td>Oslo</td>"),
        (TABLE.replace("</otsl>", element("caption", "Two\nlines", 1) + "</otsl>"), "Two lines"),
        (f"<text>{line_box(0)}Open{TABLE}{element('text', 'Next', 1)}", "<td>Oslo</td><td>12</td>"),
        (f"<unordered_list>{element('list_item', 'Salt')}{TABLE}", "<li>Salt</li></ul><table>"),
        (f"<ordered_list>{element('list_item', '14. Salt')}</ordered_list>", '<ol start="14"><li>Salt</li>'),
        (element("picture", "<line>" + element("text", "Sales rose", 1)), 'alt="Image"></p><p>Sales rose'),
        (element("key_value_region", "<key_0>Total<link_1></key_0><value_1>9</value_1>"), "Total 9"),
        (element("code", "<_HTML_><title>Hi</title>"), 'html">&lt;title&gt;Hi&lt;/title&gt;'),
    ],
    ids=range(9),
)
def test_what_the_parser_would_drop_or_garble_comes_through(convert, answer, wanted):
    status, shown = convert(f"<doctag>{answer}</doctag>")
    assert wanted in shown and status == 0


@pytest.mark.parametrize(
    "answer", [element("otsl", "<fcel>Oslo<lcel>42<nl>"), element("text", "Port") + "<fcel>Oslo<fcel>42<nl>"]
)
def test_text_that_has_no_place_among_its_tags_is_kept_and_the_page_is_marked(convert, answer):
    status, shown = convert(answer)
    assert status == 3 and "malformed" in shown and "42" in shown


def test_text_that_looks_like_markdown_stays_text(convert):
    texts = ["2*3*4 mm", "[1]: Smith", "[12](3)", "# of ships", "`a` and `b`", "~~5~~", "**", "p 0.05** [7]"]
    cells = element("otsl", "<ched>Size<nl><fcel>5*6*7<nl><fcel>_x_<nl>")
    chart = element("chart", "<bar_chart><ched>Size<nl><fcel>7*8*9<nl>")
    answer = "".join(element("text", text, n) for n, text in enumerate(texts)) + cells + chart
    _, shown = convert(answer, [*texts, "Size 5*6*7 _x_"])
    assert shown.startswith("".join(f"<p>{text}</p>" for text in texts))
    assert all(f"<td>{text}</td>" in shown for text in ("5*6*7", "_x_", "7*8*9"))


@pytest.mark.parametrize(
    "rows",
    [
        [f"Payment received with thanks from the harbour {n}" for n in (120, 340, 560, 780)],
        ["Nothing to report"] * 4,
        ["1,234", "5,678", "345", "23"],
    ],
    ids=["alike", "equal", "short"],
)
def test_the_text_layer_fills_in_rows_that_resemble_those_before_the_cut(convert, rows):
    cells = "".join(f"<fcel>{row}<nl>" for row in rows[:2])
    _, shown = convert(Cut(f"<doctag><otsl>{line_box(0, 3)}{cells}"), rows)
    assert shown.endswith(f"the text layer.]</p></blockquote><p>{rows[2]}<br>{rows[3]}</p>")


@pytest.mark.parametrize(("ink", "status"), [((50, 100, 450, 130), 3), ((50, 22, 200, 38), 0)])
def test_a_scan_of_which_only_the_running_head_was_read_is_marked(convert, ink, status):
    scan = Image.new("RGB", (500, 500), "white")
    scan.paste("black", ink)
    found, shown = convert(f"<doctag>{element('page_header', 'Chapter 2')}</doctag>", scan)
    assert (found, "the model read nothing" in shown) == (status, bool(status))


@pytest.mark.parametrize(
    ("layer", "answer", "odd"),
    [
        ("net \u22120.5 and 7", "net 0.5 and -7", ["0.5", "-7"]),
        ("net \u22120.5, \u2013 7, pages 3\u20139, F-16", "net -0.5, -7, pages 3 - 9, F 16", []),
        ("-5 and 5", "5 and -5", []),
        ("1.234,56 und 12\u202f345,6", "1,234.56 und 12 345,6", ["1,234.56"]),
        ("合计１２３元", "合计123元和45元", ["45"]),
    ],
)
def test_numbers_are_compared_with_their_signs_and_separators(layer, answer, odd):
    words = [Word(layer, 0, 0, 1, 1)]
    assert checks.compare(doctags.paragraph(answer), True, words)[0] == odd


@pytest.mark.parametrize(
    ("rows", "is_named"),
    [
        (["Oslo<fcel>1,20", "Riga<fcel>3,40", "Bari<fcel>5,60"], False),
        (["Oslo<ecel>", "Riga<fcel>1,20", "Bari<fcel>3,40", "<fcel>5,60"], True),
        (["Oslo<fcel>3,40", "Riga<fcel>1,20", "Bari<fcel>5,60"], True),
        (["Oslo Riga<fcel>1,20 3,40", "Bari<fcel>5,60"], False),
    ],
    ids=["right", "shifted", "swapped", "merged"],
)
def test_a_table_whose_numbers_are_in_the_wrong_rows_is_named(convert, capsys, rows, is_named):
    cells = "".join(f"<fcel>{row}<nl>" for row in rows)
    convert(f"<otsl>{line_box(0, 2)}{cells}</otsl>", ["Oslo 1,20", "Riga 3,40", "Bari 5,60"])
    assert ("page 1: 2 table rows join cells from different lines" in capsys.readouterr().err) == is_named


def test_numbers_that_a_table_dropped_are_named(convert, capsys):
    table = f"<otsl>{line_box(0, 2)}<fcel>Oslo<fcel>1,20<nl><fcel>Bari<fcel>5,60<nl></otsl>"
    convert(table, ["Oslo 1,20", "Riga 3,40", "Bari 5,60", "", "Page 17"])
    assert "page 1: numbers that are missing from a table: 3,40\n" in capsys.readouterr().err
