"""The native decoder's check at its first start. Every test that opens one shows that sound models pass."""

import logging

import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime.models import load_family
from intarsia_worker.runners import DECODERS, open_runner
from intarsia_worker.runners.native import NativeRunner
from intarsia_worker.runners.native.self_check import sample_errors
from testbed.tiny_models import tiny_checkpoint
from tests.support.planted_faults import pack_privately, reverse_blocks, spoil_packing


def opened(name, **values):
    settings = load_settings(model=str(tiny_checkpoint(name)), device="cpu", threads=1, **values)
    return load_family(settings), settings


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe", "gemma4", "gemma4_moe"])
def test_numpys_layers_differ_from_the_kernels_only_by_rounding(name):
    family, settings = opened(name)
    runner = open_runner(family, settings)
    errors = sample_errors(runner, family.decoder, runner.artifact)
    assert len(errors) == len(family.decoder.layers) + 2 and 0.005 < max(errors.values()) < 0.04


@pytest.mark.parametrize(
    ("name", "precision", "weight", "stage"),
    [
        ("llama", "int8", "1.qkv", "layer 1"),
        ("llama", "int4", "0.down", "layer 0"),
        ("llama", "int8", "head", "the output head"),
        ("qwen3_5", "int4", "2.qkv_gate", "layer 2"),
        ("granitemoe", "int8", "1.experts.gate_up", "layer 1"),
    ],
)
def test_wrongly_packed_weights_are_refused_at_every_start(
    name, precision, weight, stage, monkeypatch, tmp_path
):
    pack_privately(monkeypatch, tmp_path)
    spoil_packing(monkeypatch, reverse_blocks(weight))
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"self-check, {stage} differs .* delete {tmp_path}"):
            open_runner(*opened(name, backend="native", precision=precision))


def test_another_back_end_serves_in_their_place(monkeypatch, tmp_path, caplog):
    pack_privately(monkeypatch, tmp_path)
    spoil_packing(monkeypatch, reverse_blocks("0.out"))
    monkeypatch.delitem(DECODERS.table, "openvino")  # its export is slow
    with caplog.at_level(logging.WARNING):
        assert open_runner(*opened("llama")).name == "torch"
    assert "self-check, layer 0 differs" in caplog.text


def test_a_pass_is_remembered_for_those_kernels_only(monkeypatch, tmp_path):
    pack_privately(monkeypatch, tmp_path)
    runs, stages = [], NativeRunner.stages
    monkeypatch.setattr(NativeRunner, "stages", lambda *given: runs.append(1) or stages(*given))
    for kv_precision, count in (("f16", 1), ("f16", 1), ("u8", 2)):
        open_runner(*opened("llama", kv_precision=kv_precision))
        assert len(runs) == count
