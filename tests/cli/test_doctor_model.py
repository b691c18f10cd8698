"""`intarsia doctor --model`: sound models pass, and planted faults are found where they are."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

from intarsia.settings import load_settings
from intarsia_cli.commands.doctor import doctor
from intarsia_cli.model_check import lazy_weights
from intarsia_cli.model_check.checkup import check_model
from intarsia_cli.model_check.report import EXIT_STATUSES
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models import load_family
from intarsia_runtime.models.layers import RmsNorm
from intarsia_runtime.models.text_only.facts import Llama, Qwen3
from intarsia_worker.runners.native import runner as native
from testbed import tiny_models as tiny
from testbed.building import building_in_process
from testbed.gguf_files import add_to_ollama, quantised_copy, tiny_gguf
from testbed.tiny_models import tiny_checkpoint
from tests.support import quantised_copies
from tests.support.planted_faults import pack_privately, reverse_blocks, spoil_packing
from tests.worker.runners.test_accelerator_costs import Costs

DECODERS = (*tiny.FAMILIES, *tiny.TEXT_FAMILIES, *tiny.MIXTURES, *tiny.GEMMAS, *tiny.LAST_TOKEN_EMBEDDERS)


def report_on(model, plant=lambda family: None, **values):
    settings = load_settings(model=str(model), device="cpu", threads=1, kv_cache_mb=64, **values)
    plant(family := load_family(settings))
    with building_in_process():
        return check_model(family, settings)


def faults(report):
    return [each.part for each in report.findings if not each.is_sound]


def with_weights(change):
    """As a mistake in a family's facts would: the fast path gets other tensors than the files have."""

    def plant(family):
        tensors = dict(family.decoder_weights())
        change(tensors)
        family.decoder_weights = tensors.items

    return plant


def with_spec(change):
    return lambda family: setattr(family, "decoder", change(family.decoder))


def swap_keys_and_values(tensors):
    one, other = (f"layers.1.self_attn.{kind}_proj.weight" for kind in "kv")
    tensors[one], tensors[other] = tensors[other], tensors[one]


def add_one_to_a_norm(tensors):
    name = "layers.1.post_attention_layernorm.weight"
    tensors[name] = tensors[name].astype(np.float32) + 1


@pytest.mark.parametrize("name", sorted({*DECODERS, *tiny.EMBEDDERS, *tiny.RERANKERS} - {"qwen_vl"}))
def test_every_family_is_sound_and_all_that_it_has_is_compared(name):
    report = report_on(folder := tiny_checkpoint(name))
    assert report.verdict == "sound", report.as_text()
    parts = {each.part for each in report.findings}
    assert ("Image" in parts) == (folder / "preprocessor_config.json").exists()
    assert parts >= ({"Tokens", "Rotation", "Layers"} if name in DECODERS else {"Tokens", "Texts"})
    assert all("native" in each for each in report.runs_on.values()) and "failed" not in report.as_text()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("qwen3_5", {"precision": "int4"}),
        ("granitemoe", {"precision": "int4"}),
        ("qwen3", {"precision": "int6"}),
        ("qwen3_vl", {"precision": "fp32", "backend": "torch", "encoder": "torch"}),
    ],
)
def test_the_limits_follow_the_precision(name, values):
    report = report_on(tiny_checkpoint(name), **values)
    assert report.verdict == "sound" and values["precision"] in report.runs_on["Decoder"], report.as_text()
    assert report.is_sensitive == (name == "qwen3_5")  # its KL is over 1, with every layer in order
    assert (report.findings[-1].value < 1e-6) == (values["precision"] == "fp32")


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize(
    ("plant", "stage"),
    [
        (with_weights(swap_keys_and_values), "layer 1"),
        (with_weights(add_one_to_a_norm), "layer 1"),
        (with_spec(lambda spec: replace(spec, rope_base=spec.rope_base / 100)), "layer 0"),
        (with_spec(lambda spec: replace(spec, norm=RmsNorm(10))), "the output head"),
        (with_spec(lambda spec: replace(spec, embedding_scale=2)), "the embedding table"),
    ],
    ids=["swapped tensors", "a norm's gains", "rotary base", "a norm's eps", "embedding scale"],
)
def test_a_wrong_fact_is_found_in_its_stage(plant, stage, precision, monkeypatch, tmp_path):
    pack_privately(monkeypatch, tmp_path)
    report = report_on(tiny_checkpoint("llama"), plant, precision=precision)
    assert (report.verdict, report.first_departure) == ("fault", stage), report.as_text()
    assert f"first departs in {stage}" in report.as_text()


def test_a_rotary_base_that_is_a_little_off_does_not_hide_in_rounding(monkeypatch, tmp_path):
    pack_privately(monkeypatch, tmp_path)
    plant = with_spec(lambda spec: replace(spec, rope_base=1.1 * spec.rope_base))
    report = report_on(tiny_checkpoint("llama"), plant, precision="int4")
    assert faults(report)[0] == "Rotation" and report.first_departure is None


