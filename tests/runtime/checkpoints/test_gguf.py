"""GGUF files from llama.cpp's converter give the model that they were made from."""

import json
import re
import shutil
import threading
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia.v1.common_pb2 import DETAIL_HIGH
from intarsia_cli.commands.models import models
from intarsia_runtime.checkpoints.decoder_weights import weight_parts
from intarsia_runtime.checkpoints.gguf.source import by_likeness
from intarsia_runtime.checkpoints.peek import is_on_disk, is_text_only
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from testbed import gguf_files
from testbed.building import building_in_process
from testbed.gguf_files import CONVERTED, add_to_ollama, original_of, tiny_gguf
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import embed, expanded_ids, picture, render, tiny_family, torch_tower, turn

IMAGE = picture(200, 130)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    with building_in_process():
        yield tmp_path / "ollama"


@pytest.fixture
def open_model(tmp_path):
    return lambda model: load_family(ModelSettings(model=str(model), cache_dir=tmp_path / "cache"))


def assert_same_model(family, original):
    ours, theirs = ({(n, rows.start): t for n, rows, t in weight_parts(each)} for each in (family, original))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_allclose(ours[name], tensor.astype(np.float32), atol=1e-5, err_msg=str(name))

    def rounded(spec):  # a file has its constants in fp32
        return re.sub(r"\d\.[\d.e-]+|\de-\d+", lambda number: f"{float(number[0]):.3e}", repr(spec))

    assert rounded(family.decoder) == rounded(original.decoder)
    for name in ("frequencies", "frequency_axes"):
        np.testing.assert_allclose(*(getattr(each.rotary(3, []), name) for each in (family, original)), 1e-5)
    assert family.sees_images == original.sees_images
    if family.sees_images:
        size = family.plan_image(*IMAGE.size, DETAIL_HIGH, 0).pieces[0].steps[0]
        image = IMAGE.resize((size.width, size.height))  # the file does not have the least size
        embeddings = (embed(each, torch_tower(each), image) for each in (family, original))
        np.testing.assert_allclose(*embeddings, atol=1e-3)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_is_its_original(name, open_model):
    family, original = open_model(tiny_gguf(name)), open_model(original_of(name))
    assert type(family) is type(original) and family.stop_token_ids >= original.stop_token_ids
    assert_same_model(family, original)
    images = [picture(320, 256)] if family.sees_images else []
    chat = [turn("What is é 猫 in  the 12 pictures?\n\n<|im_end|></s>", *images)]
    if name in ("llama", "llava", "granitemoe"):  # llama.cpp begins a word after each control token
        text = chat[0]["content"][0]["text"]
        assert load_tokenizer(family).encode_text(text) == load_tokenizer(original).encode_text(text)
        assert family.chat_template() == original.chat_template()
    else:
        assert expanded_ids(family, chat) == expanded_ids(original, chat)


def test_llama_3s_frequencies_are_known_by_their_divisors(tmp_path, open_model):
    rope = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled = tiny_checkpoint(
        "llama", text={"rope_scaling": rope | {"original_max_position_embeddings": 8192}}
    )
    expected = open_model(scaled).rotary(1, []).frequencies
    metadata, tensors = gguf_files.read(tiny_gguf("llama"))
    tensors["rope_freqs.weight"] = tiny_family("llama").rotary(1, []).frequencies / expected
    family = open_model(gguf_files.write(tmp_path / "a.gguf", metadata, tensors))
    np.testing.assert_allclose(family.rotary(1, []).frequencies, expected, rtol=1e-5)


def test_any_part_names_a_split_file_and_a_missing_one_is_named(tmp_path, open_model):
    gguf_files.write(tmp_path / "tiny.gguf", *gguf_files.read(tiny_gguf("qwen3")), split_max_tensors=10)
    first, second, third = sorted(tmp_path.glob("tiny-*.gguf"))
    assert_same_model(open_model(second), tiny_family("qwen3"))
    third.unlink()
    with pytest.raises(ConfigError, match=f"cannot read .*{third.name}"):
        open_model(first)
    with pytest.raises(ConfigError, match="one of 3 parts"):
        open_model(first.rename(tmp_path / "renamed.gguf"))


