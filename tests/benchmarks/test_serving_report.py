"""The serving benchmark's arithmetic: gaps, leads, limits and the rendered report."""

import pytest
from PIL import Image

from benchmarks.serving.__main__ import main
from benchmarks.serving.client import Answer
from benchmarks.serving.config import BenchmarkError
from benchmarks.serving.inputs import Pictures, writing_prompt
from benchmarks.serving.results import Machine, Results, ServerResult
from benchmarks.serving.table import render_table
from benchmarks.serving.targets import ROWS, check_lead, check_limits
from benchmarks.serving.workloads import longest_gap


def results_of(row, own, native, python):
    servers = {
        "ours": ServerResult(samples={row: own}, python=True, prompt_tokens=80),
        "native": ServerResult(samples={row: native}, prompt_tokens=82),
        "python": ServerResult(samples={row: python}, python=True, prompt_tokens=80),
    }
    return Results(
        "today", "model", 0, "ours", 232, 135, 0, Machine("cpu", 2, [100, 116], [13.5, 9]), servers
    )


@pytest.mark.parametrize(
    ("row", "own", "native", "python", "measured", "met"),
    [
        ("cold", [1, 2, 50], [4], [2.5], "1.25x python", True),
        ("cold", [2], [2.499], [4], "1.24x native", False),
        ("decode-8", [120], [100], [10], "1.20x native", False),
        ("decode-1", [100], [100], [10], "1.00x native", False),
        ("start", [5], [1], [20], "4.00x python", True),
        ("stall", [0.1], [1], [], "10.00x native", True),
        ("stall", [0.1], [], [], "", None),
        ("repeat", [], [1], [1], "", None),
    ],
)
def test_the_lead_is_over_the_best_peer_that_counts(row, own, native, python, measured, met):
    check = check_lead(results_of(row, own, native, python), next(r for r in ROWS if r.name == row))
    assert (check.measured, check.met) == (measured, met)


@pytest.mark.parametrize(
    ("row", "value", "met"),
    [
        ("cold", 2.6, True),
        ("cold", 2.8, False),
        ("decode-1", 51, True),
        ("decode-1", 49, False),
        ("idle", 2, False),
    ],
)
def test_limits_come_from_the_best_reading_of_the_machine(row, value, met):
    assert [check.met for check in check_limits(results_of(row, [value], [], []))] == [met]


def test_a_peer_that_cut_more_tiles_is_called_out():
    results = results_of("cold", [1], [2], [3])
    assert "not comparable" not in render_table(results)
    results.servers["python"].prompt_tokens = 880
    assert "not comparable" in render_table(results)


def test_saved_results_render_again_as_a_table_and_a_plot(tmp_path):
    results_of("cold", [1, 2, 4], [2], []).save(tmp_path / "results.json")

    assert main(["--render", str(tmp_path / "results.json")]) == 0

    line = "| cold (s) | 2 (1 to 4, n=3) | 2 (n=1) | - | 1.00x native | 1.25x | **missed** |"
    assert line in (tmp_path / "results.md").read_text()
    with Image.open(tmp_path / "results.png") as plot:
        assert (0xC2, 0x57, 0x1A) in {colour for _, colour in plot.convert("RGB").getcolors(1 << 16)}


def test_a_stall_is_a_gap_within_a_stream_while_images_are_served():
    image = Answer(sent_at=10.5, content_times=[31])
    assert longest_gap([[0, 10, 11, 14], [30, 32, 33, 50]], [image]) == 3


def test_a_server_that_holds_images_until_the_stream_ends_has_no_stall_figure():
    assert longest_gap([[0, 1, 2], [6, 7]], [Answer(sent_at=0.5, content_times=[5])]) is None


def test_a_folder_never_yields_the_same_picture_for_two_keys(tmp_path):
    for name, colour in (("a.PNG", "red"), ("copy of a.png", "red"), ("b.png", "blue")):
        Image.new("RGB", (4, 4), colour).save(tmp_path / name)
    pictures = Pictures(0, tmp_path)

    assert pictures["first"] == pictures["first"] != pictures["second"]
    with pytest.raises(BenchmarkError, match="more than the 2 distinct images"):
        pictures["third"]


def test_no_decode_prompt_of_a_default_run_is_sent_twice():
    assert len({writing_prompt(number) for number in range(128)}) == 128
