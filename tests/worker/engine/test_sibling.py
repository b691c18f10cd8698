"""A known sibling is chosen by the files, comes in while the worker serves, and never stops it."""

import asyncio
import logging
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from filelock import FileLock

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.models import load_family, siblings
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.layers import Attention, Layer, RmsNorm, SwiGlu
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_runtime.tokenizers.base import ControlToken
from intarsia_worker.engine.drafting import choice
from intarsia_worker.engine.paged import PagedEngine
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Request
from testbed.tiny_models import tiny_checkpoint

SMOL = {"<|im_start|>": 1, "<|im_end|>": 2, "<repo_name>": 3}
QWEN = {"<|endoftext|>": 151643, "<|im_start|>": 151644}


@pytest.mark.parametrize(
    ("family", "controls", "shape", "expected"),
    [
        ("llama", SMOL, (49152, 2048, 8192, 24, 32, 32), "HuggingFaceTB/SmolLM2-135M-Instruct"),  # 1.7B
        ("llama", SMOL, (49152, 960, 2560, 32, 15, 5), None),  # 360M
        ("llama", {"<|endoftext|>": 0}, (49152, 2048, 8192, 24, 32, 32), None),
        ("idefics3", SMOL, (49280, 2048, 8192, 24, 32, 32), "HuggingFaceTB/SmolVLM-256M-Instruct"),  # 2.2B
        ("idefics3", SMOL, (49280, 960, 2560, 32, 15, 5), None),  # 500M
        ("qwen2", QWEN, (152064, 3584, 18944, 28, 28, 4), "Qwen/Qwen2.5-0.5B-Instruct"),  # 7B
        ("qwen3", QWEN, (151936, 4096, 12288, 36, 32, 8), "Qwen/Qwen3-0.6B"),  # 8B
        ("qwen3", QWEN, (151936, 2560, 9728, 36, 32, 8), None),  # 4B
    ],
)
def test_a_sibling_follows_from_the_vocabulary_and_the_size(family, controls, shape, expected):
    vocab_size, width, inner, depth, heads, kv_heads = shape
    norm = RmsNorm(1e-6)
    layer = Layer(norm, Attention(heads, kv_heads, width // heads), norm, SwiGlu(inner))
    spec = DecoderSpec(vocab_size, width, (layer,) * depth, norm, 1e6, 8192, tied_head=True)
    tokens = {text: ControlToken(token_id) for text, token_id in controls.items()}
    tokenizer = SimpleNamespace(family=SimpleNamespace(name=family), control_tokens=tokens)
    assert getattr(siblings.sibling_of(spec, tokenizer), "model", None) == expected
    assert siblings.sibling_of(replace(spec, pools=True), tokenizer) is None


@pytest.fixture
def cached_sibling(tmp_path, monkeypatch):
    """The tiny Qwen3's sibling is "a/small", in a cache of the test's. No hub can be asked."""
    listed = siblings.Sibling("a/small", 1000, {}, range(10**6), ("qwen3",))
    monkeypatch.setattr(siblings, "SIBLINGS", [listed])
    for name, value in {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv(name, value)
    for name in ("small", "large"):
        (repository := tmp_path / f"models--a--{name}").mkdir()
        shutil.copytree(tiny_checkpoint("qwen3"), repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("0" * 40)
    return tmp_path / "models--a--small" / "snapshots" / ("0" * 40)


async def serve_until(caplog, line, model="a/large"):
    """Returns the engine's drafter, once the log has that line and a later request has been answered."""
    caplog.set_level(logging.INFO, "intarsia_worker")
    family = load_family(settings := load_settings(model=model, device="cpu", threads=1))
    engine = PagedEngine(family, load_tokenizer(family), settings, Metrics())
    assert engine._stepper.planner.model is None
    running = asyncio.create_task(engine.run())

    async def ask():
        progress, prompt = asyncio.Queue(), Prompt([7] * 5, [], family.rotary(5, []))
        await engine.add(Request(prompt, Sampling(max_tokens=40), None, {0: ()}, True, progress.put_nowait))
        while not (await progress.get()).tokens.finish_reason:
            pass

    async with asyncio.timeout(120):
        # The line that names a drafter comes just before the engine takes it.
        while line not in caplog.text or ("drafting with" in line and not engine._stepper.planner.model):
            await ask()
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.05)
        await ask()
    running.cancel()
    await asyncio.wait([running])
    return engine._stepper.planner.model


async def test_it_drafts_with_no_flag_and_says_so(cached_sibling, caplog):
    assert await serve_until(caplog, "drafting with a/small; --draft-model none turns this off")


async def test_a_failed_download_stops_nothing(cached_sibling, caplog):
    shutil.rmtree(cached_sibling.parent.parent)
    assert not await serve_until(caplog, "going on without a/small: cannot download")


def test_downloads_that_ended_with_their_workers_do_not_pile_up(cached_sibling, tmp_path):
    repository = cached_sibling.parent.parent
    shutil.rmtree(cached_sibling)
    (blobs := repository / "blobs").mkdir()
    for name in ("killed.1a.incomplete", "killed.2b.incomplete", "running.3c.incomplete", "whole"):
        (blobs / name).touch()
    with FileLock(tmp_path / ".locks" / repository.name / "running.lock"), pytest.raises(ConfigError):
        load_family(load_settings(model="a/small"))
    assert {path.name for path in blobs.iterdir()} == {"running.3c.incomplete", "whole"}


async def test_a_damaged_one_stops_nothing(cached_sibling, caplog):
    (cached_sibling / "model.safetensors").write_bytes(b"damaged")
    assert not await serve_until(caplog, "a/small cannot draft")


async def test_none_is_downloaded_for_a_local_model(cached_sibling, caplog):
    shutil.rmtree(cached_sibling.parent.parent)
    assert not await serve_until(caplog, "`intarsia models pull a/small`", str(tiny_checkpoint("qwen3")))
    assert "downloading" not in caplog.text


@pytest.mark.parametrize(
    ("backend", "spare", "more", "expected"),
    [
        ("native", 2**30, {}, "a/small"),
        ("native", 0, {}, ""),
        ("torch", 2**30, {}, ""),
        ("native", 2**30, {"draft_model": "none"}, ""),
        ("native", 2**30, {"speculative_tokens": 0}, ""),
    ],
)
def test_it_needs_memory_the_native_back_end_and_leave(
    cached_sibling, monkeypatch, backend, spare, more, expected
):
    monkeypatch.setattr(choice, "available_memory", lambda: spare)
    family = load_family(settings := load_settings(model="a/large", **more))
    runner = SimpleNamespace(name=backend, can_speculate=True)
    assert choice.wanted_sibling(family, load_tokenizer(family), runner, settings) == expected