def test_among_many_projectors_a_model_takes_only_its_own(tmp_path, open_model):
    for name in ("idefics3", "qwen2_vl", "qwen3_vl", "qwen3"):
        shutil.copy(tiny_gguf(name), tmp_path / f"{name}-Q4_K_M.gguf")
        for projector in tiny_gguf(name).parent.glob("mmproj*"):
            shutil.copy(projector, tmp_path / f"mmproj-{name}-f16.gguf")
    assert open_model(tmp_path / "qwen3_vl-Q4_K_M.gguf").name == "qwen3_vl"
    assert is_text_only(
        ModelSettings(model=str(tmp_path / "qwen3-Q4_K_M.gguf"), cache_dir=tmp_path / "cache")
    )
    for name in ("qwen3_vl", "idefics3"):
        (tmp_path / f"mmproj-{name}-f16.gguf").unlink()
    assert open_model(tmp_path / "qwen3_vl-Q4_K_M.gguf").name == "qwen3"
    with pytest.raises(
        ConfigError, match=r"needs its projector.*mmproj-qwen2_vl-f16.gguf is another model's"
    ):
        open_model(tmp_path / "idefics3-Q4_K_M.gguf")
    with pytest.raises(ConfigError, match="is a projector"):
        open_model(tmp_path / "mmproj-qwen2_vl-f16.gguf")
    names = [f"mmproj-Qwen3-VL-2B-{each}.gguf" for each in ("Instruct-F16", "Thinking-Q8_0", "Thinking-F16")]
    assert by_likeness(names, "Qwen3-VL-2B-Thinking-Q8_0.gguf") == names[::-1]


