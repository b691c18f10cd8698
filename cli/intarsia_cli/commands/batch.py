"""`intarsia batch`."""

import io
from pathlib import Path
from typing import IO, Any

import click

from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia.settings.images import PAGE_RANGES
from intarsia.settings.model import ModelSettings
from intarsia_cli.flags import FLEET_FLAGS, SettingsCommand

_SHOWN = (ModelSettings, HardwareSettings, *FLEET_FLAGS, "allow_host", "workers", "encoders", "log_level")


def _check_encoding(_context: click.Context, _option: click.Parameter, name: str | None) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{name!r} is no encoding; try cp1252, cp1251 or cp932") from None
    return name


def check_pages(_context: click.Context, _option: click.Parameter, pages: str | None) -> str | None:
    if pages and not PAGE_RANGES.fullmatch(pages):
        raise click.BadParameter("takes pages counted from 1, such as 1-3,7 or 5-")
    return pages


@click.command(cls=SettingsCommand, quiet=True, shows=_SHOWN)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=click.Path(readable=False))
@click.option(
    "--out",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .jsonl, .csv or .xlsx file.",
)
@click.option(
    "--html",
    metavar="[FILE]",
    is_flag=False,
    flag_value="",
    help="Also write a gallery, by default beside the output.",
)
@click.option(
    "--prompt", "prompts", multiple=True, help="A question; {column} stands for a row's cell. Repeatable."
)
@click.option("--schema", type=click.File("rb"), help="A JSON Schema file; each field becomes a column.")
@click.option("--one-answer", is_flag=True, help="Have the model write all of --schema as one JSON answer.")
@click.option(
    "--per-field", is_flag=True, help="Find each field on its own. Default, where the schema allows."
)
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
    help="How to read a date such as 03/04/2026, where its document does not show that.",
)
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="The same for a number such as 1,234.")
@click.option(
    "--detail",
    type=click.Choice(["auto", "low", "high", "original"]),
    help="low is one tile, high the model's reference processing; auto never enlarges an image. "
    "Default: auto, but low for a photo's fields.",
)
@click.option(
    "--max-pixels", type=click.IntRange(1, 2**32 - 1), help="Shrink larger images, and so their tokens."
)
@click.option("--max-tokens", type=click.IntRange(1, 2**31), help="The longest answer. Default: 1024.")
@click.option("--temperature", type=float, help="Default: 0, which is greedy.")
@click.option(
    "--seed", type=click.IntRange(-(2**63), 2**63 - 1), metavar="N", help="For repeatable sampling."
)
@click.option("--per-page", is_flag=True, help="One row for each page of a PDF or a TIFF.")
@click.option("--pages", callback=check_pages, help="Pages of a PDF or a TIFF, such as 1-3,7. Default: all.")
@click.option("--dpi", type=click.IntRange(1, 2**16), help="PDF resolution.")
@click.option("--fps", type=click.FloatRange(0, min_open=True), help="Frames from each second of a video.")
@click.option("--num-frames", type=click.IntRange(min=1), help="Frames from a video; with --fps, the most.")
@click.option("--image-column", help="The column of paths or URLs. Default: image.")
@click.option("--prompt-column", help="The column of each row's own prompt. Default: prompt.")
@click.option("--id-column", help="The column that names a row in the gallery and in errors. Default: id.")
@click.option("--sheet", help="The workbook's sheet. Default: the one with the image column.")
@click.option("--encoding", callback=_check_encoding, help="The input's encoding. Default: detected.")
@click.option("--retry-failed", is_flag=True, help="Ask the failed rows again.")
@click.option("--update", is_flag=True, help="Accept changed input, and keep the answers of unchanged rows.")
@click.option("--overwrite", is_flag=True, help="Forget earlier answers, and replace the output.")
@click.option("--window", type=click.IntRange(min=1), help="Rows in flight. Default: 128 for each worker.")
def batch(settings: Settings, html: str | None, schema: IO[bytes] | None, **given: Any) -> int:
    """Ask about many images or videos, and write a table.

    INPUT is a folder, a glob, a list of paths or URLs, a CSV, TSV, XLSX or JSONL table, or an OpenAI batch
    file. The same command resumes a run that was stopped. The exit status is 3 if some rows failed.
    """
    from intarsia_cli.signals import exit_on_signal
    from intarsia_cli.summaries import run_batch
    from intarsia_pipelines.catalogues.options import Options
    from intarsia_pipelines.runs.arguments import read_schema

    if html is not None:
        given["html"] = Path(html) if html else given["out"].with_suffix(".html")
    given["schema"] = read_schema(schema) if schema else None
    exit_on_signal()
    return run_batch(Options(**{name: value for name, value in given.items() if value is not None}), settings)
