"""`intarsia models`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from intarsia.errors import ConfigError, NotFound
from intarsia.settings import Settings
from intarsia.telemetry.logs import size_text
from intarsia_cli.flags import SettingsCommand
from intarsia_cli.tables import table

if TYPE_CHECKING:
    from intarsia_cli.stored_models import StoredModel


@click.group()
def models() -> None:
    """List, download or remove models."""


@models.command("list", cls=SettingsCommand, shows=["cache_dir"])
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def list_models(settings: Settings, as_json: bool) -> None:
    """List the models on this machine, and the disk that their weights and built files take."""
    from intarsia_cli.stored_models import stored_models

    found = stored_models(settings.cache_dir)
    if as_json:
        records = [
            {
                "name": model.name,
                "path": str(model.path),
                "downloaded": model.download is not None,
                "weights_bytes": model.weights_size,
                "built_bytes": model.built_size,
            }
            for model in found
        ]
        click.echo(json.dumps(records, indent=2))
    elif found:
        rows = [(model.name, size_text(model.weights_size), size_text(model.built_size)) for model in found]
        click.echo(table([("MODEL", "WEIGHTS", "BUILT"), *rows]))
    else:
        click.echo("There is no model here yet. `intarsia models pull MODEL` downloads one.")


@models.command(cls=SettingsCommand, quiet=True, shows=["revision", "subfolder"])
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
def pull(settings: Settings, names: tuple[str, ...]) -> None:
    """Download models, or their latest versions. `intarsia prepare` also builds what they need."""
    from intarsia_cli.stored_models import adapters_of, needed_by_running_commands, stored_models
    from intarsia_runtime.checkpoints.gguf.finding import repository_of
    from intarsia_runtime.models import load_family

    # A process that restarted would load the new version, and no longer match the others.
    found = stored_models(settings.cache_dir)
    in_use = needed_by_running_commands(settings.cache_dir, found)
    for model in found:
        is_named = model.name in (*names, *map(repository_of, names))
        is_pulled = is_named or any(adapter in names for adapter in adapters_of(model, found))
        revision = settings.revision if is_named else None
        if is_pulled and model.name in in_use and model.download and model.download.is_outdated(revision):
            raise ConfigError(f"a running server or command uses the old {model.name}; stop it first")
    for name in names:
        family = load_family(settings.model_copy(update={"model": name}), latest=True)
        click.echo(f"{name} is in {family.checkpoint.place}")


@models.command(cls=SettingsCommand, shows=["cache_dir"])
@click.argument("names", metavar="MODEL...", nargs=-1, required=True)
@click.option("--yes", "-y", is_flag=True, help="Do not ask. Without a terminal it never asks.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
def remove(settings: Settings, names: tuple[str, ...], yes: bool, dry_run: bool) -> None:
    """Delete a model's download and built files. A folder of your own is never touched."""
    from intarsia_cli.stored_models import adapters_of, needed_by_running_commands, stored_models, users_of

    found = stored_models(settings.cache_dir)
    chosen = {model.name: model for model in (_find(name, found) for name in names)}

    def refuse_if_in_use() -> None:
        if in_use := sorted(needed_by_running_commands(settings.cache_dir, found) & chosen.keys()):
            raise ConfigError(f"a running server or command uses {', '.join(in_use)}; stop it first")

    refuse_if_in_use()
    downloads = [model.download for model in chosen.values() if model.download]
    built = {artifact.path: artifact for model in chosen.values() for artifact in model.artifacts}
    others = {path: sorted(set(users_of(built[path], found)) - chosen.keys()) for path in built}
    artifacts = [artifact for path, artifact in built.items() if not others[path]]

    sizes = {each.repo.repo_path: each.size for each in downloads} | {a.path: a.size for a in artifacts}
    verb = "Would delete" if dry_run else "To delete"
    for path, size in sizes.items():
        click.echo(f"{verb}: {path} ({'only the link' if path.is_symlink() else size_text(size)})")
    for path in (path for path in built if others[path]):
        click.echo(f"Kept: {path}, which {', '.join(others[path])} also uses")
    for model in chosen.values():
        if not model.download and model.path.is_absolute() and model.path.exists():
            whose = "Ollama's" if model.files else f"your own {'folder' if model.path.is_dir() else 'file'}"
            click.echo(f"Kept: {model.path}, which is {whose}")
        if model.download and (adapters := sorted(set(adapters_of(model, found)) - chosen.keys())):
            click.echo(
                f"Note: {model.name} is the base of {', '.join(adapters)}, which cannot run without it"
            )
    if dry_run or not sizes:
        return
    if sys.stdin.isatty() and not yes and not click.confirm("Delete these?", err=True):
        raise ConfigError("nothing was deleted")
    refuse_if_in_use()  # one may have started while the question waited
    freed = sum(size for path, size in sizes.items() if not path.is_symlink())
    for artifact in artifacts:
        if not artifact.remove(dry_run=False):
            raise ConfigError(f"{artifact.path} is being built; try again when that is done")
    for download in downloads:
        download.remove()
    click.echo(f"Freed {size_text(freed)}")


def _find(name: str, found: list["StoredModel"]) -> "StoredModel":
    """As for --model, a folder goes before a Hugging Face id of the same spelling."""
    folder, by_name = Path(name).expanduser(), {model.name: model for model in found}
    if model := by_name.get(str(folder.resolve())) or (None if folder.is_dir() else by_name.get(name)):
        return model
    raise NotFound(f"nothing of {name} is stored here; `intarsia models list` gives the names")
