import os
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from intarsia_runtime import artifacts, sources
from intarsia_runtime.artifacts import MANIFEST, load_artifact
from intarsia_runtime.models.idefics3.facts import Idefics3

PACKER = "intarsia_worker.runners.native.packing:build"
TOWER_PACKER = "intarsia_vision.encoders.native.packing:build"
EXPORTER = "intarsia_vision.encoders.export:export_openvino"
WEIGHTS = bytes(range(256)) * 64


@pytest.fixture
def builds(monkeypatch):
    folders = []

    def build(kind, builder, folder, arguments):
        folders.append(folder)
        (folder / "weights").write_bytes(WEIGHTS)

    monkeypatch.setattr(artifacts, "_run_in_subprocess", build)
    return folders


def read(folder):
    return (folder / "weights").read_bytes()


def load(cache_dir, reader=read):
    return load_artifact(reader, cache_dir, "sample", {}, "unused:builder")


@pytest.mark.parametrize(
    ("name", "content"),
    [("weights", bytes(len(WEIGHTS))), ("weights", WEIGHTS[:9]), ("weights", None), (MANIFEST, bytes(9))],
    ids=["zeroed", "cut short", "deleted", "manifest zeroed"],
)
def test_a_damaged_artifact_is_built_again(tmp_path, builds, name, content):
    path = load(tmp_path)[0] / name
    path.unlink()
    if content:
        path.write_bytes(content)
    assert load(tmp_path)[1] == WEIGHTS and len(builds) == 2


@pytest.mark.parametrize("offset", [0, 4095, 4096, len(WEIGHTS) - 1])
def test_damage_that_keeps_the_size_and_the_time_is_found(tmp_path, builds, monkeypatch, offset):
    monkeypatch.setattr(artifacts, "_SLICE_BYTES", 4096, raising=False)
    monkeypatch.setattr(artifacts, "_READ_BYTES", 1024, raising=False)
    weights = load(tmp_path)[0] / "weights"
    assert load(tmp_path)[1] == WEIGHTS and len(builds) == 1
    before = weights.stat()
    weights.write_bytes(WEIGHTS[:offset] + b"?" + WEIGHTS[offset + 1 :])
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(tmp_path)[1] == WEIGHTS and len(builds) == 2


@pytest.mark.parametrize(
    ("builder", "module", "matters"),
    [
        (PACKER, "intarsia_runtime.kernels.memory", True),
        (PACKER, "intarsia_runtime.models.llama_style", True),
        (PACKER, "intarsia_runtime.checkpoints.checkpoint", True),
        (PACKER, "intarsia_worker.engine.scheduler", False),
        (PACKER, "intarsia_runtime.models.idefics3.description", False),
        (EXPORTER, "intarsia_runtime.models.idefics3.description", True),
        (EXPORTER, "intarsia_runtime.models.tower", True),
        (EXPORTER, "intarsia_runtime.checkpoints.tower_weights", True),
        (TOWER_PACKER, "intarsia_vision.encoders.native.numpy_tower", True),
        (TOWER_PACKER, "intarsia_runtime.models.tower", False),
        (EXPORTER, "intarsia_runtime.models.llava.description", False),
    ],
)
def test_the_key_follows_the_code_that_builds_it(tmp_path, builds, monkeypatch, builder, module, matters):
    arguments = (read, tmp_path, "sample", {}, builder, object.__new__(Idefics3))
    load_artifact(*arguments)
    source = sources._source
    monkeypatch.setattr(sources, "_source", lambda name: source(name) + "# edited" * (name == module))
    load_artifact(*arguments)
    assert len(builds) == 1 + matters


def test_callers_that_all_fail_to_load_it_share_one_rebuild(tmp_path, builds):
    load(tmp_path)
    all_failed = Barrier(3, timeout=60)

    def refuse_the_first_build(folder):
        if len(builds) == 1:
            all_failed.wait()
            raise RuntimeError("from another version")
        return read(folder)

    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(lambda _: load(tmp_path, refuse_the_first_build)[1], range(3)))
    assert loaded == [WEIGHTS] * 3 and len(builds) == 2


def test_the_code_that_merges_an_adapter_is_in_the_key_of_packed_weights_and_not_of_kernels():
    merging = "intarsia_runtime.checkpoints.lora"
    assert merging in sources.imported_by(["intarsia_runtime.models.qwen2_vl.facts"])
    assert merging not in sources.imported_by(["intarsia_runtime.kernels.compiler"])
