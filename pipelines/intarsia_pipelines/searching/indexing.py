"""Brings an index up to date with its folder."""

import asyncio
import hashlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.budget import MemoryBudget
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.files import read_file
from intarsia_pipelines.runs.folders import is_picture, walk
from intarsia_pipelines.runs.rows import IMAGE_SUFFIXES
from intarsia_pipelines.searching.index import Content, Index

log = logging.getLogger(__name__)

FILES_AT_ONCE = 32
BYTES_AT_ONCE = 96 << 20  # a larger file goes alone
FAILURES_SHOWN = 5
_SUFFIXES = (*IMAGE_SUFFIXES, ".pdf")


async def look_through(folder: Path, index: Index) -> None:
    """Shows the index what files there are. It gives way often, so a stack can start meanwhile."""
    files = stamped_files(folder)
    while some := list(islice(files, 256)):
        index.see(some)
        await asyncio.sleep(0)


async def add_pending(
    index: Index,
    folder: Path,
    settings: Settings,
    progress: Progress,
    make: Callable[[bytes], Awaitable[Content]],
) -> None:
    """`make` is given the bytes of each content that is new. Files that failed, now or before, are logged."""
    pending, budget = index.pending(), MemoryBudget(BYTES_AT_ONCE)
    unread: list[tuple[bytes, str]] = []  # the cause may pass with the file unchanged, so it is not kept

    def read(name: bytes) -> tuple[bytes, bytes]:
        data = read_file(folder / os.fsdecode(name), settings)
        return data, hashlib.sha256(data).digest()

    async def add(name: bytes, stamp: str) -> None:
        try:
            data, digest = await asyncio.to_thread(read, name)
        except ImageError as error:
            unread.append((name, error.message))
            progress.failed += 1
            return
        if not index.link(name, stamp, digest):
            index.add(name, stamp, digest, content := await make(data))
            progress.failed += bool(content.error)

    async def take_turns() -> None:
        for name, stamp in pending:
            async with budget.hold(min(int(stamp.partition(":")[0]), BYTES_AT_ONCE)):
                await add(name, stamp)
            progress.done += 1

    if progress.total:
        progress.started = time.monotonic()
        await together(*(take_turns() for _ in range(FILES_AT_ONCE)))
    index.purge()
    failures = chain(unread, index.failures())
    for name, error in islice(failures, FAILURES_SHOWN):
        log.warning("%s is left out: %s", folder / os.fsdecode(name), error)
    if num_others := sum(1 for _ in failures):
        log.warning("files that are also left out: %d", num_others)


async def together(*work: Coroutine[Any, Any, None]) -> None:
    """The first error ends them all, and is raised as itself."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for each in work:
                tasks.create_task(each)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def stamped_files(folder: Path) -> Iterator[tuple[bytes, str]]:
    """The time of a file's last change shows an edit even where a tool puts its date back."""
    for name, entry in walk(folder):
        if name.lower().endswith(_SUFFIXES) or ("." not in entry.name and is_picture(Path(entry), False)):
            try:
                status = entry.stat()
            except OSError:  # it has just gone, or is a link to nothing
                continue
            yield os.fsencode(name), f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
