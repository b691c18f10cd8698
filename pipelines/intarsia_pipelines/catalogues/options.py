"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    inputs: tuple[str, ...]
    out: Path
    html: Path | None = None

    image_column: str = "image"
    prompt_column: str | None = None
    id_column: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    per_page: bool = False

    prompts: tuple[str, ...] = ()
    schema: str | None = None  # JSON
    per_field: bool = False
    detail: str = "auto"
    max_pixels: int = 0
    max_tokens: int = 1024
    temperature: float = 0
    seed: int | None = None
    pages: str = ""
    dpi: int = 0
    fps: float = 0
    num_frames: int = 0

    # These convert answers as the output is written, so a change asks nothing again.
    date_order: str | None = None
    decimal_mark: str | None = None

    retry_failed: bool = False
    update: bool = False
    overwrite: bool = False
    window: int | None = None
