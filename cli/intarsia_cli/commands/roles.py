"""The commands that each run one role of a stack."""

from pkgutil import resolve_name

import click

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.settings.engine import EngineSettings
from intarsia.settings.gateway import GatewaySettings
from intarsia.settings.hardware import HardwareSettings
from intarsia.settings.images import ImageSettings
from intarsia.settings.model import ModelSettings
from intarsia.settings.queue import QueueSettings
from intarsia.settings.vision import VisionSettings
from intarsia_cli.flags import SettingsCommand

_COMMON = (ModelSettings, QueueSettings, "drain_seconds", "log_level", "log_format")


def _run_role(package: str, settings: Settings) -> None:
    if not settings.redis_url:
        raise ConfigError(
            "a single role needs --redis-url (INTARSIA_REDIS_URL); `intarsia serve` starts a whole stack"
        )
    import uvloop

    uvloop.run(resolve_name(f"{package}.service:serve")(settings))


@click.command(cls=SettingsCommand, shows=(*_COMMON, HardwareSettings, EngineSettings, VisionSettings))
def worker(settings: Settings) -> None:
    """Run one LLM worker."""
    _run_role("intarsia_worker", settings)


@click.command(cls=SettingsCommand, shows=(*_COMMON, HardwareSettings, VisionSettings, ImageSettings, "host"))
def vision(settings: Settings) -> None:
    """Run one vision service."""
    _run_role("intarsia_vision", settings)


@click.command(cls=SettingsCommand, shows=(*_COMMON, GatewaySettings, ImageSettings, "host"))
def gateway(settings: Settings) -> None:
    """Run one HTTP gateway."""
    _run_role("intarsia_gateway", settings)
