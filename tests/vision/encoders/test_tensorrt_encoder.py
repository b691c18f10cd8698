"""The TensorRT encoder's own logic, against a double. test_encoders_on_gpus.py has the real thing."""

import copy
import dataclasses
import pkgutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from intarsia.errors import ConfigError, IntarsiaError
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, ImageSource
from intarsia.v1.vision_pb2 import InfoRequest
from intarsia_runtime import artifacts, backends
from intarsia_runtime.devices import DeviceProfile
from intarsia_runtime.models.text_tower import FULL_PACK_TEXTS, FULL_PACK_TOKENS, Text, TextTower, towers_of
from intarsia_vision.encoders import ENCODERS, open_encoder
from intarsia_vision.encoders.base import sample_pixels, stack_inputs
from intarsia_vision.resolving.planning import Planner
from intarsia_vision.resolving.preprocess import piece_size
from testbed.vision import one_tile, tiny_family, tiny_settings

pytestmark = pytest.mark.slow

DOUBLE = Path(__file__).parents[2] / "support" / "tensorrt_double"
GPU = DeviceProfile("cpu", "a GPU in host memory", capability=(9, 0), allows_tensorrt=True)


class Stream:
    cuda_stream = 1

    def synchronize(self):
        pass


@pytest.fixture(autouse=True)
def double(monkeypatch):
    monkeypatch.syspath_prepend(DOUBLE)
    monkeypatch.setenv("PYTHONPATH", str(DOUBLE))
    monkeypatch.setattr(torch.cpu, "Stream", Stream)
    monkeypatch.setattr(backends, "resolve_device", lambda settings: GPU)
    # As on a GPU, where the CPU encoders are not candidates.
    for name in ("native", "openvino"):
        monkeypatch.setitem(ENCODERS.table, name, dataclasses.replace(ENCODERS.table[name], automatic=False))
    yield
    for name in ("tensorrt", "intarsia_vision.encoders.tensorrt"):
        sys.modules.pop(name, None)


@pytest.fixture
def builds(monkeypatch):
    """Each plan built. Builders run in this process here, which spares importing torch for each."""
    built = []

    def run(command, input, **_):
        builder, folder, arguments = artifacts.pickle.loads(input)
        built.append(folder)
        try:
            pkgutil.resolve_name(builder)(folder, *arguments)
        except Exception as error:
            return artifacts.subprocess.CompletedProcess(command, 1, str(error).encode())
        return artifacts.subprocess.CompletedProcess(command, 0, b"")

    fake = type("subprocess", (), {**vars(artifacts.subprocess), "run": staticmethod(run)})
    monkeypatch.setattr(artifacts, "subprocess", fake)
    return built


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("plans")


def open_in(cache_dir, family="idefics3", **settings):
    defaults = {"cache_dir": cache_dir, "encoder_batch_size": 4, "precision": "fp32"}
    settings = tiny_settings(family, **defaults | settings)
    return open_encoder(tiny_family(family), settings)


def tiles(seeds):
    return stack_inputs(tiny_family(), [sample_pixels(64, 64, seed) for seed in seeds])


def test_input_above_the_largest_batch_is_split_and_no_result_is_overwritten(shared_cache, builds):
    encoder, passed_over = open_in(shared_cache)
    assert (encoder.name, encoder.max_batch, passed_over) == ("tensorrt", 4, {})
    first = encoder.encode(tiles(range(4)), 4)
    many = encoder.encode(tiles(range(4, 13)), 9)
    expected = open_in(shared_cache, encoder="torch")[0].encode(tiles(range(13)), 13)
    np.testing.assert_allclose(np.concatenate([first, many]), expected, atol=1e-3)


def test_a_card_without_bf16_gets_fp16(tmp_path, builds):
    encoder, _ = open_in(tmp_path, precision="auto")
    assert (encoder.name, encoder.precision, encoder.encode(tiles([0])).dtype) == (
        "tensorrt",
        "fp16",
        np.float16,
    )


def test_a_card_with_bf16_gets_a_graph_in_bf16(tmp_path, builds, monkeypatch):
    """ONNX Runtime cannot compute in bf16, so this stops at the graph that TensorRT is given."""
    graphs = []

    def parse(parser, path):
        graphs.append(onnx.load(path).graph)
        return False

    monkeypatch.setattr("tensorrt.OnnxParser.parse_from_file", parse)
    monkeypatch.setattr(backends, "resolve_device", lambda settings: dataclasses.replace(GPU, has_bf16=True))
    with pytest.raises(ConfigError, match="could not parse"):
        open_in(tmp_path, precision="auto", encoder="tensorrt")
    assert graphs[0].output[0].type.tensor_type.elem_type == onnx.TensorProto.BFLOAT16


