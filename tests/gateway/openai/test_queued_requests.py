"""Requests that stay in the queue, since their worker is announced and takes no jobs."""

import asyncio
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from intarsia.jobs.keys import model_shard
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from testbed.redis_server import wait_until
from tests.gateway.calls import (
    CHAT,
    chat,
    error_of,
    http_client,
    read_until,
    send_raw,
    unfinished_job,
    wait_for_job,
)


@contextmanager
def announced(stack, model):
    async def keep_announcing():
        async with queue_redis(stack.settings) as redis:
            announcer = Announcer(redis, "worker", model, {}, Metrics())
            announcer.member = replace(announcer.member, id=f"worker@{model}:1")
            async with announcer:
                joined.set()
                await asyncio.to_thread(leave.wait)

    joined, leave = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, keep_announcing())
        try:
            assert joined.wait(60)
            yield
        finally:
            leave.set()


@contextmanager
def descriptors(count):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_with_several_models_a_name_must_match_and_never_falls_to_another_model(lone_gateway):
    stack = lone_gateway(worker_grace_seconds=0, stranded_seconds=0)
    with http_client(stack.gateways[0]) as http, announced(stack, "small"):
        with announced(stack, "large"):
            assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["large", "small"]
            error = error_of(http.post(CHAT, json=chat()), 404)
            assert error["code"] == "model_not_found" and "large, small" in error["message"]
            queued = send_raw(stack.gateways[0], chat(model="large"))
            job_id = unfinished_job(stack, "large")
        with queued:
            assert read_until(queued, b"no worker").startswith(b"HTTP/1.1 503")
        assert http.get(f"/v1/jobs/{job_id}").json()["status"] == "cancelled"
        assert "large" in error_of(http.post(CHAT, json=chat(model="large")), 503)["message"]


def test_a_full_queue_is_a_429_until_a_queued_client_leaves(lone_gateway):
    """Field case 23, while queued."""
    stack = lone_gateway(max_queued_jobs=1)
    with http_client(stack.gateways[0]) as http, announced(stack, stack.model):
        for streamed in (False, True):
            with send_raw(stack.gateways[0], chat(stream=streamed)):
                job_id = unfinished_job(stack, stack.model)
                refused = http.post(CHAT, json=chat(stream=streamed))
                assert (error_of(refused, 429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
            wait_for_job(http, job_id, "cancelled")


def test_a_stream_that_outlasts_the_drain_gets_an_error_event(lone_gateway):
    stack = lone_gateway(drain_seconds=0.2, header_wait_seconds=0)
    with announced(stack, stack.model), send_raw(stack.gateways[0], chat(stream=True)) as raw:
        read_until(raw, b": keep-alive")
        stack.gateways[0].terminate()
        read_until(raw, b"shutting down")
        assert stack.gateways[0].wait() == 0
    assert "Traceback" not in stack.gateways[0].log()


@pytest.mark.slow
def test_a_thousand_open_streams_share_a_few_redis_connections(lone_gateway):
    with descriptors(512):  # the gateway must raise the limit that it inherits
        stack = lone_gateway(header_wait_seconds=0)
    gateway = stack.gateways[0]
    with descriptors(2048), announced(stack, stack.model), ExitStack() as opened:
        streams = [opened.enter_context(send_raw(gateway, chat(stream=True))) for _ in range(1000)]
        heads = [read_until(connection, b"\r\n\r\n") for connection in streams]
        assert {head.partition(b"\r\n")[0] for head in heads} == {b"HTTP/1.1 200 OK"}
        with stack.queue.client() as redis, http_client(gateway) as http:
            assert redis.info("clients")["connected_clients"] < 50
            for head, connection in zip(heads[::100], streams[::100], strict=True):
                job_id = head.partition(b"x-request-id: ")[2].split()[0].decode()
                http.post(f"/v1/jobs/{job_id}/cancel")
                read_until(connection, b'"code":"cancelled"')
        stack.wait_for_metric("intarsia_queue_depth", 990)
        opened.close()
        wait_until(lambda: stack.metric("intarsia_queue_depth") == 0, interval=0.1)


def test_a_decision_whose_client_leaves_cancels_the_job_of_every_question(lone_gateway):
    stack = lone_gateway()
    questions = [{"type": "predicate", "instructions": f"Is it {n}?"} for n in range(3)]
    with (
        http_client(stack.gateways[0]) as http,
        announced(stack, stack.model),
        stack.queue.client() as redis,
    ):
        unfinished = f"{model_shard(stack.model)}open:live"
        with send_raw(stack.gateways[0], {"input": "x", "questions": questions}, "/v1/decisions"):
            wait_until(lambda: redis.zcard(unfinished) == len(questions))
            job_ids = redis.zrange(unfinished, 0, -1)
        for job_id in job_ids:
            wait_for_job(http, job_id.decode(), "cancelled")
        assert redis.zcard(unfinished) == 0
