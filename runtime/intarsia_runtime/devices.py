"""Device profiles: what each kind of hardware can do, and which one the settings pick."""

import ctypes
import functools
import logging
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import psutil

from intarsia.errors import ConfigError, describe
from intarsia.settings import Settings
from intarsia_runtime.cpu import cpu_flags, cpu_name, read_system_file

log = logging.getLogger(__name__)

# Kunlun comes first because it pretends to be CUDA.
ACCELERATORS = ("kunlun", "cuda", "xpu")

_INTEL_VENDOR_ID = "0x8086"
_OLDEST_CUDA = 12  # that PyTorch is built for


@dataclass(frozen=True)
class DeviceProfile:
    kind: str  # "cpu" or one of ACCELERATORS
    name: str
    index: int = 0
    total_bytes: int = 0
    capability: tuple[int, int] | None = None  # NVIDIA's only
    has_bf16: bool = False
    has_graphs: bool = False
    attention: Literal["portable", "triton"] = "portable"  # the Torch runner's paged attention
    allows_tensorrt: bool = False
    plain_tower_attention: bool = False  # the tower must use matmuls, not the fused kernel
    warnings: tuple[str, ...] = ()

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def label(self) -> str:
        """As the `device` setting spells it."""
        return "cpu" if self.is_cpu else f"{self.kind}:{self.index}"

    @property
    def torch_device(self) -> str:
        return f"cuda:{self.index}" if self.kind == "kunlun" else self.label

    @property
    def torch_api(self) -> Any:
        """`torch.cpu`, `torch.cuda` or `torch.xpu`."""
        return getattr(import_module("torch"), self.torch_device.partition(":")[0])

    def float_precision(self, precision: str) -> str:
        """The `precision` setting for Torch on this device: fp32, fp16 or bf16."""
        if precision == "auto":
            return "fp32" if self.is_cpu else "bf16" if self.has_bf16 else "fp16"
        if precision not in ("fp32", "fp16", "bf16"):
            raise ConfigError(f"Torch has no {precision} here; use --precision auto, fp32, fp16 or bf16")
        if precision == "bf16" and not (self.has_bf16 or self.is_cpu):
            raise ConfigError(f"{self.name} has no bf16; use --precision fp16")
        return precision

    def selected(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's device, on which kernels are launched and graphs captured."""
        return nullcontext() if self.is_cpu else self.torch_api.device(self.index)

    def new_graph(self) -> Any:
        return self.torch_api.XPUGraph() if self.kind == "xpu" else self.torch_api.CUDAGraph()

    def peak_bytes(self, work: Callable[[], object]) -> int:
        """The accelerator memory that `work` needs while it runs. It is handed back afterwards."""
        api = self.torch_api
        api.empty_cache()
        api.reset_peak_memory_stats(self.index)
        before = api.memory_reserved(self.index)
        work()
        api.synchronize(self.index)
        api.empty_cache()
        return int(api.max_memory_reserved(self.index) - before)

    def free_bytes(self) -> int:
        if self.is_cpu:
            return int(psutil.virtual_memory().available)
        try:
            return int(self.torch_api.mem_get_info(self.index)[0])
        except RuntimeError:  # some integrated GPUs cannot say
            return self.total_bytes - int(self.torch_api.memory_reserved(self.index))


@dataclass(frozen=True)
class PassedOver:
    """A device or back end that cannot be used."""

    name: str
    reason: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.reason}; {self.fix}" if self.fix else self.reason


@dataclass(frozen=True)
class Selection:
    """The device or back end that the settings would get, and why not each other."""

    chosen: str
    passed_over: list[PassedOver]


def resolve_device(settings: Settings) -> DeviceProfile:
    """The profile of the `device` setting. Imports torch only if an accelerator's driver is present."""
    kind, _, index = settings.device.partition(":")
    if kind == "auto":
        # The accelerators are Torch's, so naming another back end, or its device, rules them out.
        without_torch = settings.backend in ("native", "openvino") or settings.openvino_device != "CPU"
        kinds = () if without_torch else ACCELERATORS
        probes = (probe_device(kind) for kind in (*kinds, "cpu"))
        found = next(probe for probe in probes if isinstance(probe, DeviceProfile))
    elif isinstance(probe := probe_device(kind, int(index or 0)), PassedOver):
        raise ConfigError(f"--device {settings.device}: {probe}")
    else:
        found = probe
    for warning in found.warnings:
        _warn_once(warning)
    return found


def survey_devices(chosen: DeviceProfile) -> Selection:
    probes = {kind: probe_device(kind) for kind in (*ACCELERATORS, "cpu") if kind != chosen.kind}
    others = [
        probe
        if isinstance(probe, PassedOver)
        else PassedOver(kind, f"{chosen.label} was chosen", f"use --device {kind}")
        for kind, probe in probes.items()
    ]
    return Selection(chosen.label, others)


@functools.cache
def probe_device(kind: str, index: int = 0) -> DeviceProfile | PassedOver:
    if kind == "cpu":
        has_bf16 = bool(cpu_flags() & {"avx512_bf16", "amx_bf16", "bf16"})
        return DeviceProfile("cpu", cpu_name(), total_bytes=psutil.virtual_memory().total, has_bf16=has_bf16)
    try:
        return {"kunlun": _probe_kunlun, "cuda": _probe_cuda, "xpu": _probe_xpu}[kind](index)
    except (ImportError, OSError, RuntimeError) as error:
        return PassedOver(kind, f"PyTorch could not open it ({describe(error)})", "check the driver")


def avoid_cudnn_attention() -> None:
    """For this process. On Hopper and Blackwell, Torch prefers it, and it plans anew for every length."""
    import_module("torch").backends.cuda.enable_cudnn_sdp(False)