def test_a_plan_is_built_once_for_all_it_depends_on_and_builds_share_timings(tmp_path, builds, monkeypatch):
    open_in(tmp_path)
    open_in(tmp_path)
    assert len(builds) == 1
    open_in(tmp_path, encoder_batch_size=2)
    [timings] = tmp_path.glob("artifacts/*.cache")
    assert len(builds) == 2 and timings.read_bytes() == b"timed;timed;"
    timings.write_bytes(b"rubbish")
    open_in(tmp_path, encoder_batch_size=3)
    assert timings.read_bytes() == b"timed;"

    monkeypatch.setattr(sys.modules["tensorrt"], "__version__", "10.16.1")
    open_in(tmp_path)
    monkeypatch.setattr(
        backends, "resolve_device", lambda settings: dataclasses.replace(GPU, capability=(8, 0))
    )
    assert open_in(tmp_path)[0].name == "tensorrt" and len(builds) == 5


@pytest.mark.parametrize(
    "damage", [lambda plan: plan[:-9], lambda plan: plan[:9999] + b"\x55" * 8 + plan[10007:]]
)
def test_a_corrupt_plan_is_built_again(shared_cache, builds, damage):
    plan = open_in(shared_cache)[0].artifact / "tower.plan"
    plan.write_bytes(damage(plan.read_bytes()))
    builds.clear()
    assert open_in(shared_cache)[0].name == "tensorrt" and len(builds) == 1


def test_a_plan_that_tensorrt_refuses_is_built_again_once(tmp_path, builds, monkeypatch):
    open_in(tmp_path)
    monkeypatch.setenv("TENSORRT_DOUBLE_FAULT", "deserialize_cuda_engine")
    encoder, passed_over = open_in(tmp_path)
    assert encoder.name == "torch" and "read the plan" in passed_over["tensorrt"].reason and len(builds) == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("Builder", "nullptr"),
        ("create_network", "make a network"),
        ("parse_from_file", "UNSUPPORTED_NODE"),
        ("create_builder_config", "make a configuration"),
        ("create_optimization_profile", "make a profile"),
        ("add_optimization_profile", "accept the profile"),
        ("create_timing_cache", "make a timing cache"),
        ("set_timing_cache", "use a timing cache"),
        ("build_serialized_network", "build the engine"),
        ("serialize", "save its timings"),
        ("create_execution_context", "make a context"),
        ("set_input_shape", "takes pixels from"),
        ("set_tensor_address", "bind pixels"),
        ("execute_async_v3", "run the engine"),
        ("nan", "self-check gave NaN"),
        ("wrong", "differs from the reference by 200"),
    ],
)
def test_each_failure_falls_back_to_torch_with_its_reason(
    tmp_path, builds, monkeypatch, caplog, fault, reason
):
    monkeypatch.setenv("TENSORRT_DOUBLE_FAULT", fault)
    encoder, passed_over = open_in(tmp_path)
    assert encoder.name == "torch" and reason in passed_over["tensorrt"].reason and reason in caplog.text


