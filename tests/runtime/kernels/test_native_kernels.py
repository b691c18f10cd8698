import threading
import time

import numpy as np
import pytest

from intarsia.settings import Settings
from intarsia_runtime.kernels.formats import GROUP, MIXER, RECORD_BYTES, pack_weights
from intarsia_runtime.kernels.language import Int
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.narrow_formats import matrix_type, read_rows
from intarsia_runtime.kernels.packer import Packer
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Program, Team
from intarsia_runtime.kernels.rows import add_rows, layer_norm, layer_norm_short
from intarsia_runtime.kernels.targets import best_target, host_targets

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

RECORD = np.dtype([("levels", np.int8, GROUP), ("scale", np.float32), ("offset", np.int32)])


@pytest.fixture
def library():
    return load_library(Settings().cache_dir, best_target())


def add_quantise(program, rows, kernel=layer_norm):
    records = np.zeros((rows.shape[1] // GROUP, len(rows), RECORD_BYTES), np.int8)
    shape = {"width": rows.shape[1], "size": rows.shape[1], "rows": len(rows)}
    program.add(kernel, len(rows), 4, source=rows, picks=None, affine=None, eps=0.0, out=records, **shape)
    return records


def packed(library, weights, bits):
    matrix = np.zeros(-(-len(weights) // GROUP), matrix_type(weights.shape[1], bits))
    Packer(library, 2).pack(matrix, weights)
    return matrix


def counting_program(library, steps):
    """Each step adds a row of ones to `first`, then `first` to `second`: any disorder changes `second`."""
    program, picks = Program(library), np.arange(13, dtype=np.int32)
    ones, first, second = np.ones((13, 16), np.float32), *np.zeros((2, 13, 16), np.float32)
    for step in range(steps):
        program.add(add_rows, 13, 1 + step % 13, source=ones, out=first, picks=picks, width=16)
        program.add(add_rows, 0, 1, source=ones, out=first, picks=picks, width=16)
        program.add(add_rows, 13, 2, source=first, out=second, picks=picks[::-1].copy(), width=16)
    return program, first, second


def test_an_outlier_costs_its_group_little_precision(library):
    rows = np.random.default_rng(0).standard_normal((50, GROUP), np.float32)
    rows[:, 5] = 100
    program = Program(library)
    records = add_quantise(program, rows).view(RECORD).ravel()
    Team(library, 1).run(program, {})
    restored = records["levels"] * records["scale"][:, None] @ MIXER.T / GROUP
    plain_rounding_error = 100 / 127 / 12**0.5
    assert (restored - rows).std() < plain_rounding_error / 5


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_products_of_the_largest_levels_do_not_saturate(target, bits):
    library, signs = load_library(Settings().cache_dir, target), np.array([[1], [-1], [0]], np.float32)
    rows = signs * np.tile(MIXER.sum(1), 3)  # which mixes to one value in every place
    matrix, out = packed(library, rows, bits), np.zeros((3, GROUP), np.float32)
    if bits < 8:  # the packer gives these the lowest level, and it is the highest that could overflow
        matrix["groups"]["levels"] = -1
    program = Program(library)
    program.multiply(add_quantise(program, rows), 3, matrix, Finish.STORE, out)
    Team(library, 1).run(program, {})
    np.testing.assert_allclose(out[:, :3], rows @ read_rows(matrix, np.arange(3)).T, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize(
    "target", [each for each in host_targets() if each.has_short_products], ids=lambda target: target.name
)
def test_short_sums_are_exact_even_where_inputs_and_weights_are_alike(target):
    library, random = load_library(Settings().cache_dir, target), np.random.default_rng(0)
    mixed = random.standard_normal((2 * GROUP, GROUP), np.float32)
    mixed[:60] = np.sign(mixed[:60]) * (random.random((60, GROUP)) < np.linspace(0.02, 1, 60)[:, None])
    mixed[60:62], mixed[62], mixed[63] = [[1], [-1]], np.arange(GROUP) % 4 < 2, np.arange(GROUP) % 4 > 1
    weights = np.tile(mixed @ MIXER.T, 2)
    matrix = np.zeros(2, matrix_type(2 * GROUP, 8))
    pack_weights(matrix, weights, is_short=True)
    for count in (128, 1, 2, 3, 4, 5):
        program, out = Program(library), np.zeros((count, 2 * GROUP), np.float32)
        records = add_quantise(program, weights[:count], layer_norm_short)
        program.multiply(records, count, matrix, Finish.STORE, out, is_short=True)
        Team(library, 1).run(program, {})
        records = records.view(RECORD)[..., 0].T
        rounded = (records["levels"] * records["scale"][..., None] @ MIXER.T / GROUP).reshape(count, -1)
        np.testing.assert_allclose(out, rounded @ read_rows(matrix, np.arange(2 * GROUP)).T, atol=0.05)
        np.testing.assert_allclose(out.diagonal(), np.square(weights[:count]).sum(1), rtol=0.05)


@pytest.mark.parametrize(("bits", "most"), [(4, 0.0085), (5, 0.0022), (6, 0.00054), (8, 0.0001)])
def test_packed_rows_read_back_near_the_weights(library, bits, most):
    weights = np.random.default_rng(0).standard_normal((1100, 256), np.float32)
    sizes = np.logspace(-6, 6, len(weights), dtype=np.float32)[:, None]
    restored = read_rows(packed(library, weights * sizes, bits), np.arange(len(weights))) / sizes
    assert np.square(restored - weights).mean() < most


@pytest.mark.parametrize("bits", [4, 5, 6])
def test_zeros_stay_zero_and_a_broken_weight_is_not_hidden(library, bits):
    weights = np.ones((4, 200), np.float32)
    weights[0], weights[1, :GROUP], weights[2, 70], weights[3, 0] = 0, 0, np.nan, np.inf
    restored = read_rows(packed(library, weights, bits), np.arange(4))
    assert not restored[0].any() and not restored[1, :GROUP].any()
    assert not np.isfinite(restored[2:]).any()


@pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)
@pytest.mark.parametrize("bits", [4, 5, 6])
def test_a_narrow_product_is_exact_and_the_same_for_any_number_of_rows(target, bits):
    library, random = load_library(Settings().cache_dir, target), np.random.default_rng(bits)
    matrix = packed(library, random.standard_normal((2 * GROUP, 3 * GROUP)), bits)
    inputs, outs = random.standard_normal((100, 3 * GROUP), np.float32), []
    for count in (100, *range(1, 9)):
        program, out = Program(library), np.zeros((count, 2 * GROUP), np.float32)
        records = add_quantise(program, inputs[:count])
        program.multiply(records, count, matrix, Finish.STORE, out)
        Team(library, 1).run(program, {})
        outs.append(out)
        np.testing.assert_array_equal(out, outs[0][:count])
        records = records.view(RECORD)[..., 0].T
        rounded = (records["levels"] * records["scale"][..., None] @ MIXER.T / GROUP).reshape(count, -1)
        np.testing.assert_allclose(out, rounded @ read_rows(matrix, np.arange(2 * GROUP)).T, atol=1e-4)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


@pytest.mark.parametrize("finish", Finish, ids=lambda finish: finish.name)
def test_an_int8_product_is_finished_alike_for_any_number_of_rows(library, finish):
    random = np.random.default_rng(finish)
    weights, inputs = random.standard_normal((2, 2 * GROUP, 6 * GROUP), np.float32)
    matrix, outs = packed(library, weights / 10, 8), []
    x = inputs @ weights.T / 10
    expected = {
        Finish.STORE: x,
        Finish.ADD: x + 1,
        Finish.GELU: x * sigmoid(1.5958 * (x + 0.044715 * x**3)),
        Finish.QUICK_GELU: x * sigmoid(1.702 * x),
        Finish.SWIGLU: x[:, :GROUP] * sigmoid(x[:, :GROUP]) * x[:, GROUP:],
        Finish.GEGLU: (x * sigmoid(1.5958 * (x + 0.044715 * x**3)))[:, :GROUP] * x[:, GROUP:],
    }[finish]
    for count in (128, 1, 2, 3, 4, 6, 17, 47, 48, 49, 50, 95):
        program, out = Program(library), np.ones((count, 2 * GROUP), np.float32)
        if finish > Finish.ADD:
            out = np.zeros((expected.shape[1] // GROUP, count, RECORD_BYTES), np.int8)
        program.multiply(add_quantise(program, inputs[:count]), count, matrix, finish, out)
        Team(library, 1).run(program, {})
        if finish > Finish.ADD:
            records = out.view(RECORD)[..., 0].T
            np.testing.assert_array_equal(records["offset"], -128 * records["levels"].sum(-1))
            out = (records["levels"] * records["scale"][..., None] @ MIXER.T / GROUP).reshape(count, -1)
        outs.append(out)
        np.testing.assert_allclose(out, outs[0][:count], rtol=0, atol=1e-5 * (finish > Finish.ADD))
    assert np.linalg.norm(outs[0] - expected) < 0.025 * np.linalg.norm(expected)


ROWS = np.zeros((2, 16), np.float32)
ADDITION = {"source": ROWS, "out": ROWS, "picks": np.arange(2, dtype=np.int32), "width": 16}


@pytest.mark.parametrize(
    ("shape", "arguments", "cause"),
    [
        ((2, 1), ADDITION | {"picks": np.arange(2)}, "picks of add_rows takes Ints, not an array of int64"),
        ((2, 1), ADDITION | {"source": "rows", "out": 4096}, "out of add_rows takes Floats, not 4096"),
        ((2, 1), ADDITION | {"width": 16.5}, "takes Int, not 16.5"),
        ((2, 1), ADDITION | {"width": ROWS}, "takes Int, not an array"),
        ((2, 1), ADDITION | {"out": ROWS[:, ::2]}, "must be contiguous"),
        ((2, 1), ADDITION | {"widht": 16}, "does not take: widht"),
        ((2, 1), {"source": ROWS, "out": ROWS}, "picks, width"),
        (("rows", 1), ADDITION | {"out": "rows"}, "both as Int and as Floats"),
        ((2, 0), ADDITION, "at least one item"),
        ((-2, 1), ADDITION, "from 0 to"),
        ((4096, 1, 4096), ADDITION, "from 0 to"),
    ],
)
def test_a_call_that_does_not_fit_its_kernel_is_refused_whole(library, shape, arguments, cause):
    program = Program(library)
    with pytest.raises((TypeError, ValueError), match=cause):
        program.add(add_rows, *shape, **arguments)
    assert not len(program.bind({}))


@pytest.mark.parametrize(("count", "cause"), [(21, "an operation holds 20"), (20, "not compiled")])
def test_a_kernel_that_is_too_long_or_not_compiled_is_refused(library, count, cause):
    def stranger():
        pass

    stranger.__annotations__ = {f"number_{index}": Int for index in range(count)}
    with pytest.raises(ValueError, match=cause):
        Program(library).add(stranger, 1, 1, **dict.fromkeys(stranger.__annotations__, 0))


def test_a_value_given_with_a_run_is_checked_too(library):
    program = Program(library)
    program.add(add_rows, 2, 1, **ADDITION | {"out": "sums"})
    with pytest.raises(TypeError, match="sums takes Floats, not an array of float64"):
        Team(library, 1).run(program, {"sums": np.zeros((2, 16))})


@pytest.mark.parametrize("threads", [2, 5, 32])
def test_every_task_runs_once_and_in_order(library, threads):
    team, (program, first, second) = Team(library, threads), counting_program(library, 100)
    for _ in range(100):
        first[:] = second[:] = 0
        team.run(program, {})
        assert (second == 100 * 101 / 2).all()


def test_a_program_finishes_though_no_assistant_ever_wakes(library):
    team, (program, _, second) = Team(library, 4), counting_program(library, 10)
    team.close()
    team.run(program, {})
    assert (second == 10 * 11 / 2).all()


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs each thread's CPU clock")
def test_assistants_sleep_between_programs(library):
    before = set(threading.enumerate())
    team = Team(library, 2)
    (assistant,) = set(threading.enumerate()) - before
    team.run(counting_program(library, 10)[0], {})
    clock = time.pthread_getcpuclockid(assistant.ident)
    readings = [-1, time.clock_gettime_ns(clock)]
    while readings[-1] != readings[-2]:
        assert len(readings) < 100, "the assistant keeps running"
        time.sleep(0.1)
        readings.append(time.clock_gettime_ns(clock))
