import asyncio

import pytest

from intarsia.errors import Conflict, InvalidRequest, NotFound, QueueFull, Unavailable, UnknownFormat
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.keys import job_key, model_shard, new_job_id
from intarsia.jobs.results import Result
from intarsia.queue import JobQueue
from intarsia.queue.consumer import JobConsumer
from intarsia.queue.notifier import MAX_UNREAD_EVENTS
from intarsia.settings import load_settings
from intarsia.transport.connections import queue_redis
from intarsia.v1.common_pb2 import PRIORITY_BATCH, PRIORITY_LIVE
from intarsia.v1.jobs_pb2 import Event, Final, Message, Part, Sampling, Tokens


class Rig:
    def __init__(self, redis_url, **values):
        self.settings = load_settings(redis_url=redis_url, model="m", **{"lease_seconds": 600} | values)
        self.redis = queue_redis(self.settings)
        self.queue = JobQueue(self.redis, self.settings)
        self.worker = JobConsumer(self.redis, self.settings, "worker")

    def submission(self, text="hi", upload=b"", priority=PRIORITY_LIVE):
        builder = JobBuilder(self.settings, "m")
        parts = [Part(text=text), *([Part(image=builder.image(upload))] if upload else [])]
        return builder.chat([Message(role="user", parts=parts)], Sampling(), priority)

    async def submit(self, key=None, **options):
        return await self.queue.submit(self.submission(**options), key)

    async def claim(self, **options):
        return (await self.worker.claim(["live", "batch"], **options))[0]

    async def write(self, lease, *texts, final=False):
        for text in texts:
            lease.append(Event(tokens=Tokens(text=text, token_ids=[1])))
        if final:
            lease.append(Event(final=Final()))
        await self.worker.write([lease])

    async def let_leases_lapse(self):
        key = f"{model_shard('m')}leases:live"
        await self.redis.zadd(key, dict.fromkeys(await self.redis.zrange(key, 0, -1), 0))

    async def result(self, job_id):
        return Result.from_events(job_id, await self.queue.read_log(job_id))

    async def texts(self, job_id, after=0):
        return [event.tokens.text async for _, event in self.queue.follow(job_id, after)]


@pytest.fixture
async def make_rig(redis_url):
    rigs = []
    yield lambda **values: rigs.append(Rig(redis_url, **values)) or rigs[-1]
    for rig in rigs:
        await rig.queue.close()
        await rig.redis.aclose()


@pytest.fixture
def rig(make_rig):
    return make_rig()


async def test_a_log_is_followed_from_any_offset_and_its_keys_expire_only_once_finished(rig):
    submission = rig.submission(upload=b"file")
    job_id = await rig.queue.submit(submission, "key")
    follower, (lease,) = asyncio.create_task(rig.texts(job_id)), await rig.claim()
    await rig.write(lease, "a", "b")
    assert await rig.queue.read_upload(job_id, *submission.uploads) == b"file"
    assert {await rig.redis.ttl(key) for key in await rig.redis.keys()} == {-1}
    await rig.write(lease, "c", final=True)
    assert await follower == ["a", "b", "c", ""]
    assert [await rig.texts(job_id, after) for after in (2, 4, 99)] == [["c", ""], [], []]
    lasting = [key.decode() for key in await rig.redis.keys() if await rig.redis.ttl(key) < 0]
    assert lasting == [f"{model_shard('m')}ready:live"]


async def test_a_slow_follower_misses_nothing(rig):
    job_id = await rig.submit()
    (lease,), events = await rig.claim(), rig.queue.follow(job_id)
    await rig.write(lease, "first")
    await anext(events)
    await rig.write(lease, *map(str, range(5 * MAX_UNREAD_EVENTS)), final=True)
    await asyncio.sleep(0.2)
    assert [number async for number, _ in events] == list(range(2, 5 * MAX_UNREAD_EVENTS + 3))


async def test_a_follower_goes_on_after_redis_restarts(rig, redis_server):
    job_id = await rig.submit()
    follower, (lease,) = asyncio.create_task(rig.texts(job_id)), await rig.claim()
    await rig.write(lease, "a")
    await asyncio.to_thread(redis_server.restart)
    await rig.write(lease, "b", final=True)
    assert await follower == ["a", "b", ""]


