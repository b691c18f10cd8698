"""What this machine has, and what the settings would run on it."""

import asyncio
import platform
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from intarsia.settings import Settings
from intarsia.telemetry.logs import size_text
from intarsia.transport.connections import address_of, cache_redis, check, queue_redis
from intarsia_cli.tables import table
from intarsia_media.font_check import missing_scripts
from intarsia_runtime.cpu import allowed_cores, cpu_flags
from intarsia_runtime.devices import Selection, probe_device, resolve_device, survey_devices
from intarsia_runtime.openvino_runtime import check_openvino_device, import_openvino
from intarsia_stack.redis_binary import find_redis
from intarsia_vision.encoders import ENCODERS
from intarsia_worker.runners import DECODERS

_PACKAGES = ("intarsia", "torch", "transformers", "openvino", "numba", "triton", "tensorrt")
_NOTABLE_CPU_FLAGS = {
    *("avx2", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "amx_bf16", "amx_int8"),
    *("asimd", "asimddp", "i8mm", "bf16", "sve"),
}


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
    missing_fonts: dict[str, str]  # a script, and Debian's package for it
    versions: dict[str, str | None]

    def as_text(self) -> str:
        installed = ", ".join(f"{name} {number}" for name, number in self.versions.items() if number)
        return table(
            [
                ("System", self.platform),
                ("CPU", f"{self.cpu}; {self.cores} cores allowed; {' '.join(self.cpu_features)}"),
                *_rows("Device", self.device),
                ("Memory", f"{size_text(self.device_memory_bytes)} on {self.device_name}"),
                *_rows("Decoder", self.backend),
                *_rows("Encoder", self.encoder),
                ("Redis", self.redis),
                ("Cache", self.cache_dir),
                ("Fonts", _describe_fonts(self.missing_fonts)),
                ("Versions", installed),
            ]
        )


def diagnose(settings: Settings) -> Diagnosis:
    """Raises ConfigError or Unavailable if something that the settings name cannot work."""
    profile = resolve_device(settings)
    if settings.openvino_device != "CPU":
        check_openvino_device(import_openvino().Core(), settings)
    return Diagnosis(
        platform=platform.platform(),
        cpu=probe_device("cpu").name,
        cores=allowed_cores(),
        cpu_features=sorted(cpu_flags() & _NOTABLE_CPU_FLAGS),
        device_name=profile.name,
        device_memory_bytes=profile.total_bytes,
        device=survey_devices(profile),
        backend=DECODERS.survey(settings),
        encoder=ENCODERS.survey(settings),
        redis=_describe_redis(settings),
        cache_dir=str(settings.cache_dir),
        missing_fonts=missing_scripts(settings),
        versions={"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
    )


def _rows(title: str, selection: Selection) -> list[tuple[str, str]]:
    return [(title, selection.chosen), *(("", f"not {each.name}: {each}") for each in selection.passed_over)]


def _describe_fonts(missing: dict[str, str]) -> str:
    if not missing:
        return "found for European and East Asian text in PDFs that do not embed their own"
    return (
        f"none for {', '.join(missing)} text, so a PDF with any must embed its own; "
        f"on Debian, install {' and '.join(dict.fromkeys(missing.values()))}"
    )


def _describe_redis(settings: Settings) -> str:
    async def reach(role: str) -> str:
        async with {"queue": queue_redis, "cache": cache_redis}[role](settings) as redis:
            await check(redis)
            return address_of(redis)

    urls = {"queue": settings.redis_url, "cache": settings.cache_url}
    named = [f"the {role} at {asyncio.run(reach(role))} answers" for role, url in urls.items() if url]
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
