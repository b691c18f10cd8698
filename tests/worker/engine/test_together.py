"""Drafts, saved prefixes, forecasts, late images, choices and cancellations at once change no answer."""

import asyncio
import random
import time
from collections import defaultdict

import numpy as np
import pytest

from intarsia.prefixes.folder import PrefixFolder
from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.kernels.targets import host_targets
from intarsia_worker.engine.drafting.planner import Planner
from intarsia_worker.engine.prefixes import loading
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.sequence import Slot
from testbed.tiny_models import tiny_checkpoint
from tests.worker.engine.by_hand import running_engine, until
from tests.worker.engine.test_saved_prefixes import TEXT, counted, tokens

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

SAMPLINGS = [
    {},
    {"temperature": 0.9, "top_p": 0.9, "top_k": 20, "seed": 5},
    {"temperature": 0.3, "frequency_penalty": 0.4, "repetition_penalty": 1.1, "stop": ["e"]},
]


async def answer(engine, token_ids, image, choices, sampling, rng=None):
    """Each choice's tokens with their log probabilities. With `rng`, the image may come late."""
    slots = [Slot(image, 70, "image")] if image else []
    prompt, answers, ended = engine.prompt(token_ids, slots), defaultdict(list), asyncio.Queue()

    def on_progress(progress):
        answers[progress.tokens.choice] += [
            (x.chosen.token_id, x.chosen.logprob) for x in progress.tokens.logprobs
        ]
        if progress.tokens.finish_reason or progress.error:
            ended.put_nowait(progress.error)

    sampling = Sampling(max_tokens=64, logprobs=0, ignore_eos=True, **sampling)
    kept = {"answer_recurs": rng.random() < 0.7, "stored_at": time.time()} if rng else {}
    request = Request(prompt, sampling, None, dict.fromkeys(range(choices), ()), True, on_progress, **kept)
    try:
        await engine.add(request)
        for slot in slots:
            await asyncio.sleep(rng.choice([0, 0.05]) if rng else 0)
            shape = slot.rows, engine._family.decoder.embedding_width
            prompt.fill(slot, np.random.default_rng(0).standard_normal(shape, np.float32))
        assert not any([await ended.get() for _ in range(choices)])
    finally:
        engine.abort(request)
    if rng and engine._stepper.runner.num_states:
        engine.expect(prompt, token_ids + [token_id for token_id, _ in answers[0]])
    return answers


@pytest.mark.parametrize(
    ("name", "drafter", "seed"), [("qwen3_5_agreeing_mtp", "", 0), ("idefics3", "idefics3", 1)]
)
async def test_every_answer_is_the_plain_one_and_nothing_stays_held(
    name, drafter, seed, tmp_path, monkeypatch, caplog
):
    rng, model, jobs, expected = random.Random(seed), tiny_checkpoint(name), [], []
    async with running_engine(model, speculative_tokens=0) as engine:
        for number in range(6):
            token_ids = TEXT[: rng.choice([560, 640, 700])] + tokens(rng.choice([1, 17, 90]), number)
            job = token_ids, rng.choice([0, 130, 480]), rng.choice([1, 1, 3]), rng.choice(SAMPLINGS)
            if number % 2:  # the next turn
                job = jobs[-1][0] + [token_id for token_id, _ in expected[-1][0]] + tokens(9), *jobs[-1][1:]
            jobs.append(job)
            expected.append(await answer(engine, *job))
        block_bytes = engine._stepper.runner.pool.block_bytes

    monkeypatch.setattr(loading, "GRACE_SECONDS", 60)
    monkeypatch.setattr(Planner, "_worth", lambda *_: rng.random() - 0.2)
    monkeypatch.setattr(Planner, "_call_pays", lambda *_: True)
    shelves, counts = [PrefixFolder(load_settings(data_dir=tmp_path))], defaultdict(int)
    settings = {"draft_model": str(tiny_checkpoint(drafter)) if drafter else "auto"}
    small = 6 if name.startswith("qwen") else -(-block_bytes * 70 // 2**20)
    for megabytes in (64, small, 64):
        limits = {"kv_cache_mb": megabytes, "max_step_tokens": rng.choice([50, 512])}
        async with running_engine(model, shelves, **settings, **limits) as engine, asyncio.timeout(60):
            order, asked = rng.choices(range(len(jobs)), k=7), []
            for number in order:
                asked.append(asyncio.create_task(answer(engine, *jobs[number], rng)))
                await asyncio.sleep(rng.choice([0, 0, 0.01, 0.05]))
                if len(asked) in (2, 5):
                    asked[-1].cancel()
            await asyncio.wait(asked)
            for number, task in zip(order, asked, strict=True):
                assert task.cancelled() or task.result() == expected[number]
            await until(lambda: not (engine._forecasts._waiting or engine._prefixes.saver.task))
            assert await answer(engine, *jobs[1], rng) == expected[1]
            await until(lambda: not engine._prefixes.saver.task)
            pools = engine._stepper.pool, engine._stepper.state_pool
            await until(lambda pools=pools: all(pool.num_free == pool.num_blocks for pool in pools))
            for each in ("accepted_draft_tokens", "prefix_loaded_tokens"):
                counts[each] += counted(engine, each)
    assert all(counts.values())
    assert not [record for record in caplog.records if record.exc_info]
