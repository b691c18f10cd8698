"""A prefix that one engine saved gives another the same bits, and no fault changes an answer."""

import asyncio
import random
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from intarsia.prefixes.folder import PrefixFolder
from intarsia.prefixes.upkeep import Sweeper, note_deletion
from intarsia.settings import load_settings
from intarsia.transport.connections import connect
from intarsia_runtime.kernels.targets import best_target
from intarsia_worker.engine import stepper
from intarsia_worker.engine.prefixes import entries, loading, saving
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.runners.native import runner as native
from testbed.tiny_models import tiny_checkpoint
from tests.worker.engine.by_hand import running_engine, until

RUN = entries.ENTRY_TOKENS


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 250), k=count)


TEXT = tokens(700)


@pytest.fixture(autouse=True)
def _patience_for_a_busy_machine(monkeypatch):
    monkeypatch.setattr(loading, "GRACE_SECONDS", 60)


@pytest.fixture
def folder(tmp_path):
    return PrefixFolder(load_settings(data_dir=tmp_path))


@pytest.fixture
def start(folder):
    @asynccontextmanager
    async def start(family="idefics3", seed=0, shelves=(folder,), **settings):
        async with running_engine(tiny_checkpoint(family, seed), shelves, **settings) as engine:
            yield engine
            pools = engine._stepper.pool, engine._stepper.state_pool
            await until(lambda: all(pool.num_free == pool.num_blocks for pool in pools))

    return start


async def ask(engine, prompt, is_stored=True, **fields):
    reply = await engine.ask(prompt, stored_at=time.time() if is_stored else None, **fields)
    await until(lambda: not (engine._prefixes and engine._prefixes.saver.task))
    return reply


def counted(engine, name, **labels):
    unsent = engine._metrics._unsent.items()
    return sum(value for (each, pairs, _), value in unsent if each == name and labels.items() <= set(pairs))


def with_image(engine, content, token_ids=TEXT, position=130):
    prompt = engine.prompt(token_ids, [slot := Slot(position, 40, f"image {content}")])
    shape = slot.rows, engine._family.decoder.embedding_width
    prompt.fill(slot, np.random.default_rng(content).standard_normal(shape, np.float32))
    return prompt


@pytest.mark.parametrize(
    ("family", "settings", "cached"),
    [
        ("idefics3", {"kv_precision": "u8"}, 640),
        ("idefics3", {"kv_precision": "f16"}, 640),
        ("qwen3_5", {}, 688),
        ("gemma4_moe", {}, 640),
        ("idefics3", {"backend": "openvino", "precision": "fp32"}, 640),
        ("gemma4_moe", {"backend": "torch", "precision": "bf16"}, 640),
        ("qwen3_5", {"backend": "torch", "precision": "fp32"}, 688),
    ],
    ids=str,
)
async def test_a_loaded_prefix_gives_the_bits_that_it_gave_from_memory(start, family, settings, cached):
    """The second prompt parts at `cached`, since Torch's results depend on where a chunk begins."""
    second = TEXT[:cached] + tokens(9, seed=1)
    async with start(family, **settings) as engine:
        assert (await ask(engine, with_image(engine, 1))).cached == 0
        from_memory = await ask(engine, with_image(engine, 1, second), is_stored=False)
    async with start(family, **settings) as engine:
        assert await ask(engine, with_image(engine, 1, second)) == from_memory
        assert from_memory.cached == counted(engine, "prefix_loaded_tokens") == cached


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
@pytest.mark.parametrize("seed", [1])
async def test_random_prompts_cancellations_and_damage_leave_every_answer_as_it_was(
    start, folder, family, seed
):
    rng = random.Random(seed)
    prompts = [TEXT[: rng.choice([300, 600, 700])] + tokens(rng.choice([1, 70, 250]), n) for n in range(5)]
    async with start(family, shelves=()) as engine:
        expected = [(await ask(engine, prompt)).tokens for prompt in prompts]
    loaded = 0
    for megabytes in (64, 5 if family == "qwen3_5" else 2, 64):  # the small pool cannot hold them all
        async with start(family, kv_cache_mb=megabytes) as engine:
            order = rng.choices(range(len(prompts)), k=6)
            asked = [asyncio.create_task(ask(engine, prompts[n], rng.random() < 0.8)) for n in order]
            await asyncio.sleep(rng.random() / 200)
            asked.pop().cancel()
            assert [reply.tokens for reply in await asyncio.gather(*asked)] == [
                expected[n] for n in order[:-1]
            ]
            loaded += counted(engine, "prefix_loaded_tokens")
        *_, (_, size, path) = sorted(folder.files(), key=lambda _: rng.random())
        with open(path, "r+b") as file:  # noqa: PTH123
            file.truncate(rng.randrange(size))
    assert loaded


