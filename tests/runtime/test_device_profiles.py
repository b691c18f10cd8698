import contextlib
from types import SimpleNamespace

import pytest

from intarsia.cores import cgroup_cores
from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia_runtime import devices
from intarsia_runtime.devices import encoder_reserve_bytes, resolve_device, survey_devices
from intarsia_worker.runners import DECODERS

GIB = 2**30


@pytest.fixture
def machine(monkeypatch):
    """Describes a machine to the probes: its drivers, its packages and what its PyTorch reports."""

    def describe(cuda=0, xpu=0, capability=(9, 0), packages=("triton",), build="13.0", driver=13, **xpu_api):
        card = SimpleNamespace(name="Card", total_memory=100 * GIB, major=capability[0], minor=capability[1])

        def api(count, **more):
            return SimpleNamespace(
                is_available=lambda: count > 0,
                device_count=lambda: count,
                get_device_properties=lambda index: card,
                device=lambda index: contextlib.nullcontext(),
                **more,
            )

        version = SimpleNamespace(cuda=build, xpu=build)
        nvidia = api(
            cuda, get_arch_list=lambda: ["sm_60" if build == "12.6" else "sm_75", "sm_90a", "sm_120"]
        )
        torch = SimpleNamespace(cuda=nvidia, xpu=api(xpu, **xpu_api), version=version, __version__="2.13")
        monkeypatch.setattr(devices, "import_module", {"torch": torch}.__getitem__)
        monkeypatch.setattr(devices, "find_spec", lambda name: name in packages or None)
        monkeypatch.setattr(devices, "has_driver", lambda kind: {"cuda": cuda, "xpu": xpu}[kind] > 0)
        monkeypatch.setattr(devices, "_driver_cuda_major", lambda: driver)
        monkeypatch.setenv("XMLIR_FORCE_USE_XPU_GRAPH", "1")

    def forget():
        devices.probe_device.cache_clear()
        devices._warn_once.cache_clear()

    forget()
    yield describe
    forget()


def test_nvidia_gets_triton_graphs_and_bf16(machine):
    machine(cuda=2)
    profile = resolve_device(load_settings(device="cuda:1"))
    assert (profile.torch_device, profile.attention, profile.float_precision("auto")) == (
        "cuda:1",
        "triton",
        "bf16",
    )
    assert profile.has_graphs and profile.allows_tensorrt
    assert DECODERS.survey(load_settings()).chosen == "torch"


def test_turing_gets_fp16_and_portable_attention(machine):
    machine(cuda=1, capability=(7, 5))
    profile = resolve_device(load_settings())
    assert (profile.attention, profile.float_precision("auto")) == ("portable", "fp16")
    with pytest.raises(ConfigError, match="Card has no bf16; use --precision fp16"):
        DECODERS.survey(load_settings(precision="bf16"))


@pytest.mark.parametrize(("build", "chosen"), [("13.0", "cpu"), ("12.6", "cuda:0")])
def test_volta_is_used_only_by_a_build_with_kernels_for_it(machine, build, chosen):
    machine(cuda=1, capability=(7, 0), build=build)
    assert resolve_device(load_settings()).label == chosen


def test_kunlun_is_not_taken_for_the_cuda_that_it_imitates(machine):
    machine(cuda=1, capability=(8, 6), packages=("torch_xmlir", "triton", "tensorrt"))
    profile = resolve_device(load_settings())
    assert (profile.label, profile.torch_device, profile.attention) == ("kunlun:0", "cuda:0", "portable")
    assert profile.has_graphs and profile.plain_tower_attention and not profile.allows_tensorrt
    with pytest.raises(ConfigError, match="use --device kunlun"):
        resolve_device(load_settings(device="cuda"))


def test_an_xpu_that_only_emulates_bf16_gets_fp16_and_each_warning_once(machine, caplog):
    machine(xpu=1, is_bf16_supported=lambda including_emulation=True: including_emulation)
    resolve_device(load_settings())
    profile = resolve_device(load_settings())
    assert (profile.float_precision("auto"), profile.has_graphs) == ("fp16", False)
    assert caplog.messages == [
        "Card has no bf16, so auto is fp16",
        "Card has no graphs, so decoding is eager",
    ]


