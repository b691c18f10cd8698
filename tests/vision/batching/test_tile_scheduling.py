import asyncio
import itertools
import random

import numpy as np
import pytest

from intarsia.errors import Unavailable
from intarsia.tensors import array_from_tensor
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia_media.budget import MemoryBudget
from intarsia_vision.batching.tile_queue import LIVE_TURNS, SHORT_TURNS, TileQueue
from testbed.vision import eventually, many_tiles, one_tile, picture

TILE_BYTES = 64 * 64 * 3


def take(queue):
    return queue.take(1, lambda tile: 0)[0]


def pass_of(vision, seed):
    """Which pass had the picture of `one_tile(seed)`, counted from 0."""
    return [np.array_equal(pixels[0], picture(seed)) for pixels in vision.passes].index(True)


async def hold_tower(vision, call):
    vision.gate.clear()
    await eventually(lambda: vision.passes)
    return call


@pytest.mark.parametrize("seed", range(20))
def test_every_wanted_tile_leaves_once_and_no_other(seed):
    chance, queue, wanted = random.Random(seed), TileQueue(), {}
    for _ in range(600):
        call = chance.randrange(8)
        action = chance.random()
        if action < 0.6:
            tile = chance.randrange(40)
            queue.add(tile, call, call % 2 == 1)
            wanted.setdefault(tile, set()).add(call)
        elif action < 0.7:
            queue.withdraw(call, call % 2 == 1)
            wanted = {tile: calls - {call} for tile, calls in wanted.items() if calls - {call}}
        else:
            taken = queue.take(3, lambda tile: tile % 2)
            assert bool(taken) == bool(wanted) and len(taken) <= 3 and len({tile % 2 for tile in taken}) <= 1
            for tile in taken:
                del wanted[tile]
        assert len(queue) == len(wanted) and all(tile in queue for tile in wanted)


def test_an_endless_supply_of_short_live_calls_starves_nobody():
    queue, taken = TileQueue(), []
    for index in range(17):
        queue.add(("long", index), "long", False)
        queue.add(("batch", index), "batch", True)
    for call in range(17 * (LIVE_TURNS + 1)):
        queue.add(("short", call), call, False)
        taken.append(take(queue))
    assert [index for call, index in taken if call == "batch"] == list(range(17))
    assert taken.index(("long", 16)) <= 17 * (SHORT_TURNS + 2)


def test_calls_of_one_size_finish_in_turn_and_not_all_at_the_end():
    queue, tiles = TileQueue(), list(itertools.product("abc", range(5)))
    for tile in tiles:
        queue.add(tile, tile[0], False)
    assert [take(queue) for _ in tiles] == tiles


@pytest.mark.parametrize("seed", range(5))
async def test_a_backlog_stays_within_its_limit_and_leaks_nothing_when_cancelled(seed):
    chance, parent = random.Random(seed), MemoryBudget(100)
    children = [MemoryBudget(50, parent) for _ in range(4)]

    async def use(backlog, size):
        if not backlog.try_reserve(size):
            await backlog.reserve(size)
        try:
            assert parent.used <= 100 and backlog.used <= 50
            for _ in range(chance.randrange(5)):
                await asyncio.sleep(0)
        finally:
            backlog.release(size)

    tasks = [asyncio.create_task(use(chance.choice(children), chance.randint(1, 50))) for _ in range(200)]
    for task in chance.sample(tasks, 60):
        await asyncio.sleep(0)
        task.cancel()
    await asyncio.wait(tasks, timeout=30)
    assert all(task.cancelled() or task.result() is None for task in tasks)
    assert [backlog.used for backlog in (parent, *children)] == [0] * 5


async def test_the_layout_comes_before_any_piece_is_ready(vision):
    vision.gate.clear()
    reply = await vision.start(many_tiles(1)).read()
    assert len(reply.layout.images[0].pieces) == 17


