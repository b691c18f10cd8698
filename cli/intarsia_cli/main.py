"""The entry point: finds the subcommand, and turns every expected failure into one line."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import click

from intarsia.errors import IntarsiaError
from intarsia.telemetry.logs import one_line
from intarsia_cli.importing import import_for_good
from intarsia_stack.environment import FAILURE_FILE_VARIABLE

COMMANDS = {
    "ask": "intarsia_cli.commands.ask:ask",
    "batch": "intarsia_cli.commands.batch:batch",
    "convert": "intarsia_cli.commands.convert:convert",
    "search": "intarsia_cli.commands.search:search",
    "serve": "intarsia_cli.commands.serve:serve",
    "status": "intarsia_cli.commands.status:status",
    "doctor": "intarsia_cli.commands.doctor:doctor",
    "prepare": "intarsia_cli.commands.prepare:prepare",
    "models": "intarsia_cli.commands.models:models",
    "cache": "intarsia_cli.commands.cache:cache",
    "worker": "intarsia_cli.commands.roles:worker",
    "vision": "intarsia_cli.commands.roles:vision",
    "gateway": "intarsia_cli.commands.roles:gateway",
    "completion": "intarsia_cli.commands.completion:completion",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_for_good(COMMANDS[cmd_name]) if cmd_name in COMMANDS else None


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="intarsia", message="intarsia %(version)s")
def intarsia() -> None:
    """Serve vision-language models.

    Each setting is a flag and a variable: --redis-url is INTARSIA_REDIS_URL. The flag wins.
    """


def main() -> None:
    # NumPy's BLAS starts threads as it loads. Left to spin, they take a core from the other processes.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    try:
        sys.exit(intarsia.main(prog_name="intarsia", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        sys.exit(128 + signal.SIGINT)
    except IntarsiaError as error:
        _fail(error.message)
    except OSError as error:
        # A folder that cannot be written or a full disk is the user's to fix; anything else is a bug.
        if error.filename is None and error.errno is None:
            raise
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _fail(message: str, status: int = 1) -> NoReturn:
    if path := os.environ.get(FAILURE_FILE_VARIABLE):
        Path(path).write_text(message, errors="backslashreplace")
    else:
        click.echo(f"intarsia: {one_line(message)}", err=True)
    sys.exit(status)
