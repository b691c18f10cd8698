"""`intarsia convert --read model` on a real queue. Most answers are tags that the tests write."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from docling_core.types.doc.document import DoclingDocument
from markdown_it import MarkdownIt
from PIL import Image

from intarsia.errors import InvalidRequest
from intarsia.settings import load_settings
from intarsia_cli.summaries import run_convert
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs.weights import fingerprint_of
from testbed.redis_server import wait_until
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import run, running, the_one_line
from tests.pipelines.documents.scripted_worker import Cut, Endless, ScriptedWorker
from tests.support.text_pdfs import line_box, text_pdf

LINES = [
    "Quarterly report of the harbour",
    "Ships arrived from many distant ports",
    "Cranes were mended in May",
]
TABLE = f"<otsl>{line_box(4, 6)}<ched>Port<ched>Ships<nl><fcel>Oslo<fcel><12<nl><fcel>Riga<fcel>>7<nl></otsl>"
PICTURE = "<picture><loc_400><loc_300><loc_100><loc_100><logo></picture>"


def tagged(*lines):
    return "".join(f"<text>{line_box(n)}{line}</text>\n" for n, line in enumerate(lines))


def copy_the_layer(asked):
    return f"<doctag>{tagged(*asked.layer.splitlines() or ['A scan'])}</doctag>"


@pytest.fixture
def worker(redis_url):
    with ScriptedWorker(redis_url).running() as worker:
        worker.answer = copy_the_layer
        yield worker


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def convert(worker, folder, out, capsys):
    """Returns the exit status and the summary."""

    def call(*inputs, **options):
        options = {"read": "model"} | options
        status = run_convert(Options(tuple(map(str, inputs or [folder])), out, **options), worker.settings)
        return status, capsys.readouterr().err

    return call


def test_each_file_becomes_markdown_with_its_pages_in_order(convert, worker, folder, out):
    (folder / "book.pdf").write_bytes(text_pdf(*([f"Leaf {n}"] for n in range(1, 12))))
    frames = [Image.new("RGB", (60 + n, 80)) for n in range(2)]
    frames[0].save(folder / "fax.tiff", save_all=True, append_images=frames[1:])
    frames[0].save(folder / "photo.jpg")
    assert convert()[0] == 0
    pages = (f"<!-- page {n} -->\n\nLeaf {n}\n" for n in range(1, 12))
    assert (out / "book.md").read_text() == "\n".join(pages)
    assert (out / "fax.md").read_text().count("A scan") == 2
    assert (out / "photo.md").read_text() == "A scan\n"
    assert {asked.prompt for asked in worker.asked} == {"Read it."}


def test_tables_and_pictures_come_through_in_every_format(convert, worker, folder, out):
    (folder / "a b.pdf").write_bytes(text_pdf(LINES, LINES))
    worker.answer = lambda _: f"<doctag>{tagged('if a<b and c>d')}{TABLE}{TABLE}{PICTURE}stray words</doctag>"
    for kind in ("md", "json", "doctags", "html"):
        assert convert(to=kind)[0] == 0
    assert len(worker.asked) == 2

    markdown = (out / "a b.md").read_text()
    rows = [line.replace(" ", "") for line in markdown.splitlines() if line.startswith("|")]
    assert rows[2:4] == ["|Oslo|&lt;12[?]|", "|Riga|>7[?]|"]  # the page has neither number
    assert "if a&lt;b and c>d" in markdown and "stray words" in markdown
    assert "logo" not in markdown.lower() and "Logo" not in (out / "a b.html").read_text()
    assert "(a%20b_pictures/page-2-at-200-200.png)" in markdown
    assert Image.open(out / "a b_pictures" / "page-2-at-200-200.png").size == (600, 400)

    document = DoclingDocument.load_from_json(out / "a b.json")
    items = [(item.label.value, item.prov[0].page_no) for item, _ in document.iterate_items() if item.prov]
    assert items == [(label, page) for page in (1, 2) for label in ("text", "table", "picture")]
    assert list(document.pages) == [1, 2]
    assert (out / "a b.doctags").read_text().count(TABLE) == 2


def test_html_in_a_cell_or_a_formula_stays_text_in_markdown(convert, worker, folder, out):
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    cells = "<fcel><img src=x onerror=y><fcel>z<nl>"
    worker.answer = lambda _: f"<otsl>{line_box(0)}{cells}</otsl><formula>{line_box(1)}a<b c>d</formula>"
    convert()
    text = (out / "a.md").read_text()
    assert "| &lt;img src=x onerror=y>" in text and "$$a< b c>d$$" in text


@pytest.mark.parametrize("is_tagged", [True, False])
def test_an_image_in_a_pages_own_text_stays_text_in_markdown(convert, worker, folder, out, is_tagged):
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    image, box = "![a](x.png)", line_box(0)
    kinds = ("text", "formula", "caption", "section_header_level_1")
    tags = "".join(f"<{kind}>{box}{image}</{kind}>" for kind in kinds) + f"<code>{box}vec![1]</code>"
    tags += f"<unordered_list><list_item>{box}{image}</list_item></unordered_list>"
    tags += f"<otsl>{box}<fcel>{image}<nl></otsl>{PICTURE}"
    worker.answer = lambda _: tags if is_tagged else f"# Title\n\n{image}"
    convert()
    shown = MarkdownIt("js-default").render((out / "a.md").read_text())
    assert shown.count("<img") == shown.count('<img src="a_pictures/') == is_tagged
    assert shown.count(image) == (5 if is_tagged else 1) and ("vec![1]" in shown) == is_tagged


def test_new_weights_under_the_same_name_make_every_page_new(convert, worker, folder, out):
    (folder / "a.pdf").write_bytes(text_pdf(["one"]))
    convert()
    worker.answer = lambda _: tagged("retrained")
    for announced, expected in (("", "one\n"), ("second", "retrained\n")):
        worker.facts.fingerprint = announced
        wait_until(lambda wanted=announced: fingerprint_of(worker.settings) == wanted, what="a heartbeat")
        assert convert()[0] == 0 and (out / "a.md").read_text() == expected


def test_a_local_models_fingerprint_follows_its_weights_and_its_template(tmp_path):
    model = shutil.copytree(tiny_checkpoint("idefics3"), tmp_path / "model")
    (template := tmp_path / "mine.jinja").write_text("mine")
    settings = load_settings(model=str(model), cache_dir=tmp_path)
    found = [
        fingerprint_of(settings),
        fingerprint_of(settings.model_copy(update={"chat_template": template})),
    ]
    weights = next(model.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-4] + b"anew")
    found.append(fingerprint_of(settings))
    assert len(set(found)) == 3 and all(found) and fingerprint_of(settings) == found[-1]
    shutil.rmtree(model)
    assert fingerprint_of(settings) == ""


def test_a_second_run_reads_only_what_is_new(convert, worker, folder, out):
    (folder / "a.pdf").write_bytes(text_pdf(["one"], ["two"], ["three"]))
    (folder / "b.pdf").write_bytes(text_pdf(["old"]))
    convert(pages="1-2")
    assert "three" not in (out / "a.md").read_text()
    (folder / "b.pdf").write_bytes(text_pdf(["changed"]))
    (folder / "c.pdf").write_bytes(text_pdf(["added"]))
    worker.asked.clear()
    convert()
    assert sorted(asked.layer for asked in worker.asked) == ["added", "changed", "three"]
    assert (out / "b.md").read_text() == "changed\n"
    convert(folder.rename(folder.with_name("moved")))
    assert len(worker.asked) == 3
    assert sorted(path.name for path in out.glob("*.md")) == ["a.md", "b.md", "c.md"]


def test_files_with_one_stem_keep_their_own_outputs_in_later_runs_too(convert, folder, out):
    for place, name in [("x", "a"), ("y", "A"), ("w", "a")]:
        (folder / place).mkdir()
        (folder / place / f"{name}.pdf").write_bytes(text_pdf([place]))
        summary = convert()[1]
    assert {path.name: path.read_text() for path in out.glob("*.md")} == {
        "a.md": "x\n",
        "A-2.md": "y\n",
        "a-3.md": "w\n",
    }
    assert "w/a.pdf: written as a-3.md" in summary


def test_a_file_that_the_user_wrote_or_edited_is_kept(convert, folder, out):
    for name in "ab":
        (folder / f"{name}.pdf").write_bytes(text_pdf([name]))
    out.mkdir()
    (out / "a.md").write_text("mine")
    status, summary = convert()
    assert status == 3 and "a.md was edited, or not written by this command" in summary
    (out / "b.md").write_text("corrected")
    convert()
    assert [(out / name).read_text() for name in ("a.md", "b.md")] == ["mine", "corrected"]
    assert convert(overwrite=True)[0] == 0
    assert (out / "a.md").read_text() == "a\n"


def test_a_bad_file_or_page_fails_alone_and_is_named(convert, worker, folder, out):
    def answer(asked):
        if asked.layer == "bad":
            raise InvalidRequest("the prompt is too long")
        return copy_the_layer(asked)

    (folder / "good.pdf").write_bytes(text_pdf(["first"], ["bad"], ["third"]))
    (folder / "torn.pdf").write_bytes(b"%PDF-1.7 and no more")
    (folder / "empty.png").write_bytes(b"")
    worker.answer = answer
    status, summary = convert()
    assert status == 3
    assert (
        "torn.pdf: failed: the PDF is damaged" in summary
        and "empty.png: failed: the file is empty" in summary
    )
    assert "good.pdf, page 2: unreadable: the prompt is too long" in summary
    assert [path.name for path in out.glob("*.md")] == ["good.md"]
    text = (out / "good.md").read_text()
    assert text.index("first") < text.index("[Intarsia, page 2: unreadable") < text.index("third")
    worker.answer = copy_the_layer
    assert convert(folder / "good.pdf", retry_failed=True)[0] == 0
    assert len(worker.asked) == 4


def test_an_output_that_cannot_be_written_whole_fails_alone(convert, worker, folder, out):
    def answer(asked):
        if asked.layer == "touched":
            os.utime(folder / "touched.pdf", (1, 1))
        return PICTURE

    for name in ("blocked", "fine", "touched"):
        (folder / f"{name}.pdf").write_bytes(text_pdf([name]))
    out.mkdir()
    (out / "blocked_pictures").write_text("a file, where a folder is needed")
    worker.answer = answer
    status, summary = convert()
    assert status == 3 and [path.name for path in out.glob("*.md")] == ["fine.md"]
    assert "blocked.pdf: failed: cannot write" in summary
    assert "touched.pdf: failed: cannot draw page 1" in summary
    (out / "blocked_pictures").unlink()
    assert convert()[0] == 0 and len(worker.asked) == 3
    assert "touched_pictures/page-1" in (out / "touched.md").read_text()


def test_the_users_own_folder_of_pictures_beside_the_outputs_is_read(convert, out):
    (out / "receipt_pictures").mkdir(parents=True)
    Image.new("RGB", (60, 80)).save(out / "receipt_pictures" / "may.png")
    assert convert(out)[0] == 0
    assert (out / "may.md").read_text() == "A scan\n"


def test_a_loop_is_stopped_and_the_rest_of_the_page_gets_a_second_try(convert, worker, folder, out):
    loop = "".join(f"<text>{line_box(n)}. . . . . .</text>\n" for n in range(5, 20))
    first_try = Endless(f"<doctag>{tagged(LINES[0])}{loop}")
    worker.answer = lambda asked: first_try if LINES[0] in asked.layer else copy_the_layer(asked)
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    status, summary = convert()
    assert status == 3 and "a.pdf, page 1: the model looped; the rest is from a second try" in summary
    text = (out / "a.md").read_text()
    assert text.startswith("> [Intarsia, page 1: the model looped")
    assert [text.count(line) for line in (*LINES, ". . . . . .")] == [1] * 4
    assert worker.asked[1].image.height < worker.asked[0].image.height / 4
    wait_until(lambda: worker.asked[0].was_cancelled, what="the looping job to be cancelled")
    assert convert()[0] == 3


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (Endless(f"<doctag>{tagged(LINES[0])}<otsl>{line_box(1, 2)}" + "<ecel>" * 300), "the model looped"),
        (Cut(f"<doctag>{tagged(LINES[0])}<text><loc_4"), "the answer was cut at the token limit"),
        (Endless(f"# {LINES[0]}\n\n" + "again and " * 300), "the model looped"),
        ("<doctag></doctag>", "the model read nothing"),
    ],
)
def test_what_no_try_reads_comes_from_the_text_layer(convert, worker, folder, out, answer, cause):
    worker.answer = lambda asked: answer if LINES[0] in asked.layer else Cut("<doctag>")
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    status, summary = convert()
    assert status == 3 and f"{cause}; the rest is from the text layer" in summary
    text = (out / "a.md").read_text()
    assert [text.count(line) for line in LINES] == [1] * 3
    assert text.index("What follows is the text layer") < text.index(LINES[1])


@pytest.mark.parametrize("second_try", [LINES, LINES[1:]])
def test_a_paragraph_that_looped_keeps_its_start_once_whatever_the_second_try_reads(
    convert, worker, folder, out, second_try
):
    answers = iter([Endless(f"<doctag><text>{line_box(0, 2)}{LINES[0]}" + " ." * 400), tagged(*second_try)])
    worker.answer = lambda _: next(answers)
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    assert "the rest is from a second try\n" in convert()[1]
    assert [(out / "a.md").read_text().count(line) for line in LINES] == [1] * 3


def test_a_table_that_was_cut_keeps_its_rows(convert, worker, folder, out):
    worker.answer = lambda _: Cut("<doctag>" + TABLE.removesuffix("<fcel>>7<nl></otsl>"))
    Image.new("RGB", (500, 500), "white").save(folder / "scan.png")
    status, summary = convert()
    assert status == 3 and "some of the page may be missing" in summary
    assert "| Oslo" in (out / "scan.md").read_text()


def test_the_summary_names_pages_that_disagree_with_their_text_layer(convert, worker, folder):
    pages = {"right": "Total 1,136 of 0.953", "wrong": "Total 136 of 0.95", "short": "Quarterly"}
    for name in pages:
        (folder / f"{name}.pdf").write_bytes(
            text_pdf([name, *(LINES if name == "short" else [pages["right"]])])
        )
    worker.answer = lambda asked: tagged(name := asked.layer.split()[0], pages[name])
    status, summary = convert()
    assert status == 0 and "right.pdf" not in summary
    assert "wrong.pdf, page 1: numbers that the text layer lacks: 136; 0.95\n" in summary
    assert "short.pdf, page 1: 88% of the text layer's words are missing" in summary


@pytest.mark.parametrize(("box", "is_named"), [(line_box(0, 2), False), (line_box(0, 22), True)])
def test_a_pictures_labels_are_not_missed_unless_it_is_the_whole_page(
    convert, worker, folder, out, box, is_named
):
    worker.answer = lambda _: f"<doctag><picture>{box}</picture></doctag>"
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    assert ("100% of the text layer's words are missing" in convert()[1]) == is_named
    convert(folder, out)  # the picture that was written is no input
    assert len(worker.asked) == 1


def test_a_model_that_writes_markdown_is_taken_at_its_word(convert, worker, folder, out):
    markdown = "# Title\n\n| a | b |\n|---|---|\n| 1 | 2 |"
    worker.answer = lambda _: f"```markdown\n{markdown}\n```"
    (folder / "a.pdf").write_bytes(text_pdf(["Title 1 2"]))
    assert [convert(to=kind)[0] for kind in ("md", "html", "json")] == [0] * 3
    assert (out / "a.md").read_text() == markdown + "\n"
    assert "<td>2</td>" in (out / "a.html").read_text()
    assert json.loads((out / "a.json").read_text())["texts"][0]["text"] == "# Title"


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_resumes_with_no_page_read_twice(worker, folder, out, tmp_path, number):
    (folder / "a.pdf").write_bytes(text_pdf(*([f"Leaf {n}"] for n in range(1, 5))))
    worker.answer = lambda asked: Endless() if asked.layer == "Leaf 3" else copy_the_layer(asked)
    arguments = [
        "convert",
        folder,
        "--out",
        out,
        "--redis-url",
        worker.settings.redis_url,
        "--window=1",
        "--read=model",
    ]
    with running(tmp_path, *arguments) as first:
        first.wait_for(lambda: len(worker.asked) == 3, "the third page")
        first.process.send_signal(number)
        first.process.wait()
    assert not (out / "a.md").exists()
    worker.answer = copy_the_layer
    worker.finish_endless("<doctag>" + tagged("Leaf 3"))
    assert run(*arguments).returncode == 0
    # A killed run leaves its job on the fleet, where the next finds it. Ctrl-C cancels the job.
    again = ["Leaf 3"] if number == signal.SIGINT else []
    assert [asked.layer for asked in worker.asked[3:]] == [*again, "Leaf 4"]
    assert all(f"Leaf {n}" in (out / "a.md").read_text() for n in range(1, 5))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_a_page_stands_beside_its_text_and_markup_stays_text(convert, worker, folder, out):
    from playwright.sync_api import sync_playwright

    markup = '<b id=bad>x</b><img id=bad src=x onerror="document.title=1"><script id=bad></script>'
    kinds = ("text", "code", "formula", "caption", "section_header_level_1")
    elements = "".join(f"<{kind}>{line_box(0)}{markup}</{kind}>" for kind in kinds)
    elements += (
        f"<formula>{line_box(0)}\\text{{{markup}}}</formula><otsl>{line_box(1)}<fcel>{markup}<nl></otsl>"
    )
    worker.answer = lambda asked: elements if asked.layer == "tags" else f"{markup} ![i](x) [a](javascript:1)"
    (folder / "<i id=bad>.pdf").write_bytes(text_pdf(["tags"], ["markdown"]))
    convert(to="html")
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        page.goto((out / "<i id=bad>.html").as_uri())
        assert page.locator("#bad, script, article a, article img").count() == 0
        assert all(markup in text for text in page.locator("article").all_inner_texts())
        image, article = (page.locator(name).first.bounding_box() for name in ("aside img", "article"))
        assert image["x"] + image["width"] <= article["x"] and image["y"] == article["y"]


@pytest.mark.slow
def test_a_real_stack_converts_a_page_and_torch_is_never_loaded(tiny_stack, folder, out):
    (folder / "a.pdf").write_bytes(text_pdf(LINES))
    program = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))\n"
    program += "import intarsia_cli.__main__"
    flags = ["--out", out, "--redis-url", tiny_stack.settings.redis_url, "--max-tokens=8", "--read=model"]
    flags += ["--model", tiny_stack.settings.model]
    done = subprocess.run(
        [sys.executable, "-c", program, "convert", folder, *flags], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (3, "False\n"), done.stderr
    assert "the answer was cut" in done.stderr and LINES[1] in (out / "a.md").read_text()


def test_an_input_that_is_missing_is_an_error_before_anything_starts(folder, out):
    assert "no such file" in the_one_line(run("convert", folder / "nothing", "--out", out))
    assert "has no PDFs or images" in the_one_line(run("convert", folder, "--out", out))
