"""Folders exported by the real Optimum, which needs an environment of its own (see CONTRIBUTING.md)."""

import dataclasses
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.models import load_family
from intarsia_vision.encoders import open_encoder
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_worker.runners import open_runner
from testbed.random_decoder import Driver, Stream
from testbed.tiny_models import tiny_checkpoint

OPTIMUM_PYTHON = os.environ.get("OPTIMUM_PYTHON")
FAMILIES = ("idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not OPTIMUM_PYTHON, reason="set OPTIMUM_PYTHON to a Python that has optimum-intel"),
]


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("optimum")
    script = Path(__file__).parents[2] / "support" / "optimum_export.py"
    pairs = [path for name in FAMILIES for path in (tiny_checkpoint(name), folder / name)]
    pairs += [tiny_checkpoint("idefics3"), folder / "int8"]
    subprocess.run([OPTIMUM_PYTHON, "-P", script, *pairs], check=True)
    return folder


@pytest.fixture
def opened(exports_in_process):
    def load(folder, **values):
        defaults = {"precision": "fp32", "device": "cpu"}
        settings = load_settings(model=str(folder), **defaults | values)
        return load_family(settings), settings

    return load


def answer(family, settings):
    """Greedy tokens and their logits, after a prompt with an image of 4 x 6 rows, in two chunks."""
    driver, stream = Driver(open_runner(family, settings)), Stream.random(family.decoder, 70, 0, range(5, 29))
    layout = ImageLayout(grid_rows=4, grid_columns=6)
    layout.pieces.add(position=5)
    rotary = family.rotary(70, [layout])
    stream.angles = rotary.prompt_positions[rotary.frequency_axes].T.astype(np.float32) * rotary.frequencies
    stream.scales[:] = 1
    rows = []
    for count in (20, 30, *[1] * 19):
        positions = rotary.prompt_positions[:, stream.past : stream.past + count]
        batch = dataclasses.replace(
            driver.batch((stream, count), logit_rows=[count - 1]), positions=positions
        )
        rows.append(driver.runner.logits(batch)[0].copy())
        if stream.past >= 50:
            stream.token_ids[stream.past] = rows[-1].argmax()
    return stream.token_ids[50:].tolist(), np.array(rows)


@pytest.mark.parametrize("name", FAMILIES)
def test_optimums_decoder_answers_as_the_projects_export_does(name, exports, opened):
    tokens, logits = answer(*opened(exports / name))
    expected_tokens, expected_logits = answer(*opened(tiny_checkpoint(name), backend="openvino"))
    assert tokens == expected_tokens
    np.testing.assert_allclose(logits, expected_logits, atol=2e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_optimums_tower_embeds_as_torch_does(name, exports, opened):
    family, settings = opened(exports / name)
    encoder, _ = open_encoder(family, settings)
    reference, _ = open_encoder(*opened(tiny_checkpoint(name), encoder="torch"))
    for size in family.sample_piece_sizes():
        count = 2 if "pixels" in family.tower_axes else 1
        inputs = stack_inputs(family, [sample_pixels(*size, seed) for seed in range(count)])
        np.testing.assert_allclose(encoder.run(inputs), reference.run(inputs), atol=2e-3)


def test_a_compressed_export_is_used_as_it_is(exports, opened):
    family, settings = opened(exports / "int8", precision="auto")
    encoder, _ = open_encoder(family, settings)
    assert open_runner(family, settings).precision == encoder.precision == "int8"
    prompt_logits = answer(family, settings)[1][:2]
    expected = answer(*opened(exports / "idefics3"))[1][:2]
    assert np.linalg.norm(prompt_logits - expected) < 0.1 * np.linalg.norm(expected)


def test_a_precision_that_cannot_apply_gives_a_warning(exports, opened, caplog):
    runner = open_runner(*opened(exports / "idefics3", precision="int4"))
    assert runner.name == "openvino" and runner.precision != "int4"
    assert "--precision int4 does not apply" in caplog.text


def test_other_back_ends_and_damaged_files_are_refused(exports, opened, tmp_path):
    with pytest.raises(ConfigError, match="holds OpenVINO IR; use --backend openvino"):
        open_runner(*opened(exports / "idefics3", backend="torch"))
    folder = shutil.copytree(exports / "idefics3", tmp_path / "cut")
    (folder / "openvino_language_model.bin").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="is damaged"):
        open_runner(*opened(folder))
