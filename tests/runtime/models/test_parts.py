"""A model is a tower, a decoder, or both, and each service needs only its own part."""

import json
import subprocess
import sys
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
from PIL.Image import Resampling
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import intarsia_vision.service
import intarsia_worker.service
from intarsia.errors import ConfigError, InvalidRequest
from intarsia.tensors import array_from_tensor
from intarsia.v1.vision_pb2 import InfoRequest, ResolveRequest
from intarsia_runtime.model_types import FAMILIES
from intarsia_runtime.models import load_family, model_fingerprint
from intarsia_runtime.models.base import ImagePlan, PiecePlan, Resize, TowerFamily
from intarsia_runtime.models.tower_layers import Merger, Patches, TowerSpec, linear, mlp
from intarsia_runtime.tokenizers import load_tokenizer
from testbed import vision
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import picture, png

SIDE, WIDTH = 4, 32  # one patch of this many pixels a side becomes one row of this many values
SHAPES = {"patch": (WIDTH, 3, SIDE, SIDE), "up": (WIDTH, WIDTH), "down": (WIDTH, WIDTH)}
_random = np.random.default_rng(0)
WEIGHTS = {f"{name}.weight": _random.normal(0, 0.2, shape).astype("f") for name, shape in SHAPES.items()}
WEIGHTS |= {f"{name}.bias": np.zeros(WIDTH, "f") for name in SHAPES}


class OnlyTower(TowerFamily):
    name = "only_tower"
    embedding_width = WIDTH
    pixel_mean = pixel_std = (0.5, 0.5, 0.5)
    tower_axes: ClassVar = {"pixels": {0: "batch"}}

    def plan_image(self, width, height, detail, max_pixels):
        return ImagePlan((), (PiecePlan(0, 1, (Resize(SIDE, SIDE, Resampling.BICUBIC),)),), (1, 1))

    def tower_inputs(self, pixels):
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self):
        return [(SIDE, SIDE)]


def describe(family):
    head = Merger(None, mlp("up", "down", WIDTH, WIDTH, "relu"))
    return TowerSpec(Patches(linear("patch", WIDTH, 3 * SIDE**2), SIDE, side=1), (head,))


@pytest.fixture
def only_tower(tmp_path, monkeypatch):
    """The folder of a model with no decoder and no chat template, whose vocabulary is WordPiece."""
    monkeypatch.setitem(sys.modules, "only_tower", SimpleNamespace(Facts=OnlyTower))
    description = SimpleNamespace(describe=describe)
    monkeypatch.setitem(sys.modules, "intarsia_runtime.models.only_tower.description", description)
    monkeypatch.setitem(FAMILIES, "only_tower", "only_tower:Facts")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "only_tower"}))
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    words = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1, "dog": 2, "##s": 3}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(vision, "tiny_checkpoint", lambda folder: folder)
    return tmp_path


async def test_the_vision_service_embeds_with_no_decoder(only_tower, redis_url):
    image = picture(SIDE, SIDE)
    pixels = np.asarray(image).transpose(2, 0, 1).ravel() / 127.5 - 1
    patch = WEIGHTS["patch.weight"].reshape(WIDTH, -1) @ pixels
    expected = WEIGHTS["down.weight"] @ np.maximum(WEIGHTS["up.weight"] @ patch, 0)

    async with vision.running_service(redis_url, only_tower, encoder="torch") as service:
        (embedded,) = await service.embed(png(image), include_tensors=True)
        np.testing.assert_allclose(array_from_tensor(embedded.pieces[0].tensor), [expected], atol=1e-2)
        assert (await service.stub.Info(InfoRequest())).embedding_width == WIDTH
        with pytest.raises(InvalidRequest, match="has no decoder"):
            await service.finish(service.stub.Resolve(ResolveRequest(token_ids=[1])))


def test_a_model_with_no_decoder_has_a_tokenizer_and_a_fingerprint(only_tower):
    family = load_family(vision.tiny_settings(only_tower))
    assert load_tokenizer(family).encode_text("a dogs") == [1, 2, 3]
    assert len(model_fingerprint(family)) == 64


async def test_a_worker_refuses_a_model_with_no_decoder(only_tower, redis_url):
    with pytest.raises(ConfigError, match="has no decoder"):
        await intarsia_worker.service.serve(vision.tiny_settings(only_tower, redis_url=redis_url))


async def test_an_encoder_refuses_a_model_with_no_tower(redis_url):
    with pytest.raises(ConfigError, match="reads only text"):
        await intarsia_vision.service.serve(vision.tiny_settings("llama", redis_url=redis_url))


def test_tokenising_loads_no_grammar_library_and_no_template_engine():
    program = """
import sys
from intarsia.settings.model import ModelSettings
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
for model in sys.argv[1:]:
    assert load_tokenizer(load_family(ModelSettings(model=model))).encode_text("a dog")
assert not sys.modules.keys() & {"llguidance", "jinja2", "intarsia_worker"}
"""
    subprocess.run([sys.executable, "-c", program, *map(tiny_checkpoint, ("llava", "qwen_vl"))], check=True)
