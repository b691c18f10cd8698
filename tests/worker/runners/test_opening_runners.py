import dataclasses
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime.backends import Chooser
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_worker.runners import DECODERS, open_runner
from intarsia_worker.runners.openvino.compression import weight_node
from testbed.random_decoder import SPECS, RandomFamily, llama_spec

ROOT = Path(__file__).parents[3]
FAMILY = RandomFamily(SPECS["grouped"])


@pytest.fixture
def open_with(exports_in_process):
    def opener(family=FAMILY, **values):
        return open_runner(family, load_settings(**{"device": "cpu"} | values))

    return opener


def printed_by(script, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}  # the artifact's builder unpickles the family
    command = [sys.executable, "-c", script, *map(str, arguments)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout.split()


def test_auto_says_why_it_passed_over_each_back_end(open_with, monkeypatch, caplog):
    broken = dataclasses.replace(DECODERS.table["openvino"], class_path="builtins:divmod")  # a TypeError
    monkeypatch.setitem(DECODERS.table, "openvino", broken)
    with caplog.at_level(logging.INFO):
        assert open_with(precision="fp32").name == "torch"
    assert "passed over the native back end: it has no fp32" in caplog.text
    assert "passed over the openvino back end: TypeError" in caplog.text


@pytest.mark.parametrize(
    ("values", "message", "tried"),
    [
        ({"max_model_len": 10**7}, "^--max-model-len is 10000000, and the model has", []),
        (
            {"max_model_len": FAMILY.decoder.max_positions, "kv_cache_mb": 1},
            "^a KV pool of 1 MiB",
            ["native"],
        ),
    ],
)
def test_a_context_that_cannot_fit_tries_no_further_back_end(open_with, monkeypatch, values, message, tried):
    names, open_named = [], Chooser.open_named
    monkeypatch.setattr(Chooser, "open_named", lambda *given: names.append(given[1]) or open_named(*given))
    with pytest.raises(ConfigError, match=message):
        open_with(**values)
    assert names == tried


def test_auto_starts_at_openvino_for_floating_point_weights(open_with):
    runner = open_with(precision="fp32", kv_cache_mb=3)
    assert (runner.name, runner.precision, runner.kv_type) == ("openvino", "fp32", "f32")
    assert runner.num_blocks * runner.block_size == 3 * 2**20 // (3 * 2 * 2 * 32 * 4)


def test_openvino_defaults_to_int8_weights_and_real_paged_attention(open_with):
    runner = open_with(backend="openvino")
    nodes = runner.compiled.get_runtime_model().get_ops()
    assert sum(node.get_rt_info()["layerType"].astype(str) == "PagedAttention" for node in nodes) == 3
    assert runner.precision == "int8" and runner.kv_type in ("f16", "bf16") and runner.can_speculate
    quantised = open_with(backend="openvino", kv_precision="u8")
    assert quantised.num_blocks > 1.5 * runner.num_blocks and not quantised.can_speculate


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"backend": "torch", "precision": "int8"}, "--backend torch: Torch has no int8"),
        ({"backend": "native", "precision": "fp16"}, "--backend native: it has no fp16"),
        ({"backend": "torch", "kv_precision": "u8"}, "it has no --kv-precision u8"),
        ({"backend": "native", "kv_precision": "f32"}, "it has no --kv-precision f32"),
        ({"backend": "openvino", "openvino_device": "GPU.99"}, "OpenVINO finds only"),
        (
            {"precision": "fp32", "kv_cache_mb": 1, "max_model_len": 1000},
            "cannot hold 1000 tokens.*--kv-cache-mb",
        ),
        ({"backend": "torch", "kv_cache_mb": 2**40}, "lower --kv-cache-mb"),
    ],
)
def test_what_cannot_run_is_one_line(open_with, values, message):
    with pytest.raises(ConfigError, match=message) as caught:
        open_with(**values)
    assert "\n" not in caught.value.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_layers": 4}, "lacks 9 decoder weights"), ({"intermediate_size": 64}, "but its config implies")],
)
def test_weights_that_contradict_the_config_are_refused(open_with, changes, message):
    family = RandomFamily(llama_spec(**changes))
    family.decoder_weights = FAMILY.decoder_weights
    with pytest.raises(ConfigError, match=message):
        open_with(family, backend="torch")


@pytest.mark.parametrize(
    ("weight_format", "columns", "levels"), [("int8", 96, 255), ("int4", 96, 15), ("int4", 40, 255)]
)
def test_quantised_weights_are_within_half_a_step(weight_format, columns, levels):
    ov = import_openvino()
    weights = np.random.default_rng(0).normal(0, 1, (7, columns)).astype(np.float32)
    weights[1], weights[2], weights[3] = 0, np.abs(weights[2]) + 5, weights[3] * 1e-3
    model = ov.Model([weight_node(weights, weight_format)], [])
    restored = ov.Core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})({})[0]
    steps = (weights.max(axis=1, initial=0) - weights.min(axis=1, initial=0)) / levels
    assert (np.abs(restored - weights).max(axis=1) <= 0.7 * steps).all()  # the product is rounded to 16 bits


_START = """
import sys, psutil
from intarsia.settings import load_settings
from intarsia_worker.runners import open_runner
from testbed.random_decoder import *
settings = load_settings(backend="openvino", cache_dir=sys.argv[1], kv_cache_mb=2048)
runner = open_runner(RandomFamily(SPECS["grouped"]), settings)
logits = Driver(runner).run((Stream.random(SPECS["grouped"], 40, 0), 40))
loaded = [name for name in ("torch", "transformers", "openvino_telemetry") if sys.modules.get(name)]
print(logits.sum(), psutil.Process().memory_info().rss >> 20, *loaded)
"""


@pytest.mark.slow
def test_openvino_imports_no_torch_touches_no_idle_blocks_and_rebuilds_a_damaged_export(tmp_path):
    checksum, resident_mib, *loaded = printed_by(_START, tmp_path)
    assert not loaded and int(resident_mib) < 1024
    (graph,) = tmp_path.glob("artifacts/*/decoder.xml")
    graph.write_bytes(bytes(graph.stat().st_size))
    assert printed_by(_START, tmp_path)[0] == checksum


_LOAD = """
import pathlib, sys, math
from intarsia.settings import load_settings
from intarsia_worker.runners.openvino.export import export
from intarsia_worker.runners.torch.runner import TorchRunner
from intarsia_runtime.checkpoints.decoder_weights import weight_shapes
from testbed.random_decoder import *

def kib(field):
    return int(pathlib.Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])

large = llama_spec(hidden_size=768, intermediate_size=2048, num_layers=10)
size = 2 * sum(map(math.prod, weight_shapes(large).values()))
for load in (
    lambda family: TorchRunner(family, load_settings(device="cpu", precision="bf16")),
    lambda family: export(pathlib.Path(sys.argv[1]), family, "int8"),
):
    load(RandomFamily(SPECS["grouped"]))  # so that libraries are not counted
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    before = kib("VmRSS")
    kept = load(RandomFamily(large))
    print((kib("VmHWM") - before) * 1024 / size)
"""


@pytest.mark.slow
@pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's peak memory counter"
)
def test_loading_and_exporting_hold_no_second_copy_of_the_weights(tmp_path):
    loading, exporting = map(float, printed_by(_LOAD, tmp_path))
    assert 0.9 < loading < 1.3 and exporting < 1.3
