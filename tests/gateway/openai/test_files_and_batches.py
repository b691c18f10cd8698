"""OpenAI's Files and Batch APIs. test_gateway_faults.py kills the stack under a batch."""

import json
import random

import openai
import pytest
from openai.types import FileDeleted, FileObject
from openai.types.chat import ChatCompletion

from intarsia.jobs.keys import model_shard
from intarsia_gateway.storage.base import PREFIX
from testbed.redis_server import wait_until
from tests.gateway.calls import (
    CHAT,
    answer,
    batch_file,
    batch_results,
    chat,
    error_of,
    file_of,
    held_origin,
    http_client,
    image_part,
    openai_client,
    picture,
    start_batch,
    wait_for_batch,
)


def test_a_file_comes_back_byte_for_byte_under_its_own_name(client, http):
    data, name = random.Random(0).randbytes(2 * 2**20 + 5), "reçu <b>; 1.pdf"
    raw = client.files.with_raw_response.create(file=(name, data), purpose="user_data")
    file = FileObject.model_validate_json(raw.text, strict=True)
    assert (file.filename, file.bytes) == (name, len(data))
    assert client.files.retrieve(file.id).model_dump() == file.model_dump()
    content = http.get(f"/v1/files/{file.id}/content")
    assert content.content == data
    assert content.headers["content-disposition"].endswith("re%C3%A7u%20%3Cb%3E%3B%201.pdf")
    assert FileDeleted.model_validate(http.delete(f"/v1/files/{file.id}").json()).deleted
    for call in (client.files.retrieve, client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_files_are_listed_in_pages_even_while_they_are_deleted(client):
    for left_by_another_test in client.files.list(purpose="vision"):
        client.files.delete(left_by_another_test.id)
    ids = [client.files.create(file=("a.png", b"x"), purpose="vision").id for _ in range(5)]
    assert [file.id for file in client.files.list(purpose="vision", limit=2, order="asc")] == ids
    assert [client.files.delete(file.id).id for file in client.files.list(purpose="vision", limit=2)] == ids[
        ::-1
    ]
    assert client.files.list(purpose="vision").data == []


def test_bad_uploads_and_bad_batches_name_the_field(client, http):
    assert "multipart" in error_of(http.post("/v1/files", json={}), 400)["message"]
    for files, data, param in (
        ({"file": ("a", b"x")}, {"purpose": "fine-tune"}, "purpose"),
        ({"file": ("a", b"")}, {"purpose": "batch"}, "file"),
        ({"other": ("a", b"x")}, {"purpose": "batch"}, "file"),
    ):
        assert error_of(http.post("/v1/files", files=files, data=data), 400)["param"] == param
    document = client.files.create(file=("a.pdf", b"x"), purpose="user_data")
    batch = {"input_file_id": document.id, "endpoint": CHAT, "completion_window": "24h"}
    for change in (
        {"input_file_id": document.id},
        {"input_file_id": "file-0"},
        {"endpoint": "/v1/embeddings"},
    ):
        assert error_of(http.post("/v1/batches", json=batch | change), 400)["param"] == next(iter(change))
    error_of(http.get("/v1/batches/batch_0"), 404)
    error_of(http.post("/v1/batches/batch_0/cancel"), 404)


def test_a_batch_answers_good_lines_and_reports_bad_ones(tiny_stack, client, http):
    good = {f"ligne {seed}\u2028é": chat(image_part(seed), "What is this?") for seed in range(30, 35)}
    bad = {"image": chat(image_part(b"text")), "streamed": chat(stream=True), "field": chat(temperature=-1)}
    batch = start_batch(client, batch_file(good | bad), metadata={"run": "1"})
    batch = wait_for_batch(client, batch)
    outputs, errors = batch_results(client, batch)
    assert (batch.status, batch.metadata, batch.usage.output_tokens) == ("completed", {"run": "1"}, 40)
    for name, body in good.items():
        completion = ChatCompletion.model_validate(outputs[name]["response"]["body"], strict=True)
        assert completion.choices[0].message.content == answer(http, body)
    params = {name: line["response"]["body"]["error"]["param"] for name, line in errors.items()}
    assert set(params) == set(bad) and (params["streamed"], params["field"]) == ("stream", "temperature")
    assert client.files.retrieve(batch.output_file_id).purpose == "batch_output"
    assert client.batches.list(limit=1).data[0].id == batch.id
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)


