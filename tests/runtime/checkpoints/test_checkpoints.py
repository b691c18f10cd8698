"""Loading: what is refused, what identifies a model, and what is read."""

import datetime
import json
import pickle
import shutil
import threading
from contextlib import nullcontext
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.model_types import FAMILIES as MODEL_TYPES
from intarsia_runtime.models import load_family
from intarsia_runtime.models.tower import build_tower
from testbed.tiny_models import FAMILIES, parts, tiny_checkpoint
from tests.runtime.models.helpers import embed, open_model, picture, tiny_family, torch_tower
from tests.support import oracle


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_checkpoint("idefics3"), tmp_path / "model")


def edit_config(folder, section=None, **changes):
    config = json.loads((folder / "config.json").read_text())
    (config[section] if section else config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


def decoder_of(family):
    return {name: tensor.astype(np.float32).tobytes() for name, tensor in family.decoder_weights()}


@pytest.mark.parametrize("model_type", ["llava_next", "qwen", None])
def test_an_unknown_architecture_is_refused_with_the_supported_ones(folder, model_type):
    edit_config(folder, model_type=model_type, architectures=["Novel"])
    with pytest.raises(ConfigError, match=f"Novel.*{', '.join(MODEL_TYPES)}"):
        open_model(folder)


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq"])
def test_an_unknown_way_of_quantising_is_refused_by_name(folder, method):
    edit_config(folder, quantization_config={"quant_method": method})
    with pytest.raises(ConfigError, match=f"quantised with {method.upper()}"):
        open_model(folder)


def test_llava_in_its_authors_layout_is_refused_on_its_config_alone(tmp_path):
    config = {"model_type": "llava", "mm_vision_tower": "openai/clip-vit-large-patch14-336"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match="such as llava-hf/"):
        open_model(tmp_path)


def test_a_lora_adapter_is_refused_by_name(tmp_path, folder):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    edit_weights(folder, lambda weights: weights.update({"model.q_proj.lora_A.weight": torch.ones(1)}))
    for model in (tmp_path, folder):
        with pytest.raises(ConfigError, match="LoRA"):
            open_model(model)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "a gemma decoder"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn rope scaling"),
        ({"use_sliding_window": True}, "sliding-window"),
    ],
)
def test_a_decoder_that_would_run_wrongly_is_refused(folder, changes, message):
    edit_config(folder, "text_config", **changes)
    with pytest.raises(ConfigError, match=message):
        open_model(folder)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "cut short"),
        ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("model.safetensors", None, "has no weights"),
        ("config.json", lambda data: data[:-5], "cannot read"),
        ("config.json", None, "no config.json"),
        ("preprocessor_config.json", None, "no preprocessor_config.json"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(folder, file, damage, message):
    path = folder / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ConfigError, match=message):
        open_model(folder)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen_vl"])
