"""Families with layers beyond Llama's: each runner beside Transformers, and what only `native` promises."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime.checkpoints.decoder_weights import weight_parts
from intarsia_runtime.kernels.targets import host_targets
from intarsia_worker.runners import open_runner
from intarsia_worker.runners.native.balancing import balance_mlps
from intarsia_worker.runners.torch import portable_attention
from intarsia_worker.runners.torch.runner import TorchRunner
from testbed.building import building_in_process
from testbed.random_decoder import Driver, Stream
from testbed.tiny_models import GEMMAS, MIXTURES, TEXT_GEMMAS, tiny_checkpoint
from tests.runtime.models.helpers import tiny_family
from tests.support import oracle
from tests.support.dequantised import DequantisedFamily

NAMES = (*MIXTURES, *GEMMAS)
needs_kernels = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")


def driver_of(name, backend, precision, **more):
    settings = load_settings(device="cpu", backend=backend, precision=precision, kv_cache_mb=48, **more)
    with building_in_process():
        return Driver(open_runner(tiny_family(name), settings))


def rounded_driver(name, precision):
    rounded = DequantisedFamily(tiny_family(name), precision)
    return Driver(TorchRunner(rounded, load_settings(device="cpu", kv_cache_mb=48)))


def text(name, length):
    family = tiny_family(name)
    angles = np.arange(length, dtype=np.float32)[:, None] * family.rotary(length, []).frequencies
    stream = Stream.random(family.decoder, length, length)
    return replace(
        stream, token_ids=stream.token_ids % 256, angles=angles, scales=np.ones(length, np.float32)
    )


def logits_in_chunks(driver, name):
    stream = text(name, 150)
    return np.concatenate([driver.run((stream, count)) for count in (120, 1, 1, 28)])


def errors(logits, expected):
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("name", [*NAMES, *TEXT_GEMMAS])
def test_torch_gives_the_logits_of_transformers(name):
    with torch.inference_mode():
        token_ids = torch.from_numpy(text(name, 150).token_ids)[None].long()
        expected = oracle.load(tiny_checkpoint(name)).network(input_ids=token_ids).logits[0].numpy()
    assert errors(logits_in_chunks(driver_of(name, "torch", "fp32"), name), expected).max() < 1e-4


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_the_kernels_stay_near_torch_on_the_same_rounded_weights(name, precision):
    expected = logits_in_chunks(rounded_driver(name, precision), name)
    found = errors(logits_in_chunks(driver_of(name, "native", precision), name), expected)
    # At a near-tie a token may take another expert, and so a few rows are further off.
    assert np.median(found) < 0.07 and found.max() < 0.5


@needs_kernels
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("threads", "precision"), [(2, "int4"), (5, "int8")])
def test_no_bit_depends_on_the_batch_the_chunks_or_the_threads(name, threads, precision):
    alone, driver = (driver_of(name, "native", precision, threads=count) for count in (1, threads))
    random, lengths = np.random.default_rng(threads), [1, 2, 17, 90, 600]
    expected = [alone.run((text(name, length), length)) for length in lengths]
    streams = [text(name, length) for length in lengths]
    while waiting := [i for i in random.permutation(len(streams)) if streams[i].past < lengths[i]]:
        counts = {i: min(lengths[i] - streams[i].past, random.choice([1, 1, 2, 5, 70])) for i in waiting}
        wanted = np.concatenate([expected[i][streams[i].past :][:n] for i, n in counts.items()])
        rows = np.flatnonzero(random.random(len(wanted)) < 0.7)
        found = driver.run(*((streams[i], n) for i, n in counts.items()), logit_rows=rows)
        np.testing.assert_array_equal(found, wanted[rows])


@needs_kernels
@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
def test_the_kernels_treat_an_image_as_torch_does(name):
    def logits(driver):
        stream = text(name, 90)
        stream.is_image[20:70], stream.features = True, stream.features * 4
        return np.concatenate([driver.run((stream, 10)), driver.run((text(name, 3), 3), (stream, 80))])

    expected = logits(rounded_driver(name, "int8"))
    assert errors(logits(driver_of(name, "native", "int8")), expected).max() < 0.06


def test_a_step_on_torch_gathers_only_the_window(monkeypatch):
    driver, stream = driver_of("gemma3", "torch", "fp32"), text("gemma3", 101)
    driver.run((stream, 100))
    contexts, attend = [], portable_attention._attend
    monkeypatch.setattr(
        portable_attention,
        "_attend",
        lambda group, *rest: contexts.append(group.all_keys[0].shape[1]) or attend(group, *rest),
    )
    driver.run((stream, 1))
    assert contexts[0] == 24 and contexts[1] > 100


@needs_kernels
def test_a_row_that_is_not_a_number_picks_real_experts_and_harms_no_other():
    name = "qwen3_5_moe"
    driver, broken = driver_of(name, "native", "int8"), text(name, 9)
    broken.is_image[:], broken.features[:] = True, np.nan
    beside = driver.run((broken, 9), (text(name, 20), 20))
    np.testing.assert_array_equal(beside[9:], driver.run((text(name, 20), 20)))


def test_balancing_holds_back_no_more_than_a_layers_experts():
    parts, given, most_held = list(weight_parts(tiny_family("qwen3_vl_moe"))), [], 0
    for count, _ in enumerate(balance_mlps(given.append(part) or part for part in parts), 1):
        most_held = max(most_held, len(given) - count)
    assert count == len(parts) and most_held <= 3 * 12


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3"])
def test_openvino_refuses_it_by_name(name):
    with pytest.raises(ConfigError, match=f"cannot run the .* of {name}"):
        driver_of(name, "openvino", "fp32")