def test_a_damaged_artifact_is_found_even_past_its_checksums_and_self_check(monkeypatch, tmp_path):
    pack_privately(monkeypatch, tmp_path)
    spoil_packing(monkeypatch, reverse_blocks("2.out"))
    monkeypatch.setattr(native, "self_check", lambda *_: None)
    report = report_on(tiny_checkpoint("qwen3_5"))
    assert (faults(report), report.first_departure) == (["Layers", "Answer"], "layer 2")


def test_a_fault_that_only_single_steps_have_is_not_taken_for_rounding(monkeypatch):
    logits = native.NativeRunner.logits

    def unturned(runner, batch):
        return logits(runner, replace(batch, rope_angles=batch.rope_angles * (len(batch.token_ids) > 1)))

    monkeypatch.setattr(native.NativeRunner, "logits", unturned)
    assert faults(report_on(tiny_checkpoint("llama"))) == ["Answer"]


def test_wrong_preprocessing_is_laid_at_the_towers_door_and_not_the_layers():
    def swap_channels(family):
        inputs = family.tower_inputs
        family.tower_inputs = lambda pixels: inputs(np.ascontiguousarray(pixels[..., ::-1]))

    report_on(folder := tiny_checkpoint("idefics3"))  # so that its artifact is built with no fault
    report = report_on(folder, swap_channels)
    assert "Image" in faults(report) and "Layers" not in faults(report)


def test_an_image_of_another_size_is_a_fault_and_the_decoder_is_still_compared():
    def shrink(family):
        plan = family.plan_image
        family.plan_image = lambda width, height, *rest: plan(width // 2, height, *rest)

    report = report_on(tiny_checkpoint("qwen2_vl"), shrink)
    assert faults(report) == ["Image"] and report.findings[-1].part == "Answer"


@pytest.mark.parametrize("name", ["llava", "qwen2_vl", "granitemoe", "qwen3_5_moe", "gemma3", "gemma4_moe"])
def test_transformers_takes_the_settings_and_tensors_of_a_gguf_file(name):
    report = report_on(tiny_gguf(name))
    assert report.verdict == "sound", report.as_text()


@pytest.mark.parametrize("source", ["gguf", "ollama", "awq", "gptq", "fp8"])
def test_a_quantised_model_is_compared_and_told_what_is_taken_on_trust(source, tmp_path, monkeypatch):
    if source == "gguf":
        model = quantised_copy("qwen3_vl", tmp_path)
    elif source == "ollama":
        add_to_ollama(tmp_path, model := "tiny:1b", model=quantised_copy("llama", tmp_path).read_bytes())
        monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    else:
        quantise = getattr(quantised_copies, source)
        quantised_copies.quantised_copy(tiny_checkpoint("qwen3"), model := tmp_path / "model", quantise)
    pack_privately(monkeypatch, tmp_path)
    report = report_on(model)
    assert report.verdict == "sound" and "take from Intarsia" in report.as_text(), report.as_text()


def test_transformers_holds_two_tensors_and_gives_the_logits_of_the_whole_model(monkeypatch):
    folder, ids, held = tiny_checkpoint("qwen3_moe"), torch.arange(8)[None], Costs()
    loader, as_tensor = transformers.AutoModelForCausalLM, lazy_weights.as_tensor
    monkeypatch.setattr(lazy_weights, "as_tensor", lambda array: held.count(as_tensor(array).clone()))
    whole = loader.from_pretrained(folder, dtype=torch.float32)
    lazy = lazy_weights.lazy_model(loader, whole.config, Checkpoint(folder))
    with torch.no_grad():
        torch.testing.assert_close(lazy(ids).logits, whole(ids).logits, atol=1e-4, rtol=0)
    largest = sorted(2 * weight.numel() for weight in whole.parameters())
    assert 0 < held.peak <= sum(largest[-3:]) < sum(largest) * 0.6


def test_a_model_that_transformers_lacks_is_neither_sound_nor_faulty():
    report = report_on(tiny_checkpoint("qwen_vl"))
    assert report.verdict == "not compared" and "no code for the model type qwen" in report.as_text()


@pytest.mark.parametrize(("name", "status"), [("llama", 0), ("qwen3", 3), ("qwen_vl", 4)])
def test_the_exit_status_is_the_verdicts(name, status, monkeypatch):
    def too_fast(family, count, images):
        rotary = Llama.rotary(family, count, images)
        return replace(rotary, frequencies=2 * rotary.frequencies)

    monkeypatch.setattr(Qwen3, "rotary", too_fast)
    flags = ["--model", str(tiny_checkpoint(name)), "--device=cpu", "--threads=1", "--json"]
    result = CliRunner().invoke(doctor, flags)
    assert result.exit_code == EXIT_STATUSES[json.loads(result.stdout)["verdict"]] == status
