"""Stored embeddings and journals are found by these values, which release 454d308 computed."""

from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from intarsia.settings import load_settings
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models import load_family, model_fingerprint
from intarsia_vision.resolving.files import FileReader
from testbed.tiny_models import tiny_checkpoint

# The start of the model's fingerprint, and the end of its last piece's key.
RELEASED = {
    "idefics3": ("f11b8c1a74b27ace", "ab8cbf925a53198f"),
    "smolvlm": ("f11b8c1a74b27ace", "ab8cbf925a53198f"),
    "llava": ("5b33e9b6d893eed1", "6b8fc49d3edacb34"),
    "qwen_vl": ("8501cd735ad47a50", "bc8690e51202b1d6"),
    "qwen2_vl": ("edcac838c3abd2cf", "68e727721af8b535"),
    "qwen2_5_vl": ("edcac838c3abd2cf", "116f21446bf81cac"),
    "qwen3_vl": ("edcac838c3abd2cf", "a84df5a9e0e564cc"),
    "qwen3_5": ("edcac838c3abd2cf", "de0a6f4955025ccd"),
    "llama": ("76fb8e14054b5ae7", None),
    "qwen2": ("30c0eb6e76196e6b", None),
    "qwen3": ("30c0eb6e76196e6b", None),
}


async def stored_values(name):
    settings = load_settings(model=str(tiny_checkpoint(name)))
    family = load_family(settings)
    family.checkpoint.fingerprint = "weights"  # a tiny checkpoint's bytes follow the libraries' versions
    if not family.sees_images:
        return model_fingerprint(family)[:16], None
    reader = FileReader(family, settings, None, None, None)
    page = SimpleNamespace(width=300, height=200, pixel_hash="pixels")
    keys = reader._plan(page, ImageSource(detail=DETAIL_HIGH), "fp32").keys
    await reader.close()
    return model_fingerprint(family)[:16], keys[-1][-16:]


def small_checkpoint(folder):
    (folder / "config.json").write_text('{"model_type": "llava"}')
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    save_file({"weight": np.arange(6, dtype=np.float32)}, folder / "model.safetensors")
    return Checkpoint(folder, folder / "digests")


@pytest.mark.parametrize("name", RELEASED)
async def test_a_family_keeps_its_fingerprint_and_its_embeddings_keys(name):
    assert await stored_values(name) == RELEASED[name]


def test_a_checkpoint_keeps_its_fingerprint(tmp_path):
    assert (
        small_checkpoint(tmp_path).tower_fingerprint
        == "a8f979d95c06cdba2eefd9b497a9e86d3016ea1fb4a8f8658a3b501719fa70ad"
    )
