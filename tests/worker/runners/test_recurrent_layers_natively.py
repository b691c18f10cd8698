"""What only the native runner promises of recurrent layers."""

from dataclasses import replace

import numpy as np
import pytest

from intarsia.settings import load_settings
from intarsia_runtime.kernels.targets import best_target, host_targets
from intarsia_worker.runners.base import StateMoves
from intarsia_worker.runners.native import NativeRunner
from tests.worker.runners.test_recurrent_layers import Bench, family_of

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")


def open_native(threads, precision, target=None):
    settings = load_settings(threads=threads, precision=precision, kv_cache_mb=48)
    return Bench(NativeRunner(family_of("published"), settings, target), "published")


@pytest.mark.parametrize(("threads", "precision"), [(1, "int8"), (2, "int4"), (7, "int8")])
def test_no_bit_depends_on_the_batch_the_chunks_the_saves_or_the_threads(threads, precision):
    alone, bench = open_native(1, precision), open_native(threads, precision)
    random, lengths = np.random.default_rng(threads), [1, 2, 17, 90, 200]
    expected = [alone.run((alone.stream(n, n, range(3, 12)), n)) for n in lengths]
    streams = [bench.stream(n, n, range(3, 12)) for n in lengths]
    while waiting := [i for i in random.permutation(len(streams)) if streams[i].past < lengths[i]]:
        counts = {i: min(lengths[i] - streams[i].past, random.choice([1, 1, 2, 5, 40])) for i in waiting}
        wanted = np.concatenate([expected[i][streams[i].past :][:n] for i, n in counts.items()])
        for i, count in counts.items():
            own, other = 2 * i + random.permutation(2)
            streams[i].saves = {streams[i].past + 1: other, streams[i].past + count: own}
        np.testing.assert_array_equal(bench.run(*((streams[i], n) for i, n in counts.items())), wanted)


def test_int4_stays_near_transformers_on_the_same_weights_and_does_not_drift():
    bench = open_native(2, "int4")
    stream = bench.stream(400, 0)
    expected = bench.expected(stream)
    errors = np.linalg.norm(bench.run((stream, 400)) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors[:100].mean() < 0.055 and errors[300:].mean() < 0.055  # 0.045 on AVX2


@pytest.mark.slow
def test_panels_of_any_width_give_the_same_bits():
    best = best_target()
    other = replace(best, tile_vectors=5 - best.tile_vectors)
    if best.name == "avx512-vnni":  # as in test_native_runner.py, so that it is compiled once
        other = replace(other, register_bits=256)
    benches = [open_native(2, "int8", target) for target in (best, other)]
    np.testing.assert_array_equal(*(bench.run((bench.stream(20, 0), 20)) for bench in benches))


def test_state_slots_outside_the_pool_are_refused():
    bench = open_native(1, "int8")
    batch = bench.batch((bench.stream(2, 0), 2))
    for sources, saves in (([bench.runner.num_states], [0, 0]), ([0], [-2, 0]), ([0], [0])):
        with pytest.raises(ValueError, match=r"outside the pool|each token"):
            bench.runner.logits(replace(batch, states=StateMoves(np.array(sources), np.array(saves))))
