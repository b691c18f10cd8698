"""`convert` and `catalogue` as a Python program calls them."""

import ast
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from intarsia.errors import ConfigError, InvalidRequest
from intarsia_pipelines import catalogue, convert
from testbed.redis_server import wait_until
from tests.cli.commands import tiny_flags
from tests.conftest import ROOT
from tests.pipelines.catalogues.batch_inputs import draw, draw_pdf, records
from tests.pipelines.documents.scripted_worker import Endless, ScriptedWorker
from tests.support.text_pdfs import text_pdf


@pytest.fixture
def worker(redis_url, tmp_path, monkeypatch):
    """It copies a page's text layer, and never finishes papers/b.pdf."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INTARSIA_REDIS_URL", redis_url)
    (tmp_path / "papers").mkdir()
    for name, line in (("a", "The first paper"), ("b", "A slow paper")):
        (tmp_path / "papers" / f"{name}.pdf").write_bytes(text_pdf([line]))
    with ScriptedWorker(redis_url).running() as worker:
        worker.answer = lambda asked: Endless("A") if "slow" in asked.layer else asked.layer
        yield worker


def examples():
    section = (ROOT / "docs" / "python.md").read_text().partition("## The client")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def test_the_manuals_example_of_convert(worker, capfd):
    worker.answer = lambda asked: asked.layer
    Path("papers").rename("reports")
    exec(examples()[0], {})
    out, err = capfd.readouterr()
    assert re.search(r"reports/a.pdf [^/]*The first paper", out) and "A slow paper" in out
    assert err == ""


@pytest.mark.slow
def test_the_manuals_example_of_catalogue_on_a_stack_of_its_own(tmp_path, monkeypatch, capsys):
    for flag, _, value in (each.partition("=") for each in tiny_flags(tmp_path / "data")):
        monkeypatch.setenv("INTARSIA_" + flag[2:].replace("-", "_").upper(), value)
    monkeypatch.chdir(tmp_path)
    draw(tmp_path / "photos", "a.png", "b.png")
    with ThreadPoolExecutor() as thread:
        thread.submit(exec, examples()[1], {}).result()
    out = capsys.readouterr().out
    assert sorted(re.findall(r"(?m)^(\w).png (?:red|blue)$", out)) == ["a", "b"]
    assert out.startswith("0 2\n") and out.endswith("2 2\n")
    assert len((tmp_path / "photos.csv").read_text().splitlines()) == 3


def test_closing_cancels_the_rest_and_the_same_call_resumes(worker):
    threads, seen = set(), []
    results = convert(
        "papers", "out", read="model", on_progress=lambda _: threads.add(threading.current_thread())
    )
    assert "The first paper" in next(results).path.read_text()
    wait_until(lambda: len(worker.asked) == 2)
    results.close()
    wait_until(lambda: any(asked.was_cancelled for asked in worker.asked))
    worker.answer = lambda asked: asked.layer
    assert [file.path.name for file in convert("papers", "out", read="model", on_progress=seen.append)] == [
        "a.md",
        "b.md",
    ]
    assert (len(worker.asked), seen[0].done, seen[-1].done, seen[-1].resumed) == (3, 1, 2, 1)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(("ending", "status"), [("input()", 0), ("list(results)", -signal.SIGINT)])
def test_a_program_that_ends_or_gets_ctrl_c_leaves_no_job_running(worker, ending, status):
    code = "import intarsia_pipelines as p; results = p.convert('papers', 'out', read='model')"
    code += f"; print(next(results)); {ending}"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as program:
        try:
            assert b"a.md" in program.stdout.readline()
            wait_until(lambda: len(worker.asked) == 2)
            if status:
                program.send_signal(signal.SIGINT)
            program.communicate(b"\n", timeout=60)
        finally:
            program.kill()
    assert program.returncode == status
    wait_until(lambda: any(asked.was_cancelled for asked in worker.asked))


async def test_where_a_loop_runs_and_with_a_caller_that_lags(worker, tmp_path, monkeypatch):
    monkeypatch.setattr("intarsia_pipelines.runs.blocking.MAX_UNREAD", 1)
    worker.answer = lambda asked: asked.prompt
    draw(tmp_path, *(f"{n}.png" for n in range(8)))
    rows = catalogue("*.png", "out.jsonl", prompt="Is {image} red?", per_page=True, window=1, html="out.html")
    first = next(rows)
    assert len(worker.asked) <= 3
    assert first.cells["answer"] == "Is 0.png red?"
    assert [row.cells for row in (first, *rows)] == records(tmp_path / "out.jsonl")
    assert "Is 7.png red?" in (tmp_path / "out.html").read_text()


def test_no_stack_starts_when_there_is_nothing_to_ask(tmp_path, monkeypatch):
    monkeypatch.setattr("intarsia_pipelines.runs.own_stack.local_stack", None)
    draw_pdf(tmp_path / "short.pdf", 1)
    [file] = convert(tmp_path / "short.pdf", tmp_path / "out", pages="5", model=str(tmp_path))
    assert file.path is None and "none of the pages" in file.error


@pytest.mark.parametrize(
    ("function", "flags", "kind", "words"),
    [
        (convert, {"to": "pdf"}, InvalidRequest, "to: .*'md'"),
        (convert, {"pages": "first"}, InvalidRequest, "pages: "),
        (convert, {"modle": "m"}, TypeError, "modle"),
        (catalogue, {"window": 0}, InvalidRequest, "window: "),
        (catalogue, {"workers": "many"}, ConfigError, "--workers"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(function, flags, kind, words):
    with pytest.raises(kind, match=words):
        function("in", "out.csv", **flags)


def test_importing_the_package_loads_no_library():
    code = "import sys, intarsia_pipelines; print(*{'pydantic', 'redis', 'numpy', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"\n"


def test_no_pipeline_prints_exits_or_takes_signals():
    """The import rules keep out the libraries that would."""
    banned = {"print", "stdout", "stderr", "exit", "_exit", "SystemExit", "signal", "add_signal_handler"}
    found = {
        (path.name, name)
        for path in (ROOT / "pipelines").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if (name := getattr(node, "id", None) or getattr(node, "attr", None)) in banned
    }
    assert found == {("blocking.py", "SystemExit")}  # which it catches
