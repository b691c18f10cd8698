"""Loads the scripts that make each change of a job's state."""

from functools import cache
from importlib.resources import files

from redis.asyncio import Redis
from redis.commands.core import AsyncScript


def script(redis: Redis, name: str) -> AsyncScript:
    return redis.register_script(script_source(name))


@cache
def script_source(name: str) -> str:
    """The script's first line, which holds its flags, then common.lua, then the rest."""
    folder = files(__package__) / "scripts"
    flags, body = (folder / f"{name}.lua").read_text().split("\n", 1)
    return f"{flags}\n{(folder / 'common.lua').read_text()}\n{body}"
