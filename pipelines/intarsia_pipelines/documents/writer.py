"""Writes a document's output a page at a time, whole or not at all."""

import asyncio
import hashlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from PIL import Image

from intarsia.errors import ConfigError, ImageError
from intarsia_pipelines.catalogues.outputs import open_text
from intarsia_pipelines.documents.doctags import paragraphs, plain
from intarsia_pipelines.documents.documents import Document
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.documents.pages import Pages
from intarsia_pipelines.documents.reading import Reading
from intarsia_pipelines.runs.journal import Journal
from intarsia_pipelines.runs.replacing import claim, replacing


class Writer:
    def __init__(self, journal: Journal, pages: Pages, options: Options) -> None:
        self._journal, self._pages, self._options = journal, pages, options

    def path_of(self, document: Document) -> Path:
        return self._options.out / f"{document.name}.{self._options.to}"

    async def write(self, document: Document) -> None:
        """Raises ConfigError if it cannot. An output that is up to date is left alone, with any edits."""
        journal, path = self._journal, self.path_of(document)
        digest = hashlib.sha256()
        errors: list[str] = []
        for entry in journal.entries(document.positions):
            digest.update(repr((entry.key, entry.answers[0])).encode())
            errors += filter(None, [entry.answers[0].error])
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
        with replacing(path, journal, versions) as partial:
            await self._write_pages(document, partial)
        journal.set(written, digest.hexdigest())

    async def _write_pages(self, document: Document, path: Path) -> None:
        # docling-core takes a second to import, which the first page need not wait for.
        formats = await asyncio.to_thread(import_module, "intarsia_pipelines.documents.formats")
        with open_text(path) as file:
            output = formats.FORMATS[self._options.to](file, document, self._options.out)
            for entry in self._journal.entries(document.positions):
                reading, page = Reading.from_answer(entry.answers[0]), entry.row.page
                image = await self._image(document, page, reading) if output.needs_image(reading) else None
                try:
                    await asyncio.to_thread(output.add, page or 1, reading, image)
                except (ValueError, LookupError):  # such as a ragged table
                    parts = [(source, paragraphs(plain(text))) for source, text in reading.parts]
                    reading = replace(reading, parts=parts, is_doctags=True, flaw=reading.flaw or "malformed")
                    self._journal.record(entry.key, 0, reading.as_answer())
                    await asyncio.to_thread(output.add, page or 1, reading, image)
            await asyncio.to_thread(output.finish)

    async def _image(self, document: Document, page: int, reading: Reading) -> Image.Image | None:
        try:
            return (await self._pages.draw(document.unchanged_path(), page)).image
        except ImageError as error:
            if reading.error:  # the page is marked already
                return None
            raise ConfigError(f"cannot draw page {page or 1} for its pictures: {error.message}") from None
