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
@click.option("--model", metavar="ID", help="Compare this model with Transformers instead.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def doctor(settings: Settings, model: str | None, as_json: bool) -> None:
    """Show the hardware, what would run on it, and why not the rest. Or check a model.

    Without --model it downloads and builds nothing. A named device, back end, encoder or Redis that cannot
    work is an error.

    With --model it runs a sample as these settings would, and in Transformers. The exit status is 0 if they
    differ only by rounding, 3 for a fault, and 4 if a tower or the decoder could not be compared.
    """
    if model is not None:
        click.get_current_context().exit(_check_model(settings.model_copy(update={"model": model}), as_json))
    from intarsia_cli.diagnosis import diagnose

    diagnosis = diagnose(settings)
    click.echo(json.dumps(asdict(diagnosis), indent=2) if as_json else diagnosis.as_text())


def _check_model(settings: Settings, as_json: bool) -> int:
    from intarsia_cli.model_check.report import EXIT_STATUSES
    from intarsia_runtime.models import load_family
    from intarsia_runtime.parts import need
    from intarsia_runtime.steps import step

    if not settings.model:
        raise click.UsageError("--model: the name is empty")
    family = load_family(settings)
    need("transformers")
    with step("Comparing with Transformers", after=1):
        from intarsia_cli.model_check.checkup import check_model

        report = check_model(family, settings)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
    return EXIT_STATUSES[report.verdict]
