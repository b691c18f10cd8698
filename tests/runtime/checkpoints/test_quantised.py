"""Quantised checkpoints are read as their own libraries read them."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.checkpoints.decoder_weights import weight_parts
from intarsia_worker.runners.native.precision import stored_bits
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


@pytest.mark.parametrize(
    ("name", "quantise"),
    [
        ("qwen3_moe", partial(awq, group_size=32)),
        ("qwen3_5_moe", gptq),
        ("gemma3", partial(awq, group_size=32)),
        ("gemma4_moe", partial(compressed, num_bits=4, group_size=32)),
    ],
)
def test_a_mixture_or_a_model_with_a_tower_keeps_its_levels(name, quantise, tmp_path):
    expected = quantised_copy(tiny_checkpoint(name), tmp_path / "model", quantise)
    family, original = open_model(tmp_path / "model"), tiny_family(name)
    found = dict(family.checkpoint.tensors())
    for part, tensor in expected.items():
        np.testing.assert_allclose(found[part], tensor, atol=1e-6, err_msg=part)
    assert family.decoder == original.decoder and list(weight_parts(family))
    _, kept = stored_bits(family.decoder, family.decoder_roundings())
    assert kept >= {"1.qkv", "1.out", "1.gate_up" if name == "gemma3" else "1.experts.gate_up"}


def test_qwen3_vls_stacked_experts_in_fp8(tmp_path):
    """As Qwen publishes them: [experts, inputs, outputs], with a scale for each block."""
    folder = shutil.copytree(
        tiny_checkpoint("qwen3_vl_moe"), tmp_path / "m", ignore=shutil.ignore_patterns("model*")
    )
    tensors, expected = {}, {}
    for shard in tiny_checkpoint("qwen3_vl_moe").glob("*.safetensors"):
        tensors |= load_file(shard)
    for name in [name for name in tensors if ".experts." in name]:
        configs, parts, read = zip(*(fp8(each.float(), (32, 32)) for each in tensors[name]), strict=True)
        for role in ("weight", "weight_scale_inv"):
            tensors[name + role.removeprefix("weight")] = torch.stack([each[role] for each in parts])
        expected[name] = torch.stack(read).numpy()
    save_file(tensors, folder / "model.safetensors")
    whole = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(whole | {"quantization_config": configs[0]}))
    family = open_model(folder)
    found = dict(family.checkpoint.tensors())
    assert expected and list(weight_parts(family))
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, atol=1e-6, err_msg=name)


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
