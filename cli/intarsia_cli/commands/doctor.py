"""`intarsia doctor`."""

import json
from dataclasses import asdict

import click

from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia_cli.flags import SettingsCommand


@click.command(
    cls=SettingsCommand, quiet=True, shows=(HardwareSettings, "redis_url", "cache_url", "cache_dir")
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(settings: Settings, as_json: bool) -> None:
    """Show the hardware, what would run on it, and why not the rest.

    It downloads and builds nothing. A named device, back end, encoder or Redis that cannot work is an error.
    """
    from intarsia_cli.diagnosis import diagnose

    diagnosis = diagnose(settings)
    click.echo(json.dumps(asdict(diagnosis), indent=2) if as_json else diagnosis.as_text())
