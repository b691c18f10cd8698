"""What a serving stack keeps on the disk, and when. The gateway runs in this process, to watch its syncs."""

import asyncio
import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

import httpx2
import pytest

from intarsia import AsyncClient
from intarsia.errors import Unavailable
from intarsia.queue.consumer import JobConsumer
from intarsia.queue.durability import QueueDisk
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia.v1.jobs_pb2 import Event, Final, Started, Tokens
from intarsia_gateway.app import create_app
from intarsia_gateway.context import Gateway
from intarsia_stack import scrubbing, supervisor
from tests.gateway.calls import CHAT, batch_file, chat, data_url, image_part
from tests.support.disk import on_disk

ANSWER = [{"started": Started()}, {"tokens": Tokens(token_ids=[1], finish_reason="stop")}, {"final": Final()}]


@pytest.fixture
def serving(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "plan_services", lambda *_: [])

    async def answer(consumer):
        while True:
            leases, _ = await consumer.claim(["live"])
            for lease in leases:
                for event in ANSWER:
                    lease.append(Event(**event))
            await consumer.write(leases)
            await consumer.wait_for_jobs(["live"], 0.1)

    @asynccontextmanager
    async def start(model="model", **more):
        settings = load_settings(model=model, data_dir=tmp_path, device="cpu", encoders=0, **more)
        async with (
            supervisor.local_stack(settings, serving=True) as stack,
            queue_redis(stack.settings) as redis,
            Announcer(redis, "worker", model, {}, Metrics()),
        ):
            await redis.config_set("rdbcompression", "no")  # which could hide a text from `on_disk`
            gateway = Gateway(redis, stack.settings)
            worker = asyncio.create_task(answer(JobConsumer(redis, stack.settings, "worker")))
            transport = httpx2.ASGITransport(create_app(gateway))
            try:
                async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
                    yield SimpleNamespace(http=http, url=stack.queue_url, redis=redis, gateway=gateway)
            finally:
                worker.cancel()
                await asyncio.wait([worker])
                await gateway.queue.close()

    return start


@pytest.fixture
def synced(monkeypatch):
    """What a power cut would leave: the queue's logs as they were at each sync."""
    contents, fsync = [], os.fsync

    def watched(file):
        contents.append(os.pread(file.fileno(), 1 << 24, 0))
        fsync(file)

    monkeypatch.setattr(os, "fsync", watched)
    return contents


async def upload(http, data, purpose="vision", **fields):
    return (await http.post("/v1/files", files={"file": data}, data={"purpose": purpose, **fields})).json()[
        "id"
    ]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


async def test_what_a_caller_comes_back_for_is_synced_first_and_a_plain_request_never(serving, synced):
    async with serving() as stack, AsyncClient(stack.url, model="model") as client:
        http = stack.http
        for path, body in ((CHAT, chat()), (CHAT, chat(stream=True)), ("/api/generate", {"prompt": "Hi"})):
            assert (await http.post(path, json=body)).status_code == 200
        assert not synced

        file_id = await upload(http, batch_file({"a": chat()}), "batch")
        assert file_id.encode() in synced[-1] and b"expires_at" in synced[-1]
        batch = {"input_file_id": file_id, "endpoint": CHAT, "completion_window": "24h"}
        for path, body, headers in (
            ("/v1/batches", batch, {}),
            ("/v1/jobs", chat(), {}),
            ("/v1/responses", {"input": "Hi", "background": True}, {}),
            (CHAT, chat(), {"idempotency-key": "k"}),
        ):
            reply = await http.post(path, json=body, headers=headers)
            assert reply.json()["id"][-32:].encode() in synced[-1], path
        assert (await client.submit("Hi")).encode() in synced[-1]


