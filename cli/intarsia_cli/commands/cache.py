"""`intarsia cache`."""

import json

import click

from intarsia.settings import Settings
from intarsia_cli.flags import SettingsCommand


@click.group()
def cache() -> None:
    """List or prune converted models and other built files."""


@cache.command("list", cls=SettingsCommand, shows=["cache_dir"])
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_artifacts(settings: Settings, as_json: bool) -> None:
    """List built files and their models. For downloaded weights, see `intarsia models list`."""
    from intarsia.telemetry.logs import size_text
    from intarsia_cli.stored_artifacts import stored_artifacts
    from intarsia_cli.stored_models import stored_models, users_of
    from intarsia_cli.tables import table

    artifacts, models = stored_artifacts(settings.cache_dir), stored_models(settings.cache_dir)
    if as_json:
        records = [
            {
                "path": str(each.path),
                "models": users_of(each, models),
                "bytes": each.size,
                "idle_days": each.idle_days,
                "whole": each.whole,
            }
            for each in artifacts
        ]
        click.echo(json.dumps(records, indent=2))
        return
    rows = [
        (
            each.path.name,
            size_text(each.size),
            f"{each.idle_days:.0f} days ago" if each.whole else "unfinished",
            ", ".join(users_of(each, models)) or "-",
        )
        for each in artifacts
    ]
    if rows:
        click.echo(table([("NAME", "SIZE", "LAST USED", "MODEL"), *rows]))
    click.echo(f"{size_text(sum(each.size for each in artifacts))} in {settings.cache_dir / 'artifacts'}")


@cache.command(cls=SettingsCommand, shows=["cache_dir"])
@click.option("--days", type=click.FloatRange(min=0), default=30, show_default=True, help="Days without use.")
@click.option("--all", "everything", is_flag=True, help="Remove all built files.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def prune(settings: Settings, days: float, everything: bool, dry_run: bool) -> None:
    """Remove unfinished builds and those not used lately. They are built again when needed."""
    from intarsia.telemetry.logs import size_text
    from intarsia_cli.stored_artifacts import stored_artifacts

    freed = 0
    for artifact in stored_artifacts(settings.cache_dir):
        if (everything or not artifact.whole or artifact.idle_days >= days) and artifact.remove(dry_run):
            freed += artifact.size
            click.echo(artifact.path.name)
    click.echo(f"{'Would free' if dry_run else 'Freed'} {size_text(freed)}")
