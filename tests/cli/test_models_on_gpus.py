"""Whole models on real accelerators beside Transformers, as `doctor --model` compares them."""

import pytest

from intarsia.settings import load_settings
from intarsia_cli.model_check.checkup import check_model
from intarsia_runtime.devices import resolve_device
from intarsia_runtime.models import load_family
from testbed.tiny_models import EMBEDDERS, GEMMAS, LAST_TOKEN_EMBEDDERS, MIXTURES, tiny_checkpoint

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("precision", ["auto", "fp32"])
@pytest.mark.parametrize(
    "name", ["qwen3_5", *MIXTURES, *GEMMAS, *EMBEDDERS, "bert_reranker", *LAST_TOKEN_EMBEDDERS]
)
def test_a_family_is_sound_on_the_accelerator(name, precision):
    profile = resolve_device(load_settings())
    if profile.is_cpu:
        pytest.skip("needs an accelerator")
    if name in GEMMAS and profile.float_precision(precision) == "fp16":
        pytest.skip("Gemma needs bf16 or fp32")
    values = {"precision": precision, "encoder": "torch", "threads": 1, "kv_cache_mb": 48, "max_sequences": 2}
    settings = load_settings(model=str(tiny_checkpoint(name)), max_model_len=1024, **values)
    report = check_model(load_family(settings), settings)
    assert report.verdict == "sound", report.as_text()
    assert all(profile.label in each for each in report.runs_on.values())
