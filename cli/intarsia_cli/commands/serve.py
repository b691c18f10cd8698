"""`intarsia serve`."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from intarsia.settings import Settings
from intarsia_cli.flags import SettingsCommand

if TYPE_CHECKING:
    from intarsia_cli.local.supervisor import LocalStack

log = logging.getLogger(__name__)


@click.command(cls=SettingsCommand)
def serve(settings: Settings) -> None:
    """Run a whole stack with an OpenAI-compatible API.

    Starts a gateway, workers, vision services and, unless --redis-url names one, Redis, and restarts any
    that dies. SIGTERM or Ctrl-C lets running requests finish; a second one stops at once.
    """
    from intarsia_cli.signals import run_until_signal

    run_until_signal(_serve(settings))


async def _serve(settings: Settings) -> None:
    import asyncio

    from intarsia_cli.local.supervisor import local_stack

    async with local_stack(settings, serving=True) as stack:
        _print_addresses(stack)
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        log.info("stopping")
        await stack.drain()


def _print_addresses(stack: "LocalStack") -> None:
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
    click.echo("\n".join([f"Intarsia is serving {stack.settings.model}", *lines]))
