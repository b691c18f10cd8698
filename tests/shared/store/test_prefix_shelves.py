"""Both places for prefixes keep their limits, and the cache Redis gives its room to embeddings first."""

import random
import stat
import time
from types import SimpleNamespace

import numpy as np
import pytest

from intarsia.prefixes import folder as folders
from intarsia.prefixes.folder import PrefixFolder
from intarsia.prefixes.shared import SharedPrefixes
from intarsia.prefixes.upkeep import Sweeper, note_deletion, shelves_of
from intarsia.settings import load_settings
from intarsia.store.codec import embedding_key
from intarsia.store.embeddings import EmbeddingStore
from intarsia.transport.connections import connect
from intarsia_stack.redis_server import cache_options
from testbed.redis_server import RedisServer

MIB = 2**20


@pytest.fixture
async def cache():
    with RedisServer("cache", appendonly="no", **cache_options(32)) as server:
        async with connect(server.url) as redis:
            yield redis


@pytest.fixture(params=["disk", "redis"])
def shelf(request, tmp_path, cache):
    settings = load_settings(data_dir=tmp_path, prefix_disk_mb=1, prefix_shared_mb=1, prefix_ttl_seconds=5000)
    return PrefixFolder(settings) if request.param == "disk" else SharedPrefixes(cache, settings)


async def put(shelf, name, value, stamp):
    return await shelf.make_room(len(value), stamp) == len(value) and await shelf.write(
        name, memoryview(value), stamp
    )


@pytest.mark.parametrize("seed", range(3))
async def test_random_use_keeps_the_newest_entries_that_fit(shelf, seed):
    rng, names, expected = random.Random(seed), [f"entry-{number}" for number in range(12)], {}
    now = time.time()
    for stamp in (now - age for age in rng.sample(range(1, 4000), 80)):
        name, choice = rng.choice(names), rng.random()
        if choice < 0.1:
            await shelf.sweep(stamp)
            expected = {name: kept for name, kept in expected.items() if kept[0] > stamp}
        elif name not in expected:
            value = rng.randbytes(rng.randint(1, 400_000))
            while (excess := len(value) + sum(len(v) for _, v in expected.values()) > MIB) and (
                older := [each for each in expected if expected[each][0] < stamp]
            ):
                del expected[min(older, key=expected.get)]
            assert await put(shelf, name, value, stamp) != excess
            expected |= {} if excess else {name: (stamp, value)}
        elif choice < 0.3:
            await shelf.discard(name)
            del expected[name]
        else:
            assert await shelf.renew({name: stamp, "absent": stamp}) == {name}
            expected[name] = max(expected[name][0], stamp), expected[name][1]
        assert await shelf.present(names) == expected.keys()
        assert await shelf.read(name) == expected.get(name, (0, None))[1]


async def test_an_expired_entry_is_a_miss_at_once_and_then_goes(shelf):
    await put(shelf, "old", b"1", time.time() - 5002)
    await put(shelf, "new", b"2", time.time() - 4900)
    assert await shelf.present(["old", "new"]) == await shelf.renew({"old": time.time(), "new": 0}) == {"new"}
    await shelf.sweep(0)
    assert (await shelf.read("old"), await shelf.read("new")) == (None, b"2")


async def test_a_deletion_removes_what_no_later_request_has_sent(shelf, cache):
    sweeper, before = Sweeper(cache, [shelf]), time.time() - 1
    for name in ("deleted", "sent again"):
        await put(shelf, name, b"1", before)
    await sweeper.look()
    assert await shelf.read("deleted")
    await note_deletion(cache)
    await shelf.renew({"sent again": time.time() + 1})
    await sweeper.look()
    await put(shelf, "saved late", b"1", before)
    await sweeper.look()
    assert [await shelf.read(name) for name in ("deleted", "saved late", "sent again")] == [None, None, b"1"]


async def test_files_are_private_and_leave_the_queue_its_disk(tmp_path, monkeypatch):
    folder = PrefixFolder(load_settings(data_dir=tmp_path / "data"))
    await put(folder, "entry", b"1", time.time())
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"data": 0o700, "prefixes": 0o700, "entry.prefix": 0o600}
    (foreign := folder.path / "notes.txt").write_text("not ours")
    await folder.sweep(time.time() + 1)
    assert list(folder.path.iterdir()) == [foreign]
    usage = SimpleNamespace(free=folders.DISK_RESERVE_BYTES + 10, total=2**40)
    monkeypatch.setattr(folders.shutil, "disk_usage", lambda _: usage)
    assert await folder.make_room(100, 0) == 10


async def test_prefixes_never_cost_an_embedding_its_place(cache):
    settings = load_settings(redis_url="redis://queue", cache_url="redis://cache")
    shelf, store = SharedPrefixes(cache, settings), EmbeddingStore(cache, settings)
    keys, names = [embedding_key(number) for number in range(48)], [str(number) for number in range(48)]
    most = 0
    for key, name in zip(keys, names, strict=True):  # 24 of the 32 MiB go to embeddings
        assert await store.put(key, np.ones((128, 960), np.float32))
        await put(shelf, name, bytes(5 * MIB), time.time())
        most = max(most, len(await shelf.present(names)))
    assert most >= 2 and not await shelf.present(names)
    assert await store.present(keys) == set(keys)
    assert (await cache.info("stats"))["evicted_keys"] == 0


async def test_neither_the_queues_redis_nor_an_append_only_file_gets_prefixes(redis_url):
    async with connect(redis_url) as redis:
        for urls in ({}, {"cache_url": redis_url}):
            shelves = shelves_of(redis, load_settings(redis_url=redis_url, **urls))
            assert [shelf.name for shelf in shelves] == ["disk"]
        assert not await put(SharedPrefixes(redis, load_settings()), "entry", b"1", time.time())
        assert not await redis.keys()
