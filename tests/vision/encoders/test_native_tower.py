import dataclasses
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from threadpoolctl import threadpool_limits

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.checkpoints.tower_weights import TowerWeights
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.models import load_family
from intarsia_runtime.models.tower import build_tower
from intarsia_runtime.models.tower_layers import describe_tower
from intarsia_vision.encoders import ENCODERS, open_encoder
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_vision.encoders.checks import REFERENCE, self_check
from intarsia_vision.encoders.native import NativeEncoder, packing
from intarsia_vision.encoders.native.numpy_tower import NumpyTower
from intarsia_vision.encoders.native.pieces import piece_of
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from tests.runtime.kernels.native_reference import row_errors, worst_row_error
from tests.runtime.models.helpers import embed, open_model, picture, torch_tower
from tests.support import oracle
from tests.support.dequantised import in_int8

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

DISTANCE = 0.08  # of the worst row from fp32, relative to its length
# From an oracle with the kernels' rounded weights. kernels/README.md states these.
MEAN_ROW, WORST_ROW = 0.035, 0.06
WORST_RESAMPLED_ROW = 0.1  # Qwen-VL's rows come out of attention alone, with no residual stream
SIZES = [(161, 184), (1, 1), (20, 700), (330, 270)]
# Published head sizes, and widths that are not whole groups.
RAGGED = {
    "idefics3": {"hidden_size": 144, "intermediate_size": 200, "image_size": 60, "patch_size": 6},
    "qwen2_5_vl": {"hidden_size": 160, "depth": 3, "window_size": 168},
    "qwen3_vl": {"hidden_size": 144, "intermediate_size": 200, "deepstack_visual_indexes": [1]},
}


def opened(folder, threads=1, target=None):
    settings = Settings(model=str(folder), device="cpu", threads=threads)
    family = load_family(settings)
    return family, NativeEncoder(family, settings, None, target)


def numpy_tower(family):
    spec = describe_tower(family)
    tower = NumpyTower(family, spec, TowerWeights(family.checkpoint))
    return lambda inputs: tower.encode(piece_of(spec.patches, inputs))[None]


def edited(name, tmp_path, edit):
    """A copy of a tiny checkpoint. `edit` is given a function that finds a tensor by the end of its name."""
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    shards = {path: load_file(path) for path in folder.glob("*.safetensors")}
    tensors = {name: tensor for shard in shards.values() for name, tensor in shard.items()}
    edit(lambda ending: next(tensor for name, tensor in tensors.items() if name.endswith(ending)))
    for path, shard in shards.items():
        save_file(shard, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)
    return folder


