"""Qwen3.5's decoder against Transformers, and the state slots in which a runner keeps its delta nets."""

import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime.models import load_family
from intarsia_worker.runners import open_runner
from testbed.random_decoder import Driver, Stream
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.kernels.native_reference import worst_row_error
from tests.worker.runners.test_static_decode import HostAccelerator, RecordedGraph

ROPE = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
}
SHAPES = {
    "tiny": None,
    # The published sizes of heads, with the 27B model's three value heads to a key head.
    "published": {
        "layer_types": None,
        "head_dim": 256,
        "num_key_value_heads": 1,
        "rope_parameters": ROPE,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_value_heads": 6,
        "tie_word_embeddings": True,
    },
}


def case(shape, backend, precision, tolerance, marks=(), **settings):
    name = "-".join([shape, backend, precision, *map(str, settings.values())])
    settings = {"device": "cpu", "backend": backend, "precision": precision, **settings}
    return pytest.param((shape, tuple(settings.items()), tolerance), id=name, marks=marks)


CASES = [
    *(case(shape, "torch", "fp32", 2e-4, threads=1) for shape in SHAPES),
    case("tiny", "torch", "bf16", 0.1, threads=1),
    # On the same rounded weights, the worst row is 0.10 off. test_delta_net_kernels.py is exact.
    *(case(shape, "native", precision, 0.14) for shape in SHAPES for precision in ("int8", "int4")),
    case(next(iter(SHAPES)), "native", "int6", 0.14),
    *(
        case("published", "torch", precision, tolerance, pytest.mark.gpu, device=device, graphs=graphs)
        for device in ("cuda", "xpu", "kunlun")
        for precision, tolerance, graphs in [("fp32", 1e-3, False), ("fp32", 1e-3, True), ("auto", 0.1, True)]
    ),
]


@cache
def family_of(shape):
    return load_family(load_settings(model=str(tiny_checkpoint("qwen3_5", text=SHAPES[shape]))))


@cache
def twin_of(shape, native_precision=None):
    """For the native kernels, it has their rounded weights."""
    if native_precision:
        from tests.support.dequantised import dequantised_decoder  # late, since the GPU check has no LLVM

        return dequantised_decoder(twin_of(shape), family_of(shape), native_precision)
    folder = family_of(shape).checkpoint.folder
    return transformers.Qwen3_5ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)


@cache
def runner_of(shape, settings):
    return open_runner(family_of(shape), load_settings(kv_cache_mb=48, **dict(settings)))


class Bench(Driver):
    def __init__(self, runner, shape="tiny", tolerance=2e-4):
        super().__init__(runner)
        self.shape, self.tolerance = shape, tolerance

    def stream(self, length, seed, image=range(0)):
        """With the model's own rotation, and a time, a row and a column that differ."""
        family = family_of(self.shape)
        stream, rotary = Stream.random(family.decoder, length, seed, image), family.rotary(1, [])
        angles = (positions(length)[rotary.frequency_axes].T * rotary.frequencies).astype(np.float32)
        return replace(stream, angles=angles, scales=np.ones(length, np.float32))

    def expected(self, stream):
        twin = twin_of(self.shape, self.runner.precision if self.runner.name == "native" else None)
        with torch.no_grad():
            embeds = twin.get_input_embeddings()(torch.from_numpy(stream.token_ids))
            embeds[stream.is_image] = torch.from_numpy(stream.features[stream.is_image])
            places = torch.from_numpy(positions(len(embeds)))[:, None]
            return twin(inputs_embeds=embeds[None], position_ids=places, use_cache=False).logits[0].numpy()

    def check(self, *chunks):
        expected = np.concatenate([self.expected(s)[s.past : s.past + n] for s, n in chunks])
        assert worst_row_error(self.run(*chunks), expected) < self.tolerance


