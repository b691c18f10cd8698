"""`intarsia search`."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia_cli.flags import FLEET_FLAGS, SettingsCommand
from intarsia_pipelines.results import Match, OnProgress, Progress
from intarsia_pipelines.searching.options import DEFAULT_MODEL, DEFAULT_TOP, Options, QueryOptions


@click.command(
    cls=SettingsCommand,
    quiet=True,
    shows=(HardwareSettings, *FLEET_FLAGS, "data_dir", "log_level"),
    epilog=f"--model names another embedder of pictures than {DEFAULT_MODEL}.",
)
@click.argument("arguments", metavar="[QUERY] FOLDER", nargs=-1, type=click.Path(readable=False))
@click.option("--like", type=click.Path(path_type=Path), help="A picture to look for, in place of QUERY.")
@click.option("--duplicates", is_flag=True, help="List copies of one picture, in place of QUERY.")
@click.option(
    "--top",
    type=click.IntRange(1, 2**31),
    help=f"How many to list. Default: {DEFAULT_TOP}, or all duplicates.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option(
    "--html",
    metavar="[FILE]",
    is_flag=False,
    flag_value="search.html",
    type=click.Path(path_type=Path),
    help="Also write a page with the pictures, by default search.html.",
)
@click.option("--retry-failed", is_flag=True, help="Read again the files that were left out.")
def search(
    settings: Settings,
    arguments: tuple[str, ...],
    like: Path | None,
    duplicates: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """Find pictures and pages of PDFs in a folder, by what they show.

    The first search indexes FOLDER and the folders in it. Later ones read only what is new.
    """
    from intarsia_cli.progress import say
    from intarsia_cli.signals import exit_on_signal
    from intarsia_pipelines.searching.run import find_duplicates, find_matches

    if not arguments or len(arguments) + bool(like) + duplicates != 2:
        hint = f"; --html took {str(given['html'])!r} for its file, so put it last" if given["html"] else ""
        forms = '"QUERY" FOLDER, --like FILE FOLDER, or --duplicates FOLDER'
        raise click.UsageError(f"give {forms}{hint if len(arguments) < 2 else ''}")
    folder = Path(arguments[-1])
    exit_on_signal()
    found: list[Any]
    with ExitStack() as bars:
        if duplicates:
            groups = find_duplicates(Options(folder, **given), settings, _displays(bars))
            found = [[str(path) for path in group] for group in groups]
            text = "\n\n".join("\n".join(map(_printable, group)) for group in found)
        else:
            options = QueryOptions(folder, query="" if like else arguments[0], like=like, **given)
            matches = find_matches(options, settings, _displays(bars))
            found, text = [*map(_record, matches)], "\n".join(map(_line, matches))
    if found or as_json:
        click.echo(json.dumps(found, indent=2) if as_json else text)
    if not found:
        say(f"Found no {'duplicates' if duplicates else 'pictures or PDFs'} in {folder}")
    if given["html"]:
        say(f"Wrote {given['html']}")


def _displays(bars: ExitStack) -> OnProgress:
    """A bar for each stage."""
    from intarsia_cli.progress import Display

    displays: dict[str, Display] = {}

    def show(progress: Progress) -> None:
        if progress.unit not in displays:
            bars.close()
            displays[progress.unit] = Display()
            bars.enter_context(displays[progress.unit].showing())
        displays[progress.unit](progress)

    return show


def _record(match: Match) -> dict[str, Any]:
    return {"path": str(match.path), "score": match.score} | ({"page": match.page} if match.page else {})


def _line(match: Match) -> str:
    return f"{match.score:6.3f}  {_printable(str(match.path))}" + (
        f", page {match.page}" if match.page else ""
    )


def _printable(name: str) -> str:
    """A file's name may hold a terminal's control codes, or bytes that are not UTF-8."""
    return "".join("?" if c < " " or "\x7f" <= c <= "\x9f" or "\ud800" <= c <= "\udfff" else c for c in name)
