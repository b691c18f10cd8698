"""Times the bare decoder and tower, on the native kernels and on OpenVINO in turn.

python -m benchmarks.kernel_speed [--model ID] [--rounds N]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.kernel_batches import Prompt, step_batch
from intarsia.settings import Settings, load_settings
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import VisionLanguageFamily
from intarsia_vision.encoders import ENCODERS
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_worker.runners import open_runner

CONTEXT = 130  # halfway through a 100-token answer to a prompt with one tile
STREAMS = (1, 8, 32)
PREFILLS = (16, 80, 512)
SECONDS_PER_TURN = 0.3


def workloads(
    family: VisionLanguageFamily, settings: Settings, backend: str
) -> dict[str, Callable[[], object]]:
    runner = open_runner(family, settings.model_copy(update={"backend": backend}))
    token_ids = np.random.default_rng(0).integers(256, size=max(PREFILLS)).tolist()
    no_image = np.zeros(0, np.int32), np.zeros((0, family.decoder.embedding_width), np.float32)
    batch = partial(
        step_batch,
        Prompt(token_ids, *no_image, family.rotary(len(token_ids), [])),
        block_size=runner.block_size,
    )
    runner.logits(batch(token_ids[: CONTEXT + 1], 0, copies=max(STREAMS)))  # so that decode reads real pages
    work: dict[str, Callable[[], object]] = {}
    for streams in STREAMS:
        work[f"decode, batch {streams}"] = partial(
            runner.logits, batch(token_ids[:1], CONTEXT, copies=streams)
        )
    for length in PREFILLS:
        work[f"prefill, {length} tokens"] = partial(runner.logits, batch(token_ids[:length], 0))
    try:
        pixels = sample_pixels(*family.sample_piece_sizes()[0])
        work["tower, one tile"] = partial(
            ENCODERS.open_named(backend, family, settings).run, stack_inputs(family, [pixels])
        )
    except Unsupported:
        pass
    return work


def median_ms(work: Callable[[], object]) -> float:
    durations: list[float] = []
    while sum(durations) < SECONDS_PER_TURN:
        started_at = time.perf_counter()
        work()
        durations.append(time.perf_counter() - started_at)
    return 1000 * statistics.median(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--backends", nargs="+", default=["native", "openvino"])
    arguments = parser.parse_args()
    settings = load_settings(model=arguments.model, threads=arguments.threads, device="cpu", precision="int8")
    family = load_family(settings)
    contenders = {backend: workloads(family, settings, backend) for backend in arguments.backends}

    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds + 1):  # the first round warms up
        for backend, work in contenders.items():
            for name, run in work.items():
                times[name][backend].append(median_ms(run))
            time.sleep(0.1)  # lets threads that spin go to sleep

    print(f"{settings.model}: milliseconds, median (least to most) of {arguments.rounds} rounds\n")
    print(f"| Step | {' | '.join(contenders)} |\n|---|{'---|' * len(contenders)}")
    for name, by_backend in times.items():
        rounds = [by_backend[backend][1:] for backend in contenders]
        cells = [
            f"{statistics.median(ms):.1f} ({min(ms):.1f} to {max(ms):.1f})" if ms else "" for ms in rounds
        ]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
