"""The images, PDFs and videos in folders and globs."""

import glob
import logging
import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from intarsia.errors import InvalidRequest
from intarsia.jobs.videos import VIDEO_SUFFIXES, container_of
from intarsia_pipelines.runs.rows import FILE_SUFFIXES, Row

log = logging.getLogger(__name__)

_LITTER = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini", "lost+found"})


def folder_rows(folder: Path) -> Iterator[Row]:
    """Paths are relative to `folder`."""
    return _rows((name for name, _ in walk(folder)), folder, with_videos=True)


def matching_rows(patterns: Iterable[str], with_videos: bool = False) -> Iterator[Row]:
    """Each of `patterns` is a file, a folder or a glob."""
    return _rows((name for pattern in patterns for name in _matches(pattern)), Path(), with_videos)


def matching_names(patterns: Iterable[str]) -> list[str]:
    """Of every kind of file, in the order of `matching_rows`."""
    names = {name for pattern in patterns for name in _matches(pattern)}
    return sorted(names, key=lambda name: (_rank(name), os.fsencode(name)))


def is_picture(path: Path, with_videos: bool = True) -> bool:
    if path.suffix or not path.is_file():
        return path.suffix.lower() in (FILE_SUFFIXES if with_videos else FILE_SUFFIXES - VIDEO_SUFFIXES)
    from intarsia_media.raster import image_format

    with suppress(OSError), path.open("rb") as file:
        start = file.read(64)
        is_video = with_videos and container_of(start) is not None
        return is_video or start.startswith(b"%PDF-") or image_format(start) is not None
    return False


def _matches(pattern: str) -> Iterator[str]:
    is_found = False
    expanded = os.path.expanduser(pattern)  # noqa: PTH111
    names = [pattern] if os.path.lexists(pattern) else glob.iglob(_any_case(expanded), recursive=True)  # noqa: PTH207
    for name in names:
        is_found = True
        if not Path(name).is_dir():
            yield from [] if any(part.lower() in _LITTER for part in Path(name).parts) else [name]
        elif "**" not in pattern:  # which reaches the files by itself
            yield from (found for found, _ in walk(Path(name), name.rstrip("/") + "/"))
    if not is_found:
        raise InvalidRequest(f"{pattern}: no such file or folder")


def _any_case(pattern: str) -> str:
    """Makes *.jpg match a camera's .JPG too."""
    return re.sub(r"(?<=\.)\w+$", lambda m: "".join(f"[{c.lower()}{c.upper()}]" for c in m[0]), pattern)


def walk(
    folder: Path, prefix: str = "", ancestors: frozenset[Path] = frozenset()
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Every file that is not hidden, in no order, with its path from `folder`."""
    if (real := folder.resolve()) in ancestors:  # a link back up
        return
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                    continue
                if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                    yield from walk(Path(entry), f"{prefix}{entry.name}/", ancestors | {real})
                else:
                    yield prefix + entry.name, entry
    except PermissionError:
        log.warning("skipped %s, which you may not read", folder)


def _rank(name: str) -> bytes:
    return os.fsencode(re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name.casefold()))


def _rows(names: Iterable[str], folder: Path, with_videos: bool) -> Iterator[Row]:
    """In the order of a file manager: 2.jpg before 10.jpg. Sorted on disk, since a folder may be huge."""
    num_skipped, example = 0, ""
    with closing(sqlite3.connect("")) as database:
        database.execute("CREATE TABLE files (rank BLOB, name BLOB, PRIMARY KEY (rank, name)) WITHOUT ROWID")
        for name in names:
            if is_picture(folder / name, with_videos):
                database.execute("REPLACE INTO files VALUES (?, ?)", (_rank(name), os.fsencode(name)))
            elif ".journal" not in name:
                num_skipped, example = num_skipped + 1, example or name
        if num_skipped:
            kinds = "videos, images or PDFs" if with_videos else "images or PDFs"
            log.warning("skipped files that are not %s: %d, such as %s", kinds, num_skipped, example)
        for (encoded,) in database.execute("SELECT name FROM files ORDER BY rank, name"):
            name = os.fsdecode(encoded)
            yield Row({"image": name}, image=name)
