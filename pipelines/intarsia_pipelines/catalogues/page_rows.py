"""One row for each page of a PDF or a TIFF."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace

from intarsia.background import BackgroundLoop
from intarsia.errors import ImageError
from intarsia.jobs.videos import is_video
from intarsia.settings import Settings
from intarsia_media.fetching.fetcher import Fetcher
from intarsia_media.pages import count_pages, parse_pages, select_pages
from intarsia_pipelines.catalogues.options import Options
from intarsia_pipelines.runs.files import read_image
from intarsia_pipelines.runs.rows import IMAGE_SUFFIXES, Row, Source, suffix_of

_NO_PAGES = IMAGE_SUFFIXES - {".tif", ".tiff"}


def split_pages(rows: Iterable[Row], source: Source, options: Options, settings: Settings) -> Iterator[Row]:
    ranges, fetcher = parse_pages(options.pages or settings.pdf_pages), Fetcher(settings)
    with closing(BackgroundLoop()) as loop:
        try:
            for row in rows:
                pages = [0]
                if row.image and not row.error and _may_have_pages(row.image, source):
                    try:
                        data = loop.call(read_image(source.locate(row.image), fetcher, settings))
                        if count := count_pages(data, settings):
                            pages = select_pages(ranges, count, limit=sys.maxsize)
                    except ImageError as error:
                        row.error = error.message
                yield from (replace(row, page=page) for page in pages)
        finally:
            loop.call(fetcher.close())


def _may_have_pages(image: str, source: Source) -> bool:
    return suffix_of(image) not in _NO_PAGES and not is_video(source.locate(image))
