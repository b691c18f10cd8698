"""The commands that each run one role of a stack."""

from contextlib import nullcontext
from typing import TYPE_CHECKING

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
from intarsia_cli.importing import import_for_good

if TYPE_CHECKING:
    from intarsia.transport.fleet import Role

_FLEET_ROLES: dict[str, "Role"] = {"worker": "worker", "vision": "encoder", "gateway": "gateway"}
_COMMON = (
    ModelSettings,
    QueueSettings,
    "drain_seconds",
    "log_level",
    "log_format",
    "trace_endpoint",
    "health_file",
    "secrets_dir",
)
_LISTENING = ("host", "allow_unauthenticated")


def _run_role(name: str, settings: Settings) -> None:
    if not settings.redis_url:
        raise ConfigError(
            "a single role needs --redis-url (INTARSIA_REDIS_URL); `intarsia serve` starts a whole stack"
        )
    import uvloop

    from intarsia.telemetry.tracing import exporting
    from intarsia_stack.models_in_use import using_models

    with (
        exporting(settings, name),
        using_models(settings.cache_dir, [] if name == "gateway" else [settings.model]),
    ):
        uvloop.run(_serve(name, settings))


async def _serve(name: str, settings: Settings) -> None:
    serve, path = import_for_good(f"intarsia_{name}.service:serve"), settings.health_file
    from intarsia_cli.health_file import showing_health

    async with showing_health(path, settings, _FLEET_ROLES[name]) if path else nullcontext():
        await serve(settings)


@click.command(
    cls=SettingsCommand, shows=(*_COMMON, HardwareSettings, EngineSettings, VisionSettings, "data_dir")
)
def worker(settings: Settings) -> None:
    """Run one LLM worker."""
    _run_role("worker", settings)


@click.command(
    cls=SettingsCommand, shows=(*_COMMON, HardwareSettings, VisionSettings, ImageSettings, *_LISTENING)
)
def vision(settings: Settings) -> None:
    """Run one vision service."""
    _run_role("vision", settings)


@click.command(cls=SettingsCommand, shows=(*_COMMON, GatewaySettings, ImageSettings, *_LISTENING))
def gateway(settings: Settings) -> None:
    """Run one HTTP gateway."""
    _run_role("gateway", settings)
