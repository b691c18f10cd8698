"""The parts of check_containers.py. They need no package, except to make the emulated machine's model."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Failure(Exception):
    pass


def require(is_met: object, what: str) -> None:
    if not is_met:
        raise Failure(f"not so: {what}")
    print(f"ok: {what}", flush=True)