def test_a_native_crash_in_the_builder_falls_back_too(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORRT_DOUBLE_FAULT", "crash")
    encoder, passed_over = open_in(tmp_path)
    assert encoder.name == "torch" and "the builder crashed" in passed_over["tensorrt"].reason


def test_a_failed_import_falls_back_unless_the_encoder_was_named(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text(
        "raise ImportError('libnvinfer.so.11: cannot open shared object file')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    encoder, passed_over = open_in(tmp_path)
    assert encoder.name == "torch" and "libnvinfer" in passed_over["tensorrt"].reason
    with pytest.raises(ConfigError, match="--encoder tensorrt: ImportError: libnvinfer"):
        open_in(tmp_path, encoder="tensorrt")


@pytest.mark.parametrize("fault", ["nan", "execute_async_v3"])
async def test_a_failure_while_serving_falls_back_to_torch(
    start_service, shared_cache, builds, monkeypatch, fault
):
    vision = await start_service(cache_dir=shared_cache, precision="fp32", encoder_batch_size=4)
    assert (await vision.resolve(one_tile(1)))[0].encoder == "tensorrt"
    monkeypatch.setenv("TENSORRT_DOUBLE_FAULT", fault)
    _, [piece] = await vision.resolve(one_tile(2), include_tensors=True)
    assert np.isfinite(np.frombuffer(piece.tensor.data, np.float32)).all()
    info = await vision.stub.Info(InfoRequest())
    assert info.encoder == "torch" and "while serving" in info.passed_over["tensorrt"]


async def test_a_picture_that_overflows_fails_alone_and_tensorrt_stays(start_service, shared_cache, builds):
    vision = await start_service(cache_dir=shared_cache, precision="fp32", encoder_batch_size=4)
    sample = tiles([0])["pixels"]
    vision.after_pass = lambda rows: rows if np.array_equal(vision.passes[-1], sample) else rows * np.nan
    with pytest.raises(IntarsiaError, match="tensorrt encoder failed on it"):
        await vision.resolve(one_tile(2), include_tensors=True)
    vision.after_pass = lambda rows: rows
    assert (await vision.resolve(one_tile(3), include_tensors=True))[0].encoder == "tensorrt"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("limit", [7, 300, 1280])
def test_the_servers_image_limit_bounds_the_profile(name, limit):
    from intarsia_vision.encoders.tensorrt import shape_ranges

    family, settings = copy.copy(tiny_family(name)), tiny_settings(name, max_image_tokens=limit)
    family._max_pixels = 16384 * family.pixels_per_token  # as published
    ranges, planner = shape_ranges(family, settings, 1), Planner(family, settings)
    assert ranges["patches"][2][0] <= 4 * max(limit, 256) * 9 / 8
    sizes = family.sample_piece_sizes()
    for width, height in np.exp(np.random.default_rng(0).uniform(0, 9.5, (40, 2))).astype(int).tolist():
        for source in (ImageSource(), ImageSource(detail=DETAIL_HIGH, min_pixels=10**7)):
            sizes.append(piece_size(planner.plan(width, height, source).pieces[0]))
    for width, height in sizes:
        for key, array in family.tower_inputs(np.zeros((height, width, 3), np.uint8)).items():
            least, usual, greatest = np.array(ranges[key])
            assert all(least <= array.shape) and all(np.maximum(usual, array.shape) <= greatest)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_the_profile_of_a_dynamic_tower_covers_every_plan(tmp_path, builds, name):
    family, (encoder, passed_over) = tiny_family(name), open_in(tmp_path, name)
    assert encoder.name == "tensorrt", passed_over
    chance = np.random.default_rng(0)
    for width, height in [
        (1, 1),
        (20000, 1),
        (1, 20000),
        *np.exp(chance.uniform(0, 9.5, (40, 2))).astype(int),
    ]:
        for detail, max_pixels in [(DETAIL_HIGH, 0), (DETAIL_LOW, 0), (DETAIL_AUTO, 1)]:
            [piece] = family.plan_image(int(width), int(height), detail, max_pixels).pieces
            inputs = family.tower_inputs(np.zeros((*piece_size(piece)[::-1], 3), np.uint8))
            assert all(encoder._context.set_input_shape(key, array.shape) for key, array in inputs.items())


@pytest.mark.parametrize("name", ["siglip", "clip", "xlm_roberta"])
def test_an_embedders_towers_take_every_pack_and_batch(shared_cache, builds, name):
    settings = tiny_settings(name, cache_dir=shared_cache, precision="fp32", encoder_batch_size=4)
    for tower in towers_of(tiny_family(name)):
        encoder, _ = open_encoder(tower, settings)
        assert encoder.name == "tensorrt"
        if isinstance(tower, TextTower):
            shortest, longest = (Text(np.full(n, 9, np.int32), n) for n in (1, tower.rules.max_tokens))
            full = [longest] * (FULL_PACK_TOKENS // len(longest.ids) + 1)
            samples = [
                *map(tower.pack, ([shortest], [shortest] * FULL_PACK_TEXTS, full)),
                tower.sample_pack(5),
            ]
        else:
            samples = [stack_inputs(tower, [sample_pixels(64, 64, seed) for seed in range(3)])]
        reference = ENCODERS.open_named("torch", tower, settings)
        for inputs in samples:
            np.testing.assert_allclose(encoder.run(inputs), reference.run(inputs), atol=1e-4)
