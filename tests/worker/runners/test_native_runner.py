import gc
import subprocess
import sys
import threading
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.kernels.targets import best_target, host_targets
from intarsia_worker.runners.native import NativeRunner, packing
from tests.runtime.kernels.native_reference import (
    RandomDecoder,
    batch_of,
    random_prompt,
    reference_logits,
    worst_row_error,
)
from tests.support.dequantised import DequantisedFamily

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

ONE_KV_HEAD = {"num_heads": 7, "num_kv_heads": 1, "head_size": 128, "qkv_bias": True, "tied_head": True}
ERROR = 0.045  # of the worst row, from fp32 on the same rounded weights. AVX2 has 0.037, and VNNI less.
each_precision = pytest.mark.parametrize("precision", ["int8", "int4"])


def open_native(family, threads=2, target=None, **settings):
    return NativeRunner(family, Settings(threads=threads, kv_cache_mb=16, **settings), target)


def expected_logits(family, prompt, precision="int8"):
    return reference_logits(DequantisedFamily(family, precision), prompt)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        ONE_KV_HEAD,
        {
            "hidden_size": 72,
            "intermediate_size": 100,
            "head_size": 24,
            "qk_norm": True,
            "deepstack_layers": 2,
        },
        {"num_heads": 2, "head_size": 80, "qkv_bias": True, "qk_norm": True, "intermediate_size": 11008},
    ],
    ids=["plain", "one-kv-head", "ragged-deepstack", "wide-mlp"],
)
@each_precision
def test_prefill_and_decode_match_fp32(shape, precision):
    family = RandomDecoder(**shape)
    runner, prompt = open_native(family, precision=precision), random_prompt(family.decoder, 110, 1, range(9))
    edges = [0, 101, 102, 103, 110]
    logits = [runner.logits(batch_of((prompt, *edges[i : i + 2]))).copy() for i in range(4)]
    assert worst_row_error(np.concatenate(logits), expected_logits(family, prompt, precision)) < ERROR


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.035), ("int6", 0.1), ("int4", 0.28)])
def test_what_rounding_the_weights_costs(precision, most):
    """Random weights have no slack, so they suffer far more than a trained model does."""
    family = RandomDecoder()
    prompt = random_prompt(family.decoder, 110, 1, range(9))
    assert (
        worst_row_error(expected_logits(family, prompt, precision), reference_logits(family, prompt)) < most
    )


@pytest.mark.parametrize("kv_precision", ["f16", "u8"])
@pytest.mark.parametrize("shape", [{}, ONE_KV_HEAD], ids=["plain", "one-kv-head"])
def test_a_long_prompt_matches_fp32_and_is_the_same_when_tasks_share_its_keys(shape, kv_precision):
    family = RandomDecoder(**shape)
    prompt = random_prompt(family.decoder, 1100, 2, range(70))
    whole, split = (open_native(family, threads, kv_precision=kv_precision) for threads in (1, 8))
    expected = whole.logits(batch_of((prompt, 0, 1100)))
    assert worst_row_error(expected, expected_logits(family, prompt)) < ERROR
    edges = [0, 500, 511, 512, 513, 1020, 1030, 1031, 1100]
    logits = [split.logits(batch_of((prompt, *pair))).copy() for pair in pairwise(edges)]
    np.testing.assert_array_equal(np.concatenate(logits), expected)
    # One stream that decodes here has a task for each 512 keys, and a long chunk needs none.
    assert split._cut_attention(np.zeros(1), np.array([1030]))["splits"] == 3
    assert whole._cut_attention(np.zeros(1100), np.arange(1100))["splits"] == 1


@pytest.mark.parametrize(
    ("shape", "precision", "expected"),
    [({}, "int8", "f16"), ({}, "int4", "u8"), (ONE_KV_HEAD, "int4", "f16")],
)
def test_keys_have_8_bits_beside_int4_unless_they_have_a_bias(shape, precision, expected):
    assert open_native(RandomDecoder(**shape), precision=precision).kv_type == expected


@each_precision
def test_every_instruction_set_of_this_cpu_matches_fp32_and_its_own_kind_exactly(precision):
    family, best = RandomDecoder(), best_target()
    prompt = random_prompt(family.decoder, 47, 3, range(3))
    # The widest tiles, which only AVX-512 uses, and the prefetching that the other targets here lack.
    wide = replace(best, reads_in_order=True, tile_rows=6, tile_vectors=4)
    targets = [*host_targets(), wide, replace(best, dot="portable", tile_rows=2)]
    if best.name == "avx512-vnni":  # AVX-VNNI's code, in an encoding that this CPU has
        targets.append(replace(best, register_bits=256, tile_vectors=1))
    first_of_kind = {}
    for target in targets:
        logits = open_native(family, target=target, precision=precision).logits(batch_of((prompt, 0, 47)))
        assert worst_row_error(logits, expected_logits(family, prompt, precision)) < ERROR, target
        np.testing.assert_array_equal(
            logits, first_of_kind.setdefault(target.dot == "madd", logits), target.name
        )


