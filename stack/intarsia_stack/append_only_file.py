"""Damage to the files in which the queue's Redis keeps its data."""

import logging
import os
import re
import shlex
import time
from pathlib import Path
from typing import BinaryIO

log = logging.getLogger(__name__)

LOGS_FOLDER = "appendonlydir"
_MANIFEST = "appendonly.aof.manifest"
_READ_BYTES = 1 << 20


def drop_trailing_zeros(folder: Path) -> None:
    """A power cut can leave a file longer than what was written to it. Redis stops at those zeros, but by
    itself drops a last change that is merely cut short."""
    parts = (folder / LOGS_FOLDER).glob("appendonly.aof.[0-9]*.incr.aof")
    newest = max(parts, key=lambda path: int(path.name.split(".")[2]), default=None)
    if newest is None:
        return
    with newest.open("r+b") as file:
        size, written = file.seek(0, os.SEEK_END), _end_of_data(file)
        if written == size:
            return
        moment = time.localtime(newest.stat().st_mtime)
        file.truncate(written)
    log.warning(
        "the queue's file ended in %d bytes of zeros, as a power cut leaves it. They were dropped, so the "
        "last jobs and tokens from before %s are lost; all earlier ones are kept",
        size - written,
        time.strftime("%Y-%m-%d %H:%M:%S", moment),
    )


def explain_damage(folder: Path, program: Path, last_words: str) -> str | None:
    """What the user can do, if Redis's last log line says that it could not make sense of its files."""
    is_about_files = re.search("AOF|append.only file|RDB", last_words)
    if not is_about_files or re.search("Permission denied|No space|Read-only", last_words):
        return None
    cause = last_words.partition("make a backup")[0].rstrip(".: ")
    start_empty = f"move {folder} away to start with an empty queue, without its jobs, files and batches"
    checker = program.with_name(program.name.replace("-server", "-check-aof"))
    if ".incr.aof" not in cause or not checker.exists():  # it can mend only the log of changes
        return f"the queue's data is damaged ({cause}); {start_empty}"
    fix = shlex.join([str(checker), "--fix", str(folder / LOGS_FOLDER / _MANIFEST)])
    return (
        f"the queue's data is damaged ({cause}). To keep what comes before the damage, copy {folder} and "
        f"run `{fix}`. Or {start_empty}"
    )


def _end_of_data(file: BinaryIO) -> int:
    end = file.seek(0, os.SEEK_END)
    while end:
        begin = file.seek(max(0, end - _READ_BYTES))
        if data := file.read(end - begin).rstrip(b"\0"):
            return begin + len(data)
        end = begin
    return 0
