"""A released stack is killed in the middle of its work, and today's is started on the same Redis servers."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from intarsia.errors import Conflict, ImageError, JobCancelled
from intarsia_stack.processes import Child
from testbed.image_origin import png
from testbed.job_logs import answers, completed_result, read_log
from testbed.redis_server import wait_until
from testbed.stack import Stack, http_get
from tests.cli.commands import run
from tests.gateway import calls
from tests.pipelines.catalogues.batch_inputs import records

pytestmark = pytest.mark.slow

PATIENCE = 180
# The released worker stops advancing any answer that has this seed, once it has five tokens.
STUCK = {"seed": 7}
FREEZE = {"action": "freeze", "tokens": 5, **STUCK}
DOCUMENT = ("reçu 1.pdf", png("document", (700, 700)))  # over 1 MiB
LINES = {"plain": calls.chat("One"), "image": calls.chat(calls.image_part(1), "Two")}
STUCK_LINES = {**LINES, "stuck": calls.chat(calls.image_part(2), "Three", max_tokens=24, **STUCK)}


def question(folder, name, **options):
    """Its image is a local file, which the client uploads with the job."""
    image = folder / f"{name}.png"
    image.write_bytes(png(name, (128, 128)))
    return {"prompt": "What is this?", "images": [str(image)], "max_tokens": 24, **options}


def call_released(released, stack, *actions):
    program = Path(__file__).with_name("storing_program.py")
    return json.loads(released.run(program, stack.settings.redis_url, stack.model, json.dumps(actions)))


def metric_names(gateway):
    families = list(text_string_to_metric_families(http_get(f"{gateway.base_url}/metrics").decode()))
    labels = {(each.name, label) for family in families for each in family.samples for label in each.labels}
    return {(family.name, family.type) for family in families} | labels


def store_files_and_batches(old, gateway):
    with calls.openai_client(gateway) as api:
        old.file = api.files.create(file=DOCUMENT, purpose="user_data")
        old.batch = calls.wait_for_batch(api, calls.start_batch(api, calls.batch_file(LINES)))
        old.batch_results = list(calls.batch_results(api, old.batch))
        old.open_batch = calls.start_batch(api, calls.batch_file(STUCK_LINES), metadata={"for": "café"})
        calls.wait_for_batch(api, old.open_batch, lambda batch: batch.request_counts.completed == 2)


def interrupt_batch_command(old, released, stack, origin):
    """It asks one row at a time, and is killed while the third row's image is held back."""
    images = [question(old.folder, name)["images"][0] for name in ("first", "second")]
    (old.folder / "in.csv").write_text("\n".join(["image", *images, origin.url]))
    old.batch_command = ["batch", old.folder / "in.csv", "--prompt=Describe it.", "--max-tokens=8"]
    old.batch_command += ["--window=1", "--redis-url", stack.settings.redis_url, "--out"]
    command = released.command("intarsia_cli", *old.batch_command, old.folder / "out.jsonl")
    child = Child(stack.nursery, "batch", command, os.environ | released.variables)
    child.start()
    wait_until(lambda: origin.asked.is_set() or not child.running, PATIENCE, "the third row")
    assert child.running
    child.kill()


@pytest.fixture(scope="module")
def upgrade(released, tmp_path_factory):
    """Today's `stack`, with its `client`, `api` and `redis`. `old` holds what the released one did."""
    old = SimpleNamespace(folder=tmp_path_factory.mktemp("upgrade"))
    fault = old.folder / "fault"
    fault.write_text(json.dumps(FREEZE))
    with ExitStack() as cleanup:
        stack = cleanup.enter_context(Stack(workers=0, encoders=0, kv_cache_mb=32, threads=1))
        redis = cleanup.enter_context(stack.queue.client())
        origin = cleanup.enter_context(calls.held_origin(png("held")))
        faulty = (released.root / "tests/reliability/faulty_role.py", fault)
        released.add_to(stack, "worker", wait=False, program=faulty)
        released.add_to(stack, "vision", wait=False)
        gateway = released.add_to(stack, "gateway", wait=False)
        stack.wait_ready(*stack.processes)

        old.finished, old.failed, old.stopped, old.pieces = call_released(
            released,
            stack,
            ("finish", question(old.folder, "finished", idempotency_key="finished")),
            ("submit", {"prompt": "What is this?", "images": [calls.data_url(b"not a picture")]}),
            ("submit", question(old.folder, "stopped", **STUCK)),
            ("embed", {"images": question(old.folder, "embedded")["images"]}),
        )
        store_files_and_batches(old, gateway)
        with calls.http_client(gateway) as http:
            old.http_job = http.post("/v1/jobs", json=LINES["image"], headers={"idempotency-key": "http"})
            old.http_job = calls.wait_for_job(http, old.http_job.json()["id"], "completed")
        interrupt_batch_command(old, released, stack, origin)
        wait_until(lambda: any(each.tokens.token_ids for each in read_log(redis, old.stopped)), PATIENCE)
        old.metric_names = metric_names(gateway)

        for process in stack.processes:
            process.kill()
        old.stopped_log = read_log(redis, old.stopped)
        old.queued, old.cancelled = call_released(
            released,
            stack,
            ("submit", question(old.folder, "queued", idempotency_key="queued")),
            ("cancel", question(old.folder, "cancelled")),
        )
        origin.release.set()

        stack.wait_ready(*[stack.add(role, wait=False) for role in ("worker", "vision", "gateway")])
        client = cleanup.enter_context(stack.client())
        api = cleanup.enter_context(calls.openai_client(stack.gateways[-1]))
        yield SimpleNamespace(old=old, stack=stack, client=client, api=api, redis=redis)


