"""A container engine, and one stack of the compose file on it."""

import json
import os
import secrets
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any

from scripts.containers import ROOT, Failure
from scripts.containers.gateway import Gateway

ENGINES = ("docker", "podman")
ROLES = ("vision", "worker", "gateway")
REDIS_SERVICES = ("secrets", "queue", "cache")


def objection(engine: str, base: str) -> str:
    """Why this engine cannot run the check, or nothing."""
    if not shutil.which(engine):
        return "it is not installed"
    trials = {
        "it cannot run a container": ["run", "--rm", base, "true"],
        "it has no Compose": ["compose", "ls"],
    }
    for problem, arguments in trials.items():
        done = subprocess.run([engine, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            return f"{problem}: {' '.join(done.stderr.split())[-600:]}"
    return ""


def choose_engine(engines: tuple[str, ...], base: str) -> str:
    objections = []
    for engine in engines:
        if not (reason := objection(engine, base)):
            return engine
        objections.append(f"\n  {engine}: {reason}")
    raise Failure(f"no container ran, and nothing was checked{''.join(objections)}")


def write_override(path: Path, base: str | None, redis_image: str | None) -> Path:
    services: dict[str, Any] = {}
    if base:
        services |= {role: {"build": {"args": {"BASE": base}}} for role in ROLES}
    if redis_image:
        services |= {name: {"image": redis_image} for name in REDIS_SERVICES}
    path.write_text(json.dumps({"services": services}))
    return path


def unused_gateway() -> Gateway:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return Gateway(f"127.0.0.1:{free.getsockname()[1]}", secrets.token_hex(16))


class Compose:
    def __init__(self, engine: str, name: str, gateway: Gateway, overrides: list[Path]) -> None:
        self.engine, self.name, self.gateway = engine, name, gateway
        files = [f"--file={path}" for path in (ROOT / "docker-compose.yml", *overrides)]
        self._command = [engine, "compose", f"--project-name={name}", *files]
        # Empty addresses win over those in .env, and stand for the stack's own servers.
        own_servers = {"INTARSIA_REDIS_URL": "", "INTARSIA_CACHE_URL": ""}
        self._variables = {"HTTP_ADDRESS": gateway.address, "INTARSIA_API_KEY": gateway.key, **own_servers}

    def __call__(self, *arguments: str, given: str | None = None, check: bool = True) -> str:
        """With `given` as its standard input, the output is returned instead of shown."""
        done = subprocess.run(
            [*self._command, *arguments],
            env=os.environ | self._variables,
            input=given or "",
            stdout=None if given is None else subprocess.PIPE,
            text=True,
        )
        if check and done.returncode:
            raise Failure(f"`compose {arguments[0]}` exited with {done.returncode}")
        return done.stdout

    def containers(self, *services: str) -> list[str]:
        return self("ps", "--all", "--quiet", *services, given="").split()

    def ask_engine(self, *arguments: str) -> str:
        done = subprocess.run([self.engine, *arguments], stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise Failure(f"`{self.engine} {arguments[0]}` exited with {done.returncode}")
        return done.stdout.strip()
