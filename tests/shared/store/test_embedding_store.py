import asyncio
import random

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from redis.asyncio import RedisCluster

from intarsia.errors import UnknownFormat
from intarsia.settings import load_settings
from intarsia.store import codec, connection
from intarsia.store.codec import Page, embedding_key, layout_key
from intarsia.store.embeddings import EmbeddingStore
from intarsia.store.leases import Claim
from intarsia.transport import connections
from intarsia_stack.redis_server import cache_options
from testbed.redis_server import RedisServer, wait_until
from testbed.stack import free_port

KEY = embedding_key("a")
ROWS = np.arange(6, dtype=np.float32).reshape(2, 3)
LARGE = np.arange(3000 * 1024, dtype=np.float32).reshape(3000, 1024)  # 12 MB
PAGE = Page(3, 2, "abc")


@pytest.fixture
async def open_store(redis_url):
    async with connections.connect(redis_url) as redis:
        yield lambda **settings: EmbeddingStore(redis, load_settings(redis_url=redis_url, **settings))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
async def test_embeddings_come_back_as_float32(open_store, dtype):
    embeddings = open_store()
    assert await embeddings.put(KEY, ROWS.astype(dtype))
    found, missing = await embeddings.get([KEY, embedding_key("b")])
    assert missing is None and found.dtype == np.float32 and np.array_equal(found, ROWS)


def test_a_value_is_safetensors():
    assert np.array_equal(safetensors.numpy.load(codec.pack_embedding(KEY, ROWS))["embedding"], ROWS)


def test_a_value_of_the_first_release_still_opens():
    value = (
        b'\x79\0\0\0\0\0\0\0{"__metadata__":{"format_version":"1","crc32":"b561632c"},'
        b'"embedding":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}}\x00<\x00\xc0'
    )
    assert codec.unpack_embedding("key", value).tolist() == [[1, -2]]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
async def test_what_is_not_finite_is_never_stored(open_store, redis_server, bad):
    with pytest.raises(ValueError, match="not finite"):
        await open_store().put(KEY, ROWS + np.float32(bad))
    assert redis_server.client().keys() == []


def test_damage_gives_a_typed_error_or_the_right_rows():
    chance, value = random.Random(0), codec.pack_embedding(KEY, ROWS)
    damaged = [value[:length] for length in range(len(value))] + [value + b"\0" * 4]
    for index in range(len(value)):
        damaged += [
            value[:index] + bytes([byte]) + value[index + 1 :] for byte in chance.sample(range(256), 24)
        ]
    refused = 0
    for candidate in damaged:
        try:
            assert np.array_equal(codec.unpack_embedding(KEY, candidate), ROWS)
        except UnknownFormat:
            refused += 1
    assert refused > 0.7 * len(damaged)
    with pytest.raises(UnknownFormat, match="damaged"):
        codec.unpack_embedding(embedding_key("another"), value)


async def test_an_unknown_version_is_refused_by_name_and_is_a_miss(open_store, redis_server, caplog):
    value = codec.pack_embedding(KEY, ROWS).replace(b'"format_version":"1"', b'"format_version":"7"')
    redis_server.client().set(KEY, value)
    assert await open_store().get([KEY]) == [None]
    assert "format version 7" in caplog.text and not redis_server.client().exists(KEY)


async def test_a_layout_says_which_pieces_are_stored_and_a_damaged_one_is_a_miss(open_store, redis_server):
    embeddings, key = open_store(), layout_key("file")
    await embeddings.put(KEY, ROWS)
    await embeddings.put_layout(key, [PAGE], [KEY, embedding_key("b")])
    assert await embeddings.get_layout(key) == ([PAGE], {KEY})
    client = redis_server.client()
    client.set(key, client.get(key).replace(b"[[3,", b"[[4,"))
    assert await embeddings.get_layout(key) is None


async def test_a_value_of_another_redis_type_is_replaced(open_store, redis_server):
    embeddings = open_store()
    redis_server.client().rpush(KEY, "x")
    assert await embeddings.get([KEY]) == [None]
    assert await embeddings.put(KEY, ROWS) and (await embeddings.get([KEY]))[0] is not None


