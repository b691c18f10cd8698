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
from intarsia_runtime.checkpoints.gguf.reader import GgufFile
from intarsia_runtime.checkpoints.gguf.source import by_likeness
from intarsia_runtime.checkpoints.gguf.vocabulary import Vocabulary
from intarsia_runtime.checkpoints.peek import is_on_disk, is_text_only
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from testbed import gguf_files, ollama_files
from testbed.building import building_in_process
from testbed.gguf_files import CONVERTED, add_to_ollama, original_of, tiny_gguf
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import embed, expanded_ids, picture, render, tiny_family, torch_tower, turn

IMAGE = picture(200, 130)
TEXT = "What is é 猫 in  the 12   pictures?\n\n<|im_end|></s><start_of_turn><channel|>"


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
        family._budget = original._budget = 70  # Gemma 4's; a file means the published one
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
    chat = [turn(TEXT, *images)]
    if name in ("llama", "llava", "granitemoe"):  # llama.cpp begins a word after each control token
        text = chat[0]["content"][0]["text"]
        assert load_tokenizer(family).encode_text(text) == load_tokenizer(original).encode_text(text)
        assert family.chat_template() == original.chat_template()
    else:
        assert expanded_ids(family, chat) == expanded_ids(original, chat)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "qwen3_5_moe"])
def test_without_its_projector_a_model_reads_text_and_a_broken_one_is_an_error(
    name, tmp_path, open_model, caplog
):
    model, original = shutil.copy(tiny_gguf(name), tmp_path), open_model(original_of(name))
    shutil.copy(tiny_gguf("qwen2_vl").with_name("mmproj-F32.gguf"), tmp_path)
    family = open_model(model)
    assert not family.sees_images and "no projector fits it: mmproj-F32.gguf is another" in caplog.text
    assert len(list(weight_parts(family))) == len(list(weight_parts(original)))
    (tmp_path / "mmproj-F32.gguf").write_bytes(
        tiny_gguf(name).with_name("mmproj-F32.gguf").read_bytes()[:-99]
    )
    with pytest.raises(ConfigError, match=r"mmproj-F32\.gguf is cut short"):
        open_model(model)


def test_gemma_4s_tower_for_sound_is_left_out_and_a_huge_table_is_mapped(tmp_path, open_model, monkeypatch):
    model = gguf_files.quantised_copy("gemma4", tmp_path)
    metadata, tensors = gguf_files.read(projector := next(tmp_path.glob("mmproj*")))
    sound = dict.fromkeys(("a.blk.0.attn_q.weight", "mm.a.input_projection.weight"), np.ones((2, 2), "f4"))
    gguf_files.write(projector, metadata | {"clip.audio.projector_type": "gemma4a"}, tensors | sound)
    checkpoint = open_model(model).checkpoint
    held = dict(checkpoint.tensors("model.language_model.embed"))
    monkeypatch.setattr("intarsia_runtime.checkpoints.gguf.checkpoint._MOST_HELD_VALUES", 1000)
    assert len(held) == 2
    for name, table in checkpoint.tensors("model.language_model.embed"):
        assert isinstance(table, np.memmap)
        np.testing.assert_array_equal(table, held[name].astype(np.float16))


def test_gemma_4s_real_vocabulary_splits_text_as_its_own_tokenizer_does():
    path = gguf_files.llama_cpp() / "models" / "ggml-vocab-gemma-4.gguf"
    vocabulary = Vocabulary(GgufFile([path]).section("tokenizer.ggml."), "gemma4", 262144)
    texts, expected = (path.with_suffix(f".gguf.{kind}").read_text() for kind in ("inp", "out"))
    found = vocabulary.tokenizer().encode_batch(texts.split("\n__ggml_vocab_test__\n"), False, False)
    assert [each.ids for each in found] == [[*map(int, line.split())] for line in expected.splitlines()]
    assert vocabulary.end_ids(()) == [1, 50, 106]


def test_a_damaged_header_is_refused_or_harmless(tmp_path, open_model):
    whole, random = tiny_gguf("gemma4_moe").read_bytes(), np.random.default_rng(0)
    end_of_list = whole.rindex(b".weight", 0, 50_000)
    places = [*random.integers(4, 1600, 14), *random.integers(end_of_list - 2000, end_of_list, 6)]
    refused = 0
    for place in places:
        (tmp_path / "a.gguf").write_bytes(whole[:place] + random.bytes(2) + whole[place + 2 :])
        try:
            list(weight_parts(open_model(tmp_path / "a.gguf")))
        except ConfigError:
            refused += 1
    assert refused > len(places) / 2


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


def test_a_projector_that_fits_but_has_another_models_name_is_pointed_out(tmp_path, open_model, caplog):
    model = shutil.copy(tiny_gguf("idefics3"), tmp_path / "granite-docling-Q4_K_M.gguf")
    projector = tiny_gguf("idefics3").with_name("mmproj-F32.gguf")
    shutil.copy(projector, tmp_path / "mmproj-SmolVLM-Q8_0.gguf")
    assert open_model(model).sees_images and "mmproj-SmolVLM-Q8_0.gguf, which fits it but" in caplog.text
    caplog.clear()
    shutil.copy(projector, tmp_path / "mmproj-model-f16.gguf")
    assert open_model(model).sees_images and not caplog.text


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


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


