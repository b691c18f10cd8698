"""`intarsia batch` on real stacks with the tiny model."""

import asyncio
import base64
import csv
import hashlib
import json
import os
import re
import signal

import openpyxl
import pytest
import redis
from openai.types.chat import ChatCompletion

from intarsia.errors import Unavailable
from intarsia.jobs.keys import job_key, model_shard
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia_cli.summaries import run_batch
from intarsia_pipelines.runs.journal import open_journal
from testbed.image_origin import image_origin, png
from testbed.redis_server import wait_until
from testbed.vision import picture
from tests.cli.commands import run, running, the_one_line, tiny_flags
from tests.media.samples import BLUE, RED, colour_tiff
from tests.pipelines.catalogues.batch_inputs import draw, draw_pdf, options_for, read, records

MARKUP = '<script>alert(1)</script><img src=x onerror="y">'


@pytest.fixture
def batch(tiny_stack):
    def call(source, out, settings=None, **options):
        options = options_for(source, out=out, **{"max_tokens": 8, **options})
        return run_batch(options, tiny_stack.settings.model_copy(update=settings))

    return call


def job_states(url, model):
    """The state of every job that the queue remembers, by key."""
    with redis.Redis.from_url(url) as client:
        keys = client.scan_iter(f"{model_shard(model)}job:*", count=10_000, _type="hash")
        return {key: client.hget(key, "state") for key in keys if not key.endswith(b":uploads")}


class NewJobs:
    def __init__(self, stack):
        self._place = stack.settings.redis_url, stack.model
        self._before = job_states(*self._place)

    def ids(self):
        return [key.decode().rpartition(":")[2] for key in job_states(*self._place).keys() - self._before]

    def states(self):
        return [state for key, state in job_states(*self._place).items() if key not in self._before]


def test_a_folder_gets_the_answers_that_single_requests_get(batch, tiny_stack, tmp_path):
    folder, prompts = draw(tmp_path / "in", "a.png", "b.PNG", "sub/c.png"), ("Describe it.", "Name {image}.")
    (folder / "bad.jpg").write_text("not a picture")
    assert batch(folder, tmp_path / "out.jsonl", prompts=prompts) == 3
    a, b, bad, c = records(tmp_path / "out.jsonl")
    assert list(a) == ["image", "answer_1", "answer_2", "finish_reason", "error"]
    assert (bad["image"], bad["answer_1"], "is not an image" in bad["error"]) == ("bad.jpg", None, True)
    with tiny_stack.client() as client:
        for row in (a, b, c):
            for number, prompt in enumerate(prompts, 1):
                job = client.submit(prompt.format(**row), [folder / row["image"]], max_tokens=8)
                assert row[f"answer_{number}"] == client.wait(job).text.strip()
    assert len({row["answer_1"] for row in (a, b, c)}) > 1


def test_questions_about_one_image_are_batch_jobs_that_share_its_prefix(batch, tiny_stack, tmp_path):
    picture(90_210, (128, 128)).save(tmp_path / "new.png")
    jobs = NewJobs(tiny_stack)
    assert batch(tmp_path / "new.png", tmp_path / "o.jsonl", prompts=("A", "B", "C")) == 0
    with tiny_stack.client() as client, redis.Redis.from_url(tiny_stack.settings.redis_url) as queue:
        usages = [client.wait(job).usage for job in jobs.ids()]
        assert {queue.hget(job_key(job), "priority") for job in jobs.ids()} == {b"batch"}
    assert sorted(usage.cached_tokens >= usage.image_tokens - 32 for usage in usages) == [False, True, True]


def test_only_failures_are_retried_and_only_when_asked(batch, tiny_stack, tmp_path):
    table, out = draw(tmp_path, "a.png") / "in.csv", tmp_path / "out.csv"
    table.write_text("SKU;Image\n=1+1;a.png\n2;late.png\n")
    assert batch(table, out) == 3
    draw(tmp_path, "late.png")
    jobs = NewJobs(tiny_stack)
    assert (batch(table, out), len(jobs.states())) == (3, 0)
    assert (batch(table, out, retry_failed=True), len(jobs.states())) == (0, 1)
    with out.open(newline="", encoding="utf-8-sig") as file:
        assert [(row["SKU"], row["error"]) for row in csv.DictReader(file)] == [("'=1+1", ""), ("2", "")]
    out.write_text("edited")
    assert (batch(table, out, overwrite=True, prompts=("New",)), len(jobs.states())) == (0, 3)


