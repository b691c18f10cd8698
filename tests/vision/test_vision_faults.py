import asyncio
import json
import os
import sys

import grpc
import numpy as np
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from intarsia.errors import ConfigError, IntarsiaError, Unavailable
from intarsia.store.codec import pack_embedding
from intarsia.telemetry.totals import METRICS_KEY
from intarsia.tensors import array_from_tensor
from intarsia.transport import connections, fleet, rpc
from intarsia.v1.vision_pb2 import InfoRequest
from testbed.redis_server import RedisServer, wait_until
from testbed.stack import Stack
from testbed.vision import Caller, eventually, many_tiles, one_tile, picture, tiny_family


def counters(redis_server, name):
    """Labels to value, as Redis has them at this moment."""
    series = (
        (json.loads(field), value) for field, value in redis_server.client().hgetall(METRICS_KEY).items()
    )
    return [(dict(labels), float(value)) for (found, labels, _), value in series if found == name]


def tensors_of(reply):
    return [array_from_tensor(piece.tensor) for piece in reply[1]]


async def watch_health(vision):
    call = health_pb2_grpc.HealthStub(vision.channel).Watch(health_pb2.HealthCheckRequest())
    assert (await call.read()).status == health_pb2.HealthCheckResponse.SERVING
    return call


async def test_a_cold_burst_over_several_encoders_costs_one_pass_a_tile(start_service, redis_server):
    encoders = [await start_service(encoder_batch_size=size, lease_seconds=30) for size in (1, 1, 3)]
    calls = [encoder.resolve(many_tiles(1), include_tensors=True) for encoder in encoders for _ in range(4)]
    first, *others = await asyncio.gather(*calls)
    assert counters(redis_server, "tiles_encoded") == [({}, 17)]
    assert sum(encoder.tiles_encoded for encoder in encoders) == 17
    assert all(np.array_equal(tensors_of(first), tensors_of(other)) for other in others)


async def test_a_piece_is_counted_before_it_is_announced(vision, redis_server):
    for seed in range(5):
        await vision.resolve(one_tile(seed))
        assert counters(redis_server, "tiles_encoded") == [({}, seed + 1)]


async def test_a_long_pass_keeps_its_lease_and_the_waiter_does_other_work(start_service, redis_server):
    holder, waiter = [await start_service(lease_seconds=1.5) for _ in range(2)]
    holder.gate.clear()
    held = holder.start(one_tile(1), one_tile(2))
    await eventually(lambda: holder.passes)
    assert len(redis_server.client().keys("*encoding*")) == 1  # none on the tile that only queues
    waiting = waiter.start(one_tile(1), one_tile(2))
    await eventually(lambda: waiter.passes)
    await asyncio.sleep(2)
    holder.gate.set()
    await asyncio.gather(holder.finish(held), waiter.finish(waiting))
    assert (holder.tiles_encoded, waiter.tiles_encoded) == (1, 1)
    assert np.array_equal(waiter.passes[0][0], picture(2))


@pytest.mark.parametrize("fault", ["flushed", "damaged", "wrong type", "wrong shape", "full", "down"])
async def test_a_fault_in_the_cache_costs_a_pass_and_no_answer(start_service, fault):
    with RedisServer("cache", appendonly="no") as cache:
        vision = await start_service(cache_url=cache.url)
        before = await vision.resolve(one_tile(1), include_tensors=True)
        key, client = before[0].images[0].pieces[0].key, cache.client()
        if fault == "damaged":
            client.setrange(key, client.strlen(key) - 3, b"bad")
        else:
            client.flushall()
        if fault == "wrong type":
            client.rpush(key, "x")
        if fault == "wrong shape":
            client.set(key, pack_embedding(key, np.zeros((3, 3), np.float32)))
        if fault == "full":
            client.config_set("maxmemory", 1)
        if fault == "down":
            cache.kill()
        # Where the store cannot keep it, the tensor comes unasked.
        after = await vision.resolve(one_tile(1), include_tensors=fault not in ("full", "down"))
        assert after == before and vision.tiles_encoded == 2