@pytest.fixture
def created(conda_forge):
    return lambda name: ollama_files.created(name, conda_forge(ollama_files.PACKAGE))


def renderer(name):
    return json.dumps({"model_format": "gguf", "renderer": name}).encode()


def spelt(family, chat):
    return b"".join(map(load_tokenizer(family).spelling, render(family, chat)[0])).decode()


@pytest.mark.parametrize("name", ollama_files.CREATED)
def test_ollamas_own_files_have_their_towers_inside(name, created, store, open_model):
    params = json.dumps({"temperature": 0.5, "top_k": 20, "stop": ["<|im_end|>"]}).encode()
    layers = {"config": renderer("qwen3-vl-instruct")} if name.startswith("qwen3_vl") else {}
    layers |= {"model": created(name).read_bytes(), "params": params, "system": 'Say "{{ é }}".'.encode()}
    add_to_ollama(store, "own:2b", **layers)
    before, family, original = contents(store), open_model("own:2B"), open_model(ollama_files.source_of(name))
    assert_same_model(family, original)
    assert family.default_sampling == {"temperature": 0.5, "top_k": 20}
    assert family.stop_token_ids >= original.stop_token_ids
    ours, theirs = load_tokenizer(family), load_tokenizer(original)
    assert ours.encode_text(TEXT) == theirs.encode_text(TEXT) and ours.leading_ids == theirs.leading_ids
    assert 'Say "{{ é }}".' in spelt(family, [turn("Hi")])
    assert not family.sees_images or len(render(family, [turn("Hi", IMAGE)])[1]) == 1
    assert family.checkpoint.fingerprint and contents(store) == before


def test_ollamas_gemma_3_as_its_library_has_it(created, store, tmp_path, open_model):
    """With a cap that the model lacks, and one token more than it has rows."""
    metadata, tensors = gguf_files.read(created("gemma3"))
    tokens = metadata["tokenizer.ggml.tokens"]
    metadata |= {"gemma3.final_logit_softcapping": 30.0, "gemma3.rope.global.freq_base": 1e6}
    tokens[tokens.index("<image_soft_token>")] = "<unused0>"
    for key, last in {"tokens": "<image_soft_token>", "scores": 0.0, "token_type": 4}.items():
        metadata[f"tokenizer.ggml.{key}"].append(last)
    model = gguf_files.write(tmp_path / "a.gguf", metadata, tensors).read_bytes()
    add_to_ollama(store, "gemma3:latest", model=model, template=b"<start_of_turn>user\n{{ .Content }}")
    family = open_model("gemma3")
    assert_same_model(family, open_model(original_of("gemma3")))
    assert max(expanded_ids(family, [turn("<image_soft_token>", IMAGE)])) < family.decoder.vocab_size
    assert spelt(family, [turn("Hi")]) == "<s><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"


@pytest.mark.parametrize(
    ("name", "layers", "ending"),
    [
        ("qwen3_vl", {"config": renderer("qwen3-vl-thinking"), "template": b"{{ .Prompt }}"}, "<think>\n"),
        ("qwen3_vl", {"config": renderer("qwen3-vl-instruct")}, "<|im_start|>assistant\n"),
        ("qwen3_5", {"config": renderer("qwen3.5")}, "<think>\n"),
        ("gemma4", {"config": renderer("gemma4")}, "<|turn>model\n"),
        ("gemma4_moe", {"config": renderer("gemma4")}, "<|channel>thought\n<channel|>"),
    ],
)
def test_ollamas_renderer_chooses_the_chat_format(name, layers, ending, created, store, open_model, caplog):
    add_to_ollama(store, "own:2b", model=created(name).read_bytes(), **layers)
    assert spelt(open_model("own:2b"), [turn("Hi")]).endswith(ending) and not caplog.text


@pytest.mark.parametrize(
    ("name", "layers", "message"),
    [
        ("qwen3_vl", {}, "no chat template"),
        ("qwen3_5", {"config": renderer("ornith")}, "renderer 'ornith'"),
        ("gemma3", {"template": b"{{ .Prompt }}"}, "in Go"),
    ],
)
def test_a_chat_format_is_never_guessed(name, layers, message, created, store, tmp_path, open_model):
    add_to_ollama(store, "own:2b", model=created(name).read_bytes(), **layers)
    family = open_model("own:2b")
    with pytest.raises(ConfigError, match=f"own:2b: .*{message}.*--chat-template"):
        family.chat_template()
    family.checkpoint.template_file = tmp_path / "given.jinja"
    family.checkpoint.template_file.write_text("{{ messages[0].content }}!")
    assert spelt(family, [turn("Hi")]).endswith("Hi!")


def test_ollamas_stops_end_an_answer_and_what_is_not_kept_is_named(created, store, open_model, caplog):
    params = json.dumps({"stop": ["<|im_start|>", "user:", "###"], "presence_penalty": 1.5}).encode()
    layers = {"params": params, "template": b"<|im_start|>user: {{ .Prompt }}", "messages": b"[]"}
    add_to_ollama(store, "own:2b", model=created("qwen2_5_vl").read_bytes(), **layers)
    family = open_model("own:2b")
    assert load_tokenizer(family).control_tokens["<|im_start|>"].id in family.stop_token_ids
    assert "presence_penalty, MESSAGE, stop '###'\n" in caplog.text and "usual format of qwen2" in caplog.text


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
