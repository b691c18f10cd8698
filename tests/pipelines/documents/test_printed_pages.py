"""A document that a browser printed, with and without tags, is converted with no model."""

import re
from collections import Counter
from pathlib import Path

import pytest
from docling_core.types.doc.document import DoclingDocument
from markdown_it import MarkdownIt

from intarsia_pipelines import convert
from tests.support.browser import PHONE, chromium, watched_page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(browser, tmp_path_factory):
    folder, page = tmp_path_factory.mktemp("printed"), browser.new_page()
    page.goto(Path(__file__).with_name("printed.html").as_uri())
    (folder / "shown.txt").write_text(page.inner_text("body"))
    for name in ("tagged", "plain"):
        page.pdf(path=folder / f"{name}.pdf", tagged=name == "tagged", prefer_css_page_size=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("intarsia_pipelines.runs.own_stack.local_stack", None)
        for kind in ("md", "html", "json"):
            files = list(convert(sorted(folder.glob("*.pdf")), folder, to=kind))
            assert [(file.error, file.faults, file.doubts) for file in files] == [("", {}, {})] * 2
    return folder


@pytest.fixture(params=["tagged", "plain"])
def markdown(folder, request):
    return (folder / f"{request.param}.md").read_text()


def test_no_word_is_lost_invented_or_moved_and_running_heads_are_left_out(folder, markdown):
    text = re.sub("<[^>]+>", "", MarkdownIt("js-default", {"html": True}).render(markdown))
    text = text.replace("[x]", "").replace("&lt;", "")
    shown = re.findall(r"\w+", (folder / "shown.txt").read_text())
    # A heading over two columns is given for each.
    assert Counter(re.findall(r"\w+", text)) == Counter([*shown, "Depth", "Imports", "Exports"])
    assert re.findall(r"\w+", text)[: shown.index("Quay")] == shown[: shown.index("Quay")]


@pytest.mark.parametrize(
    "wanted",
    [
        "# Report of the harbour\n\nThe harbour handled",
        "4×10<sup>5</sup> tonnes of silt, which holds less CO<sub>2</sub> than was feared. The work",
        "[the dredging plan](https://example.com/dredging), which",
        "from ~~twelve~~ nine crowns",
        "## Repairs\n\n- Cranes\n  - New cables for the east crane\n  - Paint for the west crane\n- Lamps\n",
        "3. Close the quay\n4. Drain the dock\n",
        "- [x] Approved by the board\n- [ ] Paid in full\n",
        "the tide\n\n```\ndef height(hour):\n    if hour < 6:\n        return 2 * hour\n",
        "| Quay | Depth | Depth |\n|---|---|---|\n|  | Low | High |\n"
        "| North | 6.5 | 9.1 |\n| South |  | 7.4 |",
        "\\* Depths are in metres.",
        "|  | Imports | Imports | Exports | Exports |",
        "| Grain wheat and rye | 310 |  | 2,450 | 2,610 |",
        "| Fish Note: mostly dried Source: the market | 5 | 6 | 700 | 820 |",
        "the quay.\n\n### 3. Water\n\nFresh water",
        "הנמל פתוח כל השנה עם 12 רציפים ומערכת Pilot חדשה.",
        "".join(f"| Gull {n} | {n % 7} | {n * 113} |\n" for n in range(1, 41)),
    ],
    ids=range(16),
)
def test_what_the_formatting_means_is_kept(markdown, wanted):
    assert wanted in markdown


def test_json_has_one_table_for_one_that_runs_over_pages_and_keeps_spans(folder):
    document = DoclingDocument.load_from_json(folder / "plain.json")
    depths, _, arrivals = document.tables
    assert (arrivals.data.num_rows, len(arrivals.prov)) == (41, 2)
    assert [(cell.row_span, cell.col_span) for cell in depths.data.table_cells[:2]] == [(2, 1), (1, 2)]


def test_on_a_phone_a_wide_table_scrolls_alone_and_the_page_can_be_enlarged(browser, folder):
    with watched_page(browser, folder.as_uri(), viewport=PHONE) as page:
        page.goto((folder / "plain.html").as_uri())
        assert page.locator("#page-2 .wide").first.evaluate("each => each.scrollWidth > each.clientWidth")
        picture = page.locator("aside img").first
        before = picture.bounding_box()["width"]
        picture.click()
        assert picture.bounding_box()["width"] > 2 * before
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