@pytest.mark.parametrize("damage", ["a bit", "its header", "cut", "empty", "another's bytes"])
async def test_a_damaged_entry_is_computed_and_saved_again(start, folder, damage):
    async with start() as engine:
        first = await ask(engine, TEXT)
    paths = [folder.path / file.path for file in reversed(folder.files())]
    good = paths[3].read_bytes()
    flipped = {at: good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in (20, 9000)}
    bad = {"a bit": flipped[9000], "its header": flipped[20], "cut": good[:-1], "empty": b""}
    paths[3].write_bytes(bad.get(damage, paths[4].read_bytes()))
    async with start() as engine:
        assert await ask(engine, TEXT) == replace(first, cached=3 * RUN)
        assert counted(engine, "prefix_faults", cause="damaged") == 1
    assert paths[3].read_bytes()[entries.HEADER_BYTES :] == good[entries.HEADER_BYTES :]


async def test_whatever_shapes_the_bits_makes_a_miss(start, monkeypatch):
    async def cached(prompt=lambda engine: with_image(engine, 1), **settings):
        async with start(**{"kv_precision": "f16"} | settings) as engine:
            return (await ask(engine, prompt(engine), is_stored=False)).cached

    def stretched(engine):
        rotary = (prompt := with_image(engine, 1)).rotary
        prompt.rotary = replace(rotary, frequencies=rotary.frequencies / 2)
        return prompt

    async with start(kv_precision="f16") as engine:
        await ask(engine, with_image(engine, 1))
    assert await cached() == await cached(threads=2, kv_cache_mb=32, max_step_tokens=50) == 640
    assert await cached(lambda engine: with_image(engine, 2)) == 128
    assert await cached(stretched) == 0
    for change in ({"seed": 1}, {"precision": "int4"}, {"kv_precision": "u8"}):
        assert await cached(**change) == 0, change
    library = native.load_library(load_settings().cache_dir, best_target(), False)
    for place, name, value in (
        (entries, "FORMAT_VERSION", 0),
        (entries, "code_digest", lambda _: "other code"),
        (library, "name", "other kernels, or those of another target"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(place, name, value)
            assert await cached() == 0, name


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5"])
async def test_a_private_prompt_leaves_nothing_even_where_another_shares_its_beginning(start, folder, family):
    private, public = TEXT[:600] + tokens(400, seed=1), TEXT[:600] + tokens(100, seed=2)
    async with start(family) as engine:
        await ask(engine, private, is_stored=False)
        await ask(engine, private, is_stored=False)
        assert not folder.files()
        await ask(engine, public)
    files = folder.files()
    async with start(family) as engine:
        assert 512 <= (await ask(engine, private, is_stored=False)).cached <= 600
    assert folder.files() == files  # nor does its use keep any longer


async def test_a_prompt_that_was_accepted_before_a_deletion_is_not_saved_after_it(start, folder, redis_url):
    async with connect(redis_url) as queue:
        await note_deletion(queue)
        await Sweeper(queue, [folder]).look()
    async with start() as engine:
        await engine.ask(TEXT, stored_at=time.time() - 200)
        await until(lambda: not engine._prefixes.saver.task)
        assert not folder.files()
        await ask(engine, TEXT)
        assert folder.files()


async def test_few_prompts_that_may_not_come_again_are_saved_but_repeated_text_always(
    start, folder, monkeypatch
):
    monkeypatch.setattr(saving, "FIRST_CHANCES", 2)
    async with start() as engine:
        for image in range(5):
            for question in range(2):
                await ask(engine, with_image(engine, image, [*TEXT[:520], question], position=5))
        assert len(folder.files()) == 2 * 512 // RUN
        for image, num_new in ((7, 0), (8, 576 // RUN)):
            await ask(engine, with_image(engine, image, tokens(800, seed=3), position=600))
            assert len(folder.files()) == 2 * 512 // RUN + num_new
        await ask(engine, tokens(500, seed=4))
        await ask(engine, tokens(500, seed=4))
        assert len(folder.files()) == (2 * 512 + 576) // RUN


async def test_a_prompt_longer_than_the_cache_is_saved_and_loaded_whole(start, monkeypatch):
    monkeypatch.setattr(stepper, "CPU_PREFIX_CACHE_TOKENS", 128)
    for cached in (0, 640):
        async with start(kv_cache_mb=None) as engine:
            assert (await ask(engine, TEXT, new_tokens=1)).cached == cached
            await until(lambda: not engine._stepper.pool.min_evictable)


async def test_a_full_shelf_drops_the_oldest_prefix_from_its_end(start, folder):
    async with start() as engine:
        await engine.ask(TEXT, stored_at=time.time() - 60)
        await until(lambda: len(folder.files()) == 10)
        folder.max_bytes = 20 * folder.files()[0].size
        await ask(engine, tokens(1000, seed=1))  # half of the shelf at most
        folder.max_bytes = 24 * folder.files()[0].size
        await ask(engine, tokens(520, seed=2))
        assert len(folder.files()) == 24
    async with start() as engine:
        prompts = TEXT, tokens(1000, seed=1), tokens(520, seed=2)
        assert [(await ask(engine, each, is_stored=False)).cached // RUN for each in prompts] == [6, 10, 8]


@pytest.mark.parametrize("method", ["present", "read", "renew", "write"])
@pytest.mark.parametrize("cause", ["error", "slow"])
async def test_a_shelf_that_fails_or_hangs_means_computing(start, folder, monkeypatch, method, cause):
    async def fault(*_):
        calls.append(method)
        if cause == "slow":
            await asyncio.Event().wait()
        raise OSError("the disk is gone")

    calls, longer = [], TEXT + tokens(200)
    async with start() as engine:
        await ask(engine, TEXT)
        expected = await ask(engine, longer, is_stored=False)
    monkeypatch.setattr(folder, method, fault)
    monkeypatch.setattr(loading, "GRACE_SECONDS", {"error": 60, "slow": 2}[cause])
    async with start() as engine:
        for _ in range(2):
            assert (await engine.ask(longer, stored_at=time.time())).tokens == expected.tokens
            await until(lambda: calls)
        if method in ("present", "read") or cause == "error":
            assert calls == [method] and counted(engine, "prefix_faults", cause=cause) == 1
        if task := engine._prefixes.saver.task:
            task.cancel()


async def test_a_stream_gets_a_step_between_any_two_copies(start, monkeypatch):
    monkeypatch.setattr(loading, "BATCH_BYTES", 1)
    for copy in ("read_block", "write_block"):
        async with start(speculative_tokens=0) as engine:
            order, runner = [], engine._stepper.runner
            runner.step = lambda *given, step=runner.step: time.sleep(0.005) or step(*given)  # a long stream
            for owner, name in ((runner, "step"), (runner.pool, copy)):
                work = getattr(owner, name)
                setattr(owner, name, lambda *given, n=name, w=work, o=order: o.append(n) or w(*given))
            stream = asyncio.create_task(engine.ask([7], new_tokens=4000))
            await until(lambda o=order: len(o) > 1)
            await ask(engine, TEXT)
            assert not stream.done()
            stream.cancel()
        runs = "".join("." if name == "step" else "c" for name in order).split(".")
        assert [len(run) for run in runs if run] == [RUN // runner.block_size] * 10
