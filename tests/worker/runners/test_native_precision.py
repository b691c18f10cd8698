import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.checkpoints.decoder_weights import weight_parts, weight_shapes
from intarsia_runtime.kernels.narrow_formats import matrix_type
from intarsia_runtime.models.layers import Experts
from intarsia_worker.runners.native import precision
from intarsia_worker.runners.native.balancing import balance_mlps
from testbed.random_decoder import SPECS, RandomFamily, llama_spec
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model

SMOLLM2 = replace(llama_spec(2048, 8192, 24, 32, 32, 64, tied_head=True), vocab_size=49152)
QWEN3_2B = replace(llama_spec(2048, 6144, 28, 16, 8, 128, tied_head=True), vocab_size=151936)
QWEN3_8B = replace(llama_spec(4096, 12288, 36, 32, 8, 128), vocab_size=151936)


@pytest.mark.parametrize("spec", [SMOLLM2, QWEN3_2B, QWEN3_8B], ids=["smollm2", "2b", "8b"])
def test_int4_takes_no_more_bits_than_q4_k_m(spec):
    shapes = weight_shapes(spec)
    shapes.setdefault("head", shapes["embedding"])
    ours = theirs = 0
    for name, bits in precision.matrix_bits(spec, "int4").items():
        ours += 8 * matrix_type(shapes[name][1], bits).itemsize * shapes[name][0] / 64
        # Q4_K_M has 4.5 bits, but 6.5625 for the head and for half of the layers' `down` and values.
        wide = {
            "head": 1,
            "down": 0.5,
            "qkv": 0.5 * spec.attention.num_kv_heads / sum(spec.attention.qkv_heads),
        }
        theirs += math.prod(shapes[name]) * (4.5 + 2.0625 * wide.get(name.rpartition(".")[2], 0))
    assert 0.95 * theirs < ours <= theirs


@pytest.mark.parametrize(
    ("gib", "wanted", "expected"), [(12, "auto", "int6"), (8, "auto", "int4"), (8, "int8", "int8")]
)
def test_auto_takes_int4_where_nothing_finer_fits_and_says_so(monkeypatch, caplog, gib, wanted, expected):
    monkeypatch.setattr(precision, "memory_limit", lambda: gib * 2**30)
    assert precision.choose_precision(QWEN3_8B, wanted) == expected
    assert ("runs in int4, since int6 would take 5.5 of the 8.0 GiB" in caplog.text) == (expected == "int4")


def test_auto_takes_int6_only_for_a_large_dense_model_that_writes(monkeypatch):
    monkeypatch.setattr(precision, "memory_limit", lambda: 2**40)
    layer = SMOLLM2.layers[0]
    mixture = replace(layer, mlp=Experts(expert=layer.mlp, count=4, num_active=2, renormalised=True))
    assert {precision.choose_precision(spec, "auto") for spec in (SMOLLM2, QWEN3_2B)} == {"int6"}
    for change in ({"layers": (layer,) * 12}, {"layers": (mixture,) * 24}, {"pools": True}):
        assert precision.choose_precision(replace(SMOLLM2, **change), "auto") == "int8", change
    assert precision.choose_precision(SMOLLM2, "auto", {"any": Rounding(8)}) == "int8"


def test_balancing_keeps_an_mlps_output_and_evens_out_its_inner_values():
    parts = [
        (name, rows, t.astype(np.float32)) for name, rows, t in weight_parts(RandomFamily(SPECS["grouped"]))
    ]
    inputs = np.random.default_rng(0).standard_normal((200, 96))

    def mlp(parts):
        gate, up, down = (t for name in ("1.gate_up", "1.down") for found, _, t in parts if found == name)
        inner = np.maximum(inputs @ gate.T, 0) * (inputs @ up.T)
        return inner @ down.T, np.square(inner).mean() * np.square(down).mean()  # as its rounding error goes

    _, up = (tensor for name, _, tensor in parts if name == "1.gate_up")
    (down,) = (tensor for name, _, tensor in parts if name == "1.down")
    up[:3] *= 12
    down[:, 3:6] *= 12
    up[6], down[:, 7] = 0, 0
    balanced = list(balance_mlps(reversed(parts)))
    assert sorted((name, rows.start) for name, rows, _ in balanced) == sorted(
        (n, r.start) for n, r, _ in parts
    )
    np.testing.assert_allclose(mlp(balanced)[0], mlp(parts)[0], atol=1e-4)
    assert mlp(balanced)[1] < mlp(parts)[1] / 4


def test_balancing_holds_one_layer_though_the_shards_are_sorted_by_size(tmp_path):
    """As Qwen3.5's are, with every norm in the last."""
    folder, tensors = shutil.copytree(tiny_checkpoint("qwen3_5"), tmp_path / "model"), {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    files = {name: f"{1 + (tensor.ndim == 1)}.safetensors" for name, tensor in tensors.items()}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    read = []
    parts = (read.append(part[0]) or part for part in weight_parts(open_model(folder)))
    held = [len(read) - given for given, _ in enumerate(balance_mlps(parts))]
    assert (max(held), len(held)) == (4, len(read))
