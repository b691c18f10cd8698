"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path

from intarsia_pipelines.runs.option_types import Count

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
DEFAULT_TOP = 10


@dataclass(frozen=True)
class Options:
    folder: Path
    top: Count | None = None
    html: Path | None = None
    retry_failed: bool = False


@dataclass(frozen=True)
class QueryOptions(Options):
    query: str = ""
    like: Path | None = None