async def test_every_key_expires_and_a_use_renews_it(open_store, redis_server):
    embeddings, client = open_store(cache_ttl_seconds=1000), redis_server.client()
    await embeddings.put(KEY, ROWS)
    await embeddings.put_layout(layout_key("file"), [PAGE], [KEY])
    await embeddings.leases.claim(embedding_key("b"), "me", 1000)
    assert all(0 < client.ttl(key) <= 1000 for key in client.scan_iter())
    for use in (lambda: embeddings.get_layout(layout_key("file")), lambda: embeddings.present([KEY])):
        client.expire(KEY, 100)
        await use()
        assert client.ttl(KEY) > 100


async def test_in_the_queues_redis_the_least_used_go_at_the_budget(open_store, redis_server):
    embeddings, rows = open_store(cache_mb=1), np.zeros((100, 256), np.float32)  # ten fit
    keys = [embedding_key(index) for index in range(30)]
    for key in keys:
        assert await embeddings.put(key, rows) and await embeddings.put(key, rows)
        await embeddings.present(keys[:1])
    assert await embeddings.present(keys) == {keys[0], *keys[-9:]}
    assert not await embeddings.put(KEY, np.zeros((1024, 256), np.float32))
    assert redis_server.client().dbsize() == 10 + 2  # and the ledger


async def test_embeddings_leave_most_of_a_small_redis_to_the_queue(open_store, redis_server):
    embeddings, client = open_store(), redis_server.client()
    client.config_set("maxmemory", "16mb")
    for index in range(40):
        assert await embeddings.put(embedding_key(index), np.zeros((512, 256), np.float32))
    assert len(client.keys("*embedding*")) == 7


@pytest.fixture(params=[None, "redis://its-own"], ids=["in the queue's Redis", "in its own"])
def either_store(request, open_store):
    return open_store(cache_url=request.param, cache_ttl_seconds=1000)


async def test_a_large_embedding_travels_in_short_commands_and_is_one_safetensors_value(
    either_store, redis_server, monkeypatch
):
    client, sizes, attempt = redis_server.client(), [], connection.CacheConnection.attempt

    async def measured(cache, command):
        before = client.info("stats")
        reply = await attempt(cache, command)
        after = client.info("stats")
        sizes.extend(
            after[name] - before[name] for name in ("total_net_input_bytes", "total_net_output_bytes")
        )
        return reply

    monkeypatch.setattr(connection.CacheConnection, "attempt", measured)
    assert await either_store.put(KEY, LARGE)
    assert np.array_equal((await either_store.get([KEY]))[0], LARGE)
    assert sum(sizes) > 2 * LARGE.nbytes and max(sizes) < 5 * 2**20
    assert np.array_equal(safetensors.numpy.load(client.get(KEY))["embedding"], LARGE)
    assert client.ttl(KEY) > 900 and not client.keys("*draft*")


async def test_an_embedding_too_long_for_redis_is_not_sent_and_leaves_the_store_on(
    either_store, redis_server
):
    client = redis_server.client()
    client.config_set("proto-max-bulk-len", "8mb")
    assert not await either_store.put(KEY, LARGE)
    assert client.keys() == [] and client.info("stats")["total_net_input_bytes"] < 5 * 2**20
    assert await either_store.put(KEY, ROWS)


@pytest.mark.slow
def test_a_local_stacks_cache_takes_a_value_of_776_mb():
    with RedisServer(appendonly="no", **cache_options(load_settings().cache_mb)) as server:
        client = server.client()
        assert client.setrange(KEY, 776_000_000, b"end") == 776_000_003
        client.set("another", 1)  # which would evict it if it did not fit
        assert client.getrange(KEY, 776_000_000, -1) == b"end"


async def test_a_draft_that_is_evicted_half_way_is_never_published(either_store, redis_server, monkeypatch):
    client, script = redis_server.client(), connection.CacheConnection.script

    async def evicting(*arguments):
        reply = await script(*arguments)
        for draft in client.keys("*draft*"):
            assert client.ttl(draft) > 0
            client.delete(draft)
        return reply

    monkeypatch.setattr(connection.CacheConnection, "script", evicting)
    assert not await either_store.put(KEY, LARGE) and client.keys() == []


