"""The first page of each PDF in a folder, in the two forms that servers take."""

import io
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.serving.config import BenchmarkError
from benchmarks.serving.inputs import data_url
from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.pdf import PdfProcess

DPI = 144


@dataclass(frozen=True)
class SamplePage:
    pdf: dict[str, object]  # an `image_url` object
    png: dict[str, object]
    has_text: bool


def load_pages(places: list[Path]) -> list[SamplePage]:
    paths = [
        path for place in places for path in (sorted(place.glob("*.pdf")) if place.is_dir() else [place])
    ]
    if not paths:
        raise BenchmarkError("--pages names no PDF")
    return list(map(_load, paths))


def _load(path: Path) -> SamplePage:
    try:
        data, png = path.read_bytes(), io.BytesIO()
        with closing(PdfProcess(Settings())) as pdf:
            pdf.open(data)
            pdf.draw(1, pdf.page_size(1, DPI)).save(png, "PNG")
            has_text = bool(pdf.text(1))
    except (OSError, ImageError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from error
    # `high` is what `auto` means for this model. It is said for the sake of version 0.1.
    whole = {"url": data_url(data, "application/pdf"), "pages": "1", "dpi": DPI, "detail": "high"}
    return SamplePage(whole, {"url": data_url(png.getvalue(), "image/png"), "detail": "high"}, has_text)