def test_a_malformed_file_fails_the_batch_with_line_numbers(client):
    line = {"custom_id": "a", "method": "POST", "url": CHAT, "body": chat()}
    lines = [line, line, line | {"custom_id": "b", "url": "/v1/embeddings"}, {"body": {}}]
    batch = wait_for_batch(
        client, start_batch(client, "\n".join([*map(json.dumps, lines), "", "{oops"]).encode())
    )
    assert (batch.status, batch.output_file_id, batch.error_file_id) == ("failed", None, None)
    assert [(error.line, error.code, error.param) for error in batch.errors.data] == [
        (2, "duplicate_custom_id", "custom_id"),
        (3, "invalid_request", "url"),
        (4, "invalid_request", "custom_id"),
        (6, "invalid_json_line", None),
    ]
    assert wait_for_batch(client, start_batch(client, b"\n\n")).errors.data[0].code == "empty_file"


def test_a_batch_keeps_a_window_of_batch_jobs_and_cancelling_keeps_what_is_done(tiny_stack, client):
    jobs_key, window = f"{model_shard(tiny_stack.model)}open:batch", tiny_stack.settings.batch_window
    with held_origin(file_of(picture(1))) as origin, tiny_stack.queue.client() as redis:
        held = {f"held-{number}": chat(image_part(origin.url)) for number in range(window + 10)}
        batch = start_batch(client, batch_file({"quick": chat()} | held))
        client.files.delete(batch.input_file_id)  # the batch keeps reading it
        wait_for_batch(client, batch, lambda now: now.request_counts.completed)
        wait_until(lambda: redis.zcard(jobs_key) >= window)
        assert redis.zcard(jobs_key) == window
        assert client.batches.cancel(batch.id).status in ("cancelling", "cancelled")
        batch = wait_for_batch(client, batch)
        assert redis.zcard(jobs_key) == redis.exists(f"{PREFIX}file:{batch.input_file_id}") == 0
    outputs, errors = batch_results(client, batch)
    assert (batch.status, set(outputs), set(errors)) == ("cancelled", {"quick"}, set(held))
    assert {line["error"]["code"] for line in errors.values()} == {"batch_cancelled"}


def test_stored_files_stay_within_their_limits_and_expire(lone_gateway):
    stack = lone_gateway(max_file_mb=1, max_stored_mb=1.5, max_files=3)
    client = openai_client(stack.gateways[0])

    def upload(size, **options):
        try:
            return client.files.create(file=("a", b"x" * size), purpose="batch", **options)
        except openai.APIStatusError as error:
            return error.status_code

    assert upload(2**20 + 1) == upload(2**21) == 413
    large = upload(2**20)
    assert upload(2**20) == 429
    client.files.delete(large.id)
    brief = upload(2**20, expires_after={"anchor": "created_at", "seconds": 2})
    assert brief.expires_at == brief.created_at + 2
    kept = wait_until(lambda: (file := upload(2**20)) != 429 and file, interval=0.2)
    assert [file.id for file in client.files.list()] == [kept.id]
    assert [upload(1) == 429 for _ in range(3)] == [False, False, True]

    with stack.queue.client() as redis, http_client(stack.gateways[0]) as http:
        redis.hset(f"{PREFIX}file:{kept.id}", "version", "2")
        assert "format version 2" in error_of(http.get(f"/v1/files/{kept.id}"), 500)["message"]


def test_a_full_redis_refuses_uploads_and_lets_files_be_deleted(lone_gateway):
    stack = lone_gateway()
    client = openai_client(stack.gateways[0])
    file = client.files.create(file=("a", b"x"), purpose="batch")
    with stack.queue.client() as redis:
        redis.config_set("maxmemory", 1)
    with pytest.raises(openai.RateLimitError, match="out of memory"):
        client.files.create(file=("b", b"x"), purpose="batch")
    assert client.files.delete(file.id).deleted


def test_batches_are_limited_and_one_with_no_worker_expires_with_a_result_for_each_line(lone_gateway):
    client = openai_client(
        lone_gateway(batch_deadline_seconds=3, max_batches=1, max_batch_lines=2).gateways[0]
    )
    too_long = wait_for_batch(client, start_batch(client, batch_file(dict.fromkeys("abc", chat()))))
    assert [(error.code, error.line) for error in too_long.errors.data] == [("too_many_requests", 3)]
    batch = start_batch(client, batch_file(dict.fromkeys("ab", chat())))
    with pytest.raises(openai.RateLimitError, match="--max-batches"):
        client.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h")
    batch = wait_for_batch(client, batch)
    _, errors = batch_results(client, batch)
    assert (batch.status, [line["error"]["code"] for line in errors.values()]) == (
        "expired",
        ["batch_expired"] * 2,
    )