async def test_embed_sends_the_tensors_that_a_small_cache_has_already_lost(start_service, redis_server):
    vision = await start_service(cache_mb=0.03)
    [image] = await vision.embed(many_tiles(1))
    lost = [not redis_server.client().exists(piece.key) for piece in image.pieces]
    assert [piece.HasField("tensor") for piece in image.pieces] == lost and 0 < sum(lost) < 17


async def test_the_service_outlives_its_redis(vision, redis_server, redis_url):
    redis_server.kill()
    assert (await vision.resolve(one_tile(1)))[1][0].HasField("tensor")
    redis_server.start()
    assert not (await vision.resolve(one_tile(2)))[1][0].HasField("tensor")
    await eventually(lambda: counters(redis_server, "tiles_encoded") == [({}, 2)])
    redis_server.client().flushall()
    await eventually(lambda: redis_server.client().exists(fleet.MEMBERS_KEY))


@pytest.mark.parametrize("fault", [lambda rows: rows * np.nan, lambda rows: 1 / 0], ids=["nan", "error"])
async def test_a_failure_while_serving_falls_back_to_torch_and_says_so(
    vision, start_service, redis_server, caplog, fault
):
    on_torch = await start_service(encoder="torch")
    expected = tensors_of(await on_torch.resolve(one_tile(1), include_tensors=True))
    redis_server.client().flushall()
    vision.after_pass = fault
    reply = await vision.resolve(one_tile(1), include_tensors=True)
    np.testing.assert_array_equal(tensors_of(reply), expected)

    info = await vision.stub.Info(InfoRequest())
    assert info.encoder == "torch" and "failed while serving" in info.passed_over["native"]
    assert "Torch takes over" in caplog.text
    fallbacks = {
        labels["encoder"]: labels["reason"] for labels, _ in counters(redis_server, "encoder_fallbacks")
    }
    assert "failed while serving" in fallbacks["native"]


