"""One HTML file of thumbnails and answers, with no script and nothing to fetch."""

import asyncio
import base64
import io
import json
from collections.abc import Iterable, Iterator
from contextlib import aclosing, suppress
from html import escape
from itertools import islice
from pathlib import Path

from intarsia.errors import IntarsiaError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_cli.batch.files import read_image
from intarsia_cli.batch.journal import Answer, Entry
from intarsia_cli.batch.options import Options
from intarsia_cli.batch.outputs import open_text
from intarsia_cli.batch.progress import Tally
from intarsia_cli.batch.questions import Questions, error_of
from intarsia_cli.batch.rows import Row, cell_text
from intarsia_vision.loading import Fetcher, ImageDecoder

MAX_CARDS = 2000  # of answered rows, and as many of failed ones; a browser holds them all
THUMBNAIL_SIDE = 400
CARDS_AT_ONCE = 8

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<header><h1>{title}</h1><p>{summary}</p>{switch}</header>
<main>
"""
_SWITCH = '<label><input type="checkbox"> Only failures</label>'


class Gallery:
    def __init__(self, questions: Questions, options: Options, settings: Settings) -> None:
        self._questions, self._options, self._settings = questions, options, settings
        self._fetcher, self._decoder = Fetcher(settings), ImageDecoder(settings)

    async def write(self, path: Path, entries: Iterable[Entry], tally: Tally) -> None:
        summary = f"{tally.total:,} rows, {tally.failed:,} failed · {self._settings.model}"
        if max(tally.failed, tally.total - tally.failed) > MAX_CARDS:
            summary += f" · only the first {MAX_CARDS:,} answered and {MAX_CARDS:,} failed rows are shown"
        head = _HEAD.format(
            title=escape(self._options.out.name),
            style=Path(__file__).with_name("gallery.css").read_text(),
            summary=escape(summary),
            switch=_SWITCH if tally.failed else "",
        )
        shown = _within_limit(entries)
        try:
            with open_text(path) as file:
                file.write(head)
                while some := list(islice(shown, CARDS_AT_ONCE)):
                    file.writelines(await asyncio.gather(*map(self._card, some)))
                file.write("</main>\n</html>\n")
        finally:
            await self._fetcher.close()

    async def _card(self, entry: Entry) -> str:
        label, error = escape(self._questions.label(entry.row)), error_of(entry)
        thumbnail = await self._thumbnail(entry.row)
        parts = [
            '<article class="failed">' if error else "<article>",
            f'<img alt="" src="data:image/jpeg;base64,{thumbnail}">'
            if thumbnail
            else "<div>No preview</div>",
            f"<h2><span>{entry.position}</span> <bdi>{label}</bdi></h2>",
        ]
        for number, prompt in enumerate(self._questions.prompts(entry.row)):
            if not (answer := entry.answers[number]).error:
                parts += [f'<h3 dir="auto">{escape(prompt[:300])}</h3>', self._answer(answer)]
        if error:
            parts.append(f'<p class="error">{escape(error)}</p>')
        return "".join(parts) + "</article>\n"

    def _answer(self, answer: Answer) -> str:
        if self._options.schema and isinstance(fields := json.loads(answer.text), dict):
            pairs = (f"<dt>{escape(k)}</dt><dd>{escape(cell_text(v))}</dd>" for k, v in fields.items())
            return f"<dl>{''.join(pairs)}</dl>"
        ending = " <span>(cut)</span>" if answer.finish_reason == "length" else ""
        return f'<p dir="auto">{escape(answer.text)}{ending}</p>'

    async def _thumbnail(self, row: Row) -> str:
        if (place := self._questions.image(row)) is None:
            return ""
        source = ImageSource(pages=str(row.page) if row.page else self._options.pages)
        with suppress(IntarsiaError):
            data = await read_image(place, self._fetcher, self._settings)
            async with aclosing(self._decoder.decode(data, source, _thumbnail_size)) as pictures:
                image, file = (await anext(pictures)).image, io.BytesIO()
                await asyncio.to_thread(image.thumbnail, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))
                image.save(file, "JPEG", quality=75)
                return base64.b64encode(file.getvalue()).decode()
        return ""


def _thumbnail_size(width: int, height: int) -> tuple[int, int]:
    scale = min(1, THUMBNAIL_SIDE / max(width, height))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _within_limit(entries: Iterable[Entry]) -> Iterator[Entry]:
    counts = {True: 0, False: 0}
    for entry in entries:
        counts[has_failed := bool(error_of(entry))] += 1
        if counts[has_failed] <= MAX_CARDS:
            yield entry
