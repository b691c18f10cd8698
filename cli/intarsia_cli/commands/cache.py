"""`intarsia cache`."""

import json
import time

import click

from intarsia.settings import Settings
from intarsia_cli.flags import SettingsCommand


@click.group()
def cache() -> None:
    """List or prune converted models, other built files, and saved prefixes."""


@cache.command("list", cls=SettingsCommand, shows=["cache_dir", "data_dir"])
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_artifacts(settings: Settings, as_json: bool) -> None:
    """List built files and their models. For downloaded weights, see `intarsia models list`."""
    from intarsia.prefixes.folder import PrefixFolder
    from intarsia.telemetry.logs import size_text
    from intarsia_cli.stored_artifacts import stored_artifacts
    from intarsia_cli.stored_models import stored_models, users_of
    from intarsia_cli.tables import table

    artifacts, models = stored_artifacts(settings.cache_dir), stored_models(settings.cache_dir)
    prefixes = (folder := PrefixFolder(settings)).files()
    prefix_bytes = sum(file.size for file in prefixes)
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
        if prefixes:
            idle_days = max(0, time.time() - prefixes[-1].stamp) / 86400
            place = {"path": str(folder.path), "models": []}
            records.append({**place, "bytes": prefix_bytes, "idle_days": idle_days, "whole": True})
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
    if prefixes:
        click.echo(f"{size_text(prefix_bytes)} of prompts' prefixes in {folder.path}")


@cache.command(cls=SettingsCommand, shows=["cache_dir", "data_dir", "prefix_ttl_seconds"])
@click.option("--days", type=click.FloatRange(min=0), default=30, show_default=True, help="Days without use.")
@click.option("--all", "everything", is_flag=True, help="Remove all built files and saved prefixes.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def prune(settings: Settings, days: float, everything: bool, dry_run: bool) -> None:
    """Remove unfinished builds, those not used lately, and expired prefixes. All are made again if needed."""
    from intarsia.prefixes.folder import PrefixFolder, remove
    from intarsia.telemetry.logs import size_text
    from intarsia_cli.stored_artifacts import stored_artifacts

    freed = 0
    for artifact in stored_artifacts(settings.cache_dir):
        if (everything or not artifact.whole or artifact.idle_days >= days) and artifact.remove(dry_run):
            freed += artifact.size
            click.echo(artifact.path.name)
    folder = PrefixFolder(settings)
    if prefixes := folder.files() if everything else folder.stale_files(time.time() - days * 86400):
        remove([] if dry_run else prefixes)
        freed += sum(file.size for file in prefixes)
        click.echo(f"{len(prefixes)} files in {folder.path}")
    click.echo(f"{'Would free' if dry_run else 'Freed'} {size_text(freed)}")
