"""The gallery, opened as a file in a real browser."""

import asyncio
import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from PIL import Image
from playwright.sync_api import expect

from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.gallery import Gallery
from intarsia_pipelines.catalogues.questions import TableQuestions
from intarsia_pipelines.runs.journal import Answer, Entry
from testbed.videos import numbered_video
from testbed.vision import picture
from tests.pipelines.catalogues.batch_inputs import SETTINGS, draw_pdf, form_pdf, options_for, read
from tests.support.browser import PHONE, chromium, small_targets, watched_page

pytestmark = pytest.mark.slow

MARKUP = '</script><!--<script>alert(1)</script><img src=x onerror="y">'
FIELDS = {
    "kind": "string",
    "kind_probability": "number",
    "total": "number",
    "note": "string",
    "tags": "array",
}
SCHEMA = json.dumps({"type": "object", "properties": {name: {"type": kind} for name, kind in FIELDS.items()}})


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    with watched_page(browser, tmp_path.as_uri()) as page:
        yield page


def open_gallery(page, folder, cells, answers, **options):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, cells)))
    source, rows = read(folder / "in.jsonl", **options)
    options = options_for(folder / "in.jsonl", out=folder / "out.jsonl", **options)
    entries = [
        Entry(n, "", row, {0: answer}) for n, (row, answer) in enumerate(zip(rows, answers, strict=True), 1)
    ]
    tally = SimpleNamespace(total=len(rows), failed=sum(bool(answer.error) for answer in answers))
    gallery = Gallery(
        (FieldQuestions if options.per_field else TableQuestions)(source, options, SETTINGS),
        options,
        SETTINGS,
    )
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, gallery.write(folder / "out.html", entries, tally)).result()
    page.goto((folder / "out.html").as_uri())


def test_pictures_open_large_and_long_answers_can_be_read_whole(page, tmp_path):
    name, long = "a #1 100%.png", "\n".join(f"Line {number}" for number in range(80))
    picture(0, (2000, 1000)).save(tmp_path / name)
    draw_pdf(tmp_path / "b.pdf", 1)
    cells = [{"image": name}, {"image": "b.pdf", "id": MARKUP, "prompt": MARKUP}, {"image": "gone.png"}]
    open_gallery(page, tmp_path, cells, [Answer(long, "length"), Answer(MARKUP), Answer(error=MARKUP)])
    viewer, stage = page.get_by_role("dialog"), page.locator("#stage img")
    expect(page.get_by_role("button", name="Read all")).to_have_count(1)
    page.get_by_role("button", name="Read all").click()
    expect(stage).to_have_js_property("naturalWidth", 1280)
    assert stage.bounding_box()["width"] > 700
    expect(viewer.locator("p")).to_have_text(f"{long}cut")
    viewer.get_by_text("cut").scroll_into_view_if_needed()
    expect(viewer.get_by_text("cut")).to_be_in_viewport()
    page.keyboard.press("ArrowRight")
    expect(viewer.locator("bdi, h3, p")).to_have_text([MARKUP] * 3)
    expect(stage).to_have_js_property("naturalWidth", 128)
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name=f"Open {MARKUP}")).to_be_focused()
    page.get_by_label("Search").fill("b.pdf")  # a row that its id names
    expect(page.locator("article bdi")).to_have_text([MARKUP])
    page.get_by_label("Search").clear()
    page.get_by_label("Rows").select_option("Failed (1)")
    expect(page.locator("article .error")).to_have_text([MARKUP])

    (tmp_path / name).unlink()  # as when the gallery is sent to somebody
    page.set_viewport_size(PHONE)
    page.reload()
    page.get_by_role("button", name="Filters").click()
    page.get_by_role("button", name=f"Open {name}").press("Enter")
    expect(stage).to_have_js_property("naturalWidth", 1280)
    assert not small_targets(page, 40)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def test_every_row_is_searched_filtered_and_sorted_though_few_are_cards(page, tmp_path):
    def fields(n):
        found = {"kind": ["cat", "dog"][n % 2], "kind_probability": 0.5 + abs(n - 150) / 400, "total": n - 1}
        return found | {"note": f"Café no{n}x", "tags": ["old", "red"][: n % 3]}

    cells = [{"image": f"{n}.png", "shop": f"shop {n // 100}"} for n in range(1, 201)]
    open_gallery(page, tmp_path, cells, [Answer(json.dumps(fields(n))) for n in range(1, 201)], schema=SCHEMA)
    names, count = page.locator("article bdi"), page.locator("#count")
    assert 0 < names.count() < 100
    page.keyboard.press("/")
    page.keyboard.type("NO199X cafe")
    expect(names).to_have_text(["199.png"])
    page.get_by_role("button", name="Clear").click()
    page.get_by_label("kind", exact=True).select_option("dog (100)")
    page.get_by_label("shop", exact=True).select_option("shop 0 (99)")
    expect(count).to_have_text("50 of 200")
    page.get_by_label("total from").fill("0")
    page.get_by_label("total to").fill("10")
    expect(names).to_have_text([f"{n}.png" for n in (1, 3, 5, 7, 9, 11)])
    page.get_by_label("tags", exact=True).select_option("red (67)")
    expect(names).to_have_text(["5.png", "11.png"])
    page.get_by_label("note", exact=True).fill("no11")
    expect(names).to_have_text(["11.png"])
    page.get_by_label("note", exact=True).fill("absent")
    expect(page.get_by_text("No row matches.")).to_be_visible()

    page.get_by_role("button", name="Clear").click()
    page.get_by_label("Order").select_option("Least sure first")
    expect(names.first).to_have_text("150.png")
    expect(page.locator("article dd").first).to_have_text("cat50%")
    page.get_by_label("Order").select_option("total, highest first")
    expect(names.first).to_have_text("200.png")
    while (made := names.count()) < 200:
        page.locator("#end").evaluate("end => end.scrollIntoView()")
        expect(names).not_to_have_count(made)
    expect(names.last).to_have_text("1.png")
    page.get_by_label("kind_probability to").fill("50")
    expect(names).to_have_text(["151.png", "150.png", "149.png"])
    expect(page.locator("article dd small")).to_have_text(["50%"] * 3)