@pytest.mark.parametrize(
    ("metadata", "tensor", "message"),
    [
        ({"general.architecture": "mamba"}, None, "architecture is 'mamba'"),
        ({"tokenizer.ggml.pre": "tekken"}, None, "pre-tokenizer 'tekken'"),
        ({"tokenizer.ggml.model": "t5"}, None, "kind 't5'"),
        ({"qwen3.pooling_type": 3}, None, "as an embedder does"),
        ({"qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0}, None, "yarn"),
        ({}, "blk.0.attn_sinks.weight", "dialect of qwen3.*blk.0.attn_sinks.weight"),
        ({}, "blk.0.attn_q.scale", "blk.0.attn_q.scale"),
        ({}, "blk.7.attn_norm.weight", "layers.7.input_layernorm.weight"),
    ],
)
def test_another_dialect_is_refused_by_name(metadata, tensor, message, tmp_path, open_model):
    own, tensors = gguf_files.read(tiny_gguf("qwen3"))
    tensors |= {tensor: np.ones(256, np.float32)} if tensor else {}
    with pytest.raises(ConfigError, match=message):
        list(weight_parts(open_model(gguf_files.write(tmp_path / "a.gguf", own | metadata, tensors))))


@pytest.mark.parametrize("length", [0, 3, 20, 5000, -100])
def test_a_file_that_is_cut_short_is_a_clear_error(length, tmp_path, open_model):
    (tmp_path / "a.gguf").write_bytes(tiny_gguf("qwen3").read_bytes()[:length])
    with pytest.raises(ConfigError, match=r"a\.gguf is (cut short|not a GGUF file)"):
        open_model(tmp_path / "a.gguf")


def as_ollama_converts(name, original, path):
    """One file, with the tower under Transformers' names as Ollama's converter shortens them."""
    metadata, tensors = gguf_files.read(tiny_gguf(name))
    old = metadata["general.architecture"]
    new = "qwen25vl" if name == "qwen2_5_vl" else old
    own = {
        key.replace(f"{old}.", f"{new}.").replace("dimension_sections", "mrope_section"): value
        for key, value in metadata.items()
    }
    del own["tokenizer.chat_template"]
    vision = original.vision | {"image_mean": original.pixel_mean, "image_std": original.pixel_std}
    vision |= {"embedding_length": vision["hidden_size"], "attention.head_count": vision["num_heads"]}
    renames = {"model.visual": "v", "visual": "v", "blocks": "blk", "attn.proj": "attn_out", "_list": ""}
    renames |= {"patch_embed.proj": "patch_embed"} | ({"norm1": "ln1", "norm2": "ln2"} if new != old else {})
    for key, tensor in original.checkpoint.tensors(("visual.", "model.visual.")):
        for theirs, ours in renames.items():
            key = key.replace(theirs, ours)
        tensor = tensor.astype(np.float32)
        if "attn.qkv" in key:
            tensors |= {
                key.replace(".qkv", f"_{k}"): t for k, t in zip("qkv", np.split(tensor, 3), strict=True)
            }
        elif tensor.ndim == 5 and new != old:
            tensors |= {f"v.patch_embd_{frame}.weight": tensor[:, :, frame] for frame in (0, 1)}
        else:
            tensors[key] = tensor.reshape(-1, *tensor.shape[2:]) if tensor.ndim == 5 else tensor
    own |= {f"{new}.vision.{key}": list(v) if isinstance(v, tuple) else v for key, v in vision.items()}
    return gguf_files.write(path, own | {"general.architecture": new}, tensors).read_bytes()


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_ollamas_own_files_have_their_towers_inside(name, store, tmp_path, open_model):
    params = json.dumps({"temperature": 0.5, "top_k": 20, "stop": ["<|im_end|>"]}).encode()
    original = open_model(original_of(name))
    model = as_ollama_converts(name, original, tmp_path / "a.gguf")
    add_to_ollama(store, "qwen-vl:2b", model=model, params=params, system='Say "{{ é }}".'.encode())
    before, family = contents(store), open_model("qwen-vl:2B")
    assert_same_model(family, original)
    assert family.default_sampling == {"temperature": 0.5, "top_k": 20}
    tokenizer = load_tokenizer(family)
    text = b"".join(map(tokenizer.spelling, render(family, [turn("Hi")])[0])).decode()
    assert text.startswith('<|im_start|>system\nSay "{{ é }}".<|im_end|>\n<|im_start|>user\nHi<|im_end|>')
    assert len(render(family, [turn("Hi", IMAGE)])[1]) == 1
    assert family.checkpoint.fingerprint and contents(store) == before


def test_ollamas_models_are_found_listed_and_never_removed(store, tmp_path, open_model):
    model = tiny_gguf("idefics3")
    layers = {"model": model.read_bytes(), "projector": model.with_name("mmproj-F32.gguf").read_bytes()}
    manifest = add_to_ollama(store, "me/smol:latest", "manifests-v2/ollama.com", **layers)
    digest = sha256(manifest.read_bytes()).hexdigest()
    shutil.copy(manifest, store / "blobs" / f"sha256-{digest}")
    children = [
        {"runner": "ollama", "digest": f"sha256:{'0' * 64}"},
        {"runner": "llamacpp", "digest": f"sha256:{digest}"},
    ]
    manifest.write_text(json.dumps({"manifests": children}))
    add_to_ollama(store, "big:cloud")
    add_to_ollama(store, "tuned:1b", model=layers["model"], adapter=b"GGUF")
    assert open_model("me/smol:latest").checkpoint.fingerprint == open_model(model).checkpoint.fingerprint
    for name, message in {
        "big:cloud": "not a GGUF file",
        "tuned:1b": "adapter",
        "smol:2b": "not in Ollama's store.*me/smol:latest.*ollama pull smol:2b",
    }.items():
        with pytest.raises(ConfigError, match=message):
            open_model(name)
    before, cache = contents(store), ["--cache-dir", str(tmp_path / "cache")]
    listed = json.loads(CliRunner().invoke(models, ["list", "--json", *cache], catch_exceptions=False).stdout)
    sizes = {each["name"]: each["weights_bytes"] for each in listed}
    assert sizes["me/smol:latest"] == sum(map(len, layers.values())) and "big:cloud" not in sizes
    assert "which is Ollama's" in CliRunner().invoke(models, ["remove", "me/smol:latest", *cache]).stdout
    assert contents(store) == before


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.paths.append(path)
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                for name, data in files.items()
            ]
            body = json.dumps(listed).encode()
        elif "/api/" in path:
            body = json.dumps(
                {"id": "me/tiny", "sha": "1" * 40, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        else:
            body = files[path.split("/", 5)[5].replace("%2F", "/")]
        self.send_response(200)
        for name, value in {
            "Content-Length": len(body),
            "ETag": sha256(body).hexdigest(),
            "X-Repo-Commit": "1" * 40,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_quant_on_the_hub_is_fetched_with_one_projector_and_then_needs_no_hub(
    tmp_path, monkeypatch, open_model
):
    model = tiny_gguf("idefics3")
    gguf_files.write(tmp_path / "tiny-Q4_K.gguf", *gguf_files.read(model), split_max_tensors=12)
    files = {f"Q4_K/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    files["mmproj-F16.gguf"] = model.with_name("mmproj-F32.gguf").read_bytes()
    others = dict.fromkeys(("tiny-Q4_K_M.gguf", "tiny-UD-Q4_K_XL.gguf", "mmproj-Q8_0.gguf"), b"other")
    settings = ModelSettings(model="me/tiny:q4_k", cache_dir=tmp_path / "cache")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.paths, address = files | others, [], f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        try:
            assert not is_on_disk(settings) and not is_text_only(settings)
            with pytest.raises(ConfigError, match=r"no GGUF file for Q2_K; it has .*tiny-Q4_K_M"):
                open_model("me/tiny:Q2_K")
            assert load_family(settings).decoder == open_model(model).decoder
            assert {path.split("/", 5)[5] for path in hub.paths if "/resolve/" in path} == files.keys()
            hub.paths.clear()
            assert open_model("hf.co/me/tiny:Q4_K").sees_images and is_on_disk(settings) and not hub.paths
        finally:
            hub.shutdown()