async def test_a_new_owner_gets_the_log_and_the_old_one_is_fenced(rig):
    job_id = await rig.submit()
    (old,) = await rig.claim()
    await rig.write(old, "a")
    assert await rig.claim() == []
    await rig.let_leases_lapse()
    (new,) = await rig.claim()
    assert (new.events, new.strikes) == (old.events, 1)
    await rig.write(old, "stale", final=True)
    await rig.write(new, "b", final=True)
    assert old.lost
    assert await rig.texts(job_id) == ["a", "b", ""]


async def test_a_repeated_write_adds_nothing_and_a_lost_tail_is_sent_again(rig):
    job_id = await rig.submit()
    (lease,) = await rig.claim()
    await rig.write(lease, "a", "b")
    lease.num_stored = 0
    await rig.write(lease)
    assert (await rig.result(job_id)).text == "ab"
    await rig.redis.delete(f"{job_key(job_id)}:events")
    await rig.write(lease, "c", final=True)
    assert not lease.is_over
    await rig.write(lease)
    assert await rig.texts(job_id) == ["a", "b", "c", ""]


@pytest.mark.parametrize("claimed", [False, True])
async def test_cancel_writes_the_one_final_event(rig, claimed):
    job_id = await rig.submit()
    leases = await rig.claim() if claimed else []
    assert [await rig.queue.cancel(job_id) for _ in range(2)] == [True, False]
    for lease in leases:
        await rig.write(lease, "late", final=True)
    assert len(await rig.queue.read_log(job_id)) == 1
    assert (await rig.result(job_id)).status == "cancelled"
    assert await rig.claim() == await rig.queue.given_up("m") == []


@pytest.mark.parametrize("new_texts", [["a", "b", "c"], ["ab", "c", "d"], []])
@pytest.mark.parametrize("sees_the_gap", [True, False])
async def test_a_follower_is_told_if_another_run_replaces_events_that_it_has_read(
    rig, new_texts, sees_the_gap
):
    job_id = await rig.submit()
    await rig.write(*await rig.claim(), "a", "b")
    follower = rig.queue.follow(job_id)
    assert [(await anext(follower))[1].tokens.text for _ in range(2)] == ["a", "b"]

    async def read_on():
        return [event.tokens.text async for _, event in follower]

    await rig.redis.delete(f"{job_key(job_id)}:events")  # what a failover does, with the next two lines
    await rig.let_leases_lapse()
    rig.queue._notifier.reconnect()
    reading = asyncio.create_task(read_on()) if sees_the_gap else read_on()
    await asyncio.sleep(0.2)
    await rig.write(*await rig.claim(), *new_texts, final=True)
    if new_texts[:2] == ["a", "b"]:
        assert await reading == ["c", ""]
    else:
        with pytest.raises(Conflict, match="read it again from its start"):
            await reading


async def test_live_jobs_go_first_and_a_group_goes_to_one_worker(rig):
    group = await rig.queue.submit_group([rig.submission(priority=PRIORITY_BATCH) for _ in range(3)])
    single, live = await rig.submit(priority=PRIORITY_BATCH), await rig.submit()
    assert await rig.queue.depth("m") == {"live": 1, "batch": 4}
    assert [[lease.job_id for lease in await rig.claim()] for _ in range(3)] == [[live], group, [single]]


async def test_an_idempotency_key_names_one_request(rig):
    assert await rig.submit("key", upload=b"a") == await rig.submit("key", upload=b"a")
    with pytest.raises(Conflict):
        await rig.submit("key", upload=b"b")
    assert await rig.queue.depth("m") == {"live": 1, "batch": 0}


@pytest.mark.parametrize("limit", [{"max_queued_jobs": 1}, {"max_queue_mb": 0.01}])
async def test_a_full_queue_refuses_until_a_job_ends(make_rig, limit):
    rig = make_rig(**limit)
    first = await rig.submit(upload=bytes(6000))
    with pytest.raises(QueueFull):
        await rig.submit(upload=bytes(6000))
    await rig.queue.cancel(first)
    assert await rig.submit(upload=bytes(6000)) != first


