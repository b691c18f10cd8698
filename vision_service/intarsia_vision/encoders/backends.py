"""The encoder's back ends, and what rules each out."""

from importlib.util import find_spec

from intarsia.settings import Settings
from intarsia_runtime.backends import Backend, Chooser, not_installed
from intarsia_runtime.devices import DeviceProfile, PassedOver
from intarsia_runtime.models.text_tower import Tower
from intarsia_vision.encoders.base import Encoder
from intarsia_vision.encoders.checks import self_check


def _tensorrt_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if not profile.allows_tensorrt:
        return PassedOver(name, f"it needs an NVIDIA GPU, Turing or later, and the device is {profile.label}")
    if missing := [package for package in ("tensorrt", "onnx") if not find_spec(package)]:
        return PassedOver(name, f"{missing[0]} is not installed", "install Intarsia's tensorrt extra")
    return None


def _native_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if settings.precision not in ("auto", "int8", "int6", "int4"):
        return PassedOver(name, f"it computes in int8, and the precision is {settings.precision}")
    if settings.encoder != name and not (profile.is_cpu and settings.openvino_device == "CPU"):
        return PassedOver(name, "it would run on the CPU, and there is an accelerator")
    return None


def _openvino_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if problem := not_installed(name):
        return problem
    if settings.encoder != name and not profile.is_cpu and settings.openvino_device == "CPU":
        return PassedOver(name, f"it would run on the CPU, and the device is {profile.label}")
    return None


def _torch_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    return not_installed(name)


def _start(
    encoder_class: type[Encoder], family: Tower, settings: Settings, profile: DeviceProfile
) -> Encoder:
    encoder = encoder_class(family, settings, profile)
    self_check(encoder, family)
    return encoder


ENCODERS = Chooser(
    role="encoder",
    setting="encoder",
    table={
        "tensorrt": Backend("intarsia_vision.encoders.tensorrt:TensorRTEncoder", _tensorrt_objection),
        "native": Backend("intarsia_vision.encoders.native:NativeEncoder", _native_objection),
        "openvino": Backend("intarsia_vision.encoders.openvino:OpenVINOEncoder", _openvino_objection),
        "torch": Backend("intarsia_vision.encoders.torch:TorchEncoder", _torch_objection),
    },
    start=_start,
)

open_encoder = ENCODERS.open
