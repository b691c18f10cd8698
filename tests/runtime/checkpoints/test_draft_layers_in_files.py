"""Draft layers, with every kind of file that a model comes in."""

import numpy as np
import pytest

from intarsia_runtime.checkpoints.decoder_weights import draft_weights_of, parts_of
from testbed.gguf_files import WITH_MTP, original_of, tiny_gguf
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model
from tests.support import quantised_copies


def assert_same_layers(family, original, tolerance):
    def parts(each):
        layers = each.draft_layers
        found = parts_of(draft_weights_of(layers.spec, each.decoder), layers.draft_weights())
        return {(name, rows.start): tensor.astype(np.float32) for name, rows, tensor in found}

    found, expected = parts(family), parts(original)
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert np.linalg.norm(found[key] - tensor) <= tolerance * np.linalg.norm(tensor), key


@pytest.mark.parametrize("name", WITH_MTP)
def test_from_a_gguf_file(name):
    assert_same_layers(open_model(tiny_gguf(name)), open_model(original_of(name)), 1e-6)


def test_from_a_quantised_checkpoint(tmp_path):
    original = original_of("qwen3_5_mtp")
    quantised = quantised_copies.quantised_copy(original, tmp_path / "model", quantised_copies.fp8)
    assert "mtp.layers.0.self_attn.q_proj.weight" in quantised
    assert_same_layers(open_model(tmp_path / "model"), open_model(original), 0.04)


def test_a_file_may_lack_it():
    assert open_model(tiny_gguf("qwen3_5")).draft_layers is None


def test_an_assistant_fits_gemma_4_from_a_gguf_file_as_it_does_the_original():
    assistant = open_model(tiny_checkpoint("gemma4_assistant"))
    found, expected = (open_model(each("gemma4")) for each in (tiny_gguf, original_of))
    assert assistant.layers_for(found).spec == assistant.layers_for(expected).spec
