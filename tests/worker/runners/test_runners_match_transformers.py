import functools

import numpy as np
import pytest

from intarsia.settings import load_settings
from intarsia_worker.runners import open_runner
from testbed.random_decoder import (
    SPECS,
    Driver,
    RandomFamily,
    Stream,
    reference_logits,
    transformers_twin,
)

EXACT = 2e-4


def case(spec, backend, precision, tolerance, *, static=False, marks=(), **settings):
    name = "-".join([spec, backend, precision, *map(str, settings.values()), *["static"] * static])
    settings = {"device": "cpu", "backend": backend, "precision": precision, **settings}
    return pytest.param((spec, tuple(settings.items()), static, tolerance), id=name, marks=marks)


ON_HARDWARE = {"marks": [pytest.mark.gpu]}
CASES = [
    *(case(spec, backend, "fp32", EXACT) for spec in SPECS for backend in ("torch", "openvino")),
    case("deepstack", "torch", "fp32", EXACT, static=True),
    case("grouped", "torch", "bf16", 0.08),
    case("grouped", "torch", "fp16", 0.02),
    case("grouped", "openvino", "fp32", 0.005, kv_precision="f16"),
    case("grouped", "openvino", "fp32", 0.05, kv_precision="u8"),
    case("grouped", "openvino", "fp16", 0.08),
    case("biased", "openvino", "bf16", 0.08),
    case("deepstack", "openvino", "int8", 0.1),
    case("biased", "openvino", "int4", 0.8),
    # From the same rounded weights. The worst row is 0.09 off on AVX2, and 0.06 with VNNI.
    *(case(spec, "native", precision, 0.12) for spec in SPECS for precision in ("int8", "int4")),
    *(
        case(spec, "torch", precision, tolerance, device=device, graphs=graphs, **ON_HARDWARE)
        for device in ("cuda", "xpu", "kunlun")
        for spec, precision, tolerance, graphs in [
            ("grouped", "fp32", 1e-3, False),
            ("grouped", "fp32", 1e-3, True),
            ("biased", "fp16", 0.02, True),
            ("deepstack", "auto", 0.1, True),
        ]
    ),
    case("grouped", "openvino", "fp16", 0.08, openvino_device="GPU", **ON_HARDWARE),
    case("deepstack", "openvino", "int8", 0.15, openvino_device="GPU", **ON_HARDWARE),
]


@functools.cache
def twin_of(spec, native_precision):
    """For the native kernels, it has their rounded weights."""
    family = RandomFamily(SPECS[spec])
    if native_precision:
        from tests.support.dequantised import DequantisedFamily  # late, since the GPU check has no LLVM

        family = DequantisedFamily(family, native_precision)
    return transformers_twin(family)


@functools.cache
def runner_of(spec, settings, static):
    runner = open_runner(RandomFamily(SPECS[spec]), load_settings(kv_cache_mb=32, **dict(settings)))
    if static:
        runner.use_static_decode()
    return runner


class Bench(Driver):
    def __init__(self, runner, spec, tolerance):
        super().__init__(runner)
        self.spec, self.tolerance = SPECS[spec], tolerance
        self.twin = twin_of(spec, runner.precision if runner.name == "native" else None)

    def stream(self, length, seed, image=range(0)):
        return Stream.random(self.spec, length, seed, image)

    def check(self, *chunks, logit_rows=None):
        expected = np.concatenate([reference_logits(self.twin, s)[s.past : s.past + n] for s, n in chunks])
        if logit_rows is not None:
            expected = expected[logit_rows]
        actual = self.run(*chunks, logit_rows=logit_rows)
        assert actual.shape == expected.shape and actual.dtype == np.float32
        errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert (errors < self.tolerance).all(), errors.max()


@pytest.fixture(params=CASES)
def bench(request, needs_device, exports_in_process):
    spec, settings, static, tolerance = request.param
    needs_device(**dict(settings))
    return Bench(runner_of(spec, settings, static), spec, tolerance)


def test_any_chunks_give_the_logits_of_one_pass(bench):
    bench.check((bench.stream(150, 0, image=range(10, 50)), 150))
    stream = bench.stream(300, 1, image=range(10, 50))
    for count in (1, 19, 12, 1, 31, 65, 1, 1, 125, 1, 1, 42):  # some end inside the image, or with a block
        bench.check((stream, count))


def test_prefill_and_decode_share_a_step(bench):
    first, second, third = bench.stream(120, 2), bench.stream(70, 3, range(5, 40)), bench.stream(12, 4)
    bench.check((first, 100), (second, 7))
    bench.check((second, 50), (first, 1), (third, 1), logit_rows=[49, 50, 51])
    bench.check((third, 1), (first, 1), (second, 1))
    bench.check((first, 5), (third, 5), (second, 1), logit_rows=[0, 1, 4, 9, 10])
    bench.check((second, 1))


def test_shared_blocks_are_only_read(bench):
    owner = bench.stream(100, 5, image=range(20, 70))
    bench.check((owner, 70))
    borrower = owner.continued_by(bench.stream(100, 6), after=64)
    borrower.blocks, borrower.past = owner.blocks[: 64 // bench.runner.block_size], 64
    bench.check((borrower, 20), (owner, 1))
    bench.check((owner, 20), (borrower, 1))


def test_rejected_tokens_leave_no_trace(bench):
    stream = bench.stream(60, 7)
    bench.check((stream, 27))
    for accepted in (0, 2, 1, 3, 0):
        kept = stream.past + accepted
        draft = stream.continued_by(bench.stream(60, 8, image=range(60)), after=kept)
        draft.blocks, draft.past = stream.blocks, stream.past
        bench.run((draft, 6))
        stream.past = kept
        bench.check((stream, 1))


def test_a_step_with_no_logit_rows_still_fills_the_pool(bench):
    stream = bench.stream(50, 9)
    bench.check((stream, 40), logit_rows=[])
    bench.check((stream, 1), logit_rows=[])
    bench.check((stream, 9), logit_rows=[8])


def test_nan_from_one_sequence_reaches_no_other(bench):
    broken, neighbour, heir = bench.stream(64, 10, range(64)), bench.stream(64, 11), bench.stream(64, 12)
    broken.features[:] = np.nan
    bench.check((neighbour, 64), (broken, 64), logit_rows=list(range(64)))
    heir.blocks, neighbour.past = broken.blocks, 60
    bench.check((heir, 5))
    bench.check((heir, 1), (neighbour, 1))
    bench.check((heir, 30))
    bench.check((heir, 1))
