"""Each runner follows the decoder's list of layers, and does not repeat the first."""

from dataclasses import replace

import pytest

from intarsia.settings import Settings
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.models.layers import RmsNorm, SwiGlu
from intarsia_worker.runners import open_runner
from testbed.random_decoder import Driver, Stream
from tests.runtime.kernels.native_reference import Prompt, RandomDecoder, reference_logits, worst_row_error
from tests.support.dequantised import DequantisedFamily

needs_kernels = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")


@pytest.mark.parametrize(
    ("backend", "precision", "tolerance"),
    [
        pytest.param("native", "int8", 0.03, marks=needs_kernels),
        ("torch", "fp32", 1e-4),
        pytest.param("openvino", "fp32", 1e-4, marks=pytest.mark.slow),
    ],
)
def test_layers_may_differ_in_their_mlps_and_norms(backend, precision, tolerance):
    family = RandomDecoder(qk_norm=True)
    family.checkpoint.holds_only_ir = False
    first = family.decoder.layers[0]
    layers = (
        first,
        replace(first, mlp=SwiGlu(700), mixer_norm=RmsNorm(4.0)),
        replace(first, mlp=SwiGlu(40), mlp_norm=RmsNorm(9.0)),
    )
    spec = family.decoder = replace(family.decoder, layers=layers, norm=RmsNorm(2.0))
    stream = Stream.random(spec, 40, 0)
    expected = reference_logits(
        DequantisedFamily(family, precision) if backend == "native" else family,
        Prompt(stream.token_ids, [], stream.features[:0], stream.angles, stream.scales, []),
    )
    settings = Settings(device="cpu", backend=backend, precision=precision, kv_cache_mb=16)
    driver = Driver(open_runner(family, settings))
    assert worst_row_error(driver.run((stream, 39)), expected[:39]) < tolerance
    assert worst_row_error(driver.run((stream, 1)), expected[39:]) < tolerance
