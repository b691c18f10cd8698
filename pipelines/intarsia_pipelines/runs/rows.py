"""Rows of input, whatever file they came from."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from intarsia.jobs.builder import url_scheme
from intarsia.jobs.videos import VIDEO_SUFFIXES

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff"}
    | {".avif", ".heic", ".heif", ".hif"}
)
FILE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".pdf"}


@dataclass
class Row:
    cells: dict[str, Any]  # kept in the output
    image: str = ""  # a path or a URL, as the input spells it
    page: int = 0  # with --per-page
    request: str = ""  # a line of an OpenAI batch file
    error: str = ""  # why the row cannot be asked at all


@dataclass
class Source:
    rows: Iterable[Row]  # can be read once
    folder: Path = Path()  # what relative paths start from
    is_listing: bool = False  # its paths come from the file system, so they are exact
    is_openai: bool = False
    columns: dict[str, None] = field(default_factory=dict)  # in order; whole once the rows have been read

    def locate(self, image: str) -> str | Path:
        """A URL, or the file that a person means by `image`."""
        if self.is_listing:
            return self.folder / image
        if is_url(image):
            return image
        text = image
        if url_scheme(text) == "file":
            text = unquote(re.sub(r"(?i)^file:(//(localhost)?)?", "", text))
        if _is_file(exact := self.folder / text):
            return exact
        # Windows quotes copied paths and ignores case, macOS decomposes accents, and pages pad with U+00A0.
        text = text.replace("\xa0", " ")
        text = os.path.expanduser(text.strip('"').replace("\\", "/").replace("\0", ""))  # noqa: PTH111
        stem, dot, suffix = text.rpartition(".")
        spellings = (
            self.folder / unicodedata.normalize(form, stem + dot + ending)
            for form in ("NFC", "NFD")
            for ending in (suffix, suffix.lower(), suffix.upper())
        )
        return next(filter(_is_file, spellings), exact)

    def column(self, name: str) -> str | None:
        """The input's spelling of a column's name."""
        if name in self.columns:
            return name
        return next((each for each in self.columns if plain_name(each) == plain_name(name)), None)


def plain_name(name: str) -> str:
    """Equal for names that differ in case, spaces, hyphens or underscores."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name)).casefold()


def cell_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def is_url(text: str) -> bool:
    scheme = url_scheme(text)
    return scheme == "data" or (scheme not in ("", "file") and "://" in text)


def suffix_of(image: str) -> str:
    try:
        return Path(urlsplit(image).path if is_url(image) else image.strip('"')).suffix.lower()
    except ValueError:
        return ""


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name that is too long)
