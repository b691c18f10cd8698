"""The Python packages that the Dockerfile installs, fetched by the host for the guest's Python."""

import subprocess
import sys
from pathlib import Path

from scripts.containers import ROOT
from scripts.containers.emulated.roots import PYTHON, run, write

INSTALLERS = ("uv", "hatchling", "setuptools")  # the last builds those that have no wheel
NEWEST_GLIBC = 39


def left_out() -> str:
    return subprocess.check_output([sys.executable, "deploy/left_out.py", ""], cwd=ROOT, text=True)


def requirements(cache: Path) -> str:
    write(cache, {"left-out.txt": left_out(), "installers.txt": "\n".join(INSTALLERS)})
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    command += [f"--python-version={PYTHON}", f"--python-platform=x86_64-manylinux_2_{NEWEST_GLIBC}"]
    command += ["--constraint=constraints.txt", f"--excludes={cache / 'left-out.txt'}", "--extra=tracing"]
    return subprocess.check_output(
        [*command, "pyproject.toml", cache / "installers.txt"], cwd=ROOT, text=True
    )


def make_wheels(folder: Path, pins: str) -> None:
    write(folder, {"pins.txt": pins})
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, NEWEST_GLIBC + 1))]
    options = [f"--python-version={PYTHON}", *(f"--platform={name}_x86_64" for name in platforms)]
    run(sys.executable, "-m", "pip", "download", "-qq", "--no-deps", *options, "-r", "pins.txt", cwd=folder)
    links = (f'<a href="{path.name}">{path.name}</a>\n' for path in sorted(folder.iterdir()))
    write(folder, {"index.html": "".join(links)})