def encoder_reserve_bytes(profile: DeviceProfile, settings: Settings) -> int:
    """Device memory that a KV pool leaves for an encoder's working space."""
    if settings.encoder_reserve is not None:
        return int(profile.total_bytes * settings.encoder_reserve)
    # Under `auto`, Torch may take over from TensorRT at any time.
    return int(profile.total_bytes * (0.01 if settings.encoder == "tensorrt" else 0.04))


def _probe_kunlun(index: int) -> DeviceProfile | PassedOver:
    if not find_spec("torch_xmlir"):
        return PassedOver("kunlun", "torch_xmlir is not installed", "install Kunlunxin's build of PyTorch")
    os.environ.setdefault("XMLIR_FORCE_USE_XPU_GRAPH", "1")
    api = import_module("torch").cuda
    return _missing("kunlun", api, index) or DeviceProfile(
        "kunlun",
        "Kunlun XPU",
        index,
        api.get_device_properties(index).total_memory,
        has_bf16=True,
        has_graphs=True,
        plain_tower_attention=True,
    )


def _probe_cuda(index: int) -> DeviceProfile | PassedOver:
    if find_spec("torch_xmlir"):
        return PassedOver("cuda", "this PyTorch's CUDA is Kunlun's imitation", "use --device kunlun")
    if not has_driver("cuda"):
        return PassedOver("cuda", "no NVIDIA driver was found", "install it; in a container, pass the GPU in")
    if not torch_version():
        return PassedOver("cuda", "PyTorch is not installed", "install its CUDA build, as ./run install does")
    if 0 < (runs := _driver_cuda_major()) < _OLDEST_CUDA:
        return PassedOver("cuda", f"the driver runs only CUDA {runs}", "update it to 525 or later")
    torch = import_module("torch")
    if not torch.version.cuda:
        return PassedOver("cuda", f"PyTorch {torch.__version__} has no CUDA", "install its CUDA build")
    if missing := _missing("cuda", torch.cuda, index):
        return _outdated_driver(torch) or missing
    device = torch.cuda.get_device_properties(index)
    capability = (device.major, device.minor)
    # PyTorch only warns of such a card, and then fails at the first kernel.
    built_for = map(int, re.findall(r"\d+", " ".join(torch.cuda.get_arch_list())))
    if 10 * device.major + device.minor < min(built_for, default=0):
        reason = f"PyTorch {torch.__version__} has no kernels for a card as old as {device.name}"
        return PassedOver("cuda", reason, "install its CUDA 12.6 build, which goes back to Maxwell")
    has_triton = capability >= (8, 0) and find_spec("triton") is not None
    slow = f"{device.name} uses the slower portable attention: the kernels need Triton and Ampere or later"
    return DeviceProfile(
        "cuda",
        device.name,
        index,
        device.total_memory,
        capability,
        has_bf16=capability >= (8, 0),
        has_graphs=True,
        attention="triton" if has_triton else "portable",
        allows_tensorrt=capability >= (7, 5),
        warnings=() if has_triton else (slow,),
    )


def _outdated_driver(torch: Any) -> PassedOver | None:
    """A driver runs any build of its own major version of CUDA, or of an earlier one."""
    runs, needs = _driver_cuda_major(), int(torch.version.cuda.partition(".")[0])
    if not 0 < runs < needs:
        return None
    return PassedOver(
        "cuda",
        f"PyTorch {torch.__version__} is built for CUDA {needs}, and the driver runs only CUDA {runs}",
        f"update the driver, or install PyTorch's CUDA {runs} build (with ./run, delete .venv)",
    )


def _driver_cuda_major() -> int:
    """0 where the driver's library cannot be loaded."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _probe_xpu(index: int) -> DeviceProfile | PassedOver:
    if not has_driver("xpu"):
        return PassedOver("xpu", "no Intel GPU was found", "install its driver; in a container, pass it in")
    if not torch_version():
        return PassedOver("xpu", "PyTorch is not installed", "install its XPU build")
    torch = import_module("torch")
    if not torch.version.xpu:
        return PassedOver("xpu", f"PyTorch {torch.__version__} has no XPU support", "install its XPU build")
    if missing := _missing("xpu", torch.xpu, index):
        return missing
    device = torch.xpu.get_device_properties(index)
    with torch.xpu.device(index):
        has_bf16 = torch.xpu.is_bf16_supported(including_emulation=False)
    has_graphs = hasattr(torch.xpu, "XPUGraph")
    lacks = {"has no bf16, so auto is fp16": has_bf16, "has no graphs, so decoding is eager": has_graphs}
    warnings = tuple(f"{device.name} {lack}" for lack, present in lacks.items() if not present)
    return DeviceProfile(
        "xpu", device.name, index, device.total_memory, None, has_bf16, has_graphs, warnings=warnings
    )


def _missing(kind: str, api: Any, index: int) -> PassedOver | None:
    count = api.device_count() if api.is_available() else 0
    if count == 0:
        return PassedOver(kind, "PyTorch sees no such device", "check the driver and the visible devices")
    if index >= count:
        return PassedOver(kind, f"there is no device {index}", f"pick one from 0 to {count - 1}")
    return None


def torch_version() -> str:
    """Empty where `./run` has left it out."""
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name="torch")), "")


def has_driver(kind: str) -> bool:
    """False only where there is surely no such device, which saves the seconds that importing torch takes."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    if Path("/dev/dxg").exists():  # WSL has one node for every vendor
        return True
    if kind == "cuda":
        return Path("/dev/nvidiactl").exists() or Path("/proc/driver/nvidia").exists()
    return any(
        read_system_file(path) == _INTEL_VENDOR_ID for path in Path("/sys/class/drm").glob("*/device/vendor")
    )


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
