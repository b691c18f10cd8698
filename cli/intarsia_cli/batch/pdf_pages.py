"""One row for each page of a PDF."""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_cli.batch.files import read_image
from intarsia_cli.batch.options import Options
from intarsia_cli.batch.rows import IMAGE_SUFFIXES, Row, Source, suffix_of
from intarsia_vision.loading import Fetcher
from intarsia_vision.loading.pdf import PdfProcess, is_pdf, parse_pages, select_pages


def split_pdfs(rows: Iterable[Row], source: Source, options: Options, settings: Settings) -> Iterator[Row]:
    ranges, fetcher = parse_pages(options.pages or settings.pdf_pages), Fetcher(settings)
    with asyncio.Runner() as runner:
        try:
            for row in rows:
                pages = [0]
                if row.image and not row.error and suffix_of(row.image) not in IMAGE_SUFFIXES:
                    try:
                        if is_pdf(
                            data := runner.run(read_image(source.locate(row.image), fetcher, settings))
                        ):
                            with closing(PdfProcess(settings)) as pdf:
                                pages = select_pages(ranges, pdf.open(data), limit=sys.maxsize)
                    except ImageError as error:
                        row.error = error.message
                yield from (replace(row, page=page) for page in pages)
        finally:
            runner.run(fetcher.close())
