"""Faults that people have reported against other converters. None of these pages needs a model."""

from pathlib import Path

import pytest

from intarsia_pipelines import convert

CASES = Path(__file__).parents[4] / "shared" / "field-cases"
pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason="needs the samples in ../shared/field-cases")


@pytest.fixture(scope="module")
def markdown(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("intarsia_pipelines.runs.own_stack.local_stack", None)
        patch.setattr("intarsia_pipelines.documents.run.fingerprint_of", lambda _: pytest.fail("a model"))
        files = list(convert(CASES, tmp_path_factory.mktemp("out")))
    assert not any(file.faults or file.doubts for file in files)
    return {file.path.stem: file.path.read_text() for file in files}


def test_an_upside_down_scan_is_turned(markdown):
    assert "The lorry brought 4821 bricks on Monday." in markdown["overturned"]


def test_headings_at_the_tops_of_pages_are_no_running_heads(markdown):
    assert "# Article 14 - Holidays" in markdown["headed"] and "# Article 15 - Overtime" in markdown["headed"]


def test_a_table_that_runs_on_is_one_table(markdown):
    assert "| Hoses | 31 | 6.75 |\n| Buckets | 44 | 3.20 |\n" in markdown["continued"]


def test_each_value_stands_under_its_heading(markdown):
    assert "| Item | Count | Price |\n|---|---|---|\n| Rakes | 12 | 8.50 |\n" in markdown["continued"]


def test_a_link_keeps_its_address(markdown):
    assert "[Read the full timetable](https://example.com/timetable)" in markdown["linked"]


def test_an_exponent_stays_one(markdown):
    assert "It held 10<sup>6</sup> cells" in markdown["raised"]


def test_hidden_text_stays_out(markdown):
    assert "4821" in markdown["hidden"] and "9356" not in markdown["hidden"]
