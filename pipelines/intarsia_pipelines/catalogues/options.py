"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from intarsia_pipelines.runs.option_types import Count, Dpi, PageRanges

FORMS_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"  # the default where values are copied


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
    per_field: bool = False  # with neither of these two, see `defaults`
    one_answer: bool = False
    detail: Literal["auto", "low", "high", "original"] | None = None  # None goes by what the file is
    max_pixels: Annotated[int, Field(ge=1, lt=2**32)] = 0
    max_tokens: Count = 1024
    temperature: float = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    pages: PageRanges = ""
    dpi: Dpi = 0
    fps: PositiveFloat = 0
    num_frames: Count = 0

    # These convert answers as the output is written, so a change asks nothing again.
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal_mark: Literal[".", ","] | None = None

    retry_failed: bool = False
    update: bool = False
    overwrite: bool = False
    window: Count | None = None