def test_a_schema_gives_columns_and_a_cut_answer_fails(batch, tmp_path):
    fields = {"kind": {"enum": ["cat", "dog"]}, "ok": {"type": "boolean"}}
    schema = json.dumps({"type": "object", "properties": fields, "required": list(fields)})
    folder, out = draw(tmp_path / "in", "a.png"), tmp_path / "OUT.XLSX"
    assert batch(folder, out, schema=schema, one_answer=True, max_tokens=2) == 3
    assert list(openpyxl.load_workbook(out).active.values) == [
        ("image", "kind", "ok", "error"),
        ("a.png", None, None, "the answer was cut after 2 tokens (--max-tokens)"),
    ]
    assert batch(folder, out, schema=schema, max_tokens=64, retry_failed=True) == 0
    _, (_, kind, ok, error) = openpyxl.load_workbook(out).active.values
    assert (kind in ("cat", "dog"), type(ok), error) == (True, bool, None)


def test_the_gallery_shows_pages_and_takes_no_markup_from_the_input(batch, tmp_path):
    draw_pdf(tmp_path / "a.pdf", 2)
    rows = [{"id": MARKUP, "image": "a.pdf", "prompt": MARKUP}, {"image": MARKUP}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert batch(tmp_path / "in.jsonl", tmp_path / "o.jsonl", per_page=True, html=tmp_path / "o.html") == 3
    assert [row["page"] for row in records(tmp_path / "o.jsonl")] == [1, 2, None]
    page = (tmp_path / "o.html").read_text()
    assert MARKUP not in page
    [lines] = re.findall(r'id="rows"[^>]*>([^<]*)', page)
    labels = [json.loads(line)["label"] for line in lines.splitlines()]
    assert labels == [f"{MARKUP}, page 1", f"{MARKUP}, page 2", MARKUP]
    assert len(set(re.findall(r'id="picture-[\d-]+"[^>]*>([^<]+)', page))) == 2


def test_one_set_of_options_serves_a_mixed_folder_and_none_is_dropped_in_silence(batch, tmp_path, caplog):
    folder, out = tmp_path / "in", tmp_path / "o.jsonl"
    folder.mkdir()
    (draw(folder, "a.png") / "b.tif").write_bytes(colour_tiff([RED, BLUE]))
    assert batch(folder, out, per_page=True, pages="1-2", dpi=100) == 0
    assert [row["page"] for row in records(out)] == [None, 1, 2]
    assert caplog.text.count("dpi is ignored") == 1


def test_an_openai_file_gives_openai_lines_and_names_no_local_file(batch, tmp_path):
    path = draw(tmp_path, "a.png") / "a.png"

    def line(name, url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
        body = {"model": "other", "max_tokens": 4, "messages": [{"role": "user", "content": content}]}
        return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})

    good = line("good", "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode())
    lines = [good, line("path", str(path)), line("uri", path.as_uri()), "{broken", good]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-16")
    assert batch(tmp_path / "in.jsonl", tmp_path / "o.jsonl", max_tokens=1024, html=tmp_path / "o.html") == 3
    out = records(tmp_path / "o.jsonl")
    statuses = [(each["custom_id"], each["response"]["status_code"]) for each in out]
    assert statuses == [("good", 200), ("path", 400), ("uri", 400), ("line-4", 400), ("good", 400)]
    assert ChatCompletion.model_validate(out[0]["response"]["body"]).usage.completion_tokens == 4
    assert (tmp_path / "o.html").read_text().count('<script id="picture-') == 2  # the two data URLs


def test_odd_images_fail_their_own_rows(batch, tmp_path):
    os.mkfifo(draw(tmp_path, "a.png", "caf\udce9.png") / "pipe")
    odd = ["pipe", ".", "x" * 5000, "a\0b", "ftp://example.com/a", "data:,", "data:\ud800", "gone\udce9.png"]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"image": i}) for i in [*odd, "caf\udce9.png"]))
    assert batch(tmp_path / "in.jsonl", tmp_path / "o.xlsx", html=tmp_path / "o.html", per_page=True) == 3
    _, *rows = openpyxl.load_workbook(tmp_path / "o.xlsx").active.values
    assert [bool(row[-1]) for row in rows] == [True] * len(odd) + [False]


def test_a_full_queue_only_slows_it(batch, tiny_stack, tmp_path):
    folder, jobs = draw(tmp_path / "in", "a.png", "b.png", "c.png"), NewJobs(tiny_stack)
    assert batch(folder, tmp_path / "o.jsonl", {"max_queued_batch_jobs": 1}, prompts=("A", "B")) == 0
    assert len(jobs.states()) == 6