def positions(length):
    indices = np.arange(length)
    return np.stack([indices, indices // 3, indices % 7])


@pytest.fixture(params=CASES)
def bench(request, needs_device):
    shape, settings, tolerance = request.param
    needs_device(**dict(settings))
    return Bench(runner_of(shape, settings), shape, tolerance)


def test_any_chunks_of_several_sequences_give_the_logits_of_one_pass(bench):
    first, second, third = bench.stream(150, 0, range(10, 50)), bench.stream(20, 1), bench.stream(4, 2)
    bench.check((first, 1), (second, 2))
    bench.check((second, 1), (first, 140), (third, 1))
    bench.check((third, 1), (first, 1), (second, 1))
    bench.check((first, 8), (third, 2), (second, 16))


def test_a_snapshot_from_the_middle_of_a_chunk_serves_others_and_is_only_read(bench):
    owner = bench.stream(60, 3, range(5, 40))
    owner.saves = {32: 8, 50: 9}
    bench.check((owner, 50))
    for seed, count in ((4, 20), (5, 1)):
        borrower = owner.continued_by(bench.stream(60, seed), after=32)
        borrower.blocks, borrower.past, borrower.state_slot = owner.blocks[:2], 32, 8
        bench.check((borrower, count), (owner, 1))


def test_drafted_tokens_are_checked_and_leave_no_trace(bench):
    stream = bench.stream(30, 6)
    bench.check((stream, 20))
    for known in (1, 3):
        settled = stream.past + known
        draft = stream.continued_by(bench.stream(30, 7), after=settled + 1)
        draft.blocks, draft.past, draft.state_slot = stream.blocks, stream.past, stream.state_slot
        draft.saves = {settled: stream.state_slot}
        bench.check((draft, known + 4))
        stream.past = settled
    bench.check((stream, 1))


def test_nan_reaches_neither_a_neighbour_nor_the_next_user_of_its_slot(bench):
    broken, neighbour, heir = bench.stream(9, 8, range(9)), bench.stream(9, 9), bench.stream(9, 10)
    broken.features[:] = np.nan
    bench.run((broken, 8), (neighbour, 8))
    heir.saves = {1: broken.state_slot}
    bench.check((heir, 1), (neighbour, 1))
    bench.check((heir, 8))


def test_a_graph_that_is_captured_late_takes_each_token_once():
    from intarsia_worker.runners.torch.runner import TorchRunner

    profile = HostAccelerator("xpu", "card", total_bytes=2**27, has_graphs=True)
    settings = load_settings(precision="fp32", max_sequences=4, max_step_tokens=4, kv_cache_mb=8)
    bench = Bench(TorchRunner(family_of("tiny"), settings, profile))
    streams = [bench.stream(260, 11), bench.stream(9, 12), bench.stream(9, 13)]
    bench.run((streams[0], 255))
    replays = RecordedGraph.replays
    for _ in range(3):  # a context of over 256 needs a new graph
        bench.check(*((stream, 1) for stream in streams))
    bench.check((streams[1], 2))
    assert RecordedGraph.replays == replays + 3
    assert not bench.runner.can_speculate


def test_openvino_refuses_the_model_and_auto_passes_over_it():
    settings = {"device": "cpu", "precision": "fp32", "kv_cache_mb": 8}
    with pytest.raises(
        ConfigError, match="--backend openvino: it cannot run the recurrent layers of qwen3_5"
    ):
        open_runner(family_of("tiny"), load_settings(backend="openvino", **settings))
    assert open_runner(family_of("tiny"), load_settings(**settings)).name == "torch"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, "sliding_attention"),
        ({"layer_types": ["full_attention"]}, "1 layer_types for 4 layers"),
        ({"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}, "partial_rotary_factor 0.5"),
        ({"rope_parameters": ROPE | {"rope_type": "yarn"}}, "yarn"),
        ({"attention_bias": True}, "attention_bias"),
        ({"linear_value_head_dim": 32}, "differ in size"),
        ({"head_dim": 96}, "does not fit its head_dim"),
    ],
)
def test_a_configuration_that_would_be_misread_is_refused(change, cause, tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen3_5"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=cause):
        list(load_family(load_settings(model=str(folder))).decoder_weights())
