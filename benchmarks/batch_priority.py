"""A live request's time to first token on an idle stack and during a batch, with the real model.

python -m benchmarks.batch_priority [--samples 8] [--model ID]
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import tempfile
import time
from contextlib import aclosing
from pathlib import Path

from intarsia import AsyncClient
from intarsia.queue import JobQueue
from intarsia.settings import load_settings
from intarsia.telemetry.exposition import exposition
from intarsia.transport.connections import queue_redis
from intarsia_stack.supervisor import local_stack
from testbed.vision import file_of, picture

BATCH_ROWS = 1000
SEEDS = itertools.count()


def new_photo():
    return file_of(picture(next(SEEDS), (512, 384)), "JPEG")


async def first_token_seconds(client, images):
    started = time.perf_counter()
    job = await client.submit(f"{next(SEEDS)}: what do you see?", images, detail="low", max_tokens=2)
    async with aclosing(client.stream(job)) as deltas:
        await anext(deltas)
    seconds = time.perf_counter() - started
    await client.wait(job)
    return seconds


async def sample(client, count, longest_pause):
    """Seconds by kind of request. The pauses spread arrivals over the tower's pass."""
    seconds, pauses = {"A new image": [], "Text only": []}, random.Random(0)
    for _ in range(count):
        for kind, images in (("A new image", [new_photo()]), ("Text only", [])):
            await asyncio.sleep(pauses.uniform(0, longest_pause))
            seconds[kind].append(await first_token_seconds(client, images))
    return seconds


async def total(settings, name):
    async with queue_redis(settings) as redis:
        lines = (await exposition(redis, JobQueue(redis, settings))).decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"intarsia_{name}"))


async def sample_during_batch(client, settings, folder, count, tower_pass):
    """The samples, and how many of the batch's rows finished meanwhile."""
    finished = await total(settings, "jobs_finished_total")
    arguments = ["batch", folder, "--out", folder / "out.jsonl", "--detail=low", "--max-tokens=32"]
    batch = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "intarsia_cli", *arguments, "--redis-url", settings.redis_url
    )
    try:
        while await total(settings, "jobs_finished_total") < finished + 2 and batch.returncode is None:
            await asyncio.sleep(0.2)
        finished = await total(settings, "jobs_finished_total")
        busy = await sample(client, count, tower_pass)
        await asyncio.sleep(1.2)  # metrics are flushed once a second
        if batch.returncode is not None:
            raise SystemExit("the batch ended before the samples did")
        return busy, await total(settings, "jobs_finished_total") - finished - 2 * count
    finally:
        if batch.returncode is None:
            batch.terminate()
        await batch.wait()


async def measure(arguments, folder):
    for number in range(BATCH_ROWS):
        (folder / "photos" / f"{number}.jpg").write_bytes(new_photo())
    settings = load_settings(model=arguments.model, data_dir=folder / "data", log_level="warning")
    async with local_stack(settings) as stack, AsyncClient(_settings=stack.settings) as client:
        await sample(client, 1, 0)
        idle = await sample(client, arguments.samples, 0.1)
        await asyncio.sleep(1.2)
        passes = [await total(stack.settings, f"encode_seconds_{part}") for part in ("sum", "count")]
        tower_pass = passes[0] / passes[1]
        busy, num_rows = await sample_during_batch(
            client, stack.settings, folder / "photos", arguments.samples, tower_pass
        )
    print(
        f"A tower pass on the idle stack: {tower_pass:.2f} s. Batch rows finished meanwhile: {num_rows:.0f}"
    )
    print("| Live request | Idle, median | In a batch, median | In a batch, worst | Bound |\n|" + "---|" * 5)
    is_met = num_rows > 0
    for kind in idle:
        alone, beside = statistics.median(idle[kind]), statistics.median(busy[kind])
        bound = 2 * alone + tower_pass
        is_met &= beside <= bound
        print(f"| {kind} | {alone:.2f} s | {beside:.2f} s | {max(busy[kind]):.2f} s | {bound:.2f} s |")
    return is_met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--model", default=load_settings().model)
    with tempfile.TemporaryDirectory() as name:
        Path(name, "photos").mkdir()
        return not asyncio.run(measure(parser.parse_args(), Path(name)))


if __name__ == "__main__":
    sys.exit(main())
