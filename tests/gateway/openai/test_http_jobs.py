"""Jobs over HTTP: submitting, resuming, cancelling and leaving."""

import itertools
import uuid

import pytest
from google.protobuf.json_format import ParseDict

from intarsia.jobs.keys import job_key, new_job_id
from intarsia.jobs.results import Result
from intarsia.v1.jobs_pb2 import Event
from testbed.redis_server import wait_until
from tests.gateway.calls import (
    CHAT,
    ENDLESS,
    answer,
    chat,
    complete,
    error_of,
    file_of,
    held_origin,
    image_part,
    joined,
    picture,
    send_raw,
    sse_events,
    stream,
    unfinished_job,
    wait_for_job,
)


def new_key():
    return {"Idempotency-Key": str(uuid.uuid4())}


def events_of(http, job_id, after=0):
    with http.stream("GET", f"/v1/jobs/{job_id}/events", headers={"Last-Event-ID": str(after)}) as response:
        return [(number, ParseDict(data, Event())) for number, data in sse_events(response)]


def wait_for_idle_blocks(stack):
    def is_idle():
        [worker] = [member.gauges for member in stack.members() if member.role == "worker"]
        return worker["kv_blocks_free"] == worker["kv_blocks"] and worker["worker_jobs"] == 0

    wait_until(is_idle, what="the worker's blocks to be free", interval=0.1)


def test_a_job_is_submitted_without_waiting_and_read_from_any_event(http):
    request = chat(image_part(20), "What is this?")
    response = http.post("/v1/jobs", json=request)
    assert response.status_code == 202
    job_id = response.json()["id"]
    assert response.url.join(response.headers["location"]).path == f"/v1/jobs/{job_id}"

    events = events_of(http, job_id)
    assert [number for number, _ in events] == list(range(1, len(events) + 1))
    text = Result.from_events(job_id, [event for _, event in events]).text
    assert text == answer(http, request)
    for after in range(1, len(events) + 1):
        assert events_of(http, job_id, after) == events[after:]

    job = http.get(f"/v1/jobs/{job_id}").json()
    assert (job["status"], job["error"], job["last_event_id"]) == ("completed", None, len(events))
    assert job["choices"][0]["message"]["content"] == text
    assert (job["timeline"]["pieces"], job["timeline"]["backend"]) == (1, "native")


def test_a_failed_job_shows_its_error(http):
    job_id = http.post("/v1/jobs", json=chat(image_part(b"not an image"))).json()["id"]
    assert wait_for_job(http, job_id, "failed")["error"]["code"] == "bad_image"


def test_unknown_jobs_and_malformed_headers_are_refused(tiny_stack, http):
    for job_id in ("chatcmpl-1", new_job_id(tiny_stack.model)):
        for method, path in (("GET", ""), ("GET", "/events"), ("POST", "/cancel")):
            error_of(http.request(method, f"/v1/jobs/{job_id}{path}"), 404)
    for headers in ({"Last-Event-ID": "-1"}, {"Last-Event-ID": "3"}, {"Idempotency-Key": "k" * 257}):
        assert next(iter(headers)) in error_of(http.post(CHAT, json=chat(), headers=headers), 400)["message"]
    error_of(http.post(CHAT, json=chat(stream=True), headers={**new_key(), "Last-Event-ID": "3"}), 404)


def test_an_idempotency_key_replays_its_job_and_refuses_another_body(http):
    key, request = new_key(), chat(temperature=2)
    first = complete(http, request, headers=key)
    assert complete(http, request, headers=key) == first
    assert http.post("/v1/jobs", json=request, headers=key).json()["id"] == first.id
    assert joined(stream(http, request, headers=key)) == first.choices[0].message.content
    conflict = http.post(CHAT, json=chat("Another question"), headers=key)
    assert (error_of(conflict, 409)["code"], conflict.headers["x-should-retry"]) == ("conflict", "false")


def test_a_resumable_stream_goes_on_after_its_client_leaves(http):
    key, request = new_key(), chat(max_tokens=200, stream=True, stream_options={"include_usage": True})
    with http.stream("POST", CHAT, json=request, headers=key) as response:
        before = list(itertools.islice(sse_events(response), 3))
    rest = stream(http, request, headers={**key, "Last-Event-ID": str(before[-1][0])})
    start = "".join(chunk["choices"][0]["delta"]["content"] for _, chunk in before)
    assert start + joined(rest) == answer(http, chat(max_tokens=200))
    assert rest[-1].usage.completion_tokens == 200


def test_cancelling_ends_the_stream_with_an_error_event(http):
    with http.stream("POST", CHAT, json=chat(**ENDLESS, stream=True)) as response:
        job_id = response.headers["x-request-id"]
        assert http.post(f"/v1/jobs/{job_id}/cancel").json()["status"] == "cancelled"
        *_, (_, last) = sse_events(response)
    assert last["error"]["code"] == "cancelled"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("stage", ["fetch", "decode"])
def test_a_client_that_leaves_cancels_its_job_and_frees_its_blocks(tiny_stack, http, stage, streamed):
    """Field case 23. test_queued_requests.py leaves while the job is queued."""
    with held_origin(file_of(picture(21))) as origin:
        request = chat(image_part(origin.url), **ENDLESS, stream=streamed)
        with send_raw(tiny_stack.gateways[0], request):
            job_id = unfinished_job(tiny_stack, tiny_stack.model)
            assert origin.asked.wait(60)
            if stage == "decode":
                origin.release.set()
                wait_until(lambda: http.get(f"/v1/jobs/{job_id}").json()["usage"]["completion_tokens"])
                wait_until(
                    lambda: (
                        tiny_stack.metric("intarsia_kv_blocks_free") < tiny_stack.metric("intarsia_kv_blocks")
                    )
                )
        job = wait_for_job(http, job_id, "cancelled", "completed")
        assert job["status"] == "cancelled"
        wait_for_idle_blocks(tiny_stack)
        assert http.get(f"/v1/jobs/{job_id}").json() == job


def test_the_trace_context_travels_with_the_job(tiny_stack, http):
    parent = f"00-{uuid.uuid4().hex}-{'1' * 16}-01"
    job_id = complete(http, chat(), headers={"traceparent": parent}).id
    with tiny_stack.queue.client() as redis:
        assert parent.encode() in redis.hget(job_key(job_id), "job")


def test_a_ready_stack_says_so_and_reports_its_tower_passes(http):
    def tower_passes():
        lines = http.get("/metrics").text.splitlines()
        return sum(
            float(line.split()[-1]) for line in lines if line.startswith("intarsia_tiles_encoded_total")
        )

    assert http.get("/readyz").json() == {"ready": True, "missing": []}
    before = tower_passes()
    complete(http, chat(image_part(22)))
    wait_until(lambda: tower_passes() > before, interval=0.1)