async def test_a_nan_fails_its_own_call_and_is_not_stored(start_service, redis_server):
    vision = await start_service(encoder="openvino", precision="fp32", encoder_batch_size=4)

    def poison(rows):
        rows[[np.array_equal(pixels, picture(2)) for pixels in vision.passes[-1]]] = np.nan
        return rows

    vision.after_pass = poison
    vision.gate.clear()
    calls = [vision.start(one_tile(0))]
    await eventually(lambda: vision.passes)
    calls += [vision.start(one_tile(1)), vision.start(one_tile(2))]
    await eventually(lambda: vision.tiles_queued == 2)
    vision.gate.set()
    with pytest.raises(IntarsiaError, match=r"image 1: the openvino encoder failed.*NaN"):
        await vision.finish(calls.pop())
    assert [len((await vision.finish(call))[1]) for call in calls] == [1, 1]
    assert len(redis_server.client().keys("intarsia:1:embedding:*")) == 2
    assert (await vision.stub.Info(InfoRequest())).encoder == "openvino"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(None, "took over 0.5 s"), (lambda rows: sys.exit(), "thread died"), (lambda rows: 1 / 0, "by zero")],
    ids=["hung", "dead", "always failing"],
)
async def test_a_broken_encoder_shows_in_health_and_ends_the_service(start_service, redis_url, fault, cause):
    vision = await start_service(encoder="native", encoder_timeout_seconds=60 if fault else 0.5)
    health = await watch_health(vision)
    vision.after_pass = fault
    if not fault:
        vision.gate.clear()
    with pytest.raises(Unavailable):
        await vision.resolve(one_tile(1))
    assert (await health.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
    health.cancel()
    with pytest.raises(Unavailable, match=cause):
        await vision.task
    async with connections.connect(redis_url) as redis:
        assert await fleet.members(redis) == []


async def test_a_stopping_service_leaves_the_fleet_and_then_finishes_its_calls(start_service, redis_server):
    vision = await start_service(drain_seconds=60)
    await eventually(lambda: redis_server.client().exists(fleet.MEMBERS_KEY))
    vision.gate.clear()
    call = vision.start(many_tiles(1))
    await eventually(lambda: vision.passes)
    vision.stop.set_result(None)
    await eventually(lambda: not redis_server.client().exists(fleet.MEMBERS_KEY))
    vision.gate.set()
    assert len((await vision.finish(call))[1]) == 17
    await vision.task


async def test_a_token_guards_the_calls_and_not_health(start_service):
    vision = await start_service(grpc_token="sesame")
    async with grpc.aio.insecure_channel(vision.service.address) as channel:
        plain = Caller(channel, vision.family)
        for metadata in ([], [("authorization", "Bearer sesam")]):
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                await plain.stub.Info(InfoRequest(), metadata=metadata)
            assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
        for call in (plain.resolve, plain.embed):
            with pytest.raises(IntarsiaError, match="--grpc-token"):
                await call(one_tile(1))
        assert (await plain.stub.Info(InfoRequest(), metadata=[("authorization", "Bearer sesame")])).model
        (await watch_health(plain)).cancel()


async def test_with_a_certificate_it_speaks_only_tls(start_service, tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    paths = {name: tmp_path / name for name in ("grpc_tls_ca", "grpc_tls_cert", "grpc_tls_key")}
    for blob, path in zip(
        (authority.cert_pem, *issued.cert_chain_pems, issued.private_key_pem), paths.values(), strict=True
    ):
        blob.write_to_path(path)
    vision = await start_service(**paths)
    assert len(await vision.embed(one_tile(1))) == 1
    async with grpc.aio.insecure_channel(vision.service.address) as channel:
        with pytest.raises(Unavailable):
            await Caller(channel, vision.family).embed(one_tile(1))
    with pytest.raises(ConfigError, match="needs both"):
        await start_service(grpc_tls_cert=paths["grpc_tls_cert"])


async def test_a_port_that_is_taken_is_one_clear_line(start_service, vision):
    with pytest.raises(ConfigError, match=r"cannot listen on 127.*--grpc-port"):
        await start_service(grpc_port=vision.service.address.rpartition(":")[2])


@pytest.mark.slow
async def test_a_killed_holder_is_taken_over(start_service):
    # A hung queue Redis holds the encoder between its pass and storing the result, with the lease taken.
    with Stack(workers=0, lease_seconds=1) as stack:
        heir = await start_service(cache_url=stack.cache.url)
        stack.queue.pause()
        async with rpc.open_channel(stack.encoders[0].address, stack.settings) as channel:
            doomed = Caller(channel, tiny_family()).start(one_tile(1))
            await eventually(lambda: stack.cache.client().keys("*encoding*"))
            stack.encoders[0].kill()
            stack.queue.resume()
            assert len((await heir.resolve(one_tile(1)))[1]) == 1 and heir.tiles_encoded == 1
            doomed.cancel()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a nice value for each thread")
@pytest.mark.parametrize("name", ["openvino", "native"])
async def test_a_warm_process_loads_no_torch_yields_its_cores_and_exits_on_sigterm(name):
    nice = min(19, os.nice(0) + 2)
    with Stack(workers=0, encoder=name, precision="int8", encoder_nice=nice, threads=2) as stack:
        encoder = stack.encoders[0]
        async with rpc.open_channel(encoder.address, stack.settings) as channel:
            await Caller(channel, tiny_family()).resolve(many_tiles(1))
        process = psutil.Process(encoder.pid)
        libraries = " ".join(mapping.path for mapping in process.memory_maps())
        assert ("libopenvino" in libraries) == (name == "openvino") and "libtorch" not in libraries
        nices = [os.getpriority(os.PRIO_PROCESS, thread.id) for thread in process.threads()]
        assert process.nice() == os.nice(0) and nices.count(nice) >= 2
        encoder.terminate()
        assert encoder.wait() == 0 and stack.members() == []


@pytest.mark.slow
def test_sigterm_during_a_build_leaves_no_process(tmp_path):
    with Stack(workers=0, encoders=0, cache_dir=tmp_path) as stack:
        encoder = stack.add("vision", wait=False)
        wait_until(lambda: list(tmp_path.glob("artifacts/*.building-*")))
        wait_until(lambda: psutil.Process(encoder.pid).children())
        [builder] = psutil.Process(encoder.pid).children()
        encoder.terminate()
        assert encoder.wait() == 0
        wait_until(lambda: not builder.is_running() or builder.status() == psutil.STATUS_ZOMBIE, timeout=3)
