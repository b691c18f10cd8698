"""`intarsia models`, on caches that each test makes."""

import hashlib
import json
import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import save_file

from intarsia.settings.model import ModelSettings
from intarsia_runtime.artifacts import MANIFEST
from intarsia_runtime.models import load_family
from intarsia_stack.models_in_use import using_models
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import run, the_one_line
from tests.cli.test_several_models import serving

COMMIT = "a" * 40


@pytest.fixture
def intarsia(tmp_path):
    """Runs a command whose caches are both this test's own."""
    caches = {"HF_HOME": tmp_path / "hf", "HF_HUB_CACHE": tmp_path / "hub", "INTARSIA_CACHE_DIR": tmp_path}
    return partial(run, **{name: str(path) for name, path in caches.items()})


def download(tmp_path, name, source):
    repo = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
    for folder in ("blobs", "refs", f"snapshots/{COMMIT}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    for file in source.iterdir():
        blob = shutil.copy(file, repo / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        (repo / "snapshots" / COMMIT / file.name).symlink_to(f"../../blobs/{blob.name}")
    return repo


def build(tmp_path, name, model, cache_dir=None):
    settings = ModelSettings(model=str(model), cache_dir=cache_dir or tmp_path)
    (folder := tmp_path / "artifacts" / name).mkdir(parents=True)
    manifest = {"depends_on": {"weights": load_family(settings).checkpoint.fingerprint}}
    (folder / MANIFEST).write_text(json.dumps(manifest).ljust(1000))
    return folder


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_models_are_listed_by_name_and_removed_alone(tmp_path, intarsia):
    assert json.loads(intarsia("models", "list", "--json").stdout) == []
    llama, qwen = tiny_checkpoint("llama"), tiny_checkpoint("qwen2")
    (bert := tmp_path / "bert").mkdir()
    (bert / "config.json").write_text('{"model_type": "deberta"}')
    sources = {"a/chat": llama, "a/chat-2": qwen, "a/bert": bert}  # all at one commit, as copies are
    repos = {name: download(tmp_path, name, source) for name, source in sources.items()}
    mine = shutil.copytree(qwen, tmp_path / "mine")
    own = build(tmp_path, "decoder-1", llama, cache_dir=tmp_path / "elsewhere")  # as version 0.1 left it
    shared = build(tmp_path, "decoder-2", mine)
    (tmp_path / "artifacts" / "cpu-kernels-1").mkdir()

    listed = json.loads(intarsia("models", "list", "--json").stdout)
    assert [(each["name"], each["weights_bytes"], each["built_bytes"]) for each in listed] == [
        (name, sum(map(len, files_in(source).values())), 1000)
        for name, source in ((str(mine), qwen), ("a/chat", llama), ("a/chat-2", qwen))
    ]
    entries = json.loads(intarsia("cache", "list", "--json").stdout)
    assert [each["models"] for each in entries] == [[], ["a/chat"], [str(mine), "a/chat-2"]]
    assert "a/chat-2" in intarsia("cache", "list").stdout

    before = files_in(tmp_path)
    assert "nothing of a/bert" in the_one_line(intarsia("models", "remove", "a/chat", "a/bert"))
    assert f"Would delete: {own}" in intarsia("models", "remove", "a/chat", "--dry-run").stdout
    assert "your own folder" in intarsia("models", "remove", mine, "--yes").stdout
    assert files_in(tmp_path) == before

    said = intarsia("models", "remove", "a/chat", "--yes").stdout
    assert f"To delete: {repos['a/chat']} " in said and f"To delete: {own} " in said
    gone = before.keys() - files_in(tmp_path).keys()
    assert gone == {path for path in before if {own, repos["a/chat"]} & set(path.parents)}

    intarsia("models", "remove", "a/chat-2", mine, "--yes")
    assert not shared.exists() and repos["a/bert"].exists()
    assert len(files_in(mine)) == len(files_in(qwen))


def test_a_download_that_the_user_moved_elsewhere_loses_only_its_link(tmp_path, intarsia):
    repo = download(tmp_path, "a/chat", tiny_checkpoint("llama"))
    repo.symlink_to(moved := repo.rename(tmp_path / "moved"))
    before = files_in(moved)
    assert "only the link" in intarsia("models", "remove", "a/chat", "--yes").stdout
    assert files_in(moved) == before and not repo.exists()


@pytest.mark.slow
def test_pull_downloads_only_what_is_served(tmp_path, intarsia):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert intarsia("models", "pull", name).stdout.startswith(f"{name} is in {tmp_path / 'hub'}")
    [listed] = json.loads(intarsia("models", "list", "--json").stdout)
    assert listed["name"] == name and 269e6 < listed["weights_bytes"] < 275e6
    assert intarsia("models", "remove", name, "--yes").returncode == 0
    assert sum(map(len, files_in(tmp_path / "hub").values())) < 10**5


@pytest.mark.slow
def test_a_cached_adapter_is_served_by_its_name_and_removed_without_its_base(tmp_path, intarsia):
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "a/base"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    name = "base_model.model.model.layers.0.mlp.up_proj.lora_{}.weight"
    factors = {name.format("A"): np.ones((1, 256), "f"), name.format("B"): np.ones((256, 1), "f")}
    save_file(factors, adapter / "adapter_model.safetensors")
    base = download(tmp_path, "a/base", tiny_checkpoint("llama"))
    download(tmp_path, "a/tuned", adapter)

    flags = ("--backend=torch", "--device=cpu", "--redis-url=unused")
    prepared = intarsia("prepare", "--model=a/tuned", *flags, HF_HUB_OFFLINE="1")
    assert "Decoder: torch" in prepared.stdout, prepared.stderr
    assert "a/tuned" in intarsia("models", "list").stdout
    intarsia("models", "remove", "a/tuned", "--yes")
    assert [path.name for path in base.parent.glob("models--*")] == [base.name]


def test_removing_a_base_names_its_adapters(tmp_path, intarsia):
    download(tmp_path, "a/base", tiny_checkpoint("llama"))
    for name, base in (("tuned", "a/base"), ("gone", "a/base"), ("other", "a/else")):
        (folder := tmp_path / name).mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
        download(tmp_path, f"a/{name}", folder)
    said = intarsia("models", "remove", "a/base", "a/gone", "--dry-run").stdout
    assert "a/base is the base of a/tuned, which" in said


@pytest.mark.slow
def test_a_servers_models_cannot_be_removed_even_while_they_are_unloaded(tmp_path, intarsia, monkeypatch):
    repos = [download(tmp_path, name, tiny_checkpoint("llama")) for name in ("a/one", "a/two", "a/spare")]
    for name, value in {**intarsia.keywords, "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
    with serving(tmp_path, "a/one", repos[1] / "snapshots" / COMMIT):
        refusal = the_one_line(intarsia("models", "remove", "a/one", "a/two", "a/spare", "--yes"))
        assert "uses a/one, a/two; stop it first" in refusal and all(repo.exists() for repo in repos)
    assert intarsia("models", "remove", "a/one", "--yes").returncode == 0


def test_the_base_of_an_adapter_in_use_cannot_be_removed(tmp_path, intarsia):
    download(tmp_path, "a/base", tiny_checkpoint("llama"))
    (adapter := tmp_path / "tuned").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "a/base"}))
    with using_models(tmp_path, [str(adapter)]):
        assert "uses a/base" in the_one_line(intarsia("models", "remove", "a/base", "--yes"))


@pytest.mark.slow
def test_a_model_in_use_is_not_replaced_by_a_newer_version(tmp_path, intarsia):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    repo = download(tmp_path, name, tiny_checkpoint("llama"))
    with using_models(tmp_path, [name]):
        assert f"uses the old {name}" in the_one_line(intarsia("models", "pull", name))
    assert (repo / "refs" / "main").read_text() == COMMIT
