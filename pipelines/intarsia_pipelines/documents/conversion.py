"""Finds the pages, copies their words, asks a model about what is hard, and writes each file."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from itertools import filterfalse
from pathlib import Path

from intarsia.errors import ConfigError, ImageError
from intarsia.settings import Settings
from intarsia.transport.offers import Offer, Offers
from intarsia_pipelines.documents.copying import copy_page
from intarsia_pipelines.documents.documents import Document, find_documents
from intarsia_pipelines.documents.keys import Keys
from intarsia_pipelines.documents.model.feeder import PageFeeder
from intarsia_pipelines.documents.office.reader import DocumentReader, is_office
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options
from intarsia_pipelines.documents.output.writer import Writer
from intarsia_pipelines.documents.reading import WAITING, Reading
from intarsia_pipelines.results import Converted, Progress
from intarsia_pipelines.runs.blocking import Emit
from intarsia_pipelines.runs.feeder import Feeder, count_row
from intarsia_pipelines.runs.feeding import LazyFleet, feed
from intarsia_pipelines.runs.fleets import Fleet, Queue
from intarsia_pipelines.runs.journal import Answer, Entry, Journal, first_key, open_journal

JOURNAL_NAME = ".convert.journal"
# A worker drafts for 8 sequences at most, which on a CPU gains more than a larger batch would.
PAGES_PER_CPU_WORKER = 8
PAGES_PER_ACCELERATOR = 32


def page_model(offers: Offers, named: str = "") -> str:
    """The one that was named, or else the default, or else the fleet's own if it can read pages; or none."""
    if found := offers.named(named or DEFAULT_MODEL) or named:
        return found
    offer = offers.models.get(offers.fallback or "")
    # SmolVLM answers a page with invented JSON. Its kin that write DocTags were trained for the job.
    is_unfit = offer and offer.facts.family == "idefics3" and "docling" not in offer.facts.page_prompt
    return offer.name if offer and offer.sees_images and not is_unfit else ""


async def convert_file(
    options: Options, settings: Settings, fleet: Fleet, reader: DocumentReader
) -> Converted:
    """For a caller with an event loop, a fleet and a reader of its own. `options` name one file.

    Hard parts go to the fleet's `page_model`, and are marked if it has none.
    """
    model = page_model(await fleet.offers())
    settings, results = settings.model_copy(update={"model": model or DEFAULT_MODEL}), list[Converted]()
    loop = asyncio.get_running_loop()

    async def keep(result: Converted) -> None:
        results.append(result)

    def count(path: Path) -> int:
        return asyncio.run_coroutine_threadsafe(reader.count(path), loop).result()

    options.out.mkdir(parents=True, exist_ok=True)
    with open_journal(options.out / JOURNAL_NAME) as journal:
        making = asyncio.ensure_future(asyncio.to_thread(Conversion, journal, options, settings, str, count))
        try:
            conversion = await asyncio.shield(making)
        finally:
            await asyncio.wait([making])  # its thread uses the journal
        await conversion.run(nullcontext(fleet) if model else None, reader, keep)
    return results[0]


