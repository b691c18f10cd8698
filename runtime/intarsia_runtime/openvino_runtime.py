"""Importing OpenVINO, and asking it about its devices."""

import os
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.parts import need

# The CPU plug-in and oneDNN each keep a kernel for every shape that they meet. At their default limits
# a process keeps growing until it has seen every size of step.
_CACHED_KERNELS = "128"


def import_openvino() -> Any:
    """The `openvino` module. With their telemetry package barred, it and NNCF use silent stand-ins."""
    need("openvino")
    barred: dict[str, ModuleType | None] = sys.modules  # type: ignore[assignment]
    barred["openvino_telemetry"] = None
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", _CACHED_KERNELS)
    import_module("openvino._offline_transformations")
    return import_module("openvino")


def check_openvino_device(core: Any, settings: Settings) -> str:
    """The `openvino_device` setting, if `core` has that device."""
    device = settings.openvino_device
    if device != "CPU":  # listing devices loads every plug-in, which takes time
        present = list(core.available_devices)
        aliases = {*present, *(name.removesuffix(".0") for name in present), *(f"{n}.0" for n in present)}
        if device not in aliases:
            raise ConfigError(
                f"--openvino-device {device}: OpenVINO finds only {', '.join(present)}; "
                "install Intel's OpenCL driver, or use CPU"
            )
    return device


def openvino_cpu_options(settings: Settings) -> dict[str, Any]:
    return {
        "INFERENCE_NUM_THREADS": settings.threads or allowed_cores(),
        "ENABLE_CPU_PINNING": False,  # pinned threads would fight another role's for the same cores
        "ENABLE_HYPER_THREADING": True,  # or it would use half of a virtual machine's cores
        "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_KERNELS,
    }


def openvino_spare_bytes(core: Any, settings: Settings) -> int:
    """What a KV pool may take on an OpenVINO GPU, once the model is compiled there."""
    device = settings.openvino_device
    total = int(core.get_property(device, "GPU_DEVICE_TOTAL_MEM_SIZE"))
    free = total - sum(map(int, core.get_property(device, "GPU_MEMORY_STATISTICS").values()))
    # There is no profiling pass here, and an integrated GPU's memory is the host's too.
    return int(free / 2 - total * (settings.encoder_reserve or 0))
