"""`intarsia convert`."""

from pathlib import Path
from typing import Any

import click

from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia_cli.commands.batch import check_pages
from intarsia_cli.flags import FLEET_FLAGS, SettingsCommand
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options

_SHOWN = (HardwareSettings, *FLEET_FLAGS, "workers", "encoders", "log_level")


@click.command(
    cls=SettingsCommand,
    quiet=True,
    shows=_SHOWN,
    epilog=f"--model names another model than {DEFAULT_MODEL}. It may write DocTags or Markdown.",
)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The folder to write to."
)
@click.option(
    "--to",
    type=click.Choice(["md", "html", "json", "doctags"]),
    help="Default: md. html shows each page beside what was read from it.",
)
@click.option(
    "--read",
    type=click.Choice(["auto", "model"]),
    help="auto, the default, copies the words and asks the model only about what is hard. "
    "model sends it every page whole.",
)
@click.option("--pages", callback=check_pages, help="Pages of each file, such as 1-3,7. Default: all.")
@click.option("--dpi", type=click.IntRange(1, 2**16), help="PDF resolution. Default: 144.")
@click.option("--prompt", help="What to ask about each page. It implies --read model.")
@click.option("--max-tokens", type=click.IntRange(1, 2**31), help="The longest answer. Default: 8192.")
@click.option("--retry-failed", is_flag=True, help="Read again the pages that failed or were cut.")
@click.option("--overwrite", is_flag=True, help="Replace edited files, and read anew what 0.2 read.")
@click.option("--window", type=click.IntRange(min=1), help="Pages in flight. Default: 8 for a CPU worker.")
def convert(settings: Settings, **given: Any) -> int:
    """Turn PDFs, scans, photos of pages and office files into Markdown.

    INPUT is a file, a folder or a glob. Each file becomes OUT/<stem>.md. The same command resumes a run that
    was stopped, and later reads only what is new. The exit status is 3 if a file failed, or a page was cut,
    looped or unreadable.
    """
    from intarsia_cli.signals import exit_on_signal
    from intarsia_cli.summaries import run_convert

    options = Options(**{name: value for name, value in given.items() if value is not None})
    exit_on_signal()
    return run_convert(options, settings)
