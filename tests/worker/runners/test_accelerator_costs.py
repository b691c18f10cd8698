"""What a step asks of an accelerator, counted on the CPU: launches and bytes."""

import weakref
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from intarsia.settings import load_settings
from intarsia_vision.encoders import open_encoder
from intarsia_worker.runners.torch import portable_attention
from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging
from intarsia_worker.runners.torch.portable_attention import PortableAttention
from intarsia_worker.runners.torch.runner import TorchRunner
from testbed.random_decoder import Driver, Stream
from tests.runtime.models.helpers import tiny_family
from tests.support.triton_checks import LAYOUTS, attention_error
from tests.worker.runners.test_static_decode import HostAccelerator

SETTINGS = {"device": "cpu", "precision": "fp32", "threads": 1, "kv_cache_mb": 16}


class Costs(TorchDispatchMode):
    """Operations that are no views, and the most bytes that their results held at once."""

    def __init__(self):
        super().__init__()
        self.launches, self.peak, self._held = 0, 0, {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        given = {id(x.untyped_storage()) for x in tree_leaves(arguments) if torch.is_tensor(x)}
        tensors = filter(torch.is_tensor, tree_leaves(result))
        made = [self.count(x) for x in tensors if id(x.untyped_storage()) not in given]
        self.launches += bool(made) or operation._schema.is_mutable
        return result

    def count(self, tensor):
        storage = tensor.untyped_storage()
        self._held[id(storage)] = storage.nbytes()
        weakref.finalize(storage, self._held.pop, id(storage), None)
        self.peak = max(self.peak, sum(self._held.values()))
        return tensor


def prefill_launches(family, tokens):
    runner = TorchRunner(family, load_settings(**SETTINGS))
    batch = Driver(runner).batch((Stream.random(family.decoder, tokens, 0), tokens), logit_rows=[tokens - 1])
    with torch.inference_mode(), Costs() as costs:
        runner._model.logits(batch)
    return costs.launches


def attention_bytes(attention_class, context, window=0):
    """A full chunk at Qwen3-VL-2B's shape, on tensors that have no values."""
    with FakeTensorMode():
        pool = torch.empty(1, 2, BLOCK_SIZE, 8, 128, dtype=torch.float16)
        slots, table, past, starts = (torch.zeros(n).int() for n in (512, (1, context // BLOCK_SIZE), 1, 2))
        heads = [pool.new_empty(512, count, 1, 128) for count in (16, 8, 8)]
        with Costs() as costs:
            attention_class(pool, Paging(slots, table, past, starts, [512], [context]), 16, window)(0, *heads)
    return costs.peak


def test_a_further_span_of_a_prefill_costs_a_delta_net_one_launch():
    family = tiny_family("qwen3_5")
    nets = len(family.decoder.layers) - len(family.decoder.kv_pages)
    assert prefill_launches(family, 512) - prefill_launches(family, 128) == nets * (8 - 2) > 0


def test_portable_attention_takes_no_more_memory_at_any_length_than_in_the_trial_steps():
    fused, in_pieces = (attention_bytes(PortableAttention, 32768 + more) for more in (0, BLOCK_SIZE))
    assert attention_bytes(PortableAttention, 49_152) == in_pieces and max(fused, in_pieces) < 300 * 2**20
    assert attention_bytes(PortableAttention, 262_144, window=1024) < 20 * 2**20


def test_the_trial_steps_take_both_ways_and_no_longer_context(monkeypatch):
    contexts, family = set(), tiny_family("qwen3_5")
    monkeypatch.setattr(portable_attention, "_attend", lambda group, x, _: contexts.add(group.context) or x)
    monkeypatch.setattr(family, "decoder", replace(family.decoder, max_positions=262_144))
    settings = load_settings(**SETTINGS | {"max_step_tokens": 8, "max_sequences": 1})
    TorchRunner(family, settings, HostAccelerator("xpu", "card", total_bytes=2**27))
    assert contexts == {32768, 32768 + BLOCK_SIZE}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 4e-3)])
def test_attention_in_pieces_matches_dense_attention(device, dtype, tolerance, needs_device, monkeypatch):
    needs_device(device=device)
    monkeypatch.setattr(portable_attention, "LONGEST_FUSED", 0)
    monkeypatch.setattr(portable_attention, "_PIECE_SCORES", 1)
    for layout in LAYOUTS:
        assert attention_error(PortableAttention, layout, dtype, device)[0] < tolerance


def test_windows_and_images_are_seen_alike_in_pieces(monkeypatch):
    family = tiny_family("gemma3")
    runner = TorchRunner(family, load_settings(**SETTINGS))

    def logits():
        stream, driver = Stream.random(family.decoder, 150, 0, range(70, 120)), Driver(runner)
        return torch.cat([torch.from_numpy(driver.run((stream, count))) for count in (60, 89, 1)])

    fused = logits()
    monkeypatch.setattr(portable_attention, "LONGEST_FUSED", 0)
    monkeypatch.setattr(portable_attention, "_PIECE_SCORES", 1)
    torch.testing.assert_close(logits(), fused, atol=1e-3, rtol=0)


@pytest.mark.parametrize("open_part", [TorchRunner, open_encoder])
def test_neither_half_lets_cudnn_plan_attention(open_part):
    torch.backends.cuda.enable_cudnn_sdp(True)
    open_part(tiny_family("idefics3"), load_settings(encoder="torch", **SETTINGS))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
