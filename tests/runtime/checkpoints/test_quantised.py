"""Quantised checkpoints are read as their own libraries read them."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.checkpoints.decoder_weights import weight_parts
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model, tiny_family
from tests.support.quantised_copies import awq, compressed, fp8, gptq, quantised_copy

KEPT = Rounding(4, True)
floats = partial(compressed, layout="float-quantized", type="float")
FORMS = {
    "awq": (awq, KEPT),
    "gptq": (gptq, KEPT),
    "gptq in order of activations": (partial(gptq, desc_act=True), Rounding(4, False)),
    "gptq 8 bits by row": (partial(gptq, bits=8, group_size=-1), Rounding(8, True)),
    "fp8": (fp8, Rounding(8)),
    "w4a16": (partial(compressed, num_bits=4, group_size=128), KEPT),
    "w4a16 with zeros": (partial(compressed, num_bits=4, group_size=32, symmetric=False), KEPT),
    "w8a16": (partial(compressed, num_bits=8, strategy="channel"), Rounding(8, True)),
    "w8a8": (partial(compressed, layout="int-quantized", strategy="channel"), Rounding(8, True)),
    "fp8 by tensor": (partial(floats, strategy="tensor"), Rounding(8, True)),
    "fp8 by block": (partial(floats, strategy="block", block_structure=[64, 128]), Rounding(8, True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_matrices_are_what_the_formats_library_reads(form, tmp_path):
    quantise, rounding = FORMS[form]
    expected = quantised_copy(tiny_checkpoint("qwen2"), tmp_path / "model", quantise)
    family, original = open_model(tmp_path / "model"), tiny_family("qwen2")
    found, plain = dict(family.checkpoint.tensors()), dict(original.checkpoint.tensors())
    assert found.keys() == plain.keys() and len(expected) == 14
    for name, tensor in (plain | expected).items():
        np.testing.assert_allclose(found[name].astype("f"), tensor.astype("f"), atol=1e-6, err_msg=name)
    assert family.decoder == original.decoder and list(weight_parts(family))
    assert family.checkpoint.roundings == dict.fromkeys(expected, rounding)
    assert family.checkpoint.count_parameters() == original.checkpoint.count_parameters()
    assert [name for name, _ in family.checkpoint.tensors(next(iter(expected)))] == [next(iter(expected))]


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("quantise", "changes", "message"),
    [
        (awq, {f"{UP}.qzeros": None}, "up_proj.scales, which is no known form of AWQ"),
        (awq, {f"{UP}.pre_quant_scale": torch.ones(256)}, "pre_quant_scale"),
        (awq, {f"{UP}.scales": torch.ones(3, 256)}, "do not fit"),
        (awq, {"model.layers.1.mlp.act.shift": torch.ones(256)}, "mlp.act.shift, for which its config"),
        (fp8, {f"{UP}.weight_scale_inv": None}, "has no scale"),
        (fp8, {f"{UP}.weight_global_scale": torch.ones(1)}, "weight_global_scale"),
    ],
)
def test_an_unknown_missing_or_left_over_tensor_is_an_error(quantise, changes, message, tmp_path):
    quantised_copy(tiny_checkpoint("qwen2"), tmp_path / "model", quantise)
    file = tmp_path / "model" / "model.safetensors"
    tensors = {name: each.clone() for name, each in (load_file(file) | changes).items() if each is not None}
    save_file(tensors, file)
    with pytest.raises(ConfigError, match=message):
        list(weight_parts(open_model(file.parent)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq", "version": "gemv"}, r"AWQ \(gemv\)"),
        ({"quant_method": "gptq", "bits": 3}, r"GPTQ \(3 bits\)"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"bits": 4, "group_size": 64}, "AN UNNAMED METHOD"),
    ],
)
def test_another_form_is_refused_on_its_config_alone(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "quantization_config": config}))
    with pytest.raises(ConfigError, match=message):
        open_model(tmp_path)