@pytest.mark.parametrize("threads", [1, 2, 7])
@each_precision
def test_a_row_does_not_depend_on_its_batch_its_chunk_or_the_threads(threads, precision):
    family, random = RandomDecoder(), np.random.default_rng(threads)
    lengths = [1, 16, 17, 90, 530]
    prompts = [random_prompt(family.decoder, n, n, range(40 * i, 40 * i + 40)) for i, n in enumerate(lengths)]
    alone, runner = (open_native(family, count, precision=precision) for count in (1, threads))
    expected = [alone.logits(batch_of((p, 0, n))).copy() for p, n in zip(prompts, lengths, strict=True)]
    done = [0] * len(prompts)
    while waiting := [i for i in random.permutation(len(prompts)) if done[i] < lengths[i]]:
        stops = {i: min(lengths[i], done[i] + random.choice([1, 1, 2, 5, 40])) for i in waiting}
        logits = runner.logits(batch_of(*((prompts[i], done[i], stops[i]) for i in waiting)))
        np.testing.assert_array_equal(
            logits, np.concatenate([expected[i][done[i] : stops[i]] for i in waiting])
        )
        done = [stops.get(i, count) for i, count in enumerate(done)]


@each_precision
def test_a_tied_table_is_stored_once(precision, tmp_path):
    packing.build(tmp_path, RandomDecoder(tied_head=True), precision, Settings().cache_dir, best_target())
    assert {file.name for file in tmp_path.iterdir()} == {"weights.bin", "reference.npz"}


@pytest.mark.parametrize("length", [30, 150], ids=["short", "spared-the-last-mlp"])
@pytest.mark.parametrize("deepstack_layers", [0, 1, 2])
def test_only_the_wanted_logits_are_returned(length, deepstack_layers):
    family = RandomDecoder(deepstack_layers=deepstack_layers)
    prompt = random_prompt(family.decoder, length, 4, range(10))
    runner, batch = open_native(family), batch_of((prompt, 0, length))
    expected = runner.logits(batch).copy()
    for rows in ([], [29], [0, 7, 8]):
        logits = runner.logits(replace(batch, logit_rows=np.array(rows, np.int32)))
        np.testing.assert_array_equal(logits, expected[rows])


@each_precision
def test_a_nan_embedding_harms_neither_its_neighbours_nor_the_next_user_of_its_blocks(precision):
    family = RandomDecoder(
        hidden_size=72, intermediate_size=100, head_size=24, qk_norm=True, deepstack_layers=2
    )
    runner = open_native(family, precision=precision)
    good, bad = (random_prompt(family.decoder, 32, 5, blocks) for blocks in ([0, 1], [2, 3]))
    expected = runner.logits(batch_of((good, 0, 21))).copy()
    bad.image_values[0, 0] = np.nan
    logits = runner.logits(batch_of((bad, 0, 32), (good, 0, 21)))
    assert np.isnan(logits[31]).all()
    np.testing.assert_array_equal(logits[32:], expected)
    np.testing.assert_array_equal(
        runner.logits(batch_of((replace(good, blocks=bad.blocks), 0, 21))), expected
    )


def test_blocks_outside_the_pool_are_refused():
    family = RandomDecoder()
    runner = open_native(family)
    for blocks, cause in (([0, runner.num_blocks], "outside"), ([-1, 0], "outside"), ([0], "fewer blocks")):
        with pytest.raises(ValueError, match=cause):
            runner.logits(batch_of((random_prompt(family.decoder, 20, 6, blocks), 0, 20)))


def test_heads_that_are_too_wide_are_refused():
    with pytest.raises(ConfigError, match="heads have 640 values"):
        open_native(RandomDecoder(head_size=640))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems limit address space differently")
def test_a_pool_that_cannot_be_mapped_names_its_setting():
    with pytest.raises(ConfigError, match="lower --kv-cache-mb"):
        NativeRunner(RandomDecoder(), Settings(kv_cache_mb=2**40))


def test_a_dropped_runner_ends_its_threads():
    before = set(threading.enumerate())
    runner = open_native(RandomDecoder(), threads=3)
    assistants = set(threading.enumerate()) - before
    del runner
    gc.collect()
    assert len(assistants) == 2
    assert not any(thread.is_alive() for thread in assistants)


@pytest.mark.slow
def test_the_native_path_loads_no_other_inference_library(tiny_model):
    script = f"""
import sys
from intarsia_runtime.models import load_family
from intarsia.settings import Settings
from intarsia_vision.encoders import open_encoder
from intarsia_worker.runners import open_runner

settings = Settings(model={str(tiny_model)!r}, device="cpu")
family = load_family(settings)
print(open_encoder(family, settings)[0].name, open_runner(family, settings).name)
print(*{{"torch", "transformers", "openvino"}} & set(sys.modules))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["native", "native"]
