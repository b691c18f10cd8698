"""`intarsia serve`."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia_cli.flags import SettingsCommand, chosen_models, several_models

if TYPE_CHECKING:
    from intarsia_stack.supervisor import LocalStack

log = logging.getLogger(__name__)


@click.command(cls=SettingsCommand)
@several_models
def serve(settings: Settings, models: tuple[str, ...]) -> None:
    """Run a whole stack with an OpenAI-compatible API.

    Starts a gateway, workers, vision services and, unless --redis-url names one, Redis, and restarts any
    that dies. SIGTERM or Ctrl-C lets running requests finish; a second one stops at once.

    With several --model, each is loaded by its first request, and unloaded after --unload-seconds.
    """
    from intarsia_cli.signals import run_until_signal

    names = chosen_models(settings, models)
    _check_names(settings, names)
    run_until_signal(_serve(settings.model_copy(update={"model": names[0]}), names))


def _check_names(settings: Settings, models: list[str]) -> None:
    from intarsia.transport.offers import spelt_by

    if len(models) > 1 and not settings.workers:
        raise ConfigError("several --model need --workers 1 or more")
    for name in settings.aliases.keys() & models:
        raise ConfigError(f"--alias {name}: a model already has that name")
    if settings.redis_url:  # other machines may serve further models
        return
    targets = {f"--alias {name}=": model for name, model in settings.aliases.items()}
    if default := settings.default_model:
        targets["--default-model "] = settings.aliases.get(default, default)
    for flag, model in targets.items():
        if not spelt_by(model, models):
            raise ConfigError(f"{flag}{model} names none of the models: {', '.join(models)}")


async def _serve(settings: Settings, models: list[str]) -> None:
    import asyncio

    from intarsia_stack.supervisor import local_stack

    on_demand = models if len(models) > 1 or settings.unload_seconds else []
    async with local_stack(settings, serving=True, on_demand=on_demand) as stack:
        _print_addresses(stack, models)
        with suppress(asyncio.CancelledError):
            await stack.supervise()
        log.info("stopping")
        await stack.drain()


def _print_addresses(stack: "LocalStack", models: list[str]) -> None:
    def addresses(role: str) -> list[str]:
        return [member.info["address"] for member in stack.members if member.role == role]

    [gateway] = addresses("gateway")
    rows = {
        "Playground": f"{gateway}/",
        "OpenAI API": f"{gateway}/v1",
        "Vision gRPC": ", ".join(addresses("encoder")),
        "Queue Redis": stack.queue_url,
    }
    lines = [f"  {name:<12} {address}" for name, address in rows.items() if address]
    click.echo("\n".join([f"Intarsia is serving {', '.join(models)}", *lines]))
