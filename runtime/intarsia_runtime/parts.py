"""Asks `./run` for the packages that it has left out. Any other kind of installation has them all."""

import importlib
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from intarsia.errors import ConfigError


def can_install() -> bool:
    return Path(sys.prefix, "installed-in").exists()


def need(part: str) -> None:
    """Returns once a part that pyproject.toml names is whole, whichever process installs it."""
    if not can_install():
        return
    with suppress(FileNotFoundError):
        if len({Path(sys.prefix, f"installed-{name}").read_text() for name in (part, "base")}) == 1:
            return
    run = Path(Path(sys.prefix, "installed-in").read_text(), "run")
    if subprocess.run([run, "install", part], check=False).returncode:
        raise ConfigError(f"the {part} packages did not install; `{run} install {part}` says why")
    importlib.invalidate_caches()
