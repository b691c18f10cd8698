"""How answers are shown: reasoning, Markdown, pages and boxes."""

import io
import json
import random
from types import SimpleNamespace

import pytest
from PIL import Image, ImageDraw
from playwright.sync_api import expect

from intarsia_runtime.models.qwen2_vl.facts import Qwen2VL
from tests.gateway.calls import file_of, picture
from tests.gateway.playground.steps import CAT, DOG, MARKUP, attach, button, copied, ended, exchange, send
from tests.support.text_pdfs import text_pdf

pytestmark = pytest.mark.slow

PLACE = [0.25, 0.5, 0.75, 0.8]  # left, top, right and bottom, in shares


def bbox(*corners):
    return f"```json\n{json.dumps([{'bbox_2d': corners, 'label': MARKUP}])}\n```"


def box_place(page):
    """Of the last answer's first box, as it is drawn."""
    expect(ended(page).locator(".box").first).to_be_visible()
    box, image = (ended(page).locator(part).first.bounding_box() for part in (".box", ".frame img"))
    left, top = (box["x"] - image["x"]) / image["width"], (box["y"] - image["y"]) / image["height"]
    place = [left, top, left + box["width"] / image["width"], top + box["height"] / image["height"]]
    return pytest.approx(place, abs=0.005)


def ask_anew(page, models, model, files, answer, **usage):
    button(page, "New chat").click()
    page.get_by_label("Model").select_option(model)
    for data in files:
        attach(page, "picture", data)
    exchange(page, models, "Where?", answer, **usage)


def test_the_chosen_model_answers_and_its_reasoning_is_folded_away(page, models):
    expect(page.get_by_label("Model").locator("option")).to_have_text(["first", "pages", "pixels", "tags"])
    page.get_by_label("On", exact=True).check()
    send(page, "Why?")
    asked = models.next()
    assert (asked.job.model, asked.job.chat.reasoning_effort) == ("org/first", "medium")
    asked.say(reasoning=MARKUP)
    expect(page.get_by_text("Thinking…")).to_be_visible()
    asked.finish("Because.")
    expect(ended(page).get_by_text(MARKUP)).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text(MARKUP)).to_be_visible()
    assert copied(page, "Copy answer") == "Because."

    page.get_by_label("Model").select_option("org/tags")
    job = exchange(page, models, "Sure?", "").job
    assert (job.model, job.chat.reasoning_effort, job.chat.messages[1].reasoning) == ("org/tags", "", MARKUP)
    expect(ended(page).locator(".actions")).to_contain_text("The answer was empty")
    expect(button(ended(page), "Copy answer")).to_be_hidden()
    expect(page.locator(".actions .remark")).to_have_text(["first", "tags"])


def test_an_answer_says_when_it_waits_for_its_model_to_load(page, models):
    is_loaded = False

    def describe(route):
        stack = route.fetch().json()
        route.fulfill(json=stack | {"models": [each | {"is_loaded": is_loaded} for each in stack["models"]]})

    page.route("**/api/stack", describe)
    send(page, "Hello")
    expect(page.get_by_text("Loading the model")).to_be_visible()
    is_loaded = True
    expect(page.get_by_text("Loading the model")).to_be_hidden()
    models.next().finish("Hello.")


def test_markdown_is_rendered_but_runs_and_loads_nothing(page, models, scripted_stack):
    address = f"{scripted_stack.base_url}/loaded"
    inert = [MARKUP, "<script>x()</script>", f"![a]({address})", "[b](javascript:x())", f"[c]: {address}"]
    text = "\n\n".join(["# Title", "| a | b |\n|---|--:|\n| **1** | 2 |", *inert])
    exchange(page, models, MARKUP, text)
    output = page.locator(".output")
    expect(output.locator("td")).to_have_text(["1", "2"])
    expect(output.locator("td").last).to_have_css("text-align", "right")
    expect(output.locator("p")).to_have_text(inert)
    assert output.locator("img, script, a").count() == 0
    button(page, "Source").click()
    assert output.text_content() == text == copied(page, "Copy answer")


def test_a_pdf_page_stands_beside_its_doctags_with_tables_as_tables(page, models):
    page.get_by_label("Model").select_option("org/pages")
    expect(page.locator("#suggestions button")).to_have_text(["Convert this page to docling."])
    pdf = text_pdf([], ["W" * 30] * 20, [])
    attach(page, "report", pdf, "application/octet-stream")
    expect(page.locator("#attachments")).to_contain_text("of 3")
    page.get_by_label("Pages").fill("4")
    expect(page.locator("#attachments")).to_contain_text("no page 4")
    page.get_by_label("Pages").fill("2")
    table = "<ched>Both<lcel><ched>C<nl><fcel>Big<lcel><fcel>1 < 2<nl><ucel><xcel><ecel><nl>"
    tags = (
        "<doctag><section_header_level_1><loc_125><loc_250><loc_375><loc_400>Prices</section_header_level_1>"
        f"<otsl><loc_1><loc_2><loc_30><loc_40>{table}<caption><loc_1><loc_2><loc_3><loc_4>Costs</caption></otsl>"
        f"<unordered_list><list_item>· {MARKUP}<b></list_item></unordered_list></doctag>"
    )
    asked = exchange(page, models, "Convert.", tags)
    assert (asked.chat[0][1], asked.job.chat.messages[0].parts[0].image.pages) == (pdf, "2")
    output = page.locator(".output")
    expect(output.locator("h2, .tag-caption, li")).to_have_text(["Prices", "Costs", f"{MARKUP}<b>"])
    spans = "rows => rows.map(row => [...row.cells].map(c => [c.textContent, c.colSpan, c.rowSpan]))"
    assert output.locator("tr").evaluate_all(spans) == [
        [["Both", 2, 1], ["C", 1, 1]],
        [["Big", 2, 2], ["1 < 2", 1, 1]],
        [["", 1, 1]],
    ]
    assert box_place(page) == PLACE
    shown = page.locator(".frame img")
    assert shown.bounding_box()["x"] + shown.bounding_box()["width"] <= output.bounding_box()["x"]
    middle = Image.open(io.BytesIO(shown.screenshot())).convert("L").resize((10, 10)).getpixel((4, 3))
    assert middle < 230  # only page 2 has ink
    button(page, "Source").click()
    assert output.text_content() == tags == copied(page, "Copy answer")

    attach(page, "other.pdf", pdf)
    exchange(page, models, "As Markdown.", "# Heading")
    expect(ended(page).locator(".output h1")).to_have_text("Heading")
    expect(ended(page).locator(".beside figcaption")).to_have_text("other.pdf, page 1")


