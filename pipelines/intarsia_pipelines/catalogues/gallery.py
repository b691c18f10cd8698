"""One HTML file of pictures and answers. It needs no server, and fetches nothing."""

import asyncio
import base64
import hashlib
import io
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import aclosing, suppress
from html import escape
from itertools import islice
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

from PIL import Image

from intarsia.errors import IntarsiaError
from intarsia.jobs.builder import url_scheme
from intarsia.jobs.videos import is_video
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.catalogues.outputs import open_text
from intarsia_pipelines.catalogues.questions import Questions, error_of
from intarsia_pipelines.results import Progress
from intarsia_pipelines.runs.files import read_image
from intarsia_pipelines.runs.journal import Entry
from intarsia_pipelines.runs.rows import cell_text

MAX_ROWS = 20_000  # of answered rows, and as many of failed ones; a browser holds them all
# The pictures share this many pixels, so that a small gallery is sharp and a large one still opens.
PIXELS = 400_000_000
LEAST_SIDE, MOST_SIDE = 240, 1280
ROWS_AT_ONCE = 8
_ENDINGS = {"length": "cut", "repetition": "looped"}

_Picture = tuple[int, int, int, str]  # its page or 0, its width and height, and its file in base64


class Gallery:
    def __init__(self, questions: Questions, options: Options, settings: Settings) -> None:
        self._questions, self._options, self._settings = questions, options, settings
        self._fetcher, self._decoder = Fetcher(settings), ImageDecoder(settings)
        pairs = questions.place_columns.values() if isinstance(questions, FieldQuestions) else ()
        self._place_columns = {column for pair in pairs for column in pair}  # the marks show them

    async def write(self, path: Path, entries: Iterable[Entry], progress: Progress) -> None:
        """The pictures come last, so that the page works while a browser is still reading them."""
        summary = f"{progress.total:,} rows, {progress.failed:,} failed · {self._settings.model}"
        if max(progress.failed, progress.total - progress.failed) > MAX_ROWS:
            summary += f" · only the first {MAX_ROWS:,} answered and {MAX_ROWS:,} failed rows are here"
        page, style, script = (
            Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css", ".js")
        )
        head = Template(page).substitute(
            title=escape(self._options.out.name),
            summary=escape(summary),
            style=style,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        side = min(max(math.isqrt(PIXELS // max(progress.total, 1)), LEAST_SIDE), MOST_SIDE)
        shown = _within_limit(entries)
        try:
            with open_text(path) as file, tempfile.TemporaryFile("w+", dir=path.parent) as pictures:
                file.write(f'{head}<script id="rows" type="application/jsonl">')
                while some := list(islice(shown, ROWS_AT_ONCE)):
                    drawn = await asyncio.gather(*(self._pictures(entry, side) for entry in some))
                    for entry, pages in zip(some, drawn, strict=True):
                        row = self._row(entry, path.parent) | {"pictures": [each[:3] for each in pages]}
                        # With no "<", no text can end the element.
                        file.write(json.dumps(row, ensure_ascii=False).replace("<", r"\u003c") + "\n")
                        for number, _, _, data in pages:
                            name = f"picture-{entry.position}-{number}"
                            pictures.write(f'<script id="{name}" type="text/plain">{data}</script>\n')
                file.write(f"</script>\n<script>{script}</script>\n")
                pictures.seek(0)
                shutil.copyfileobj(pictures, file)
                file.write("</html>\n")
        finally:
            await self._fetcher.close()

    def _row(self, entry: Entry, folder: Path) -> dict[str, Any]:
        """`given` has the input's cells and `found` the output's others, each as text or a list of texts."""
        row, error, place = entry.row, error_of(entry), self._questions.image(entry.row)
        label = self._questions.label(row)
        # Where an id is the label, the file's name is kept for the search.
        is_image_hidden = label.startswith(row.image) or url_scheme(row.image) == "data"
        left_out = "", error, row.image if is_image_hidden else ""
        output = self._questions.cells(entry)
        notes = output.get(self._questions.notes_column or "") or ""
        cells = {
            column: [*map(_item_text, value)] if isinstance(value, list) else cell_text(value)
            for column, value in output.items()
            if value is not None
            and value not in left_out
            and column not in self._place_columns
            and not _rates_a_dropped_value(column, output, notes)
        }
        good = [answer for _, answer in sorted(entry.answers.items()) if not answer.error]
        prompts = [
            prompt
            for number, prompt in enumerate(self._questions.prompts(row))
            if number in entry.answers and not entry.answers[number].error
        ]
        return {
            "position": entry.position,
            "label": label,
            "given": {column: value for column, value in cells.items() if column in row.cells},
            "found": {column: value for column, value in cells.items() if column not in row.cells},
            "prompts": prompts,
            "answers": None
            if self._options.schema
            else [{"text": answer.text, "ending": _ENDINGS.get(answer.finish_reason)} for answer in good],
            "error": error,
            "original": _link_to(place, folder),
            "page": row.page,
            "marks": self._marks(entry),
            "isVideo": place is not None and self._is_video(place),
        }

    def _is_video(self, place: str | Path) -> bool:
        return is_video(place, bool(self._options.fps or self._options.num_frames))

    def _marks(self, entry: Entry) -> list[tuple[str, int, list[float]]]:
        return [*self._questions.places(entry)] if isinstance(self._questions, FieldQuestions) else []

    async def _pictures(self, entry: Entry, side: int) -> list[_Picture]:
        """Each page that has a mark, or else the first. None, if the file has changed since."""
        row = entry.row
        if (place := self._questions.image(row)) is None:
            return []

        def size_for(width: int, height: int) -> tuple[int, int]:
            scale = min(1, side / max(width, height))
            return max(1, round(width * scale)), max(1, round(height * scale))

        async def draw(page: int) -> _Picture:
            source = ImageSource(pages=str(page or row.page or self._options.pages))
            async with aclosing(self._decoder.decode(data, source, size_for)) as pictures:
                return await asyncio.to_thread(_encoded, page, (await anext(pictures)).image, side)

        with suppress(IntarsiaError):
            data = await read_image(place, self._fetcher, self._settings, as_video := self._is_video(place))
            sent = {answer.file_hash for answer in entry.answers.values() if answer.file_hash}
            if sent - {hashlib.sha256(data).hexdigest()}:
                return []
            if as_video:
                async with self._decoder.open_video(data) as (clip, frame_at):
                    frame = await frame_at(clip.num_frames // 2)  # the first is often black
                    return [await asyncio.to_thread(_encoded, 0, frame, side)]
            return [await draw(page) for page in sorted({page for _, page, _ in self._marks(entry)}) or [0]]
        return []


def _item_text(item: Any) -> str:
    """An object shows its values."""
    values = item.values() if isinstance(item, dict) else [item]
    return " · ".join(cell_text(value) for value in values if value is not None)


def _rates_a_dropped_value(column: str, cells: dict[str, Any], notes: str) -> bool:
    """Whether it is the probability of a value that was left empty, as a note then says."""
    if (name := column.removesuffix("_probability")) == column or f"; {name}: " not in f"; {notes}":
        return False
    value: Any = cells
    for key in [name] if name in cells else name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value is None


def _encoded(page: int, image: Image.Image, side: int) -> _Picture:
    image.thumbnail((side, side))
    image.save(file := io.BytesIO(), "WEBP", quality=70, method=2)
    return page, *image.size, base64.b64encode(file.getvalue()).decode()


def _link_to(place: str | Path | None, folder: Path) -> str:
    """A file's is relative, so it holds when the gallery and the files move together."""
    if isinstance(place, Path):
        with suppress(ValueError):  # a name that no file can have
            return "./" + quote(os.fsencode(os.path.relpath(place, folder)))
    return place if isinstance(place, str) and url_scheme(place) in ("http", "https") else ""


def _within_limit(entries: Iterable[Entry]) -> Iterator[Entry]:
    counts = {True: 0, False: 0}
    for entry in entries:
        counts[has_failed := bool(error_of(entry))] += 1
        if counts[has_failed] <= MAX_ROWS:
            yield entry
