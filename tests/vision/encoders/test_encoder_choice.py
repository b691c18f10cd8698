import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

from intarsia.errors import ConfigError
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_vision.encoders import ENCODERS, open_encoder
from intarsia_vision.encoders.base import is_batched, sample_pixels, stack_inputs
from intarsia_vision.encoders.export import export_onnx, export_openvino
from intarsia_vision.encoders.openvino import OpenVINOEncoder
from testbed.tiny_models import FAMILIES
from testbed.vision import tiny_family, tiny_settings

pytestmark = pytest.mark.slow


def open_tiny(**settings):
    return open_encoder(tiny_family(), tiny_settings(**{"precision": "fp32", **settings}))


@pytest.fixture
def private_cache(tmp_path):
    """A cache folder with a copy of the fp32 IR, and that copy."""
    built = open_tiny(encoder="openvino")[0].artifact
    copy = shutil.copytree(
        built, tmp_path / "artifacts" / built.name, ignore=shutil.ignore_patterns("passed-*")
    )
    return tmp_path, copy


def test_the_survey_gives_each_obstacle_and_a_named_encoder_is_never_replaced():
    selection = ENCODERS.survey(tiny_settings(precision="fp32"))
    survey = {other.name: other for other in selection.passed_over}
    assert selection.chosen == "openvino" and survey["torch"].fix == "use --encoder torch"
    assert "NVIDIA" in survey["tensorrt"].reason and "fp32" in survey["native"].reason
    with pytest.raises(ConfigError, match=r"^--encoder tensorrt: it needs an NVIDIA GPU"):
        open_tiny(encoder="tensorrt")
    with pytest.raises(ConfigError, match=r"^--encoder openvino: --openvino-device GPU.99: "):
        open_tiny(encoder="openvino", openvino_device="GPU.99")


def test_a_passed_self_check_is_remembered_for_that_machine_only(private_cache, monkeypatch):
    passes, run = [], OpenVINOEncoder.run
    monkeypatch.setattr(OpenVINOEncoder, "run", lambda self, inputs: passes.append(1) or run(self, inputs))
    for expected in (1, 1):
        open_tiny(cache_dir=private_cache[0])
        assert len(passes) == expected
    monkeypatch.setattr("intarsia_vision.encoders.openvino.cpu_flags", lambda: {"another CPU"})
    open_tiny(cache_dir=private_cache[0])
    assert len(passes) == 2


def test_output_that_is_not_truly_fp32_fails_the_self_check_each_time(private_cache, monkeypatch):
    run = OpenVINOEncoder.run
    monkeypatch.setattr(OpenVINOEncoder, "run", lambda self, inputs: run(self, inputs) * 1.01)
    encoder, passed_over = open_tiny(cache_dir=private_cache[0])
    assert encoder.name == "torch" and "differs from the reference by 1.0%" in passed_over["openvino"].reason
    with pytest.raises(ConfigError, match="--encoder openvino: its self-check differs"):
        open_tiny(cache_dir=private_cache[0], encoder="openvino")


def test_damaged_weights_are_noticed_even_after_a_passed_check(private_cache, monkeypatch):
    cache_dir, copy = private_cache
    open_tiny(cache_dir=cache_dir)
    with (copy / "tower.bin").open("r+b") as weights:
        weights.write(b"\x55" * 64)
    rebuilt = []
    monkeypatch.setattr("intarsia_runtime.artifacts._build", lambda folder, *_: rebuilt.append(folder))
    open_tiny(cache_dir=cache_dir)
    assert rebuilt == [copy]


@pytest.mark.parametrize(("name", "precision"), [("openvino", "int8"), ("torch", "bf16"), ("torch", "fp16")])
def test_lower_precisions_stay_close_to_fp32(name, precision):
    inputs = stack_inputs(tiny_family(), [sample_pixels(64, 64, seed) for seed in range(3)])
    encoder = open_tiny(encoder=name, precision=precision)[0]
    actual = encoder.encode(inputs, 3).astype(np.float32)
    expected = open_tiny(encoder="torch")[0].encode(inputs, 3)
    assert encoder.precision == precision
    assert 0 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.1


def unseen_inputs(family):
    if is_batched(family):
        size = family.sample_piece_sizes()[0]
        return [stack_inputs(family, [sample_pixels(*size, seed) for seed in range(n)]) for n in (1, 2, 5)]
    cell = family.patch_size * family.merge
    grids = [(1, 1), (2, 7), (11, 4), (1, 13)]
    return [stack_inputs(family, [sample_pixels(columns * cell, rows * cell)]) for rows, columns in grids]


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_exports_match_torch_at_shapes_they_never_saw(tmp_path, name):
    family = tiny_family(name)
    export_onnx(tmp_path, family, "fp32", "cpu")
    export_openvino(tmp_path, family, "fp32")
    graph = onnx.load(tmp_path / "tower.onnx").graph
    # TensorRT takes bytes only as the input of a cast to a float.
    bytes_in = {
        port.name for port in graph.input if port.type.tensor_type.elem_type == onnx.TensorProto.UINT8
    }
    assert {node.op_type for node in graph.node if bytes_in & set(node.input)} == {"Cast"}

    session = onnxruntime.InferenceSession(tmp_path / "tower.onnx")
    compiled = import_openvino().compile_model(
        tmp_path / "tower.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    reference = open_encoder(family, tiny_settings(name, encoder="torch", precision="fp32"))[0]
    for inputs in unseen_inputs(family):
        expected = reference.run(inputs)
        for actual in (session.run(None, inputs)[0], compiled(inputs)[0]):
            np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp16", onnx.TensorProto.FLOAT16), ("bf16", onnx.TensorProto.BFLOAT16)]
)
def test_each_familys_16_bit_graph_is_valid_onnx(tmp_path, name, precision, dtype):
    export_onnx(tmp_path, tiny_family(name), precision, "cpu")
    model = onnx.load(tmp_path / "tower.onnx")
    onnx.checker.check_model(model, full_check=True)  # which holds each operator to its types
    graph = model.graph
    assert graph.output[0].type.tensor_type.elem_type == dtype
    constants = [each.t for node in graph.node for each in node.attribute] + list(graph.initializer)
    assert onnx.TensorProto.COMPLEX128 not in {each.data_type for each in constants}  # the exporter's fault