def test_a_missing_head_is_not_replaced_by_the_embedding_table(tmp_path, name, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    headless = {key: file for key, file in Checkpoint(folder).weight_map.items() if "lm_head" not in key}
    monkeypatch.setattr(Checkpoint, "weight_map", headless)
    with pytest.raises(ConfigError, match=r"no lm_head\.weight.*tie_word_embeddings: false"):
        open_model(folder)
    edit_config(folder, tie_word_embeddings=True)
    assert open_model(folder).decoder.tied_head


@pytest.mark.parametrize("name", ["idefics3", "llava"])
def test_the_text_config_ties_the_head_only_where_transformers_lets_it(tmp_path, name, monkeypatch):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    edit_config(folder, tie_word_embeddings=False)
    edit_config(folder, "text_config", tie_word_embeddings=True)
    headless = {key: file for key, file in Checkpoint(folder).weight_map.items() if "lm_head" not in key}
    monkeypatch.setattr(Checkpoint, "weight_map", headless)
    is_tied = AutoConfig.from_pretrained(folder).tie_word_embeddings
    with nullcontext() if is_tied else pytest.raises(ConfigError, match="no lm_head"):
        assert open_model(folder).decoder.tied_head


def test_a_missing_shard_is_named(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llava"), tmp_path / "model")
    (folder / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ConfigError, match="lacks model-00002-of-00003"):
        open_model(folder)


def test_a_path_that_does_not_exist_is_not_looked_up(tmp_path):
    with pytest.raises(ConfigError, match="neither a folder nor"):
        open_model(tmp_path / "absent")


def test_a_pickle_that_holds_other_objects_is_not_loaded(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"when": datetime.date(2020, 1, 1)}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match="more than tensors"):
        open_model(folder)


def test_a_tower_with_missing_or_misshapen_weights_is_refused(folder):
    edit_config(folder, "vision_config", intermediate_size=96)
    with pytest.raises(ConfigError, match=r"has the shape .* but config.json implies"):
        build_tower(open_model(folder))
    edit_config(folder, "vision_config", intermediate_size=128, num_hidden_layers=3)
    with pytest.raises(ConfigError, match=r"lacks the vision tensor .*layers\.2"):
        build_tower(open_model(folder))


def test_the_fingerprint_follows_content_and_not_place(folder):
    original = tiny_family("idefics3").checkpoint.fingerprint
    assert open_model(folder).checkpoint.fingerprint == original
    edit_weights(folder, lambda weights: weights["model.vision_model.post_layernorm.bias"][17].add_(1))
    retrained = open_model(folder).checkpoint.fingerprint
    edit_config(folder, "text_config", rope_theta=5.0)
    assert len({original, retrained, open_model(folder).checkpoint.fingerprint}) == 3


def test_a_file_in_the_hubs_cache_has_the_fingerprint_of_its_copy(folder):
    weights, expected = folder / "model.safetensors", Checkpoint(folder).fingerprint
    blob = folder / "blobs" / sha256(weights.read_bytes()).hexdigest()
    blob.parent.mkdir()
    weights.symlink_to(weights.rename(blob))
    assert Checkpoint(folder).fingerprint == expected


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_survives_pickling(name):
    family = tiny_family(name)
    copy = pickle.loads(pickle.dumps(family))
    assert (copy.decoder, copy.plan_image(200, 90, 0, 0)) == (
        family.decoder,
        family.plan_image(200, 90, 0, 0),
    )


@pytest.mark.parametrize("pickled", [False, True])
def test_each_half_loads_without_opening_the_others_shards(folder, pickled):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    stem, suffix = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    files = {
        name: f"{'vision' if 'vision' in name or 'connector' in name else 'text'}.{suffix}"
        for name in weights
    }
    parts.save_json(folder, **{f"{stem}.{suffix}.index": {"weight_map": files}})
    original, image = tiny_family("idefics3"), picture(60, 20)

    def keep_only(half):
        for file in set(files.values()):
            (folder / file).write_bytes(b"unreadable")
        tensors = {name: weights[name] for name in weights if files[name].startswith(half)}
        (torch.save if pickled else save_file)(tensors, folder / f"{half}.{suffix}")
        return open_model(folder)

    assert decoder_of(keep_only("text")) == decoder_of(original)
    ours = embed(original, torch_tower(keep_only("vision")), image)
    np.testing.assert_allclose(ours, embed(original, torch_tower(original), image), atol=1e-5)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_a_fine_tune_saved_by_current_transformers_loads_like_the_published_files(
    tmp_path, name, original_names
):
    reference, original, image = oracle.load(tiny_checkpoint(name)), tiny_family(name), picture(100, 70)
    reference.network.save_pretrained(tmp_path, save_original_format=original_names)
    reference.tokenizer.save_pretrained(tmp_path)
    parts.save_json(
        tmp_path, processor_config={"image_processor": reference.processor.image_processor.to_dict()}
    )
    saved = open_model(tmp_path)
    assert (saved.decoder, saved.stop_token_ids) == (original.decoder, original.stop_token_ids)
    assert saved.plan_image(3000, 2000, 2, 0) == original.plan_image(3000, 2000, 2, 0)
    assert np.array_equal(saved.rotary(3, []).frequency_axes, original.rotary(3, []).frequency_axes)
    assert decoder_of(saved) == decoder_of(original)
    np.testing.assert_allclose(embed(saved, torch_tower(saved), image), reference.embed(image), atol=2e-4)


def test_a_folder_of_openvino_ir_has_a_family_but_no_tensors(folder):
    (folder / "model.safetensors").rename(folder / "openvino_language_model.bin")
    (folder / "openvino_language_model.xml").write_text("<net/>")
    family = open_model(folder)
    assert family.decoder == tiny_family("idefics3").decoder
    assert family.checkpoint.fingerprint != tiny_family("idefics3").checkpoint.fingerprint
    with pytest.raises(ConfigError, match="only OpenVINO IR"):
        next(family.decoder_weights())


class _Refusal(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_error(404)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_cached_model_needs_no_hub_and_an_unknown_one_is_a_clear_error(monkeypatch):
    load_family(ModelSettings())
    with ThreadingHTTPServer(("127.0.0.1", 0), _Refusal) as hub:
        hub.paths = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        try:
            assert load_family(ModelSettings()).name == "idefics3" and not hub.paths
            with pytest.raises(
                ConfigError, match="cannot download the model example/absent: the hub answered 404"
            ):
                open_model("example/absent")
            assert hub.paths
        finally:
            hub.shutdown()
