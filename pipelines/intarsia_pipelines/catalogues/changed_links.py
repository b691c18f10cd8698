"""Finds the rows whose URL now gives another file than the one that was answered."""

import asyncio
import logging
from collections.abc import Iterable

from intarsia.errors import ImageError
from intarsia.jobs.builder import url_scheme
from intarsia.settings import Settings
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_pipelines.runs.journal import Entry

log = logging.getLogger(__name__)

_AT_ONCE = 8


async def changed_links(entries: Iterable[Entry], settings: Settings) -> set[str]:
    """Their keys. A link that has expired, or that only the server may fetch, keeps its answers."""
    changed: set[str] = set()
    unchecked, first_cause = 0, ""
    linked = (entry for entry in entries if url_scheme(entry.row.image) in ("http", "https"))
    fetcher = Fetcher(settings)

    async def check_some() -> None:
        nonlocal unchecked, first_cause
        for entry in linked:
            if not (read := {answer.file_hash for answer in entry.answers.values() if answer.file_hash}):
                continue
            try:
                fetched = await fetcher.fetch(entry.row.image, is_video=True)  # the higher limit
            except ImageError as error:
                unchecked, first_cause = unchecked + 1, first_cause or error.message
            else:
                if read != {fetched.content_hash}:
                    changed.add(entry.key)

    try:
        await asyncio.gather(*(check_some() for _ in range(_AT_ONCE)))
    finally:
        await fetcher.close()
    if unchecked:
        log.warning(
            "%d rows keep their answers though their URLs cannot be read now: %s", unchecked, first_cause
        )
    return changed