def test_a_capable_xpu_gets_bf16_and_graphs(machine, caplog):
    machine(xpu=1, is_bf16_supported=lambda including_emulation: True, XPUGraph=object)
    profile = resolve_device(load_settings())
    assert (profile.float_precision("auto"), profile.has_graphs, caplog.messages) == ("bf16", True, [])


def test_free_memory_is_estimated_where_the_driver_cannot_say(machine):
    def refuse(index):
        raise RuntimeError("unsupported")

    machine(xpu=1, is_bf16_supported=lambda **_: True, mem_get_info=refuse, memory_reserved=lambda index: GIB)
    assert resolve_device(load_settings()).free_bytes() == 99 * GIB


@pytest.mark.parametrize(
    ("hardware", "device", "message"),
    [
        ({}, "cuda", "no NVIDIA driver"),
        ({}, "xpu", "no Intel GPU"),
        ({}, "kunlun", "torch_xmlir is not installed"),
        ({"cuda": 1, "build": None}, "cuda", "has no CUDA; install its CUDA build"),
        ({"cuda": 1, "build": None, "driver": 11}, "cuda", "runs only CUDA 11; update it"),
        ({"cuda": 1, "capability": (6, 1)}, "cuda", "as old as Card; install its CUDA 12.6 build"),
        ({"cuda": 2}, "cuda:2", "pick one from 0 to 1"),
    ],
)
def test_a_named_device_that_is_absent_is_an_error_with_its_fix(machine, hardware, device, message):
    machine(**hardware)
    with pytest.raises(ConfigError, match=f"^--device {device}: .*{message}"):
        resolve_device(load_settings(device=device))


@pytest.mark.parametrize(
    ("driver", "reason"),
    [(12, "built for CUDA 13, and the driver runs only CUDA 12"), (13, "no such"), (0, "no such")],
)
def test_the_survey_tells_an_old_driver_from_a_hidden_card(machine, monkeypatch, driver, reason):
    machine(driver=driver)
    monkeypatch.setattr(devices, "has_driver", lambda kind: kind == "cuda")
    survey = survey_devices(resolve_device(load_settings()))
    assert survey.chosen == "cpu" and reason in survey.passed_over[1].reason


def test_the_survey_explains_every_choice_not_taken(machine):
    machine(cuda=1, build=None)
    settings = load_settings(precision="fp32")
    device, backend = survey_devices(resolve_device(settings)), DECODERS.survey(settings)
    assert (device.chosen, backend.chosen) == ("cpu", "openvino")
    assert [other.name for other in device.passed_over] == ["kunlun", "cuda", "xpu"]
    assert [other.name for other in backend.passed_over] == ["native", "torch", "vllm"]
    assert all(other.reason and other.fix for other in device.passed_over + backend.passed_over)


@pytest.mark.parametrize("backend", ["native", "openvino"])
def test_naming_a_cpu_back_end_leaves_the_gpu_alone(machine, backend):
    machine(cuda=1)
    assert resolve_device(load_settings(backend=backend)).is_cpu
    with pytest.raises(ConfigError, match="it does not run on cuda:0"):
        DECODERS.survey(load_settings(backend=backend, device="cuda"))


@pytest.mark.parametrize(
    ("packages", "settings", "gib"),
    [
        (("tensorrt",), {"encoder": "tensorrt"}, 1),
        (("tensorrt",), {}, 4),
        ((), {}, 4),
        (("tensorrt",), {"encoder": "torch"}, 4),
        ((), {"encoder_reserve": 0}, 0),
    ],
)
def test_the_reserve_follows_the_encoder(machine, packages, settings, gib):
    machine(cuda=1, packages=packages)
    settings = load_settings(**settings)
    assert encoder_reserve_bytes(resolve_device(settings), settings) == gib * GIB


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "800000 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/pod/app/cpu.cfs_quota_us": "300000", "cpu/pod/app/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_tightest_container_quota_counts(tmp_path, files, cores):
    for name, text in {**files, "own": "1:cpu:/pod/app\n0::/pod/app"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(tmp_path, tmp_path / "own") == cores
