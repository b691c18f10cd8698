"""A conversion from start to end: find the pages, read the new ones, and write each file once it is whole."""

import asyncio
import hashlib
import json
from collections import Counter
from collections.abc import Iterator

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.transport.offers import Offer
from intarsia_pipelines.catalogues.run import ROWS_FAILED_STATUS
from intarsia_pipelines.documents.documents import Document, find_documents
from intarsia_pipelines.documents.feeder import PageFeeder
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options
from intarsia_pipelines.documents.pages import Pages
from intarsia_pipelines.documents.reading import Reading
from intarsia_pipelines.documents.writer import Writer
from intarsia_pipelines.runs.feeder import Feeder
from intarsia_pipelines.runs.feeding import feed, run_resumably
from intarsia_pipelines.runs.fleets import Queue, names_fleet
from intarsia_pipelines.runs.journal import Entry, Journal, open_journal
from intarsia_pipelines.runs.progress import Tally, say
from intarsia_pipelines.runs.resume import start_round
from intarsia_pipelines.runs.rows import Row
from intarsia_pipelines.runs.weights import fingerprint_of, fleet_offers

JOURNAL_NAME = ".convert.journal"
# A worker drafts for 8 sequences at most, which on a CPU gains more than a larger batch would.
PAGES_PER_CPU_WORKER = 8
PAGES_PER_ACCELERATOR = 32


def run_convert(options: Options, settings: Settings) -> int:
    """The exit status."""
    model = settings.model if "model" in settings.model_fields_set else ""
    model = asyncio.run(_fleet_model(settings, model)) if names_fleet(settings) else model or DEFAULT_MODEL
    settings = settings.model_copy(update={"model": model})
    options.out.mkdir(parents=True, exist_ok=True)
    with open_journal(options.out / JOURNAL_NAME) as journal:
        conversion = Conversion(journal, options, settings)
        run_resumably(conversion.run(), conversion.tally)
        return ROWS_FAILED_STATUS if conversion.summarise() else 0


class Conversion:
    def __init__(self, journal: Journal, options: Options, settings: Settings) -> None:
        self._journal, self._options, self._settings = journal, options, settings
        self._dpi = options.dpi or settings.pdf_dpi
        self._pages = Pages(settings, self._dpi)
        self._documents = find_documents(options, options.pages or settings.pdf_pages, self._pages, journal)
        self._by_name = {document.name: document for document in self._documents}
        journal.stage(self._rows())
        if options.retry_failed:
            journal.forget_failed(and_cut=True)
        if options.retry_failed or not journal.get("round"):
            start_round(journal)
        self._writer = Writer(journal, self._pages, options)
        self._whole: asyncio.Queue[Document | None] = asyncio.Queue()
        self._num_unread: Counter[str] = Counter()  # by document
        self.tally = Tally(journal.num_rows, unit="pages")
        for entry in journal.entries():
            if entry.answers:
                self.tally.add_row(entry.answers.values())
            else:
                self._num_unread[entry.row.image] += 1

    async def run(self) -> None:
        for document in self._documents:
            if not document.error and not self._num_unread[document.name]:
                self._whole.put_nowait(document)
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._write())]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def summarise(self) -> bool:
        """Whether anything failed."""
        num_faults = num_doubts = 0
        for document in self._documents:
            if document.error:
                say(f"{document.label}: failed: {document.error}")
            elif document.name != document.path.stem:
                say(f"{document.label}: written as {self._writer.path_of(document).name}")
            for entry in self._journal.entries(document.positions):
                reading = Reading.from_answer(entry.answers[0])
                num_faults, num_doubts = num_faults + bool(reading.fault), num_doubts + bool(reading.doubts)
                for note in filter(None, (reading.fault, *reading.doubts)):
                    say(f"{document.label}, page {entry.row.page or 1}: {note}")
        num_failed = sum(bool(document.error) for document in self._documents)
        tally, num_files = self.tally, len(self._documents) - num_failed
        say(
            f"Files in {self._options.out}: {num_files:,} converted, {num_failed:,} failed. "
            f"Pages: {tally.total:,} in all, {tally.total - tally.resumed:,} read in this run, "
            f"{num_faults:,} cut, looped or unreadable, {num_doubts:,} at odds with their text layer"
        )
        if tally.failed or tally.cut:
            say("--retry-failed reads again the pages that failed or were cut")
        return bool(num_failed or num_faults)

    def _rows(self) -> Iterator[Row]:
        """A row's key covers all that shapes its answer, so that what has changed is simply new."""
        settings = self._settings
        # A model that is away is taken to be unchanged, so that its pages can still be written.
        fact = f"fingerprint:{settings.model}"
        fingerprint = fingerprint_of(settings) or self._journal.get(fact, "")
        self._journal.set(fact, fingerprint)
        shapes = [settings.model, fingerprint, settings.revision, settings.subfolder, settings.precision]
        digest = hashlib.sha256(json.dumps([*shapes, self._options.prompt, self._dpi]).encode()).hexdigest()
        for document in self._documents:
            cells = {"file": document.content_hash, "settings": digest[:16]}
            yield from (Row(cells, document.name, page) for page in document.pages)

    async def _read(self) -> None:
        if self.tally.done < self.tally.total:
            unread = (entry for entry in self._journal.entries() if not entry.answers)
            await feed(self._settings, self._feeder, unread, self.tally, needs_encoder=True)
        self._whole.put_nowait(None)

    async def _write(self) -> None:
        while document := await self._whole.get():
            try:
                await self._writer.write(document)
            except ConfigError as error:
                document.error = error.message
            except OSError as error:
                document.error = f"cannot write its output: {error}"

    def _feeder(self, queue: Queue, offer: Offer, num_workers: int) -> tuple[Feeder, int]:
        if not offer.sees_images:
            raise ConfigError(f"{offer.name} reads no images, so it cannot convert pages")
        feeder = PageFeeder(
            queue,
            self._journal,
            self.tally,
            settings=self._settings,
            prompt=self._options.prompt or offer.facts.page_prompt,
            max_tokens=self._options.max_tokens,
            draw=lambda row: self._pages.draw(self._by_name[row.image].unchanged_path(), row.page),
            on_read=self._on_read,
        )
        per_worker = PAGES_PER_CPU_WORKER if offer.facts.device in ("", "cpu") else PAGES_PER_ACCELERATOR
        return feeder, self._options.window or per_worker * num_workers

    def _on_read(self, entry: Entry) -> None:
        self._num_unread[entry.row.image] -= 1
        if not self._num_unread[entry.row.image]:
            self._whole.put_nowait(self._by_name[entry.row.image])


async def _fleet_model(settings: Settings, named: str) -> str:
    """The one that was named, or else the default, or else the fleet's own."""
    offers = await fleet_offers(settings)
    return offers.named(named or DEFAULT_MODEL) or named or offers.fallback or DEFAULT_MODEL
