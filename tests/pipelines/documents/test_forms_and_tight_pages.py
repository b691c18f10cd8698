"""Printed pages on which a tick, or a gap as narrow as two spaces, bears the sense. One is also scanned."""

from pathlib import Path

import pypdfium2
import pytest

from intarsia_pipelines import convert
from tests.support.browser import chromium

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def markdown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(Path(__file__).with_name("tight.html").as_uri())
        page.pdf(path=folder / "printed.pdf", prefer_css_page_size=True)
    form = pypdfium2.PdfDocument(folder / "printed.pdf")[0].render(200 / 72, crop=(0, 480, 200, 0)).to_pil()
    form.rotate(1, 3, fillcolor="white").save(folder / "scanned.jpg", quality=70)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("intarsia_pipelines.runs.own_stack.local_stack", None)
        return {file.path.stem: file.path.read_text() for file in convert(folder, folder / "out")}


@pytest.mark.parametrize("name", ["printed", "scanned"])
@pytest.mark.parametrize(
    "wanted",
    [
        "☒ Diabetes",
        "Smoker: ☐ Yes ☒ No\n",
        "The fee is ~~500~~ 650 crowns, payable ~~every month~~ yearly.",
        "| Plan | Nights |\n|---|---|\n| Short | 12 |\n| Long | 30 |",
    ],
    ids=range(4),
)
def test_a_form_keeps_its_ticks_strokes_and_rules(markdown, name, wanted):
    assert wanted in markdown[name].replace("- [x]", "☒").replace("~~[?]", "~~")


@pytest.mark.parametrize(
    "wanted",
    [
        "Insured: ☒ Yes ☐ No\n",
        "| Free |  | none |\n| Firm | ●[?] | daily |",
        "| Date | Description | Paid in | Balance |\n|---|---|---|---|\n"
        "| 1 Mar | Salary | 1,201.00 | 3,011.25 |",
        "| 3 Mar | Refund of a fee | 1,203.00 | 5,416.25 |",
        "the accounts of the estate with care, noting every payment that was made.\n\nDer Ausschuss trat",
        "Welding\n\n## LANGUAGES\n\nFrench",
        "all such work is paid for in advance by self-employed staff",
    ],
    ids=range(7),
)
def test_what_stands_close_is_kept_apart(markdown, wanted):
    assert wanted in markdown["printed"]