@pytest.mark.parametrize("priority", [0, PRIORITY_BATCH])
async def test_a_short_live_call_waits_for_one_pass(vision, priority):
    long = await hold_tower(vision, vision.start(many_tiles(1), priority=priority))
    short = vision.start(one_tile(2))
    await eventually(lambda: vision.tiles_queued == 17)
    vision.gate.set()
    await asyncio.gather(vision.finish(long), vision.finish(short))
    assert pass_of(vision, 2) == 1


async def test_a_live_call_pulls_a_batch_calls_tile_forward(vision):
    batch = await hold_tower(vision, vision.start(*map(one_tile, range(10)), priority=PRIORITY_BATCH))
    live = vision.start(one_tile(9), one_tile(10))
    await eventually(lambda: vision.tiles_queued == 10)
    vision.gate.set()
    await asyncio.gather(vision.finish(batch), vision.finish(live))
    assert pass_of(vision, 9) == 1 and vision.tiles_encoded == 11


async def test_tiles_of_several_calls_share_a_pass_and_equal_those_encoded_alone(start_service, redis_server):
    vision = await start_service(encoder="torch", encoder_batch_size=4)
    calls = [await hold_tower(vision, vision.start(one_tile(0), include_tensors=True))]
    calls += [vision.start(one_tile(seed), include_tensors=True) for seed in range(1, 6)]
    await eventually(lambda: vision.tiles_queued == 5)
    vision.gate.set()
    together = [(await vision.finish(call))[1][0].tensor for call in calls]
    assert list(map(len, vision.passes)) == [1, 4, 1]

    redis_server.client().flushall()
    for seed, tensor in enumerate(together):
        _, [alone] = await vision.resolve(one_tile(seed), include_tensors=True)
        np.testing.assert_allclose(array_from_tensor(tensor), array_from_tensor(alone.tensor), atol=1e-4)


async def test_work_that_nobody_waits_for_is_dropped_and_shared_work_is_not(vision):
    leaving = await hold_tower(vision, vision.start(many_tiles(1), one_tile(2)))
    staying = vision.start(one_tile(3), one_tile(2))
    await eventually(lambda: vision.tiles_queued == 18)
    leaving.cancel()
    await eventually(lambda: vision.tiles_queued == 2)
    vision.gate.set()
    assert len((await vision.finish(staying))[1]) == 2
    assert (vision.tiles_encoded, vision.backlog_bytes) == (3, 0)
    _, pieces = await vision.resolve(many_tiles(1))
    assert [piece.cached for piece in pieces] == [True] + [False] * 16  # the pass under way was kept


async def test_a_small_backlog_bounds_memory_and_changes_no_result(start_service, redis_server):
    roomy, tight = await start_service(), await start_service(encoder_backlog_mb=16 * TILE_BYTES / 2**20)
    calls = [[many_tiles(seed), one_tile(seed), many_tiles(0)] for seed in range(3)]
    held = []
    tight.after_pass = lambda embeddings: held.append(tight.backlog_bytes) or embeddings

    async def tensors(vision):
        redis_server.client().flushall()
        replies = await asyncio.gather(*(vision.resolve(*call, include_tensors=True) for call in calls))
        return [piece.tensor for _, pieces in replies for piece in pieces]

    assert await tensors(tight) == await tensors(roomy)
    assert tight.tiles_encoded == roomy.tiles_encoded == 3 * 18
    assert 0 < max(held) <= 8 * TILE_BYTES and tight.backlog_bytes == 0


async def test_calls_past_the_limit_are_refused_and_batch_calls_leave_room(start_service):
    vision = await start_service(encoder_max_calls=2)
    calls = [await hold_tower(vision, vision.start(one_tile(1), priority=PRIORITY_BATCH))]
    with pytest.raises(Unavailable, match="--encoder-max-calls"):
        await vision.resolve(one_tile(2), priority=PRIORITY_BATCH)
    calls.append(vision.start(one_tile(3)))
    await eventually(lambda: vision.tiles_queued == 1)
    with pytest.raises(Unavailable, match="--encoder-max-calls"):
        await vision.resolve(one_tile(4))
    vision.gate.set()
    assert [len((await vision.finish(call))[1]) for call in calls] == [1, 1]
