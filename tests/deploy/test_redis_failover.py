"""One stack with its queue behind Sentinels and its cache on a cluster."""

import asyncio
import signal
from contextlib import suppress

import pytest

from intarsia import AsyncClient
from intarsia.errors import Unavailable
from intarsia.settings import load_settings
from testbed.redis_server import wait_until
from testbed.stack import Stack
from tests.deploy.topologies import PASSWORD, nodes, start_cluster, start_replicated
from tests.gateway.calls import chat, complete, file_of, http_client, image_part, picture

pytestmark = pytest.mark.slow

CALLERS = 6


@pytest.fixture(scope="module")
def fleet():
    with nodes() as start:
        queue = start_replicated(start)
        shards = start_cluster(start)
        urls = {"redis_url": queue.url, "cache_url": f"redis+cluster://:{PASSWORD}@{shards[0].address}"}
        with Stack(gateways=1, replicas_to_acknowledge=1, **urls) as stack:
            yield stack, queue, shards


def test_embeddings_spread_over_a_cluster_and_a_lost_shard_costs_no_answer(fleet):
    stack, _, shards = fleet
    images = [file_of(picture(seed)) for seed in range(100, 112)]
    with stack.client() as client:

        def ask():
            result = client.wait(client.submit("Describe.", images, detail="low", max_tokens=8))
            return result.choices[0].token_ids, result.timeline.cached_pieces

        answer, cached = ask()
        assert cached == 0 and min(shard.admin.dbsize() for shard in shards) > 0
        assert ask() == (answer, len(images))
        shards[1].kill()
        assert ask()[0] == answer
        shards[1].start()


async def test_a_failover_under_load_loses_no_accepted_job(fleet):
    stack, queue, _ = fleet
    await asyncio.to_thread(queue.wait_until_whole)
    finished, held, goal = [], [], asyncio.Event()

    async def accepted(client, key, images=()):
        while True:
            with suppress(Unavailable):
                return await client.submit("Count.", images, max_tokens=48, idempotency_key=key)
            await asyncio.sleep(0.05)

    async def keep_asking(client, caller):
        number, images = 0, [file_of(picture(caller))] * (caller % 2)
        expected = None
        while not goal.is_set():
            number += 1
            job_id = await accepted(client, f"{caller} {number}", images)
            token_ids = [token async for delta in client.stream(job_id) for token in delta.token_ids]
            expected = expected or token_ids
            assert len(token_ids) == 48 and token_ids == expected
            finished.append(job_id)

    async def more_finish(count):
        target = len(finished) + count
        while len(finished) < target:
            await asyncio.sleep(0.01)

    # No worker serves this model, so its jobs only last if they were replicated.
    unserved = AsyncClient(_settings=stack.settings, model="unserved")
    async with asyncio.timeout(300), stack.async_client() as client, unserved, asyncio.TaskGroup() as tasks:
        for caller in range(CALLERS):
            tasks.create_task(keep_asking(client, caller))
        await more_finish(3 * CALLERS)
        old = queue.primary()
        for number in range(20):
            held.append(await accepted(unserved, f"held {number}"))
        old.kill()
        queue.watch_closely()
        queue.sentinels[0].kill()  # as when one machine holds both
        await more_finish(4 * CALLERS)
        goal.set()

    await asyncio.to_thread(wait_until, lambda: queue.primary() is not old)
    async with stack.async_client() as client:
        assert [await client.cancel(job_id) for job_id in held] == [True] * 20
        for job_id in finished:
            assert len((await client.wait(job_id, timeout=120)).choices[0].token_ids) == 48
    assert all(process.running for process in stack.processes)
    with http_client(stack.gateways[0]) as http:
        await asyncio.to_thread(wait_until, lambda: http.get("/readyz").status_code == 200)
        assert complete(http, chat(image_part(1))).usage.completion_tokens == 8


async def test_a_job_that_no_replica_holds_is_not_accepted(monkeypatch):
    monkeypatch.setattr("intarsia.queue.script_batches.REPLICA_WAIT_MS", 200)
    with nodes() as start:
        queue = start_replicated(start, replicas=1, sentinels=1)
        settings = load_settings(redis_url=queue.url, replicas_to_acknowledge=1, model="unserved")
        async with AsyncClient(_settings=settings) as client:
            queue.servers[1].send_signal(signal.SIGSTOP)
            with pytest.raises(Unavailable, match="only 0 of 1 Redis replicas"):
                await client.submit("Hello", idempotency_key="one")
            queue.servers[1].send_signal(signal.SIGCONT)
            monkeypatch.setattr("intarsia.queue.script_batches.REPLICA_WAIT_MS", 8000)
            job_id = await client.submit("Hello", idempotency_key="one")
        assert [key.endswith(job_id.encode()) for key in queue.servers[1].admin.keys("*:job:*")] == [True]
