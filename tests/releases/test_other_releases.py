"""What another release says is named and left unread, and what 0.2's producers send is served."""

import asyncio
import json
import lzma
import tomllib

import pytest

from intarsia.errors import ConfigError, UnknownFormat
from intarsia.jobs.formats import parse_stored
from intarsia.jobs.keys import model_shard, new_job_id
from intarsia.queue import JobQueue
from intarsia.queue.consumer import JobConsumer
from intarsia.queue.lua import script_source
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import MEMBERS_KEY, RELEASE, Announcer, members
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia.v1.jobs_pb2 import Job, Sampling
from tests.conftest import ROOT
from tests.releases.frozen import STORED

# A producer in another language may have kept its own copy of the script.
SCRIPTS = {
    "today's": script_source("enqueue"),
    "0.2's": lzma.decompress((STORED / "enqueue-0.2.0.lua.xz").read_bytes()),
}


@pytest.fixture
def settings(redis_url):
    return load_settings(redis_url=redis_url, model="m", lease_seconds=600)


@pytest.fixture
async def redis(settings):
    async with queue_redis(settings) as redis:
        yield redis


async def enqueue(redis, script, route, group=""):
    job = Job(format_version=1, id=new_job_id("m"), model="m")
    arguments = [job.id, job.SerializeToString(), route, group, 600, 60000, 1000, 2**20, "", job.id]
    assert await redis.eval(SCRIPTS[script], 1, model_shard("m"), *arguments) == [
        b"accepted",
        job.id.encode(),
    ]
    return job.id


async def drain(redis, settings):
    """The jobs of each claim."""
    worker, claims = JobConsumer(redis, settings, "worker"), []
    while leases := (await worker.claim(["live", "batch"]))[0]:
        claims.append([lease.job_id for lease in leases])
    return claims


def test_the_announced_release_is_the_packages_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == RELEASE


@pytest.mark.parametrize(("record", "release"), [({"info": {}}, "0.2 or earlier"), ({"release": "9"}, "9")])
async def test_a_process_of_another_release_is_named_once_and_not_used(redis, caplog, record, release):
    other = json.dumps({"id": "worker@other:1", "role": "worker", "model": "theirs", **record})
    await redis.hset(MEMBERS_KEY, "worker@other:1", f"{(await redis.time())[0] + 600} {other}")
    facts = ModelFacts(parameters=2**60, thinks=True)
    async with Announcer(redis, "worker", "ours", {}, Metrics(), facts=facts):
        for _ in range(2):
            offers = Offers.of(await members(redis))
            assert {name: offer.facts for name, offer in offers.models.items()} == {"ours": facts}
    assert caplog.text.count(f"worker@other:1 is of release {release}, and this is {RELEASE}") == 1
    assert Offers.from_json(json.loads(json.dumps(offers.as_json()))) == offers
    with pytest.raises(ConfigError, match=f"is of release {release},"):
        Offers.from_json(record)


def test_a_job_with_a_later_releases_field_is_refused():
    sampling = Sampling.FromString(b"\xf8\x7f\x01")  # field 2047
    with pytest.raises(UnknownFormat, match="a field that this release does not know"):
        parse_stored(Job, Job(format_version=1, sampling=sampling).SerializeToString())


@pytest.mark.parametrize("script", SCRIPTS)
async def test_jobs_enqueued_with_needs_are_claimed_in_order_and_in_their_groups(redis, settings, script):
    batch = await enqueue(redis, script, "batch Chat.tools")
    cancelled, alone = [
        await enqueue(redis, script, "live Chat.tools Sampling.forced_text") for _ in range(2)
    ]
    group = [await enqueue(redis, script, "live Chat.tools", "group") for _ in range(3)]
    await JobQueue(redis, settings).cancel(cancelled)
    assert await drain(redis, settings) == [[alone], group, [batch]]
    assert await redis.keys("*:needs") + await redis.keys("*given-up") == []


async def test_workers_that_start_together_claim_each_old_job_once(redis, settings):
    jobs = [await enqueue(redis, "0.2's", "batch Chat.tools") for _ in range(600)]
    await JobConsumer(redis, settings, "killed").claim([])  # which moves only some
    assert await redis.keys("*:needs")
    claims = await asyncio.gather(*(drain(redis, settings) for _ in range(4)))
    assert sorted(job for worker in claims for claim in worker for job in claim) == sorted(jobs)
    assert await redis.keys("*:needs") == []
