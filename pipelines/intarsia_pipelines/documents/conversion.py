"""Finds the pages, reads the new ones, and writes each file once it is whole."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_pipelines.documents.documents import Document, find_documents
from intarsia_pipelines.documents.feeder import PageFeeder
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.documents.pages import Pages
from intarsia_pipelines.documents.reading import Reading
from intarsia_pipelines.documents.writer import Writer
from intarsia_pipelines.results import Converted, Progress
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.feeder import Feeder, count_row
from intarsia_pipelines.runs.feeding import LazyFleet, feed
from intarsia_pipelines.runs.fleets import Queue
from intarsia_pipelines.runs.journal import Entry, Journal
from intarsia_pipelines.runs.rows import Row

# A worker drafts for 8 sequences at most, which on a CPU gains more than a larger batch would.
PAGES_PER_CPU_WORKER = 8
PAGES_PER_ACCELERATOR = 32


class Conversion:
    """Making one reads files, and so blocks. `run` takes any event loop and any fleet."""

    def __init__(
        self, journal: Journal, options: Options, settings: Settings, fingerprint: Callable[[], str]
    ) -> None:
        self._journal, self._options, self._settings = journal, options, settings
        self._dpi = options.dpi or settings.pdf_dpi
        self._pages = Pages(settings, self._dpi)
        self._documents = find_documents(options, options.pages or settings.pdf_pages, self._pages, journal)
        self._by_name = {document.name: document for document in self._documents}
        journal.stage(self._rows(fingerprint()))
        if options.retry_failed:
            journal.forget_failed(and_cut=True)
        if options.retry_failed or not journal.get("round"):
            journal.start_round()
        self._writer = Writer(journal, self._pages, options)
        self._whole: asyncio.Queue[Document | None] = asyncio.Queue()
        self._num_unread: Counter[str] = Counter()  # by document
        self.progress = Progress(journal.num_rows, unit="pages")
        for entry in journal.entries():
            if entry.answers:
                count_row(self.progress, entry)
            else:
                self._num_unread[entry.row.image] += 1
        self.progress.resumed = self.progress.done

    async def run(self, fleet: LazyFleet, emit: Emit[Converted]) -> None:
        for document in self._documents:
            if document.error or not self._num_unread[document.name]:
                self._whole.put_nowait(document)
        tasks = [asyncio.create_task(self._read(fleet)), asyncio.create_task(self._write(emit))]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _rows(self, fingerprint: str) -> Iterator[Row]:
        """A row's key covers all that shapes its answer, so that what has changed is simply new."""
        settings = self._settings
        # A model that is away is taken to be unchanged, so that its pages can still be written.
        fact = f"fingerprint:{settings.model}"
        fingerprint = fingerprint or self._journal.get(fact, "")
        self._journal.set(fact, fingerprint)
        shapes = [settings.model, fingerprint, settings.revision, settings.subfolder, settings.precision]
        digest = hashlib.sha256(json.dumps([*shapes, self._options.prompt, self._dpi]).encode()).hexdigest()
        for document in self._documents:
            cells = {"file": document.content_hash, "settings": digest[:16]}
            yield from (Row(cells, document.name, page) for page in document.pages)

    async def _read(self, fleet: LazyFleet) -> None:
        if self.progress.done < self.progress.total:
            unread = (entry for entry in self._journal.entries() if not entry.answers)
            await feed(fleet, self._settings, self._feeder, unread, self._on_read, needs_encoder=True)
        self._whole.put_nowait(None)

    async def _write(self, emit: Emit[Converted]) -> None:
        while document := await self._whole.get():
            try:
                if not document.error:
                    await self._writer.write(document)
            except ConfigError as error:
                document.error = error.message
            except OSError as error:
                document.error = f"cannot write its output: {error}"
            await emit(self._result(document))

    def _result(self, document: Document) -> Converted:
        path = None if document.error else self._writer.path_of(document)
        result = Converted(document.number, document.label, path, document.error, {}, {})
        for entry in self._journal.entries(document.positions):
            reading, page = Reading.from_answer(entry.answers[0]), entry.row.page or 1
            if reading.fault:
                result.faults[page] = reading.fault
            if reading.doubts:
                result.doubts[page] = reading.doubts
        return result

    def _feeder(self, queue: Queue, offer: Offer, num_workers: int) -> tuple[Feeder, int]:
        if not offer.sees_images:
            raise ConfigError(f"{offer.name} reads no images, so it cannot convert pages")
        feeder = PageFeeder(
            queue,
            self._journal,
            self.progress,
            settings=self._settings,
            prompt=self._options.prompt or offer.facts.page_prompt,
            max_tokens=self._options.max_tokens,
            draw=lambda row: self._pages.draw(self._by_name[row.image].unchanged_path(), row.page),
        )
        per_worker = PAGES_PER_CPU_WORKER if offer.facts.device in ("", "cpu") else PAGES_PER_ACCELERATOR
        return feeder, self._options.window or per_worker * num_workers

    async def _on_read(self, entry: Entry) -> None:
        self._num_unread[entry.row.image] -= 1
        if not self._num_unread[entry.row.image]:
            self._whole.put_nowait(self._by_name[entry.row.image])
