"""`intarsia ask`."""

from typing import IO, Any

import click

from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia.settings.model import ModelSettings
from intarsia_cli.flags import FLEET_FLAGS, SettingsCommand


@click.command(
    cls=SettingsCommand, quiet=True, shows=(ModelSettings, HardwareSettings, *FLEET_FLAGS, "log_level")
)
@click.argument("question")
@click.argument("images", metavar="[IMAGE]...", nargs=-1, type=click.Path(readable=False))
@click.option(
    "--detail",
    type=click.Choice(["auto", "low", "high", "original"]),
    default="auto",
    help="low is one tile, high the model's reference processing; auto never enlarges an image.",
)
@click.option(
    "--max-tokens", type=click.IntRange(min=1), default=1024, help="The longest answer. Default: 1024."
)
@click.option("--temperature", type=float, default=0, help="Default: 0, which is greedy.")
@click.option("--seed", type=int, help="Makes a sampled answer repeatable.")
@click.option("--schema", type=click.File("rb"), help="A JSON Schema file that the answer must follow.")
@click.option("--pages", default="", help="Pages of a PDF or a TIFF, such as 1-3,7. Default: all.")
@click.option("--dpi", type=click.IntRange(min=1), help="PDF resolution.")
@click.option("--fps", type=click.FloatRange(0, min_open=True), help="Frames from each second of a video.")
@click.option("--num-frames", type=click.IntRange(min=1), help="Frames from a video; with --fps, the most.")
@click.option(
    "--json", "as_json", is_flag=True, help="Print the answer, usage and timeline as one JSON object."
)
def ask(
    settings: Settings,
    question: str,
    images: tuple[str, ...],
    schema: IO[bytes] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Answer one question about images, PDFs or videos, given as files or URLs.

    The answer streams to stdout. A stack is started for it, unless --server or --redis-url names one.
    """
    from intarsia_cli.question import Question, answer
    from intarsia_cli.signals import run_until_signal
    from intarsia_pipelines.runs.arguments import read_schema
    from intarsia_pipelines.runs.loops import LOOP

    options["json_schema"] = read_schema(schema) if schema else None
    options["repetition_detection"] = None if schema else LOOP
    given: Any = {name: value for name, value in options.items() if value is not None}
    run_until_signal(answer(Question(question, images, given), settings, as_json))