async def test_so_are_a_stored_answer_and_the_events_of_a_stream_that_can_be_resumed(serving, synced):
    def num_synced_events(job_id):
        return synced[-1].count(f"{job_id[-32:]}:events\r\n".encode())

    async with serving() as stack:
        job_id = (await stack.http.post("/v1/jobs", json=chat())).json()["id"]
        await stack.http.get(f"/v1/jobs/{job_id}/events")
        whole_log = num_synced_events(job_id)
        assert whole_log >= len(ANSWER)
        for path, body, headers in (
            (CHAT, chat(stream=True), {"idempotency-key": "k"}),
            ("/v1/responses", {"input": "Hi"}, {}),
            ("/v1/responses", {"input": "Hi", "stream": True}, {}),
        ):
            reply = await stack.http.post(path, json=body, headers=headers)
            assert num_synced_events(reply.headers["x-request-id"]) == whole_log, body
        synced.clear()
        await stack.http.post("/v1/responses", json={"input": "Hi", "store": False})
        assert not synced


async def test_callers_share_a_sync_and_a_failed_one_acknowledges_nothing(tmp_path, synced):
    (tmp_path / "appendonly.aof.1.incr.aof").touch()
    disk = QueueDisk(load_settings(queue_files=tmp_path))
    await asyncio.gather(*(disk.sync() for _ in range(20)))
    assert len(synced) == 2  # the first had begun before the others came
    with pytest.raises(Unavailable, match="cannot write the queue to the disk"):
        await QueueDisk(load_settings(queue_files=tmp_path / "absent")).sync()


async def test_what_was_deleted_or_not_to_be_stored_is_gone_after_a_stop(serving, tmp_path):
    async with serving() as stack:
        http, image = stack.http, {"type": "input_image", "image_url": data_url(b"PRIVATE 1")}
        asked = {"input": [{"role": "user", "content": [image, {"type": "input_text", "text": "PRIVATE 2"}]}]}
        await http.delete(f"/v1/responses/{(await http.post('/v1/responses', json=asked)).json()['id']}")
        await http.delete(f"/v1/files/{await upload(http, b'PRIVATE 3')}")
        await http.post("/v1/responses", json={"input": "PRIVATE 4", "store": False})
        await http.post(CHAT, json=chat("PRIVATE 5", image_part(b"PRIVATE 6"), store=False, stream=True))
        kept = await upload(http, b"kept")
        assert all(b"PRIVATE %d" % number in on_disk(tmp_path) for number in range(1, 7))
    assert b"PRIVATE" not in on_disk(tmp_path)
    (tmp_path / "queue" / "temp-rewriteaof-bg-1.aof").write_text("PRIVATE")
    async with serving() as stack:
        assert (await stack.http.get(f"/v1/files/{kept}/content")).text == "kept"
        assert b"PRIVATE" not in on_disk(tmp_path)


async def test_it_also_goes_while_the_stack_runs(serving, tmp_path, monkeypatch):
    def is_gone():
        try:
            return b"PRIVATE" not in on_disk(tmp_path)
        except FileNotFoundError:  # a rewrite has just ended
            return False

    monkeypatch.setattr(scrubbing, "SCRUB_SECONDS", 0.05)
    async with serving(result_ttl_seconds=0.5) as stack:
        await stack.http.post(CHAT, json=chat("PRIVATE"))
        await until(is_gone)
        file_id = await upload(stack.http, b"PRIVATE")
        await asyncio.sleep(0.5)
        assert not is_gone()
        await stack.http.delete(f"/v1/files/{file_id}")
        await until(is_gone)


async def test_an_idle_queue_is_not_rewritten(serving):
    async with serving() as stack:
        scrubber = scrubbing.Scrubber(stack.url)
        for _ in range(3):
            await scrubber.scrub()
        assert (await stack.redis.info())["aof_rewrites"] == 1


async def test_a_job_says_that_its_model_was_dropped_and_then_fails(serving, caplog):
    async with serving() as stack, AsyncClient(stack.url, model="dropped") as client:
        job_id = await client.submit("Why?")
    async with serving() as stack:
        job = (await stack.http.get(f"/v1/jobs/{job_id}")).json()
        assert (job["status"], job["waiting_because"]) == (
            "queued",
            "no worker is running for the model 'dropped'",
        )
        await until(lambda: "unfinished jobs wait for dropped" in caplog.text)
    async with serving(stranded_seconds=0) as stack, AsyncClient(stack.url, model="dropped") as client:
        with pytest.raises(Unavailable, match="started again without the model 'dropped'"):
            await client.wait(job_id, timeout=60)
