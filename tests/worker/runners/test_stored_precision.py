"""A quantised checkpoint runs natively at its own precision."""

import numpy as np
import pytest

from intarsia.settings import load_settings
from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.checkpoints.decoder_weights import weights_of
from intarsia_runtime.models import load_family
from intarsia_worker.runners import open_runner
from intarsia_worker.runners.native.precision import STORED, stored_bits
from testbed import gguf_files
from testbed.building import building_in_process
from testbed.random_decoder import Driver
from tests.runtime.models.helpers import tiny_family
from tests.worker.runners.test_families_by_their_layers import errors, logits_in_chunks, needs_kernels, text


def test_levels_are_kept_where_they_can_be_and_other_matrices_get_more_bits():
    spec = tiny_family("qwen3").decoder
    roundings = {part: Rounding(4, True) for weight in weights_of(spec).values() for part in weight.parts}
    roundings["layers.0.self_attn.v_proj.weight"], roundings["layers.0.mlp.down_proj.weight"] = (
        Rounding(6),
        Rounding(3),
    )
    del roundings["layers.1.mlp.up_proj.weight"]
    bits, kept = stored_bits(spec, roundings)
    assert {name: bits[name] for name in kept} == dict.fromkeys(
        ("0.out", "0.gate_up", "1.qkv", "1.out", "1.down"), 4
    )
    others = {name: bits[name] for name in bits.keys() - kept}
    assert others == {"0.qkv": 7, "0.down": 5, "1.gate_up": 8, "head": 6, "embedding": 6}


def test_a_finer_shared_expert_does_not_widen_the_others():
    spec = tiny_family("qwen3_5_moe").decoder
    parts = (part for weight in weights_of(spec).values() for part in weight.parts)
    bits, kept = stored_bits(spec, {part: Rounding(4, True) for part in parts if ".experts." in part})
    assert {name: bits[name] for name in kept} == {
        f"{layer}.experts.{name}": 4 for layer in (0, 1) for name in ("gate_up", "down")
    }


@needs_kernels
@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe", "gemma4"])
def test_it_is_far_nearer_to_the_files_weights_than_rounding_them_again(name, tmp_path):
    def driver(backend, precision):
        settings = load_settings(
            model=model, device="cpu", backend=backend, precision=precision, kv_cache_mb=48
        )
        with building_in_process():
            return Driver(open_runner(load_family(settings), settings))

    model = str(gguf_files.quantised_copy(name, tmp_path))
    stored = driver("native", "auto")
    expected, found = (logits_in_chunks(each, name) for each in (driver("torch", "fp32"), stored))
    again = logits_in_chunks(driver("native", "int4"), name)
    assert stored.runner.precision == STORED
    assert np.median(errors(found, expected)) < min(0.08, np.median(errors(again, expected)) / 2.5)
    np.testing.assert_array_equal(driver("native", "auto").run((text(name, 150), 150)), found)
