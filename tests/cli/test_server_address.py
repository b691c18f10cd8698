"""`ask`, `batch` and `convert` with --server: through a real gateway, with no word of its Redis."""

import base64
import json
import os
import signal
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import redis
from google.protobuf.json_format import MessageToDict

from intarsia.client import gateways
from intarsia.errors import ConfigError, InvalidRequest, Unavailable
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.keys import job_key, new_job_id
from intarsia.queue import JobQueue
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.v1.jobs_pb2 import Job, Message, Part, Sampling
from intarsia_cli.summaries import run_batch, run_convert
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs import server_queue
from intarsia_pipelines.runs.fleets import open_fleet
from intarsia_stack.processes import Nursery, free_port
from testbed.redis_server import wait_until
from testbed.stack import RoleProcess
from tests.cli.commands import SAMPLE, run, running, the_one_line
from tests.pipelines.catalogues.batch_inputs import draw, options_for, records
from tests.pipelines.catalogues.test_batch_command import NewJobs
from tests.pipelines.documents.scripted_worker import Endless, ScriptedWorker
from tests.support.text_pdfs import line_box, text_pdf

KEY = "open-sesame"


@contextmanager
def gateway_of(redis_url, **settings):
    with closing(Nursery()) as nursery:
        owner = SimpleNamespace(values={"redis_url": redis_url, "api_key": KEY, **settings}, nursery=nursery)
        gateway = RoleProcess(owner, "gateway", "gateway", {})
        gateway.start()
        try:
            wait_until(gateway.is_ready)
            yield gateway
        finally:
            gateway.kill()


@pytest.fixture(scope="module")
def gateway(tiny_stack):
    with gateway_of(tiny_stack.settings.redis_url, alias=f"small={tiny_stack.model}", max_image_mb=2) as one:
        yield one


def through(gateway, **settings):
    return load_settings(**{"server": gateway.base_url, "api_key": KEY, **settings})


def question(model, data, text="What?"):
    builder = JobBuilder(load_settings(), model)
    message = Message(role="user", parts=[Part(image=builder.image(data)), Part(text=text)])
    sampling = Sampling(max_tokens=2, seed=-(2**63), logit_bias={5: 0.1}, from_checkpoint=["top_k"])
    return builder.chat([message], sampling, PRIORITY_BATCH)


def test_ask_gives_the_answer_that_redis_gives(gateway, tiny_stack):
    ask = partial(run, "ask", "What?", SAMPLE, "--max-tokens=8")
    direct = ask("--redis-url", tiny_stack.settings.redis_url)
    served = ask("--server", gateway.address, INTARSIA_API_KEY=KEY)
    assert (served.returncode, served.stdout) == (0, direct.stdout), served.stderr
    wrong = ask("--server", f"{gateway.base_url}/v1", "--api-key", KEY, "--model=other")
    assert f"--model can be {tiny_stack.model}" in the_one_line(wrong)


async def test_a_wrong_address_or_key_is_named(gateway, tmp_path, monkeypatch):
    monkeypatch.setattr("intarsia.client.gateways.FIRST_CONTACT_SECONDS", 0)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        port = free_port()
        for settings, kind, words in (
            ({"api_key": ()}, ConfigError, "needs an API key"),
            ({"api_key": "guess"}, ConfigError, "does not accept this API key"),
            ({"api_key": "“curly”"}, ConfigError, "printable ASCII"),
            ({"server": f"127.0.0.1:{port}"}, Unavailable, f"127.0.0.1:{port} is unavailable"),
            ({"server": f"127.0.0.1:{other.server_port}"}, ConfigError, "is not an Intarsia server"),
            ({"server": f"{gateway.base_url}/elsewhere"}, ConfigError, "elsewhere is not an Intarsia server"),
            ({"server": "redis://host"}, ConfigError, "--server looks like"),
            ({"redis_url": "redis://host"}, ConfigError, "give one"),
            ({"server": None, "redis_url": gateway.base_url}, ConfigError, "goes in --server"),
        ):
            with pytest.raises(kind, match=words):
                async with open_fleet(through(gateway, **settings)) as fleet:
                    await fleet.offers()
        other.shutdown()


