"""Reads a row's file, and copies from it the fields that are printed there."""

import asyncio
import hashlib
import sys
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from intarsia.errors import ImageError
from intarsia.jobs.videos import is_video
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_media.page_reader import PageReader
from intarsia_media.pages import parse_pages, select_pages
from intarsia_media.pdf import is_pdf
from intarsia_pipelines.catalogues.copying.asking import FREE_TOKENS, Asker
from intarsia_pipelines.catalogues.copying.document import MAX_TEXT_BYTES, Document, read_document
from intarsia_pipelines.catalogues.copying.evidence import shared_letters
from intarsia_pipelines.catalogues.copying.finder import Finder
from intarsia_pipelines.catalogues.copying.interpreter import Glossary, Intent, intent_of
from intarsia_pipelines.catalogues.copying.lists import find_list
from intarsia_pipelines.catalogues.fields import Field
from intarsia_pipelines.catalogues.found import Found
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.runs.files import read_image, stamp_of
from intarsia_pipelines.runs.journal import Answer

_LIKELY, _SURE = 0.35, 0.9  # that a field asks for a judgement; the model leans to "copied"
_TEMPLATE_TOKENS = 100
_THUMBNAIL = (64, 64)
_PAPER_SHARE = 0.7
_LEAST_PAGE_SIDE = 1100  # pixels, which a page has at 100 DPI


@dataclass(frozen=True)
class Sight:
    """What a file turned out to be."""

    blank: Answer  # says which file it was
    document: Document | None = None  # None if no field could be copied, and for a photo
    is_plain_photo: bool = False  # with nothing to read, so that one tile shows it


class Copier:
    """For one run. Close it."""

    def __init__(
        self, fields: Sequence[Field], options: Options, settings: Settings, max_tokens: int
    ) -> None:
        """`max_tokens` is the model's context, or 0 if that is not known."""
        self._fields, self._options, self._settings, self._max_tokens = fields, options, settings, max_tokens
        self._fetcher, self._reader, self._decoder = (
            Fetcher(settings),
            PageReader(settings),
            ImageDecoder(settings),
        )
        self._glossary, self._intents = Glossary(), list[Intent]()

    async def prepare(self, asker: Asker) -> None:
        self._intents = await asyncio.gather(*(intent_of(asker, field) for field in self._fields))

    async def close(self) -> None:
        self._reader.close()
        await self._fetcher.close()

    async def look(self, place: str | Path, page: int) -> Sight:
        """Raises ImageError."""
        options, needs_words = self._options, bool(self.copied(None))
        is_worth_a_look = needs_words or (options.detail is None and isinstance(place, Path))
        if not is_worth_a_look or is_video(place, bool(options.fps or options.num_frames)):
            return Sight(Answer())
        stamp = stamp_of(place) if isinstance(place, Path) else ""
        data = await read_image(place, self._fetcher, self._settings)
        blank = Answer(file_stamp=stamp, file_hash=hashlib.sha256(data).hexdigest())
        if not needs_words:
            with suppress(ImageError):  # the vision service says what is wrong, by its own limits
                return Sight(blank, is_plain_photo=not is_pdf(data) and not await self._is_paper(data))
            return Sight(blank)
        ranges = parse_pages(str(page or options.pages or self._settings.pdf_pages))
        numbers = (
            select_pages(ranges, count, sys.maxsize) if (count := await self._reader.count(data)) else [1]
        )
        wants_sender = any(intent.sender > 0.5 for intent in self._intents)
        document = await read_document(self._reader, data, numbers, wants_sender)
        if document.is_photo and not (is_pdf(data) and document.pages[0].verdict == "blank"):
            return Sight(blank, is_plain_photo=not count and not document.text)
        return Sight(blank, document)

    def copied(self, document: Document | None) -> list[int]:
        """The fields that are looked for. One that may ask for a judgement needs a label that names it."""

        def is_named(field: Field) -> bool:
            labels = {span.label for span in document.spans["text"] if span.is_label_sure} if document else ()
            return any(min(shared_letters(label, field)) > _SURE for label in labels)

        return [
            number
            for number, (field, intent) in enumerate(zip(self._fields, self._intents, strict=True))
            if field.can_be_copied
            and (intent.judgement < _LIKELY or (intent.judgement < _SURE and is_named(field)))
        ]

    async def copy(self, document: Document, lead: Sequence[str], asker: Asker) -> dict[int, Found]:
        """By field. `lead` goes before each question. Raises what a job failed with."""
        numbers = self.copied(document)
        single = [number for number in numbers if not self._fields[number].columns]
        fields, intents = [self._fields[n] for n in single], [self._intents[n] for n in single]
        context = "\n\n".join([document.abridged(self._room(fields, lead)), *lead])
        found = dict(
            zip(
                single,
                await Finder(document, asker, self._glossary, context).find(fields, intents),
                strict=True,
            )
        )
        for number in numbers:
            if number not in found:
                found[number] = await find_list(document, self._fields[number], asker, self._glossary)
        return {n: replace(each, proven=document.proven, likely=document.likely) for n, each in found.items()}

    def _room(self, fields: Sequence[Field], lead: Sequence[str]) -> int:
        """In bytes, of which a token has one at least."""
        asked = "".join([*lead, max((field.question for field in fields), key=len, default="")])
        taken = len(asked.encode(errors="replace")) + _TEMPLATE_TOKENS + 4 * FREE_TOKENS
        return max(0, min(MAX_TEXT_BYTES, (self._max_tokens or sys.maxsize) - taken))

    async def _is_paper(self, data: bytes) -> bool:
        """Whether it is large, and nearly all light and colourless, as a scanned page is."""
        decoding = self._decoder.decode(data, ImageSource(pages="1"), lambda *_: _THUMBNAIL)
        async with aclosing(decoding) as pictures:
            picture = await anext(pictures)
            pixels = (await asyncio.to_thread(picture.image.resize, _THUMBNAIL)).convert("HSV").tobytes()
        pale = [colour < 40 and light > 150 for colour, light in zip(pixels[1::3], pixels[2::3], strict=True)]
        return max(picture.width, picture.height) >= _LEAST_PAGE_SIDE and sum(pale) > _PAPER_SHARE * len(pale)
