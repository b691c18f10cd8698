"""What this machine has, and what the settings would run on it."""

import asyncio
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from intarsia.connections import address_of, check, connect
from intarsia.devices import (
    ACCELERATORS,
    PassedOver,
    allowed_cores,
    check_openvino_device,
    cpu_flags,
    import_openvino,
    probe_device,
    resolve_device,
)
from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_cli.local.redis_binary import find_redis
from intarsia_cli.tables import size_text, table
from intarsia_vision.encoders import survey_encoders
from intarsia_worker.runners.choice import BACKENDS, objection

_PACKAGES = ("intarsia", "torch", "transformers", "openvino", "numba", "triton", "tensorrt")
_NOTABLE_CPU_FLAGS = {
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve"),
}


@dataclass(frozen=True)
class Selection:
    chosen: str
    passed_over: list[PassedOver]

    def rows(self, title: str) -> list[tuple[str, str]]:
        return [(title, self.chosen), *(("", f"not {each.name}: {each}") for each in self.passed_over)]


@dataclass(frozen=True)
class Diagnosis:
    platform: str
    cpu: str
    cores: int
    cpu_features: list[str]
    device_name: str
    device_memory_bytes: int
    device: Selection
    backend: Selection
    encoder: Selection
    redis: str
    cache_dir: str
    versions: dict[str, str | None]

    def as_text(self) -> str:
        installed = ", ".join(f"{name} {number}" for name, number in self.versions.items() if number)
        return table(
            [
                ("System", self.platform),
                ("CPU", f"{self.cpu}; {self.cores} cores allowed; {' '.join(self.cpu_features)}"),
                *self.device.rows("Device"),
                ("Memory", f"{size_text(self.device_memory_bytes)} on {self.device_name}"),
                *self.backend.rows("Decoder"),
                *self.encoder.rows("Encoder"),
                ("Redis", self.redis),
                ("Cache", self.cache_dir),
                ("Versions", installed),
            ]
        )


def diagnose(settings: Settings) -> Diagnosis:
    """Raises ConfigError or Unavailable if something that the settings name cannot work."""
    profile = resolve_device(settings)
    if settings.openvino_device != "CPU":
        check_openvino_device(import_openvino().Core(), settings)
    probes = {kind: probe_device(kind) for kind in (*ACCELERATORS, "cpu")}
    devices = {kind: probe if isinstance(probe, PassedOver) else None for kind, probe in probes.items()}
    backends = {name: objection(name, profile, settings) for name in BACKENDS}
    return Diagnosis(
        platform=platform.platform(),
        cpu=probes["cpu"].name,
        cores=allowed_cores(),
        cpu_features=sorted(cpu_flags() & _NOTABLE_CPU_FLAGS),
        device_name=profile.name,
        device_memory_bytes=profile.total_bytes,
        device=Selection(profile.label, _others("--device", profile.kind, devices)),
        backend=_select("--backend", settings.backend, backends),
        encoder=_select("--encoder", settings.encoder, survey_encoders(settings)),
        redis=_describe_redis(settings),
        cache_dir=str(settings.cache_dir),
        versions={"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
    )


def _select(flag: str, wanted: str, obstacles: Mapping[str, PassedOver | None]) -> Selection:
    """`obstacles` are in the order that `auto` tries."""
    if wanted != "auto" and obstacles[wanted]:
        raise ConfigError(f"{flag} {wanted}: {obstacles[wanted]}")
    usable = [name for name, obstacle in obstacles.items() if not obstacle and wanted in ("auto", name)]
    if not usable:
        raise ConfigError(f"no {flag} can run. " + ". ".join(f"{n}: {why}" for n, why in obstacles.items()))
    return Selection(usable[0], _others(flag, usable[0], obstacles))


def _others(flag: str, chosen: str, obstacles: Mapping[str, PassedOver | None]) -> list[PassedOver]:
    return [
        obstacle or PassedOver(name, f"it can run, but {chosen} is preferred", f"use {flag} {name}")
        for name, obstacle in obstacles.items()
        if name != chosen
    ]


def _describe_redis(settings: Settings) -> str:
    async def reach(url: str) -> str:
        async with connect(url) as redis:
            await check(redis)
            return address_of(redis)

    urls = {"queue": settings.redis_url, "cache": settings.cache_url}
    named = [f"the {role} at {asyncio.run(reach(url))} answers" for role, url in urls.items() if url]
    if not settings.redis_url:
        named.append(
            str(find_redis(settings.cache_dir) or "none found; the first run installs conda-forge's")
        )
    return "; ".join(named)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
