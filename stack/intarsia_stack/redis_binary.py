"""Finds a Redis server program, installing conda-forge's into the user's cache if there is none."""

import asyncio
import re
import shutil
import subprocess
import sys
from pathlib import Path

from intarsia.errors import ConfigError

MIN_MAJOR_VERSION = 7


def find_redis(cache_dir: Path) -> Path | None:
    for name in ("redis-server", "valkey-server"):
        if (path := shutil.which(name)) and _major_version(path) >= MIN_MAJOR_VERSION:
            return Path(path)
    prefix = cache_dir / "redis"
    program = prefix / "bin" / "redis-server"
    return program if (prefix / ".installed").exists() and program.exists() else None


def ensure_redis(cache_dir: Path) -> Path:
    if program := find_redis(cache_dir):
        return program
    from intarsia_runtime.steps import step, taking_turns

    cache_dir.mkdir(parents=True, exist_ok=True)
    prefix = cache_dir.absolute() / "redis"
    with taking_turns(prefix.with_suffix(".lock"), "Waiting for another command to install Redis"):
        if not find_redis(cache_dir):
            # A process of its own, since the solver's memory would otherwise stay with the supervisor.
            command = [sys.executable, "-P", "-m", __name__, str(prefix)]
            with step("Installing Redis from conda-forge"):
                result = subprocess.run(command, capture_output=True, text=True, check=False)
            if not find_redis(cache_dir):
                raise ConfigError(
                    f"cannot install Redis ({' '.join(result.stderr.split())[-300:]}); put redis-server "
                    f"{MIN_MAJOR_VERSION} or newer on PATH, or pass --redis-url"
                )
    return prefix / "bin" / "redis-server"


def _major_version(program: str) -> int:
    try:
        output = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError:
        return 0
    match = re.search(r"v=(\d+)\.", output)
    return int(match[1]) if match else 0


async def _install(prefix: Path) -> None:
    import rattler

    shutil.rmtree(prefix, ignore_errors=True)
    records = await rattler.solve(
        ["conda-forge"],
        [f"redis-server>={MIN_MAJOR_VERSION}"],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, show_progress=False)
    # A conda prefix cannot be renamed into place, so a marker tells a whole one from an interrupted one.
    (prefix / ".installed").touch()


if __name__ == "__main__":
    try:
        asyncio.run(_install(Path(sys.argv[1])))
    except Exception as error:
        sys.exit(str(error))