async def test_a_burst_shares_one_round_trip_and_each_caller_gets_its_own_outcome(make_rig):
    rig = make_rig(max_queued_jobs=5)
    await rig.submit("key")
    await rig.redis.config_resetstat()
    submissions = [rig.submission(str(number)) for number in range(6)]
    keys = [None, "key", None, None, None, None]
    tasks = [asyncio.create_task(rig.queue.submit(*each)) for each in zip(submissions, keys, strict=True)]
    await asyncio.sleep(0)
    tasks[0].cancel()
    left, conflict, *accepted, refused = await asyncio.gather(*tasks, return_exceptions=True)
    assert [*map(type, (left, conflict, refused))] == [asyncio.CancelledError, Conflict, QueueFull]
    assert accepted == [submission.job.id for submission in submissions[2:5]]
    assert (await rig.redis.info("commandstats"))["cmdstat_exec"]["calls"] == 1

    damaged, sound = accepted[:2]
    await rig.redis.set(job_key(damaged), "not a hash")
    await rig.redis.script_flush()
    statuses = map(rig.queue.status, (damaged, new_job_id("m"), sound))
    error, unknown, status = await asyncio.gather(*statuses, return_exceptions=True)
    assert (type(error), type(unknown), status.state) == (Unavailable, NotFound, "queued")


async def test_an_upload_that_redis_refuses_fails_no_other_of_its_burst(rig):
    before = await rig.redis.config_get("proto-max-bulk-len")
    await rig.redis.config_set("proto-max-bulk-len", 2**20)
    try:
        burst = (rig.submit(upload=upload) for upload in (b"1", bytes(2**21), b"2"))
        outcomes = await asyncio.gather(*burst, return_exceptions=True)
    finally:
        await rig.redis.config_set(*before.popitem())
    assert [*map(type, outcomes)] == [str, Unavailable, str]


async def test_a_call_that_meets_the_closing_of_the_queue_ends(rig):
    job_id = await rig.submit()
    asked = asyncio.create_task(rig.queue.status(job_id))
    await asyncio.sleep(0)
    await rig.queue.close()
    async with asyncio.timeout(10):
        with pytest.raises(Unavailable, match="closed"):
            await asked
        assert (await rig.queue.status(job_id)).state == "queued"


async def test_a_new_job_that_ended_before_it_was_followed_is_read_and_its_channel_left(rig):
    job_id = await rig.submit()
    await rig.write(*await rig.claim(), "a", final=True)
    assert [event.tokens.text async for _, event in rig.queue.follow(job_id, is_new=True)] == ["a", ""]
    async with asyncio.timeout(30):
        while await rig.redis.pubsub_channels(f"*{job_id}*"):
            await asyncio.sleep(0.05)


async def test_a_job_that_could_never_fit_is_not_told_to_retry(make_rig):
    with pytest.raises(InvalidRequest, match="--max-queue-mb"):
        await make_rig(max_queue_mb=0.01).submit(upload=bytes(20000))


async def test_a_redis_out_of_memory_refuses_new_jobs_and_finishes_accepted_ones(rig):
    job_id = await rig.submit()
    await rig.redis.config_set("maxmemory", 1)
    with pytest.raises(QueueFull, match="out of memory"):
        await rig.submit()
    await rig.write(*await rig.claim(), "a", final=True)
    assert await rig.texts(job_id) == ["a", ""]


async def test_the_deadline_holds_with_no_worker_alive(make_rig):
    rig = make_rig(job_deadline_seconds=0.01)
    job_id = await rig.submit()
    await asyncio.sleep(0.02)
    assert (await rig.result(job_id)).error.code == "deadline_exceeded"
    assert await rig.claim() == []


async def test_a_malformed_entry_is_set_aside_and_the_next_job_is_claimed(rig):
    await rig.redis.xadd(f"{model_shard('m')}ready:live", {"nonsense": b"\xff"})
    job_id = await rig.submit()
    assert [lease.job_id for lease in await rig.claim()] == [job_id]
    assert "names no queued job" in (await rig.queue.given_up("m"))[0].cause


async def test_an_unknown_format_version_is_refused_by_name(rig):
    submission = rig.submission()
    submission.job.format_version = 7
    with pytest.raises(UnknownFormat, match="format version 7"):
        await rig.queue.job(await rig.queue.submit(submission))


@pytest.mark.parametrize("job_id", ["", "{x}*", new_job_id("m")], ids=["empty", "pattern", "well-formed"])
async def test_an_unknown_job_is_not_found(rig, job_id):
    for call in (rig.queue.status, rig.queue.cancel, rig.queue.job, rig.texts):
        with pytest.raises(NotFound):
            await call(job_id)
