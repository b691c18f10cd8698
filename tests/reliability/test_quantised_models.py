"""Quantised models, through the HTTP API on the default path, with a kill."""

import pytest

from testbed import gguf_files, ollama_files
from testbed.tiny_models import tiny_checkpoint
from tests.reliability.test_newer_families import assert_goes_on_after_a_kill
from tests.support import quantised_copies

pytestmark = pytest.mark.slow


def test_a_gguf_file_in_ollamas_store(tmp_path, monkeypatch, conda_forge):
    model = ollama_files.created("qwen3_vl", conda_forge(ollama_files.PACKAGE))
    layers = {"model": model.read_bytes(), "config": b'{"renderer": "qwen3-vl-thinking"}'}
    gguf_files.add_to_ollama(tmp_path / "ollama", "qwen3-vl:2b", **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    assert_goes_on_after_a_kill("qwen3-vl:2b")


def test_gemma_4s_mixture_in_a_gguf_file(tmp_path):
    assert_goes_on_after_a_kill(gguf_files.quantised_copy("gemma4_moe", tmp_path))


def test_an_awq_checkpoint(tmp_path):
    quantised_copies.quantised_copy(tiny_checkpoint("qwen3_vl"), tmp_path / "model", quantised_copies.awq)
    assert_goes_on_after_a_kill(tmp_path / "model")