def middle_colour(image):
    expect(image).not_to_have_js_property("naturalWidth", 0)
    return image.evaluate("""image => {
        const canvas = new OffscreenCanvas(9, 9).getContext("2d");
        canvas.drawImage(image, 0, 0, 9, 9);
        return [...canvas.getImageData(2, 7, 1, 1).data];
    }""")


def test_the_large_view_shows_what_was_asked_about_and_links_to_the_original(page, tmp_path):
    for name in ("a.png", "changed.png"):
        Image.new("RGB", (64, 64), "red").save(tmp_path / name)
    Image.new("RGBA", (64, 64)).save(tmp_path / "clear.png")
    (tmp_path / "b.mp4").write_bytes(numbered_video(4))
    cells = [{"image": name} for name in ("a.png", "clear.png", "b.mp4", "changed.png")]
    sent = hashlib.sha256((tmp_path / "a.png").read_bytes()).hexdigest()
    answers = [
        Answer("A bus stop", "stop", file_hash=sent),
        Answer("Ink", "stop"),
        Answer("La", "repetition"),
    ]
    open_gallery(page, tmp_path, cells, [*answers, Answer("Blue", "stop", file_hash="0" * 64)])
    Image.new("RGB", (64, 64), "blue").save(tmp_path / "a.png")
    expect(page.locator("article").nth(2)).to_contain_text("Lalooped")
    expect(page.locator("article").last).to_contain_text("No preview")
    page.get_by_role("button", name="Open a.png").click()
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="Open the original").click()
    expect(opened.value).to_have_url((tmp_path / "a.png").as_uri())
    opened.value.close()
    for colour in ([255, 0, 0, 255], [255, 255, 255, 255], [200, 30, 30, 255]):
        assert middle_colour(page.locator("#stage img")) == pytest.approx(colour, abs=12)
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    page.get_by_label("Search").fill("stop")
    expect(page.locator("article bdi")).to_have_text(["a.png"])


def test_a_value_that_was_dropped_is_not_the_least_sure(page, tmp_path):
    schema = json.dumps({"properties": {"total": {"type": ["number", "null"]}}})
    found = [("9", 0.001), ("5", 0.9), ("7", 0.27)]
    answers = [Answer(json.dumps({"value": value, "probability": share})) for value, share in found]
    cells = [{"image": f"{name}.png"} for name in ("dropped", "sure", "unsure")]
    open_gallery(page, tmp_path, cells, answers, schema=schema, per_field=True)
    page.get_by_label("Order").select_option("Least sure first")
    expect(page.locator("article bdi")).to_have_text(["unsure.png", "sure.png", "dropped.png"])


@pytest.mark.parametrize("viewport", [{"width": 1300, "height": 500}, PHONE])
def test_a_value_is_marked_on_its_page(page, tmp_path, viewport):
    (tmp_path / "a.pdf").write_bytes(form_pdf("", "\n\n\n||MMMMMMMM"))
    box = [250 / 600, 111 / 600, 317 / 600, 122 / 600]
    found = Answer(json.dumps({"value": "MMMMMMMM", "probability": 0.9, "page": 2, "box": box}))
    schema = json.dumps({"properties": {"code": {"type": "string"}}})
    page.set_viewport_size(viewport)
    open_gallery(page, tmp_path, [{"image": "a.pdf"}], [found], schema=schema, per_field=True)
    expect(page.locator("article dt")).to_have_text(["code"])
    expect(page.locator("article rect")).to_have_count(1)
    page.get_by_label("Open a.pdf").click()
    page.get_by_role("button", name="code, page 2").click()
    page.locator("#stage img").evaluate("image => image.decode()")
    mark = page.locator("#stage rect.chosen").bounding_box()
    page.locator("#stage svg").evaluate("marks => marks.remove()")
    stage = page.locator("#stage").bounding_box()
    shot = Image.open(io.BytesIO(page.locator("#stage").screenshot())).convert("L")
    left, top, right, bottom = (
        shot.point(lambda light: 255 * (light < 150)).crop((9, 9, *shot.size)).getbbox()
    )
    x, y = mark["x"] - stage["x"] - 9, mark["y"] - stage["y"] - 9
    assert (left, top, right, bottom) == pytest.approx((x, y, x + mark["width"], y + mark["height"]), abs=7)
