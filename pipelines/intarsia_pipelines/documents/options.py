"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


@dataclass(frozen=True)
class Options:
    inputs: tuple[str, ...]
    out: Path
    to: str = "md"
    pages: str = ""
    dpi: int = 0
    prompt: str = ""
    max_tokens: int = 8192
    retry_failed: bool = False
    overwrite: bool = False
    window: int | None = None
