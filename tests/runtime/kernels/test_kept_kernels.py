"""The kernels that keep a quantised checkpoint's levels."""

import re
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quantize

from intarsia.settings import Settings
from intarsia_runtime.kernels.compiler import FOR_QUANTISED, optimised_module
from intarsia_runtime.kernels.formats import GROUP, MIXER
from intarsia_runtime.kernels.kept_formats import kept_type, make_plain
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.narrow_formats import read_rows
from intarsia_runtime.kernels.packer import Packer
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Program, Team
from intarsia_runtime.kernels.targets import TARGETS, best_target, host_targets
from tests.runtime.kernels.test_native_kernels import RECORD, add_quantise, packed
from tests.runtime.kernels.test_native_targets import INSTRUCTIONS

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

PLAIN = np.dtype([("levels", np.int8, GROUP), ("scale", np.float32), ("sums", np.int16, 2)])
each_target = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)


def weights_in(kind, inputs):
    random, kind = np.random.default_rng(0), GGMLQuantizationType[kind]
    if not kind.name.endswith("K"):
        return dequantize(quantize(random.standard_normal((100, inputs), np.float32), kind), kind)
    blocks = random.integers(0, 256, (100 * inputs // 256, GGML_QUANT_SIZES[kind][1]), np.uint8)
    blocks[:, :4] = np.array([0.01, 0.08], np.float16).view(np.uint8)
    return dequantize(blocks, kind).reshape(100, inputs)


def product(target, weights, bits, inputs):
    """With the inputs as the kernel had them."""
    library = load_library(Settings().cache_dir, target, for_quantised=True)
    matrix = np.zeros(-(-len(weights) // GROUP), kept_type(weights.shape[1], bits))
    Packer(library, 2).pack(matrix, weights)
    program, out = Program(library), np.zeros((len(inputs), len(matrix) * GROUP), np.float32)
    records = add_quantise(program, inputs)
    plain = np.zeros_like(records)
    program.add(make_plain, len(inputs), 3, records=records, each=len(records), out=plain)
    program.multiply(plain, len(inputs), matrix, Finish.STORE, out)
    Team(library, 1).run(program, {})
    plain = plain.view(PLAIN)[..., 0].T
    return out[:, : len(weights)], (plain["levels"] * plain["scale"][..., None]).reshape(len(inputs), -1)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@each_target
@pytest.mark.parametrize(("kind", "width"), [("Q4_K", 512), ("Q5_K", 256), ("Q4_0", 320), ("Q5_1", 64)])
def test_a_files_levels_are_kept_and_no_row_depends_on_the_others(target, kind, width):
    weights, inputs = (
        weights_in(kind, width),
        np.random.default_rng(1).standard_normal((100, width), np.float32),
    )
    out, rounded = product(target, weights, int(kind[1]), inputs)
    assert distance(rounded, inputs) < 0.012
    assert distance(out, rounded @ weights.T) < 0.005  # rounding to four bits again would give 0.08
    for count in range(1, 9):
        np.testing.assert_array_equal(product(target, weights, int(kind[1]), inputs[:count])[0], out[:count])


@each_target
@pytest.mark.parametrize("bits", [4, 5])
def test_the_largest_levels_do_not_saturate_and_odd_runs_are_kept(target, bits):
    weights = np.ones((6, 128), np.float32)
    weights[0, ::32], weights[0, 1::32] = 0, 1 / (2**bits - 1)
    weights[1], weights[2, :32], weights[3, 5] = 0, -3, 100
    weights[4, 70], weights[5, 0] = np.nan, np.inf
    out, rounded = product(target, weights, bits, np.array([[1], [-1], [2]], np.float32).repeat(128, 1))
    # A run's shift is a byte, so it is off by up to a 250th of the largest weight near it.
    most = np.abs(rounded).sum(1, keepdims=True) * np.abs(weights[:4]).max(1) / 250 + 1e-20
    assert (np.abs(out[:, :4] - rounded @ weights[:4].T) <= most).all()
    assert not np.isfinite(out[:, 4:]).any()


@each_target
def test_seven_bits_read_back_and_multiply_exactly(target):
    library, random = load_library(Settings().cache_dir, target, for_quantised=True), np.random.default_rng(0)
    weights = random.standard_normal((GROUP, 3 * GROUP), np.float32)
    matrix = packed(library, weights, 7)
    assert np.square(read_rows(matrix, np.arange(GROUP)) - weights).mean() < 0.00014
    for count in (1, 2, 7, 100):
        program, out = Program(library), np.zeros((count, GROUP), np.float32)
        records = add_quantise(program, random.standard_normal((count, 3 * GROUP), np.float32))
        program.multiply(records, count, matrix, Finish.STORE, out)
        Team(library, 1).run(program, {})
        records = records.view(RECORD)[..., 0].T
        rounded = (records["levels"] * records["scale"][..., None] @ MIXER.T / GROUP).reshape(count, -1)
        np.testing.assert_allclose(out, rounded @ read_rows(matrix, np.arange(GROUP)).T, atol=1e-3)


def test_portable_code_gives_the_same_product():
    weights, inputs = weights_in("Q4_K", 256), np.random.default_rng(1).standard_normal((7, 256), np.float32)
    out, rounded = product(replace(best_target(), name="portable", dot="portable"), weights, 4, inputs)
    assert distance(out, rounded @ weights.T) < 0.005


@pytest.mark.parametrize(
    "target",
    [each for each in TARGETS if each.name in ("avx512-vnni", "arm-dotprod")],
    ids=lambda each: each.name,
)
def test_they_compile_for_other_cpus(target):
    module, machine = optimised_module(target, FOR_QUANTISED, with_scheduler=False)
    assembly = machine.emit_assembly(module)
    assert re.search(INSTRUCTIONS[target.name], assembly)
    assert not re.findall(r"^\s+(?:callq|bl)\s+\w+", assembly, re.MULTILINE)
