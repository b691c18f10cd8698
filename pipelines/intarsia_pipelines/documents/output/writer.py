"""Writes a document's output a page at a time, whole or not at all."""

import asyncio
import hashlib
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from PIL import Image

from intarsia.errors import ConfigError, ImageError
from intarsia_media.page_reader import PageReader
from intarsia_media.words import PageWords
from intarsia_pipelines.documents.documents import Document
from intarsia_pipelines.documents.model.doctags import paragraphs, plain
from intarsia_pipelines.documents.office.reader import is_office
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.documents.output.base import Format, Target
from intarsia_pipelines.documents.output.pictures import Pictures
from intarsia_pipelines.documents.output.sheets import Binder, Outline, Sheet, sheet_of
from intarsia_pipelines.documents.reading import Reading
from intarsia_pipelines.runs.journal import Entry, Journal
from intarsia_pipelines.runs.replacing import claim, replacing

# By name, since some take a second to import.
FORMATS = {
    "md": "markdown_format:Markdown",
    "html": "html_format:Html",
    "json": "json_format:Json",
    "doctags": "doctags_format:DocTags",
}


class Writer:
    def __init__(self, journal: Journal, reader: PageReader, options: Options, dpi: int) -> None:
        self._journal, self._reader, self._options, self._dpi = journal, reader, options, dpi

    def path_of(self, document: Document) -> Path:
        return self._options.out / f"{document.name}.{self._options.to}"

    async def write(self, document: Document) -> None:
        """Raises ConfigError if it cannot. An output that is up to date is left alone, with any edits."""
        journal, path = self._journal, self.path_of(document)
        digest, outline = hashlib.sha256(), Outline()
        errors: list[str] = []
        for entry in journal.entries(document.positions):
            digest.update(repr((entry.key, entry.answers[0])).encode())
            errors += filter(None, [entry.answers[0].error])
            outline.add(entry.row.page or 1, Reading.from_answer(entry.answers[0]))
            await asyncio.sleep(0)
        if len(errors) == len(document.pages):
            raise ConfigError(errors[0])
        written, versions = f"written:{path.name}", f"outputs:{path.name}"
        if journal.get(written) == digest.hexdigest() and path.exists() and not self._options.overwrite:
            return
        try:
            claim(path, journal, self._options.overwrite, versions)
        except ConfigError:
            remedy = "move it away, or pass --overwrite"
            raise ConfigError(f"{path} was edited, or not written by this command; {remedy}") from None
        kind = await asyncio.to_thread(resolve_name, f"{__package__}.{FORMATS[self._options.to]}")
        pictures = Pictures(path, journal, self._options.overwrite)
        try:
            with replacing(path, journal, versions) as partial:
                with partial.open("w", encoding="utf-8", errors="replace", newline="") as file:
                    await self._write_pages(
                        document, kind(Target(file, document, outline, pictures.keep)), outline
                    )
                pictures.commit()
        finally:
            pictures.discard()
        journal.set(written, digest.hexdigest())

    async def _write_pages(self, document: Document, output: Format, outline: Outline) -> None:
        binder = Binder(outline)

        async def add(sheets: list[Sheet]) -> None:
            for sheet in sheets:
                image = await self._image(document, sheet) if output.needs_image(sheet) else None
                await asyncio.to_thread(output.add, sheet, image)

        for entry in self._journal.entries(document.positions):
            await add(binder.add(await self._sheet(entry)))
        await add(binder.finish())
        await asyncio.to_thread(output.finish)

    async def _sheet(self, entry: Entry) -> Sheet:
        reading, number = Reading.from_answer(entry.answers[0]), entry.row.page or 1
        try:
            return await asyncio.to_thread(sheet_of, number, reading)
        except (ValueError, LookupError):  # such as a ragged table
            parts = [(source, paragraphs(plain(text))) for source, text in reading.parts]
            reading = replace(reading, parts=parts, is_doctags=True, flaw=reading.flaw or "malformed")
            self._journal.record(entry.key, 0, reading.as_answer())
            return await asyncio.to_thread(sheet_of, number, reading)

    async def _image(self, document: Document, sheet: Sheet) -> Image.Image | None:
        reading = sheet.reading
        if is_office(document.path):
            return None
        try:
            path = document.unchanged_path()
            if reading.points:
                page = PageWords(sheet.number, *reading.points, reading.verdict, turn=reading.turn)
            else:
                page = await self._reader.read(path, sheet.number, ocr=False)
            return await self._reader.draw(path, page, self._dpi)
        except ImageError as error:
            if reading.error:  # the page is marked already
                return None
            raise ConfigError(f"cannot draw page {sheet.number} for its pictures: {error.message}") from None
