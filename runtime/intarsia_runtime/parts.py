"""Asks `./run` for the packages that it has left out. A container's image can only be built again."""

import importlib
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from intarsia.errors import ConfigError


def can_install() -> bool:
    return Path(sys.prefix, "installed-in").exists()


def how_to_add_to_image(part: str) -> str | None:
    """None unless this is an image that was built without the part."""
    listing = Path(sys.prefix, "left-out.txt")  # the Dockerfile writes it
    is_left_out = listing.exists() and part in listing.read_text().split()
    return f"build the image with PARTS={part}" if is_left_out else None


def need(part: str) -> None:
    """Returns once a part that pyproject.toml names is whole, whichever process installs it."""
    if advice := how_to_add_to_image(part):
        raise ConfigError(f"this model or setting needs {part}, which is not installed; {advice}")
    if not can_install():
        return
    with suppress(FileNotFoundError):
        if len({Path(sys.prefix, f"installed-{name}").read_text() for name in (part, "base")}) == 1:
            return
    run = Path(Path(sys.prefix, "installed-in").read_text(), "run")
    if subprocess.run([run, "install", part], check=False).returncode:
        raise ConfigError(f"the {part} packages did not install; `{run} install {part}` says why")
    importlib.invalidate_caches()