def test_a_batch_keeps_its_priority_its_shared_prefix_and_the_servers_limits(
    gateway, tiny_stack, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_queue, "MAX_STREAMS", 2)
    folder, jobs = draw(tmp_path / "in", "a.png", "b.png"), NewJobs(tiny_stack)
    (folder / "huge.png").write_bytes((folder / "a.png").read_bytes() + bytes(3 * 2**20))
    options = partial(options_for, folder, prompts=("A", "B", "C"), max_tokens=8)
    assert run_batch(options(out=tmp_path / "served.jsonl"), through(gateway, model="small")) == 3
    with redis.Redis.from_url(tiny_stack.settings.redis_url) as queue:
        assert [queue.hget(job_key(job), "priority") for job in jobs.ids()] == [b"batch"] * 6
    run_batch(options(out=tmp_path / "direct.jsonl"), tiny_stack.settings)
    *served, huge = records(tmp_path / "served.jsonl")
    assert served == records(tmp_path / "direct.jsonl")[:2]
    assert "the limit is 2097152 (--max-image-mb)" in huge["error"]


@pytest.mark.slow
def test_a_batch_outlives_its_own_death_and_the_gateways_and_asks_nothing_twice(
    gateway, tiny_stack, tmp_path
):
    num_rows, jobs = 40, NewJobs(tiny_stack)
    table, out = draw(tmp_path, "a.png") / "in.csv", tmp_path / "out.jsonl"
    table.write_text("id,image\n" + "".join(f"{n},a.png\n" for n in range(num_rows)))
    arguments = ["batch", table, "--out", out, "--max-tokens=24", "--window=2"]
    arguments += ["--server", gateway.base_url, "--api-key", KEY]
    with running(tmp_path, *arguments) as command:
        command.wait_for(lambda: len(jobs.states()) >= 6, "some rows")
        command.process.send_signal(signal.SIGKILL)
    enough = len(jobs.states()) + 4
    with running(tmp_path, *arguments) as command:
        command.wait_for(lambda: len(jobs.states()) >= enough, "more rows")
        gateway.kill()
        assert len(jobs.states()) < num_rows
        gateway.start()
        assert command.process.wait(120) == 0, command.stderr
    assert [(row["id"], row["error"]) for row in records(out)] == [(str(n), None) for n in range(num_rows)]
    assert len(jobs.states()) == num_rows


def test_convert_has_the_models_prompt_the_text_layer_and_the_stop_of_a_loop(redis_url, tmp_path, capsys):
    (tmp_path / "a.pdf").write_bytes(text_pdf(["The total is 1250 crowns"], ["A page that loops"]))
    answers = {True: f"<text>{line_box(0)}The total is 1850 crowns</text>", False: Endless("again " * 900)}
    with ScriptedWorker(redis_url).running() as worker, gateway_of(redis_url) as gateway:
        worker.answer = lambda asked: answers["total" in asked.layer]
        options = Options((str(tmp_path / "a.pdf"),), tmp_path / "out", read="model")
        assert run_convert(options, through(gateway)) == 3
        wait_until(lambda: any(asked.was_cancelled for asked in worker.asked))
    summary = capsys.readouterr().err
    assert "numbers that the text layer lacks: 1850" in summary and "page 2: the model looped" in summary
    assert {asked.prompt for asked in worker.asked} == {"Read it."}


async def test_a_job_arrives_as_it_was_built_and_a_large_file_travels_once(gateway, tiny_stack, monkeypatch):
    sizes, encode = [], gateways.request_body
    monkeypatch.setattr(gateways, "request_body", lambda *a: sizes.append(len(body := encode(*a))) or body)
    data = os.urandom(2**20)
    async with (
        queue_redis(tiny_stack.settings) as client,
        Announcer(client, "worker", "idle", {}, Metrics()),
        open_fleet(through(gateway)) as fleet,
    ):
        queue, jobs = (
            JobQueue(client, tiny_stack.settings),
            [question("idle", data, str(n)) for n in range(4)],
        )
        for number, job in enumerate(jobs):
            assert await fleet.queue.submit_group([job], [None]) == [job.job.id]
            assert await queue.job(job.job.id) == job.job
            assert await queue.read_upload(job.job.id, *job.uploads) == data
            if number == 2:  # the next must notice that the file is gone
                await fleet.queue.cancel(job.job.id)
        for job in jobs:
            await queue.cancel(job.job.id)
    assert [size > len(data) for size in sizes] == [True, False, False, False, True]


