"""Which job the queue gives to which worker after crashes."""

import pytest

from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.keys import model_shard
from intarsia.jobs.results import Result
from intarsia.queue import JobQueue
from intarsia.queue.consumer import JobConsumer
from intarsia.settings import load_settings
from intarsia.transport.connections import queue_redis
from intarsia.v1.common_pb2 import PRIORITY_BATCH, PRIORITY_LIVE
from intarsia.v1.jobs_pb2 import Sampling, TokenInput


class Shard:
    def __init__(self, redis, settings):
        self.redis, self.settings = redis, settings
        self.queue, self.worker = JobQueue(redis, settings), JobConsumer(redis, settings, "worker")

    async def submit(self, priority=PRIORITY_LIVE):
        submission = JobBuilder(self.settings, "m").tokens(TokenInput(ids=[1]), Sampling(), priority)
        return await self.queue.submit(submission)

    async def crash(self):
        """Every lease lapses."""
        for key in await self.redis.keys(f"{model_shard('m')}leases:*"):
            await self.redis.zadd(key, dict.fromkeys(await self.redis.zrange(key, 0, -1), 0))

    async def claim(self, priorities=("live", "batch")):
        return (await self.worker.claim(priorities))[0]


@pytest.fixture
async def shard(redis_url):
    settings = load_settings(redis_url=redis_url, model="m", lease_seconds=600)
    async with queue_redis(settings) as redis:
        yield Shard(redis, settings)


async def test_a_worker_with_no_room_for_batch_jobs_gets_none_that_were_handed_back(shard):
    batch, live = await shard.submit(PRIORITY_BATCH), await shard.submit()
    for lease in await shard.claim(["batch"]) + await shard.claim(["live"]):
        await shard.worker.release(lease)
    claims = [await shard.claim([priority]) for priority in ("live", "live", "batch")]
    assert [[lease.job_id for lease in leases] for leases in claims] == [[live], [], [batch]]


async def test_each_death_is_a_strike_until_progress_clears_them(shard):
    job_id, seen = await shard.submit(), []
    for action in ("crash", "release", "crash", "progress", "lose encoder", "crash", "crash", "lose encoder"):
        (lease,) = await shard.claim()
        seen.append((lease.strikes, lease.is_suspect))
        lease.lost_encoder = action == "lose encoder"
        if action == "progress":
            await shard.worker.acquit(lease)
        await (shard.crash() if action in ("crash", "progress") else shard.worker.release(lease))
    assert seen == [(strikes, strikes >= 2) for strikes in (0, 1, 1, 2, 1, 2, 3, 4)]
    assert await shard.claim() == []
    error = Result.from_events(job_id, await shard.queue.read_log(job_id)).error
    assert error.code == "job_crashed"
    assert error.message.endswith("5 times; the last was an encoder")
    assert [entry.job_id for entry in await shard.queue.given_up("m")] == [job_id]


async def test_suspects_take_turns_and_come_alone(shard):
    suspects = {await shard.submit() for _ in range(3)}
    for _ in range(2):
        assert {(await shard.claim())[0].job_id for _ in suspects} == suspects
        await shard.crash()
    new = await shard.submit()
    (first,) = await shard.claim()
    assert [lease.job_id for lease in await shard.claim()] == [new]
    assert await shard.claim() == []
    await shard.worker.acquit(first)
    (second,) = await shard.claim()
    assert await shard.claim() == []
    await shard.worker.release(second, 600)
    (third,) = await shard.claim()
    assert {first.job_id, second.job_id, third.job_id} == suspects


async def test_a_worker_that_lost_its_lease_acquits_nothing(shard):
    await shard.submit()
    (stale,) = await shard.claim()
    await shard.crash()
    (lease,) = await shard.claim()
    await shard.worker.acquit(stale)
    assert (await shard.queue.status(lease.job_id)).strikes == 1
