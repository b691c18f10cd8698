"""Today's stack starts on what each release had stored when it was killed, and finishes its work."""

import json
import re
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import pytest

from intarsia.errors import Conflict, ImageError, JobCancelled
from testbed.job_logs import answers, completed_result, read_log
from testbed.stack import Stack
from tests.cli.commands import run
from tests.gateway import calls
from tests.pipelines.catalogues.batch_inputs import records
from tests.releases import frozen
from tests.releases.frozen import MODEL, NEEDS, NUM_ROWS, question

pytestmark = pytest.mark.slow

PATIENCE = 180
BOTH, SINCE_0_2 = (pytest.mark.parametrize("old", v, indirect=True) for v in (["0.1.0", "0.2.0"], ["0.2.0"]))


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    frozen.unpack("model", folder)
    frozen.write_weights(folder / MODEL)
    with chdir(folder), Stack(MODEL, gateways=1, **frozen.SETTINGS) as stack, ExitStack() as opened:
        yield SimpleNamespace(
            stack=stack,
            folder=folder,
            redis=opened.enter_context(stack.queue.client()),
            client=opened.enter_context(stack.client()),
            api=opened.enter_context(calls.openai_client(stack.gateways[0])),
            http=opened.enter_context(calls.http_client(stack.gateways[0])),
        )


@pytest.fixture(scope="module")
def old(today, request):
    """What the release's callers saw. Its files are in the working directory, and its keys in Redis."""
    frozen.unpack(request.param, folder := today.folder / request.param)
    with chdir(folder), today.stack.cache.client() as cache:
        seen = SimpleNamespace(**json.loads(Path("seen.json").read_text()))
        cache.flushall()
        frozen.restore(cache, Path("cache.json").read_text())
        with today.redis.pipeline() as at_once:
            at_once.delete("none", *(key for key in today.redis.keys("*") if b"{fleet}" not in key))
            seen.shift = frozen.restore(at_once, Path("queue.json").read_text())
            at_once.execute()
        seen.keys = {key: value for key, _, value, _ in json.loads(Path("queue.json").read_text())["keys"]}
        yield seen


def completed(today, job):
    """Without leading spaces, since 0.1 kept the one that opens an answer."""
    today.client.wait(job, PATIENCE)
    return [
        (ids, text.lstrip(" "), *rest) for ids, text, *rest in answers(completed_result(today.redis, job))
    ]


def assert_kept(old, before, now, name=""):
    """Today's reply may have more fields."""
    if isinstance(before, dict):
        for name, value in before.items():
            assert_kept(old, value, now[name], name)
    elif isinstance(before, list):
        for pair in zip(before, now, strict=True):
            assert_kept(old, *pair)
    else:
        is_time = before and (name == "created" or name.endswith("_at"))
        assert now == (before + old.shift if is_time else before), name


@BOTH
def test_finished_jobs_keep_their_events_and_outcomes(today, old):
    client, job = today.client, old.finished["id"]
    assert [[delta.event, delta.text, delta.token_ids] for delta in client.stream(job)] == old.finished[
        "deltas"
    ]
    assert client.wait(job).usage.prompt_tokens == old.finished["prompt_tokens"]
    with pytest.raises(ImageError):
        client.wait(old.failed, PATIENCE)
    with pytest.raises(JobCancelled):
        client.wait(old.cancelled, PATIENCE)
    assert_kept(old, old.http_job, today.http.get(f"/v1/jobs/{old.http_job['id']}").json())


def assert_answered(today, old, name, **options):
    job = getattr(old, name)
    assert completed(today, job) == completed(today, today.client.submit(**question(name, **options)))
    if name.startswith("stopped"):
        [stored] = [value for key, value in old.keys.items() if key.endswith(f"{job}:events")]
        log = [event.SerializeToString().decode("latin-1") for event in read_log(today.redis, job)]
        assert 1 < len(stored) < len(log) and log[: len(stored)] == [fields[0][1] for _, fields in stored]


@BOTH
@pytest.mark.parametrize("name", ["stopped", "queued"])
def test_an_unfinished_job_gets_the_answer_of_an_undisturbed_one(today, old, name):
    assert_answered(today, old, name)


