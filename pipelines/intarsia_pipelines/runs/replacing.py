"""Replaces a file whole or not at all, and only if this run wrote it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from intarsia.errors import ConfigError
from intarsia_pipelines.runs.files import hash_of
from intarsia_pipelines.runs.journal import Journal

REMEMBERED_OUTPUTS = 64


def claim(path: Path, journal: Journal, overwrite: bool, fact: str = "outputs") -> None:
    """Raises unless `path` is free, empty, or as this run left it. `overwrite` gives up what is there.

    The journal keeps the hashes of what was written under the name `fact`.
    """
    if not path.exists():
        return
    if not path.is_file():
        raise ConfigError(f"{path} is not a file")
    if not path.stat().st_size or (digest := hash_of(path)) in journal.get(fact, []):
        return
    if not overwrite:
        remedy = "Move it away, or pass --overwrite to replace it"
        if journal.has_answers:
            remedy = (
                "Move it away and run the command again, which keeps the answers already made. "
                "--overwrite replaces the file, but also discards those answers and asks for each again"
            )
        raise ConfigError(f"{path} exists, and was edited or not written by this batch. {remedy}")
    _remember(digest, journal, fact)


@contextmanager
def replacing(path: Path, journal: Journal, fact: str = "outputs") -> Iterator[Path]:
    """Yields a path to write to."""
    target = path.resolve()
    # One name, so that the next run clears what a killed one left.
    partial = target.with_name(f".{target.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        claim(path, journal, False, fact)  # again, since a run can take days
        _remember(hash_of(partial), journal, fact)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _remember(digest: str, journal: Journal, fact: str) -> None:
    others = [each for each in journal.get(fact, []) if each != digest]
    journal.set(fact, [*others, digest][-REMEMBERED_OUTPUTS:])
