"""Which back end runs the decoder."""

import logging
from importlib.util import find_spec
from pkgutil import resolve_name

from intarsia.devices import DeviceProfile, PassedOver, first_line, resolve_device
from intarsia.errors import ConfigError
from intarsia.models.base import Family
from intarsia.settings import Settings
from intarsia_worker.runners.base import Runner

log = logging.getLogger(__name__)

# In the order that `auto` tries them.
BACKENDS = {
    "native": "intarsia_worker.runners.native:NativeRunner",
    "openvino": "intarsia_worker.runners.openvino.runner:OpenVinoRunner",
    "torch": "intarsia_worker.runners.torch.runner:TorchRunner",
}


def open_runner(family: Family, settings: Settings) -> Runner:
    """The named back end, or for `auto` the first that opens. Raises ConfigError if there is none."""
    profile = resolve_device(settings)
    names = list(BACKENDS) if settings.backend == "auto" else [settings.backend]
    failures = []
    for name in names:
        reason = str(objection(name, profile, settings) or "")
        if not reason:
            try:
                runner: Runner = resolve_name(BACKENDS[name])(family, settings)
            except Exception as error:  # libraries raise all kinds, and the next back end may still work
                log.debug("the %s back end failed to open", name, exc_info=True)
                reason = error.message if isinstance(error, ConfigError) else _summary(error)
            else:
                log.info("decoder: %s on %s, %s", runner.name, runner.device, runner.precision)
                return runner
            failures.append(f"{name}: {reason}")
        if settings.backend != "auto":
            raise ConfigError(f"--backend {name}: {reason}")
        failed = bool(failures) and failures[-1].startswith(name)
        log.log(logging.WARNING if failed else logging.INFO, "passed over the %s back end: %s", name, reason)
    causes = failures or [f"{name}: {objection(name, profile, settings)}" for name in names]
    raise ConfigError(f"no back end can run the decoder. {'. '.join(causes)}")


def objection(backend: str, profile: DeviceProfile, settings: Settings) -> PassedOver | None:
    """What rules a back end out, as far as can be told without loading it."""
    if backend != "torch" and not profile.is_cpu:
        return PassedOver(backend, f"it does not run on {profile.label}", "use --device cpu")
    if backend != "openvino" and settings.openvino_device != "CPU":
        return PassedOver(backend, "--openvino-device names a GPU", "unset it")
    if backend != "openvino" and settings.kv_precision != "auto":
        return PassedOver(backend, "--kv-precision is for OpenVINO", "unset it")
    if backend == "native":
        if settings.precision not in ("auto", "int8"):
            return PassedOver(backend, f"it has no {settings.precision}", "use --precision int8")
        return None
    if not find_spec(backend):
        return PassedOver(backend, f"{backend} is not installed", f"pip install {backend}")
    if backend == "torch":
        try:
            profile.float_precision(settings.precision)
        except ConfigError as error:
            reason, _, fix = error.message.partition("; ")
            return PassedOver(backend, reason, fix)
    return None


def _summary(error: Exception) -> str:
    # OpenVINO's messages open with source locations and end with the cause.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    cause = lines[-1] if lines and lines[0].startswith(("Exception from", "Check '")) else first_line(error)
    return f"{type(error).__name__}: {cause[:300]}"