async def test_large_embeddings_count_against_the_budget(open_store):
    assert not await open_store(cache_mb=10).put(KEY, LARGE)
    embeddings, keys = open_store(cache_mb=20), [KEY, embedding_key("b")]
    assert [await embeddings.put(key, LARGE) for key in keys] == [True, True]
    assert await embeddings.present(keys) == {keys[1]}


async def test_a_lease_has_one_holder_and_ends_by_release_or_by_time(open_store):
    embeddings = open_store()
    assert await embeddings.leases.peek(KEY, "b") is Claim.GRANTED
    assert [await embeddings.leases.claim(KEY, name, 100) for name in "aba"] == [
        Claim.GRANTED,
        Claim.TAKEN,
        Claim.GRANTED,
    ]
    await embeddings.leases.release(KEY, "b")
    assert await embeddings.leases.peek(KEY, "b") is Claim.TAKEN
    await embeddings.leases.release(KEY, "a")
    assert await embeddings.leases.claim(KEY, "b", 0.01) is Claim.GRANTED
    await asyncio.sleep(0.05)
    assert await embeddings.leases.claim(KEY, "a", 100) is Claim.GRANTED
    await embeddings.put(KEY, ROWS)
    assert await embeddings.leases.claim(KEY, "b", 100) is Claim.STORED


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_with_redis_dead_or_hung_nothing_raises(open_store, redis_server, monkeypatch, fault):
    monkeypatch.setattr(connection, "_TIMEOUT_SECONDS", 0.2)
    embeddings = open_store()
    getattr(redis_server, fault)()
    assert await embeddings.get([KEY]) == [None]
    assert not await embeddings.put(KEY, ROWS) and not await embeddings.present([KEY])
    assert await embeddings.get_layout(layout_key("file")) is None
    assert await embeddings.leases.claim(KEY, "me", 1) is Claim.GRANTED


async def test_the_wait_for_a_connection_is_not_taken_for_a_hung_redis(redis_url, monkeypatch):
    monkeypatch.setattr(connection, "_TIMEOUT_SECONDS", 1.5)
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 1)
    async with connections.connect(redis_url) as redis:
        cache = connection.CacheConnection(redis)

        async def slow():
            return await redis.blpop(["empty"], 0.1) or "answered"

        assert await asyncio.gather(*(cache.attempt(slow) for _ in range(16))) == ["answered"] * 16


async def test_the_store_works_on_a_cluster(caplog):
    ports = [free_port() for _ in range(4)]
    options = {"cluster_enabled": "yes", "appendonly": "no"}
    with (
        RedisServer("a", port=ports[0], cluster_port=ports[1], **options) as first,
        RedisServer("b", port=ports[2], cluster_port=ports[3], **options) as second,
    ):
        nodes = [first.client(), second.client()]
        nodes[0].execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
        nodes[1].execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
        nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", ports[2], ports[3])
        wait_until(lambda: all(b"state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes))

        async with RedisCluster("127.0.0.1", ports[0]) as cluster:
            embeddings = EmbeddingStore(cluster, load_settings(cache_url="redis://cluster"))
            keys = [embedding_key(index) for index in range(20)]
            for key in keys:
                assert await embeddings.leases.claim(key, "a", 100) is Claim.GRANTED
                assert await embeddings.leases.claim(key, "b", 100) is Claim.TAKEN
                assert await embeddings.put(key, ROWS)
                await embeddings.leases.release(key, "a")
            assert await embeddings.put(keys[0], LARGE)
            await embeddings.put_layout(layout_key("file"), [PAGE], [*keys, KEY])
            assert await embeddings.get_layout(layout_key("file")) == ([PAGE], set(keys))
            assert [rows is None for rows in await embeddings.get([KEY, *keys])] == [True] + [False] * 20
        assert min(sizes := [node.dbsize() for node in nodes]) > 0 and sum(sizes) == 21
    assert "failed" not in caplog.text
