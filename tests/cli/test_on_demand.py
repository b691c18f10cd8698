"""Supervisors on a real Redis, with processes that only stand for workers."""

import asyncio
import sys
from contextlib import asynccontextmanager

import pytest

from intarsia import AsyncClient
from intarsia.errors import Unavailable
from intarsia.queue.demand import read_demand
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer, members
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_stack import managed_model, on_demand
from intarsia_stack.managed_model import ManagedModel
from intarsia_stack.processes import Child, Nursery


@pytest.fixture
async def redis(redis_url):
    async with queue_redis(load_settings(redis_url=redis_url)) as redis:
        yield redis


@pytest.fixture
async def client(redis_url):
    async with AsyncClient(redis_url, model="big") as client:
        yield client


def too_big(redis, number):
    settings = load_settings(model="big", device="cpu")
    return ManagedModel(None, redis, settings, ModelFacts(parameters=2**60), number)


@asynccontextmanager
async def keeping(keeper):
    task = asyncio.create_task(keeper.run())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


def keeper_of(model):
    return on_demand.ModelKeeper([model], model.settings)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def wait_for_looks(model, count):
    looks, look = [], model.look

    async def counted():
        looks.append(await look())

    model.look = counted
    await until(lambda: len(looks) >= count)


async def test_jobs_fail_only_when_every_supervisor_has_failed(redis, client):
    first, second = too_big(redis, 2), too_big(redis, 1)
    async with first.announcer, second.announcer, keeping(keeper_of(first)):
        job_id = await client.submit("Why?")
        await until(lambda: first.facts.last_failure)
        await wait_for_looks(first, 2)
        assert (await read_demand(redis, "big")).is_pending
        assert not Offers.of(await members(redis)).models["big"].facts.failures
        async with keeping(keeper_of(second)):
            with pytest.raises(Unavailable, match="does not fit"):
                await client.wait(job_id, timeout=60)
            await until(lambda: first.facts.failures or second.facts.failures)
        await asyncio.gather(first.announcer.beat(), second.announcer.beat())
        assert Offers.of(await members(redis)).models["big"].facts.failures


async def test_beside_another_machines_worker_it_tries_again_only_after_a_while(
    redis, client, caplog, monkeypatch
):
    model = too_big(redis, 1)
    async with model.announcer, Announcer(redis, "worker", "big", {}, Metrics()):
        await client.submit("Why?")
        async with keeping(keeper_of(model)):
            await wait_for_looks(model, 5)
        assert caplog.text.count("cannot load") == 1
        monkeypatch.setattr(managed_model, "RETRY_SECONDS", 0)
        async with keeping(keeper_of(model)):
            await until(lambda: caplog.text.count("cannot load") >= 3)
        assert (await read_demand(redis, "big")).is_pending


async def test_a_loaded_models_process_is_restarted_ever_more_slowly_and_its_jobs_wait(redis, client, caplog):
    model, nursery = too_big(redis, 1), Nursery()
    model.services = [worker := Child(nursery, "worker 1", [sys.executable, "-S", "-c", ""])]
    keeper = keeper_of(model)
    try:
        worker.start()
        await client.submit("Why?")
        await keeper.load_only_model()
        async with keeping(keeper):
            await until(lambda: "restarting worker 1 of big in 1 s" in caplog.text)  # its fourth death
        assert (await read_demand(redis, "big")).is_pending
    finally:
        worker.kill()
        nursery.close()
