"""The decoder's back ends, and what rules each out."""

import logging

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_runtime.backends import Backend, Chooser, not_installed
from intarsia_runtime.devices import DeviceProfile, PassedOver
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.runners.base import Runner

log = logging.getLogger(__name__)


def _native_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if problem := _needs_cpu(name, profile) or _openvino_was_asked_for(name, settings, "f16", "u8"):
        return problem
    if settings.precision not in ("auto", "int8", "int6", "int4"):
        return PassedOver(name, f"it has no {settings.precision}", "use --precision int8, int6 or int4")
    return None


def _openvino_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if settings.precision == "int6":
        return PassedOver(name, "it has no int6", "use --precision int8 or int4")
    return _needs_cpu(name, profile) or not_installed(name)


def _torch_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if problem := _openvino_was_asked_for(name, settings) or not_installed(name):
        return problem
    try:
        profile.float_precision(settings.precision)
    except ConfigError as error:
        reason, _, fix = error.message.partition("; ")
        return PassedOver(name, reason, fix)
    return None


def _vllm_objection(name: str, settings: Settings, profile: DeviceProfile) -> PassedOver | None:
    if settings.engine_url:
        return None
    return PassedOver(name, "it needs a vLLM server", "use --backend vllm --engine-url URL")


def _needs_cpu(name: str, profile: DeviceProfile) -> PassedOver | None:
    if profile.is_cpu:
        return None
    return PassedOver(name, f"it does not run on {profile.label}", "use --device cpu")


def _openvino_was_asked_for(name: str, settings: Settings, *own_kv_precisions: str) -> PassedOver | None:
    if settings.openvino_device != "CPU":
        return PassedOver(name, "--openvino-device names a GPU", "unset it")
    if settings.kv_precision not in ("auto", *own_kv_precisions):
        return PassedOver(name, f"it has no --kv-precision {settings.kv_precision}", "unset it")
    return None


DECODERS: Chooser[DecoderFamily, Runner] = Chooser(
    role="decoder",
    setting="backend",
    table={
        "native": Backend("intarsia_worker.runners.native:NativeRunner", _native_objection),
        "openvino": Backend("intarsia_worker.runners.openvino.runner:OpenVinoRunner", _openvino_objection),
        "torch": Backend("intarsia_worker.runners.torch.runner:TorchRunner", _torch_objection),
        # A whole engine and no runner, so the worker opens it. It is listed for `intarsia doctor`.
        "vllm": Backend("intarsia_worker.vllm.engine:VllmEngine", _vllm_objection, automatic=False),
    },
    start=lambda runner_class, family, settings, profile: runner_class(family, settings),
)


def open_runner(family: DecoderFamily, settings: Settings) -> Runner:
    if settings.backend == "vllm":
        raise ConfigError("--backend vllm runs the decoder in another program; choose another back end")
    if (wanted := settings.max_model_len or 0) > (positions := family.decoder.max_positions):
        raise ConfigError(f"--max-model-len is {wanted}, and the model has {positions} positions")
    runner, _ = DECODERS.open(family, settings)
    log.info("decoder: %s on %s, %s", runner.name, runner.device, runner.precision)
    return runner