def test_doctags_are_shown_while_they_grow_and_each_box_marks_its_element(page, models):
    page.get_by_label("Model").select_option("org/pages")
    attach(page, "picture", CAT)
    send(page, "Convert.")
    asked, output, place = models.next(), page.locator(".output"), "<loc_125><loc_250><loc_375><loc_400>"
    asked.say(f"<doctag><title>{place}Sums</title><otsl><fcel>{MARKUP}<nl><fcel>b<loc_1")
    expect(output.locator("h1, td")).to_have_text(["Sums", MARKUP, "b"])
    asked.finish("></otsl><code><_C++_>a<b></code><picture><bar_chart></picture><text>End</text></doctag>")
    expect(output.locator("pre, .tag-picture, p")).to_have_text(["a<b>", "", "End"])
    assert output.locator("pre, .tag-picture").evaluate_all("all => all.map(e => e.title)") == [
        "C++",
        "bar chart",
    ]
    assert box_place(page) == PLACE
    output.locator("h1").hover()
    expect(page.locator(".box.marked")).to_have_count(1)


def test_each_family_has_its_boxes_drawn_on_its_own_scale(page, models):
    named = "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(250,500),(750,800)<|box_end|>"
    for model, answer, tokens, label in [
        ("org/tags", named, 0, "cat"),
        ("org/tags", "<ref>dog</ref><box>(250,500),(750,800)</box>", 0, "dog"),
        ("org/pixels", bbox(42, 56, 126, 89.6), 24, MARKUP),  # shrunk to 6 by 4 cells
        ("org/first", bbox(250, 500, 750, 800), 0, MARKUP),
    ]:
        ask_anew(page, models, model, [CAT], answer, image_tokens=tokens)
        assert box_place(page) == PLACE
        expect(page.locator(".box")).to_have_text(label)
    button(page, "Enlarge the picture").press("Enter")
    expect(page.get_by_role("dialog").locator(".box")).to_be_visible()
    page.keyboard.press("Escape")
    expect(button(page, "Enlarge the picture")).to_be_focused()


def turned(format):
    """Its red corner is at the top right once it is upright."""
    image, exif = Image.new("RGB", (300, 200), "white"), Image.Exif()
    ImageDraw.Draw(image).rectangle((0, 0, 150, 100), "red")
    exif[0x0112] = 6
    return file_of(image, format, exif=exif)


def test_a_box_whose_place_is_in_doubt_is_not_drawn(page, models):
    inside = bbox(25, 50, 75, 80)
    for model, files, answer, tokens in [
        ("org/first", [CAT, DOG], inside, 0),
        ("org/first", [CAT], bbox(25, 50, 1400, 80), 0),
        ("org/first", [file_of(picture(1, (100, 5000)))], inside, 0),  # read in slices
        ("org/first", [turned("WEBP")], inside, 0),
        ("org/tags", [CAT], inside, 0),  # not its family's form
        ("org/pixels", [CAT], inside, 23),  # no grid of that picture
    ]:
        ask_anew(page, models, model, files, answer, image_tokens=tokens)
        expect(ended(page).locator("p.remark")).to_contain_text("drawn")
        expect(page.locator(".question img").first).to_be_visible()
        assert page.locator(".box").count() == 0


def test_boxes_are_drawn_on_the_upright_picture_that_the_model_saw(page, models):
    for format in ("JPEG", "PNG"):
        ask_anew(page, models, "org/first", [turned(format)], bbox(250, 500, 750, 800))
        assert box_place(page) == PLACE
        shown = Image.open(io.BytesIO(page.locator(".frame img").screenshot())).convert("RGB")
        assert shown.width < shown.height and shown.getpixel((shown.width - 20, 20))[1] < 50


def test_the_size_that_qwen_saw_follows_from_its_token_count(page):
    family = SimpleNamespace(patch_size=14, merge=2, _min_pixels=4 * 28**2, _max_pixels=16384 * 28**2)
    rng, cases = random.Random(0), []
    for _ in range(1000):
        width, height = (rng.choice([14 * rng.randint(2, 99), rng.randint(28, 4000)]) for _ in range(2))
        limit = rng.choice([512**2, 1280 * 28**2, family._max_pixels])
        rows, columns = Qwen2VL._grid(family, width, height, family._min_pixels, limit)
        cases.append([{"width": width, "height": height}, rows * columns, [28 * columns, 28 * rows]])
    script = """async cases => {
        const { seenSize } = await import("/playground/boxes.js");
        return cases.map(([size, tokens]) => seenSize(size, tokens));
    }"""
    found = page.evaluate(script, cases)
    assert [case for case, size in zip(cases, found, strict=True) if size not in (None, case[2])] == []
    assert found.count(None) < 10
