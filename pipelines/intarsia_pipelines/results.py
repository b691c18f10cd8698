"""What the pipelines hand to their callers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Progress:
    total: int
    unit: str = "rows"
    done: int = 0
    failed: int = 0
    cut: int = 0  # at the token limit, or in a loop
    resumed: int = 0  # finished by earlier runs
    pieces: int = 0
    cached_pieces: int = 0
    started: float | None = None  # by time.monotonic(), once a fleet is at work
    skipped: list[str] = field(default_factory=list)  # files of a kind that `convert` does not read


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class Converted:
    position: int  # among the inputs, from 1
    source: str  # as the caller spelt it
    path: Path | None  # of the output; None if there is an error
    error: str
    faults: dict[int, str]  # by page: why it may not be whole
    doubts: dict[int, list[str]]  # by page: what a person should check
    unchecked: list[int] = field(default_factory=list)  # the pages that have no sound text layer


@dataclass(frozen=True)
class Match:
    path: Path  # begins with the folder, as the caller spelt it
    page: int  # of a PDF or a TIFF, from 1; 0 for a single picture
    score: float  # the cosine with the query


@dataclass(frozen=True)
class Record:
    position: int  # in the input, from 1
    label: str
    cells: dict[str, Any]  # the table's row
    error: str
    notes_column: str | None  # the cell that says why a value is empty or cut
