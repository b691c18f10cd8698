"""Supervisors on a real Redis, with processes that only stand for workers."""

import asyncio
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing
from types import SimpleNamespace

import pytest

from intarsia import AsyncClient
from intarsia.errors import ConfigError, Unavailable
from intarsia.queue.demand import read_demand
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer, members
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_runtime.models import load_family
from intarsia_stack import load_clock, managed_model, on_demand, service
from intarsia_stack.managed_model import ManagedModel
from intarsia_stack.processes import Child, Nursery
from intarsia_stack.supervisor import local_stack
from intarsia_worker.runners import sizing
from testbed.tiny_models import tiny_checkpoint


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


def busy_models(redis, pool_bytes):
    models = [
        ManagedModel(None, redis, load_settings(model=name, device="cpu"), ModelFacts(), 1) for name in "abc"
    ]
    for model in models:
        model.pool_bytes = pool_bytes
    return models


async def test_models_are_loaded_together_only_if_their_pools_fit(redis, monkeypatch):
    monkeypatch.setattr(on_demand, "available_memory", lambda: 5 << 30)
    first, second, third = models = busy_models(redis, 2 << 30)
    keeper = on_demand.ModelKeeper(models, first.settings)
    for model in (first, second):
        assert keeper._fits(model)
        keeper._resident.add(model)
    assert not keeper._fits(third)


async def test_the_workers_of_several_models_divide_the_memory(redis, tmp_path, monkeypatch):
    async def bring_up(*_):
        pass

    monkeypatch.setattr(ManagedModel, "_bring_up", bring_up)
    monkeypatch.setattr(sizing, "available_memory", lambda: 16 << 30)
    names, pools = [str(tiny_checkpoint(name)) for name in ("llama", "qwen2")], []
    spec = load_family(load_settings(model=names[0])).decoder
    with closing(Nursery()) as nursery:
        async with AsyncExitStack() as offers:
            keeper = await on_demand.manage_models(nursery, redis, load_settings(device="cpu"), names, offers)
            for model in keeper.models:
                await model.load()
                [worker] = model.services
                pools.append(sizing.cpu_pool_bytes(worker.settings, spec, 1 << 30, 32, 0))
                assert model.pool_bytes >= 1 << 30
    assert pools == [4 << 30, 4 << 30]


@pytest.fixture
def hanging(monkeypatch):
    monkeypatch.setattr(service, "role_command", lambda _: ["sleep", "600"])
    monkeypatch.setattr(load_clock, "_LOOK_SECONDS", 0.01)
    with closing(Nursery()) as nursery:
        yield nursery


def impatient(**more):
    return load_settings(model="big", device="cpu", encoders=0, load_timeout_seconds=0.2, **more)


async def test_a_load_that_hangs_fails_its_jobs(redis, client, hanging):
    model = ManagedModel(hanging, redis, impatient(), ModelFacts(), 1)
    async with model.announcer, keeping(keeper_of(model)):
        with pytest.raises(Unavailable, match="cannot load big: worker 1 made no progress"):
            await client.wait(await client.submit("Why?"), timeout=60)


async def test_a_start_that_hangs_ends_and_a_restart_that_hangs_is_made_again(redis_url, hanging, caplog):
    with pytest.raises(ConfigError, match="--load-timeout-seconds"):
        async with asyncio.timeout(60), local_stack(impatient(redis_url=redis_url)):
            pass
    worker = service.Service(hanging, "worker", 1, impatient(redis_url=redis_url))
    worker.start()
    worker.kill()
    async with keeping(SimpleNamespace(run=lambda: service.keep_alive(worker))):
        await until(lambda: "made no progress" in caplog.text and caplog.text.count("restarting") > 1)


def test_the_limit_on_loading_waits_while_something_is_written(hanging, monkeypatch):
    now = SimpleNamespace(seconds=0, written=0)
    monkeypatch.setattr(load_clock, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(load_clock, "_bytes_written", lambda _: now.written)
    clock, child = load_clock.LoadClock(10), Child(hanging, "worker 1", ["sleep", "600"])
    child.start()
    for step in range(1, 9):
        now.seconds, now.written = 20 * step, step << 20
        clock.check([child])
    now.seconds += 11
    with pytest.raises(ConfigError):
        clock.check([child])
    assert not child.running


async def test_two_workers_may_not_each_take_all_of_an_accelerator():
    with pytest.raises(ConfigError, match="set --kv-cache-mb to share it"):
        async with local_stack(load_settings(device="cuda", workers=2)):
            pass


async def test_on_an_accelerator_an_embedder_stays_beside_the_one_chat_model(redis):
    names = [str(tiny_checkpoint(family)) for family in ("llama", "qwen2", "bert")]
    with closing(Nursery()) as nursery:
        async with AsyncExitStack() as offers:
            keeper = await on_demand.manage_models(
                nursery, redis, load_settings(device="cuda"), names, offers
            )
    first, second, embedder = keeper.models
    assert (embedder.settings.device, embedder.settings.workers, first.all_workers) == ("cpu", 0, 2)
    assert keeper._fits(embedder)
    keeper._resident.add(embedder)
    assert keeper._fits(first)
    keeper._resident.add(first)
    first.facts.state = embedder.facts.state = "loaded"
    first.used_at = 1
    assert not keeper._fits(second)
    keeper._ask_one_to_leave(second, even_if_busy=False)
    assert keeper._leaving == {first}


@pytest.mark.parametrize(
    ("options", "billions", "file_gb", "needed_gb"),
    [
        ({}, 2, 4, 2),
        ({}, 30, 18, 18),  # a 4-bit file
        ({}, 30, 60, 15),  # which `auto` rounds to int4
        ({"precision": "int8"}, 30, 18, 30),
        ({"backend": "torch"}, 2, 1, 8),
    ],
)
def test_a_model_counts_as_its_weights_in_the_precision_that_it_will_get(
    monkeypatch, options, billions, file_gb, needed_gb
):
    monkeypatch.setattr(on_demand, "memory_limit", lambda: 24 * 10**9)
    facts = ModelFacts(parameters=billions * 10**9, weight_bytes=file_gb * 10**9)
    needed = on_demand.needed_memory(load_settings(device="cpu", **options), facts)
    assert needed == needed_gb * 10**9 + 2 * on_demand.PROCESS_BYTES