async def test_a_group_is_held_to_the_limits_for_its_copies_and_for_what_it_borrows(redis_url):
    settings = load_settings(redis_url=redis_url)
    with gateway_of(redis_url, max_queue_mb=8, max_request_mb=1.5) as gateway:
        async with (
            queue_redis(settings) as client,
            Announcer(client, "worker", "idle", {}, Metrics()),
            open_fleet(through(gateway)) as fleet,
        ):
            copies = [question("idle", bytes(2**20), str(n)) for n in range(9)]
            with pytest.raises(InvalidRequest, match=rf"have {9 * 2**20} bytes.*--max-queue-mb"):
                await fleet.queue.submit_group(copies, [None] * 9)
            assert await JobQueue(client, settings).depth("idle") == {"live": 0, "batch": 0}
            lenders = [question("idle", os.urandom(2**20)) for _ in range(2)]
            await fleet.queue.submit_group(lenders, [None] * 2)
            with pytest.raises(InvalidRequest, match=r"files of earlier jobs.*--max-request-mb"):
                await fleet.queue.submit_group(lenders, [None] * 2)


def test_the_route_refuses_what_no_other_route_allows(gateway, tiny_stack):
    def post(change, files=(b"file",), key=KEY):
        job = MessageToDict(question(tiny_stack.model, b"file").job, preserving_proto_field_name=True)
        change(job, job["chat"]["messages"][0]["parts"][0]["image"])
        body = {"jobs": [{"job": job}], "files": [base64.b64encode(data).decode() for data in files]}
        headers = {"authorization": f"Bearer {key}", "traceparent": "00-ab-cd-01"}
        request = urllib.request.Request(f"{gateway.base_url}/v1/queue", json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                return reply.status, json.load(reply)["ids"][0]
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)["error"]["message"]

    status, job_id = post(lambda job, _: job.update(trace_context={"other": "x" * 9999}))
    with redis.Redis.from_url(tiny_stack.settings.redis_url) as queue:
        stored = Job.FromString(queue.hget(job_key(job_id), "job"))
    assert (status, dict(stored.trace_context)) == (202, {"traceparent": "00-ab-cd-01"})
    assert post(lambda *_: None, key="guess")[0] == 401
    assert post(lambda *_: None, files=[b"another"]) == (
        400,
        "the job names a file that was not sent with it",
    )
    assert post(lambda job, _: job.update(model="other", id=new_job_id("other")))[0] == 503
    for change, words in (
        (lambda _, image: image.update(url="http://127.0.0.1/a", content_hash="0" * 64), "was not sent"),
        (lambda _, image: image.update(url="file:///a.png"), "must start with http"),
        (lambda job, _: job.update(id=new_job_id("other")), "not one of its model"),
        (lambda _, image: image.update(is_video=True, fps=-1), "fps is -1"),
        (lambda job, _: job.update(id="job"), "not one of its model"),
        (lambda job, _: job.update(note="AA=="), "no note"),
        (lambda job, _: job.update(priority=7), "priority"),
        (lambda job, _: job.update(later_field=1), "may need an upgrade"),
        (lambda job, _: job["sampling"].update(temperature="NaN"), "temperature is nan"),
        (lambda job, _: job.update(chat=5), "cannot read the job"),
        (lambda job, _: job["sampling"].update(n=10_000), "n is 10000"),
        (lambda job, _: (job.pop("chat"), job.update(tokens={"ids": [1]})), "has a chat"),
    ):
        status, message = post(change)
        assert (status, words in message) == (400, True), message
