"""What the user asked for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from intarsia_pipelines.runs.option_types import Count, Dpi, PageRanges

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


@dataclass(frozen=True)
class Options:
    inputs: tuple[str, ...]
    out: Path
    to: Literal["md", "html", "json", "doctags"] = "md"
    read: Literal["auto", "model"] | None = None
    pages: PageRanges = ""
    dpi: Dpi = 0
    prompt: str = ""
    max_tokens: Count = 8192
    retry_failed: bool = False
    overwrite: bool = False
    window: Count | None = None

    @property
    def reads_by_model(self) -> bool:
        """Whether every page goes whole to the model. A prompt is of use only then."""
        return self.read == "model" if self.read else bool(self.prompt)