@pytest.mark.slow
def test_it_resumes_after_a_kill_and_after_ctrl_c_with_each_row_once(tiny_stack, tmp_path):
    num_rows, window, jobs = 90, 2, NewJobs(tiny_stack)
    table, out = draw(tmp_path, "a.png") / "in.csv", tmp_path / "out.jsonl"
    table.write_text("id,image\n" + "".join(f"{n},a.png\n" for n in range(num_rows)))
    arguments = [
        "batch",
        table,
        "--out",
        out,
        "--max-tokens=24",
        "--redis-url",
        tiny_stack.settings.redis_url,
    ]
    arguments.append("--overwrite")  # which must not make each restart begin again
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        enough = len(jobs.states()) + 6
        with running(tmp_path, *arguments, f"--window={window}") as command:
            command.wait_for(lambda: len(jobs.states()) >= enough, "some rows")  # noqa: B023
            command.process.send_signal(number)
            assert command.process.wait(60) == status
        assert not out.exists()
    assert "the same command resumes" in command.stderr
    result = run(*arguments)
    assert (result.returncode, "Resuming" in result.stderr) == (0, True), result.stderr
    assert [(row["id"], row["error"]) for row in records(out)] == [(str(n), None) for n in range(num_rows)]
    assert len(jobs.states()) <= num_rows + window  # only what Ctrl-C cancelled is sent twice
    assert "Resuming" not in run(*arguments).stderr


@pytest.mark.slow
def test_it_starts_a_stack_of_its_own(tmp_path):
    folder = draw(tmp_path / "in", "a.png", "b.png")
    arguments = ["--out", tmp_path / "o.csv", "--html", "--max-tokens=4", *tiny_flags(tmp_path / "data")]
    result = run("batch", folder, *arguments)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert "2 rows answered, 0 failed" in result.stderr
    assert sorted(path.name for path in tmp_path.glob("*o.*")) == ["o.csv", "o.csv.journal", "o.html"]


def test_a_fleet_with_no_worker_is_an_error_at_once(redis_url, tmp_path):
    result = run("batch", draw(tmp_path, "a.png"), "--out", tmp_path / "o.csv", "--redis-url", redis_url)
    assert "no worker is running" in the_one_line(result)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


def test_the_window_is_kept_lost_jobs_are_sent_again_and_a_vanished_fleet_ends_the_run(
    redis_url, tmp_path, monkeypatch
):
    """The fleet here announces itself and claims nothing."""
    monkeypatch.setattr("intarsia_pipelines.runs.fleet_watch.OUTAGE_SECONDS", 0)
    monkeypatch.setattr("intarsia.queue.notifier.POLL_SECONDS", 0.1)
    monkeypatch.setattr("intarsia_pipelines.runs.feeder.MAX_DELAY", 0.05)
    monkeypatch.setattr("intarsia_pipelines.catalogues.row_feeder.MAX_DELAY", 0.05)
    settings = load_settings(model="some/model", redis_url=redis_url, vision_target="unused")
    options = options_for(draw(tmp_path, *(f"{n}.png" for n in range(9))), out=tmp_path / "o.csv", window=3)

    def has_window():
        return list(job_states(redis_url, "some/model").values()) == [b"queued"] * 3

    async def scenario():
        async with queue_redis(settings) as client:
            async with Announcer(client, "worker", "some/model", {}, Metrics()):
                work = asyncio.create_task(asyncio.to_thread(run_batch, options, settings))
                await asyncio.to_thread(wait_until, has_window)
                await client.delete(*await client.keys(f"{model_shard('some/model')}*"))
                await asyncio.to_thread(wait_until, has_window)
            await work

    with pytest.raises(Unavailable, match="no worker is running"):
        asyncio.run(scenario())
    assert list(job_states(redis_url, "some/model").values()) == [b"finished"] * 3  # cancelled


@pytest.mark.parametrize(
    "schema", [None, '{"properties": {"ok": {"type": "boolean"}}}'], ids=["rows", "fields"]
)
def test_update_asks_again_where_a_url_gives_another_file(batch, tiny_stack, tmp_path, schema):
    files, out = {"same": png(1), "new": png(2)}, tmp_path / "out.jsonl"
    with image_origin(files.get) as base:
        (table := tmp_path / "in.txt").write_text("".join(f"{base}/{name}\n" for name in files))
        assert batch(table, out, schema=schema, per_field=bool(schema)) == 0
        same, _ = records(out)
        files["new"] = files["same"]
        assert batch(table, out, schema=schema, update=True) == 0
        with open_journal(tmp_path / "out.jsonl.journal") as journal:
            journal.stage(read(table)[1])
            read_files = [entry.answers[0].file_hash for entry in journal.entries()]
        assert read_files == [hashlib.sha256(files["same"]).hexdigest()] * 2 and records(out)[0] == same
        jobs = NewJobs(tiny_stack)
        assert batch(table, out, schema=schema, update=True) == 0
    assert batch(table, out, {"fetch_retries": 0}, schema=schema, update=True) == 0  # the host is gone
    assert not jobs.ids()


def test_a_file_that_is_no_picture_is_never_sent(batch, tiny_stack, tmp_path):
    (tmp_path / "notes").write_text("private")
    (table := tmp_path / "in.csv").write_text(f"image,id\n{tmp_path / 'notes'},1\n")
    jobs = NewJobs(tiny_stack)
    assert batch(table, tmp_path / "out.jsonl") == 3 and not jobs.ids()
    assert "is not an image" in records(tmp_path / "out.jsonl")[0]["error"]