@SINCE_0_2
def test_jobs_that_were_waiting_or_leased_in_a_needs_lane_are_finished(today, old):
    assert {key.partition("}:")[2] for key in old.keys} >= {"ready:live:needs", "leases:live:needs"}
    for name in ("stopped_with_needs", "queued_with_needs"):
        assert_answered(today, old, name, **NEEDS)
    with pytest.raises(JobCancelled):
        today.client.wait(old.cancelled_with_needs, PATIENCE)
    assert today.redis.keys("*:needs") == []


@BOTH
def test_idempotency_keys_still_name_their_jobs(today, old):
    for key, job in (("finished", old.finished["id"]), ("queued", old.queued)):
        assert today.client.submit(**question(key, idempotency_key=key)) == job
        with pytest.raises(Conflict):
            today.client.submit("Another request", idempotency_key=key)
    again = today.http.post("/v1/jobs", json=old.http_requests["job"], headers={"idempotency-key": "http"})
    assert again.json()["id"] == old.http_job["id"]


@BOTH
def test_embeddings_are_not_encoded_again(today, old):
    [pieces] = today.client.embed([Path("embedded.png")], tensors=True)
    assert pieces and all(piece.cached for piece in pieces)
    assert [[piece.key, piece.tensor.tolist()] for piece in pieces] == old.pieces


@BOTH
def test_files_and_a_finished_batch_open(today, old):
    api, file_id = today.api, old.file["id"]
    assert_kept(old, old.file, api.files.retrieve(file_id).to_dict())
    assert api.files.content(file_id).content == Path("document").read_bytes()
    assert file_id in [file.id for file in api.files.list()]
    assert_kept(old, old.batch, (batch := api.batches.retrieve(old.batch["id"])).to_dict())
    assert list(calls.batch_results(api, batch)) == old.batch_results
    assert [each.id for each in api.batches.list()] == [old.open_batch, batch.id]


@BOTH
def test_an_unfinished_batch_is_finished(today, old):
    batch = calls.wait_for_batch(today.api, SimpleNamespace(id=old.open_batch))
    outputs, errors = calls.batch_results(today.api, batch)
    assert (batch.status, batch.metadata, errors) == ("completed", {"for": "café"}, {})
    for name, body in old.http_requests["open_batch"].items():
        text = outputs[name]["response"]["body"]["choices"][0]["message"]["content"]
        assert text.lstrip(" ") == calls.answer(today.http, body).lstrip(" ")


@SINCE_0_2
def test_a_stored_response_opens_and_its_conversation_goes_on_with_its_image(today, old):
    assert_kept(old, old.response, today.http.get(f"/v1/responses/{old.response['id']}").json())
    later = today.api.responses.create(
        model=MODEL, input="And?", previous_response_id=old.response["id"], max_output_tokens=16
    )
    assert later.error is None and later.usage.input_tokens > old.response["usage"]["total_tokens"]


@BOTH
def test_an_interrupted_batch_command_resumes_from_its_journal(today, old):
    command = [*frozen.BATCH, "--redis-url", today.stack.settings.redis_url, "--out"]
    resumed, fresh = (run(*command, name) for name in ("out.jsonl", "fresh.jsonl"))
    assert (resumed.returncode, fresh.returncode) == (0, 0), resumed.stderr + fresh.stderr
    assert re.search(f"Resuming: [1-5] of {NUM_ROWS} rows", resumed.stderr)
    assert len(rows := records(Path("out.jsonl"))) == NUM_ROWS and rows == records(Path("fresh.jsonl"))


@SINCE_0_2
def test_an_interrupted_conversion_resumes_from_its_journal(today, old):
    resumed = run(*frozen.CONVERT, "--redis-url", today.stack.settings.redis_url, "--out=pages")
    assert re.search(f"Pages: {NUM_ROWS} in all, [1-5] read in this run", resumed.stderr), resumed.stderr
    assert "Leaf 5" in (kept := Path("pages/book.md").read_text()) and "the answer was cut" in kept
    anew = run(*frozen.CONVERT, "--redis-url", today.stack.settings.redis_url, "--out=pages", "--overwrite")
    assert anew.returncode == 0, anew.stderr
    leaves = (f"<!-- page {number + 1} -->\n\nLeaf {number}\n" for number in range(NUM_ROWS))
    assert Path("pages/book.md").read_text() == "\n".join(leaves)