class Conversion:
    """Making one reads files, and so blocks. `run` takes any event loop and any fleet."""

    def __init__(
        self,
        journal: Journal,
        options: Options,
        settings: Settings,
        fingerprint: Callable[[], str],
        count_pages: Callable[[Path], int],
    ) -> None:
        """`fingerprint` may download the model, so it is called only for pages that a model reads."""
        self._journal, self._options, self._settings = journal, options, settings
        self._fingerprint = cache(fingerprint)
        self._keys = Keys(journal, options, settings)
        with journal.transaction():
            self._documents, skipped = find_documents(
                options, options.pages or settings.pdf_pages, count_pages, journal
            )
            if sum(map(self._keys.forget_replaced, self._documents)):
                journal.set("needs_scrub", True)
        if journal.get("needs_scrub"):
            journal.scrub()
            journal.set("needs_scrub", False)
        self._by_name = {document.name: document for document in self._documents}
        if options.retry_failed:
            journal.forget_failed(and_cut=True)
        if options.retry_failed or not journal.get("round"):
            journal.start_round()
        journal.stage(row for document in self._documents for row in self._keys.rows(document))
        self._whole: asyncio.Queue[Document | None] = asyncio.Queue()
        self._num_unread: Counter[str] = Counter()  # by document
        self.progress = Progress(journal.num_rows, unit="pages", skipped=skipped)
        for entry in journal.entries():
            if entry.answers and self._is_stale(entry.answers[0]):
                journal.forget_row(entry.key)
                entry.answers.clear()
                journal.start_round()  # or else the fleet would give back the old model's job
            if _is_read(entry):
                count_row(self.progress, entry)
            else:
                self._num_unread[entry.row.image] += 1
        self.progress.resumed = self.progress.done

    async def run(self, fleet: LazyFleet | None, reader: DocumentReader, emit: Emit[Converted]) -> None:
        """With no fleet, hard parts are written as their words give them, and marked."""
        for document in self._documents:
            if document.error or not self._num_unread[document.name]:
                self._whole.put_nowait(document)
        await _together(self._read(fleet, reader), self._write(reader, emit))

    def _is_stale(self, answer: Answer) -> bool:
        """Whether another model read it. One that is away is taken to be unchanged."""
        model = Reading.from_answer(answer).model
        return bool(
            model and (model[0] != self._keys.model_settings or self._fingerprint() not in ("", model[1]))
        )

    async def _read(self, fleet: LazyFleet | None, reader: DocumentReader) -> None:
        offices = (each for each in self._documents if self._num_unread[each.name] and is_office(each.path))
        await _together(*(self._copy_offices(offices, reader) for _ in range(reader.width)))
        if self._options.reads_by_model:
            if not fleet and self.progress.done < self.progress.total:
                raise ConfigError(
                    f"the server has no model that reads pages; serve {DEFAULT_MODEL}, or give --model"
                )
        elif self.progress.done < self.progress.total:
            self.progress.started = time.monotonic()
            unread = (entry for entry in self._unread() if not (fleet and entry.answers))
            await _together(*(self._copy(unread, reader, bool(fleet)) for _ in range(reader.width + 1)))
        if fleet and self.progress.done < self.progress.total:
            make_feeder = partial(self._feeder, reader, await asyncio.to_thread(self._fingerprint))
            await feed(fleet, self._settings, make_feeder, self._unread(), self._on_read, needs_encoder=True)
        self._whole.put_nowait(None)

    def _unread(self) -> Iterator[Entry]:
        return (entry for entry in self._journal.entries() if not _is_read(entry))

    async def _copy(self, entries: Iterator[Entry], reader: DocumentReader, has_model: bool) -> None:
        for entry in entries:
            try:
                page = await reader.read(self._by_name[entry.row.image].unchanged_path(), entry.row.page or 1)
                entry.answers[0] = (await asyncio.to_thread(copy_page, page)).as_answer()
            except ImageError as error:
                entry.answers[0] = Answer(error=error.message)
            self._journal.record(entry.key, 0, entry.answers[0])
            if _is_read(entry) or not has_model:
                count_row(self.progress, entry)
                await self._on_read(entry)

    async def _copy_offices(self, documents: Iterator[Document], reader: DocumentReader) -> None:
        for document in documents:
            self.progress.started = self.progress.started or time.monotonic()
            try:
                answers = await reader.read_office(document.unchanged_path())
            except ImageError as error:
                answers = [Answer(error=error.message)] * max(document.num_pages, 1)
            for entry in filterfalse(_is_read, self._journal.entries(document.positions)):
                entry.answers[0] = answers[max(entry.row.page - 1, 0)]
                self._journal.record(entry.key, 0, entry.answers[0])
                count_row(self.progress, entry)
                await self._on_read(entry)

    async def _write(self, reader: DocumentReader, emit: Emit[Converted]) -> None:
        writer = Writer(self._journal, reader, self._options, self._options.dpi or self._settings.pdf_dpi)
        while document := await self._whole.get():
            try:
                if not document.error:
                    await writer.write(document)
            except ConfigError as error:
                document.error = error.message
            except OSError as error:
                document.error = f"cannot write its output: {error}"
            await emit(await self._result(document, None if document.error else writer.path_of(document)))

    async def _result(self, document: Document, path: Path | None) -> Converted:
        result = Converted(document.number, document.label, path, document.error, {}, {})
        for entry in self._journal.entries(document.positions):
            reading, page = Reading.from_answer(entry.answers[0]), entry.row.page or 1
            if reading.fault:
                result.faults[page] = reading.fault
            if doubts := reading.doubts:
                result.doubts[page] = doubts
            if not reading.is_checked:
                result.unchecked.append(page)
            await asyncio.sleep(0)
        return result

    def _feeder(
        self, reader: DocumentReader, fingerprint: str, queue: Queue, offer: Offer, num_workers: int
    ) -> tuple[Feeder, int]:
        if not offer.sees_images:
            raise ConfigError(f"{offer.name} reads no images, so it cannot convert pages")
        feeder = PageFeeder(
            queue,
            self._journal,
            self.progress,
            settings=self._settings,
            options=self._options,
            page_prompt=offer.facts.page_prompt,
            model=(self._keys.model_settings, fingerprint),
            reader=reader,
            path_of=lambda row: self._by_name[row.image].unchanged_path(),
        )
        per_worker = PAGES_PER_CPU_WORKER if offer.facts.device in ("", "cpu") else PAGES_PER_ACCELERATOR
        return feeder, self._options.window or per_worker * num_workers

    async def _on_read(self, entry: Entry) -> None:
        document = self._by_name[entry.row.image]
        old = self._keys.old_row(document.content_hash, document.name, entry.row.page)
        if old and not entry.answers[0].error:
            self._journal.forget_row(first_key(old))
        self._num_unread[document.name] -= 1
        if not self._num_unread[document.name]:
            self._whole.put_nowait(document)


def _is_read(entry: Entry) -> bool:
    return bool(entry.answers) and entry.answers[0].finish_reason != WAITING


async def _together(*works: Awaitable[None]) -> None:
    """The first error ends them all, and is raised as it is."""
    tasks = list(map(asyncio.ensure_future, works))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