def completed(upgrade, job):
    """Without leading spaces, since version 0.1 kept the one that opens an answer."""
    upgrade.client.wait(job, PATIENCE)
    return [
        (ids, text.lstrip(" "), *rest) for ids, text, *rest in answers(completed_result(upgrade.redis, job))
    ]


def test_finished_jobs_keep_their_events_and_outcomes(upgrade):
    old, client = upgrade.old, upgrade.client
    deltas = [[delta.event, delta.text, delta.token_ids] for delta in client.stream(old.finished["id"])]
    usage = client.wait(old.finished["id"]).usage
    assert deltas == old.finished["deltas"]
    assert (usage.prompt_tokens, usage.completion_tokens) == (old.finished["prompt_tokens"], 24)
    with pytest.raises(ImageError):
        client.wait(old.failed, PATIENCE)
    with pytest.raises(JobCancelled):
        client.wait(old.cancelled, PATIENCE)
    with calls.http_client(upgrade.stack.gateways[-1]) as http:
        assert is_kept(old.http_job, http.get(f"/v1/jobs/{old.http_job['id']}").json())


def is_kept(before, now):
    """Today's reply may have more fields."""
    if isinstance(before, dict):
        return all(name in now and is_kept(value, now[name]) for name, value in before.items())
    if isinstance(before, list):
        return len(before) == len(now) and all(map(is_kept, before, now))
    return before == now


def test_a_job_stopped_mid_answer_goes_on_from_its_log(upgrade):
    old = upgrade.old
    assert 0 < sum(len(event.tokens.token_ids) for event in old.stopped_log) < 24
    undisturbed = upgrade.client.submit(**question(old.folder, "stopped"))
    assert completed(upgrade, old.stopped) == completed(upgrade, undisturbed)
    assert read_log(upgrade.redis, old.stopped)[: len(old.stopped_log)] == old.stopped_log


def test_a_queued_job_is_answered_from_its_upload(upgrade):
    answer = completed(upgrade, upgrade.old.queued)
    assert answer == completed(upgrade, upgrade.client.submit(**question(upgrade.old.folder, "queued")))


def test_idempotency_keys_still_name_their_jobs(upgrade):
    old = upgrade.old
    for key, job in (("finished", old.finished["id"]), ("queued", old.queued)):
        assert upgrade.client.submit(**question(old.folder, key, idempotency_key=key)) == job
        with pytest.raises(Conflict):
            upgrade.client.submit("Another request", idempotency_key=key)
    with calls.http_client(upgrade.stack.gateways[-1]) as http:
        again = http.post("/v1/jobs", json=LINES["image"], headers={"idempotency-key": "http"})
    assert again.json()["id"] == old.http_job["id"]


def test_embeddings_are_not_encoded_again(upgrade):
    [pieces] = upgrade.client.embed([upgrade.old.folder / "embedded.png"], tensors=True)
    assert [piece.cached for piece in pieces] == [True] * 5
    assert [[piece.key, piece.tensor.tolist()] for piece in pieces] == upgrade.old.pieces


def test_files_and_a_finished_batch_open(upgrade):
    old, api = upgrade.old, upgrade.api
    assert is_kept(old.file.to_dict(), api.files.retrieve(old.file.id).to_dict())
    assert api.files.content(old.file.id).content == DOCUMENT[1]
    assert old.file.id in [file.id for file in api.files.list()]
    assert is_kept(old.batch.to_dict(), api.batches.retrieve(old.batch.id).to_dict())
    assert list(calls.batch_results(api, old.batch)) == old.batch_results
    assert [batch.id for batch in api.batches.list()] == [old.open_batch.id, old.batch.id]


def test_an_unfinished_batch_is_finished(upgrade):
    batch = calls.wait_for_batch(upgrade.api, upgrade.old.open_batch)
    outputs, errors = calls.batch_results(upgrade.api, batch)
    assert (batch.status, batch.metadata, errors) == ("completed", {"for": "café"}, {})
    texts = {
        name: line["response"]["body"]["choices"][0]["message"]["content"].lstrip(" ")
        for name, line in outputs.items()
    }
    with calls.http_client(upgrade.stack.gateways[-1]) as http:
        assert texts == {name: calls.answer(http, body).lstrip(" ") for name, body in STUCK_LINES.items()}


def test_an_interrupted_batch_command_resumes_from_its_journal(upgrade):
    old = upgrade.old
    resumed, fresh = (run(*old.batch_command, old.folder / name) for name in ("out.jsonl", "fresh.jsonl"))
    assert (resumed.returncode, fresh.returncode) == (0, 0), resumed.stderr + fresh.stderr
    assert "Resuming: 2 of 3 rows" in resumed.stderr
    assert len(records(old.folder / "out.jsonl")) == 3
    assert records(old.folder / "out.jsonl") == records(old.folder / "fresh.jsonl")


def test_metrics_keep_their_names_types_and_labels(upgrade):
    assert ("intarsia_tiles_encoded", "counter") in upgrade.old.metric_names
    assert upgrade.old.metric_names - metric_names(upgrade.stack.gateways[-1]) == set()
