"""Whole jobs as functions, which never print, exit or take signals.

The names here are public, as far as the manual describes them. The rest is internal.
"""

import logging
import os
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

from intarsia_pipelines.results import Converted, Match, OnProgress, Progress, Record

__all__ = ["Converted", "Match", "Progress", "Record", "catalogue", "convert", "duplicates", "search"]

_Path = str | os.PathLike[str]

logging.getLogger(__name__).addHandler(logging.NullHandler())


def convert(
    inputs: _Path | Iterable[_Path], out: _Path, *, on_progress: OnProgress | None = None, **flags: Any
) -> Generator[Converted]:
    """Converts PDFs and pictures of pages into the folder `out`, and yields each file once it is written.

    `flags` are those of `intarsia convert`, as in `to="html"` or `server="http://host:8000"`.
    """
    from intarsia_pipelines.documents.options import Options
    from intarsia_pipelines.documents.run import convert_documents
    from intarsia_pipelines.runs.arguments import checked

    return convert_documents(*checked(Options, inputs, out, flags), on_progress)


def catalogue(
    inputs: _Path | Iterable[_Path],
    out: _Path,
    *,
    prompt: str | Iterable[str] = (),
    schema: dict[str, Any] | _Path | None = None,
    on_progress: OnProgress | None = None,
    **flags: Any,
) -> Generator[Record]:
    """Asks about many images, yields each row once it is answered, and then writes the table `out`.

    `schema` is a JSON Schema or its file. `flags` are the others of `intarsia batch`, as in `detail="low"`.
    """
    from intarsia_pipelines.catalogues.options import Options
    from intarsia_pipelines.catalogues.run import make_catalogue
    from intarsia_pipelines.runs.arguments import checked, schema_text

    flags |= {"prompts": [prompt] if isinstance(prompt, str) else prompt, "schema": schema_text(schema)}
    return make_catalogue(*checked(Options, inputs, out, flags), on_progress)


def search(
    query: str | None, folder: _Path, *, on_progress: OnProgress | None = None, **flags: Any
) -> list[Match]:
    """The pictures and pages in `folder` that best fit `query`, or with None the picture `like`.

    `flags` are those of `intarsia search`, as in `top=3` or `like="dog.jpg"`.
    """
    from intarsia_pipelines.runs.arguments import split_flags
    from intarsia_pipelines.searching.options import QueryOptions
    from intarsia_pipelines.searching.run import find_matches

    return find_matches(*split_flags(QueryOptions, flags | {"query": query, "folder": folder}), on_progress)


def duplicates(folder: _Path, *, on_progress: OnProgress | None = None, **flags: Any) -> list[list[Path]]:
    """The groups of files in `folder` that hold one picture, each with its largest first."""
    from intarsia_pipelines.runs.arguments import split_flags
    from intarsia_pipelines.searching.options import Options
    from intarsia_pipelines.searching.run import find_duplicates

    return find_duplicates(*split_flags(Options, flags | {"folder": folder}), on_progress)