def reconfigured(name, tmp_path, vision=None, **settings):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | settings
    config["vision_config"] |= vision or {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", FAMILIES)
def test_the_description_gives_the_oracles_rows_and_the_kernels_stay_near_them(name):
    family, encoder = opened(tiny_checkpoint(name))
    rounded = in_int8(oracle.load(tiny_checkpoint(name)))
    for size in SIZES:
        expected = oracle.load(tiny_checkpoint(name)).embed(picture(*size))
        np.testing.assert_allclose(embed(family, numpy_tower(family), picture(*size)), expected, atol=2e-4)
        errors = row_errors(embed(family, encoder.run, picture(*size)), rounded.embed(picture(*size)))
        assert errors.mean() < MEAN_ROW, size
        assert errors.max() < (WORST_RESAMPLED_ROW if name == "qwen_vl" else WORST_ROW), size
    assert worst_row_error(embed(family, encoder.run, picture(*size, seed=1)), expected) > 3 * DISTANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", RAGGED)
def test_ragged_shapes_match_torch_whatever_the_threads_the_earlier_pieces_and_the_instruction_set(name):
    folder = tiny_checkpoint(name, vision=RAGGED[name])
    family, encoder = opened(folder)
    sizes = [*family.sample_piece_sizes(), family.sample_piece_sizes()[0][::-1]]
    pieces = [stack_inputs(family, [sample_pixels(*size, seed)]) for seed, size in enumerate(sizes)]
    embeddings = [encoder.run(piece) for piece in pieces]
    threaded = opened(folder, threads=3)[1]
    others = [opened(folder, target=target)[1] for target in host_targets()[1:]]
    for piece, embedding in zip(pieces[::-1], embeddings[::-1], strict=True):
        np.testing.assert_array_equal(threaded.run(piece), embedding)
        expected = torch_tower(family)(piece)
        for actual in (embedding, *(other.run(piece) for other in others)):
            assert worst_row_error(actual, expected) < DISTANCE


def test_the_packed_weights_are_the_same_on_any_number_of_cores(tmp_path):
    wide = tiny_checkpoint("idefics3", vision={"hidden_size": 256, "intermediate_size": 4096})
    family, files = load_family(Settings(model=str(wide))), set()
    for threads in (1, 2, 3):
        with threadpool_limits(threads):
            packing.build(tmp_path, family, describe_tower(family), is_short=False)
        files.add((tmp_path / "weights.bin").read_bytes())
    assert len(files) == 1


def test_two_frames_of_a_patch_have_their_own_weights():
    family, encoder = opened(tiny_checkpoint("qwen3_vl"))
    frames = np.stack([sample_pixels(96, 64, seed) for seed in range(2)])
    forwards, backwards = family.tower_inputs(frames), family.tower_inputs(frames[::-1])
    expected = torch_tower(family)(forwards)
    assert worst_row_error(encoder.run(forwards), expected) < DISTANCE
    assert worst_row_error(encoder.run(backwards), expected) > 3 * DISTANCE


def test_llava_may_keep_its_class_token_and_read_the_last_layer(tmp_path):
    choices = {"vision_feature_select_strategy": "full", "vision_feature_layer": -1}
    family, encoder = opened(reconfigured("llava", tmp_path, **choices))
    inputs = stack_inputs(family, [sample_pixels(84, 84)])
    assert worst_row_error(encoder.run(inputs), torch_tower(family)(inputs)) < DISTANCE


@pytest.mark.parametrize(
    ("vision", "settings"),
    [
        ({}, {"vision_feature_select_strategy": "full", "vision_feature_layer": -1}),
        ({}, {"vision_feature_layer": [-1, 0, 1]}),
        ({"hidden_act": "relu"}, {"projector_hidden_act": "silu"}),
        ({"hidden_act": "gelu_new"}, {"projector_hidden_act": "gelu_fast"}),
    ],
)
def test_torch_gives_the_oracles_rows_for_llavas_other_settings(tmp_path, vision, settings):
    folder = reconfigured("llava", tmp_path, vision, **settings)
    if isinstance(layers := settings.get("vision_feature_layer"), list):
        for path in list(folder.glob("*.safetensors")):
            tensors = {
                name: torch.hstack([tensor.roll(shift, 0) for shift in range(len(layers))])
                if name.endswith("linear_1.weight")
                else tensor
                for name, tensor in load_file(path).items()
            }
            save_file(tensors, path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
    family, image = open_model(folder), picture(100, 90)
    expected = oracle.load(folder).embed(image)
    np.testing.assert_allclose(embed(family, torch_tower(family), image), expected, atol=2e-4)


def test_outliers_in_the_last_blocks_cost_little(tmp_path):
    def plant(tensor):
        # A few patches get thousands in two channels of the stream, and all keys share a large value.
        tensor("blocks.1.mlp.linear_fc1.weight")[7] *= 200
        tensor("blocks.1.mlp.linear_fc1.bias")[7] = -250
        tensor("blocks.1.mlp.linear_fc2.weight")[:, 7] = 0
        tensor("blocks.1.mlp.linear_fc2.weight")[[3, 40], 7] = 50
        tensor("blocks.2.attn.qkv.bias")[64 + 7] = 100

    folder = edited("qwen3_vl", tmp_path, plant)
    family, peaks, units = open_model(folder), [], []
    inputs, tower = stack_inputs(family, [sample_pixels(384, 320)]), build_tower(family)
    _, planted_block, last_block = (layer for layer in tower.layers if hasattr(layer, "attention"))
    planted_block.mlp.up.register_forward_hook(lambda _, x, out: units.append(out[0, :, 7].numpy()))
    last_block.register_forward_pre_hook(lambda _, x: peaks.append(x[0][0].abs().amax(1)))
    expected = tower(*map(torch.from_numpy, inputs.values())).numpy()
    assert peaks[0].max() > 200 * peaks[0].median()
    # The planted unit magnifies any rounding in a patch at its threshold. Every other row must be near.
    at_threshold = (np.abs(units[0]) < 20).reshape(-1, 4).any(1)
    assert at_threshold.mean() < 0.15
    for target in host_targets():
        [errors] = row_errors(opened(folder, target=target)[1].run(inputs), expected)
        assert np.median(errors) < DISTANCE / 2 and np.quantile(errors, 0.95) < 0.065
        assert errors[~at_threshold].max() < 0.09, target.name  # 0.071 on AVX2


def test_outliers_that_int8_cannot_hold_fail_the_self_check_and_another_encoder_serves(tmp_path, monkeypatch):
    def plant(tensor):
        tensor("blocks.2.mlp.linear_fc1.bias")[7] = 3e4  # which drowns its group, and is then ignored
        tensor("blocks.2.mlp.linear_fc2.weight")[:, 7] = 0

    settings = Settings(model=str(edited("qwen3_vl", tmp_path, plant)), device="cpu", threads=1)
    slow_to_export = dataclasses.replace(ENCODERS.table["openvino"], automatic=False)
    monkeypatch.setitem(ENCODERS.table, "openvino", slow_to_export)
    encoder, passed_over = open_encoder(load_family(settings), settings)
    assert encoder.name == "torch" and "self-check differs" in passed_over["native"].reason


def test_one_wrong_row_fails_the_self_check(tmp_path):
    family, encoder = opened(tiny_checkpoint("qwen3_vl"))
    shutil.copy(encoder.artifact / REFERENCE, tmp_path)
    encoder.artifact, run = tmp_path, encoder.run  # where no pass is remembered

    def run_with_a_wrong_row(inputs):
        right = run(inputs)
        wrong = right.copy()
        wrong[0, 5] = 0
        assert np.linalg.norm(wrong - right) < 0.2 * np.linalg.norm(right)  # the whole looks fine
        return wrong

    encoder.run = run_with_a_wrong_row
    with pytest.raises(ConfigError, match=r"by 100\.0% in row 5 of 54"):
        self_check(encoder, family)
    encoder.run = run
    self_check(encoder, family)


def test_the_first_start_imports_no_inference_library(tmp_path):
    for name in ("torch", "transformers", "openvino"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('it was imported')")
    folder = reconfigured("idefics3", tmp_path, never_built=str(tmp_path))
    script = f"""
from intarsia.settings import Settings
from intarsia_runtime.models import load_family
from intarsia_vision.encoders import open_encoder
settings = Settings(model={str(folder)!r}, device="cpu")
encoder = open_encoder(load_family(settings), settings)[0]
print(encoder.name, encoder.artifact)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    name, artifact = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).split()
    shutil.rmtree(artifact)
    assert name == "native"


@pytest.mark.parametrize(
    ("vision", "settings", "cause"),
    [
        ({"hidden_act": "relu"}, {}, "no relu activation"),
        ({"num_attention_heads": 8}, {}, "no heads of 8 values"),
        ({}, {"vision_feature_layer": [-2, -1]}, "one vision_feature_layer"),
    ],
)
def test_what_has_no_kernel_is_left_to_the_next_encoder(tmp_path, vision, settings, cause):
    with pytest.raises(Unsupported, match=cause):
        opened(reconfigured("llava", tmp_path, vision, **settings))


@pytest.mark.parametrize(
    ("vision", "cause"),
    [
        ({"num_hidden_layers": 5}, "lacks the vision tensor .*layers.3"),
        ({"intermediate_size": 64}, "implies"),
    ],
)
def test_weights_that_do_not_fit_the_configuration_are_named(tmp_path, vision, cause):
    with pytest.raises(ConfigError, match=cause):
        opened(reconfigured("llava", tmp_path, vision))
