"""The files to convert: their pages, and the names that their outputs take."""

import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from intarsia.errors import ImageError, InvalidRequest
from intarsia_media.pages import parse_pages, select_pages
from intarsia_pipelines.documents.office.reader import is_office
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs.files import hash_of, stamp_of
from intarsia_pipelines.runs.folders import is_picture, matching_names
from intarsia_pipelines.runs.journal import Journal
from intarsia_pipelines.runs.rows import is_url

PICTURES_ENDING = "_pictures"  # of the folder beside an output
_OWN_PICTURE = f"*{PICTURES_ENDING}/page-*-at-*.png"
_MAX_STEM_BYTES = 220  # a file's name has 255, with its endings


@dataclass(eq=False)
class Document:
    label: str  # its path, as the user spelt it
    path: Path
    number: int = 0  # among the inputs, from 1
    name: str = ""  # the output's stem
    stamp: str = ""
    content_hash: str = ""
    pages: list[int] = field(default_factory=list)  # [0] for a single picture
    num_pages: int = 0
    replaced: tuple[str, int] | None = None  # the hash and the number of pages of what was at its path before
    error: str = ""
    positions: range = range(0)  # of its pages in the journal

    def unchanged_path(self) -> Path:
        if stamp_of(self.path) != self.stamp:
            raise ImageError("the file has changed or gone since this run began")
        return self.path


def find_documents(
    options: Options, page_ranges: str, count_pages: Callable[[Path], int], journal: Journal
) -> tuple[list[Document], list[str]]:
    """And the names of the files that are of no kind which can be read."""
    if urls := list(filter(is_url, options.inputs)):
        raise InvalidRequest(f"{urls[0][:200]} is a URL; download it, and name the file")
    out, found, skipped = options.out.resolve(), {}, []
    for name in matching_names(options.inputs):
        path = Path(name).parent.resolve() / Path(name).name
        if _is_own(path, out, journal):
            continue
        # Office keeps a lock, such as ~$letter.docx, beside a file that is open.
        if is_picture(path, with_videos=False) or (is_office(path) and not path.name.startswith("~$")):
            found[path] = Document(name, path)
        else:
            skipped.append(name)
    if not found:
        others = f"; skipped: {len(skipped):,}, such as {skipped[0]}" if skipped else ""
        kinds = "PDFs or images, and no DOCX, PPTX, XLSX or HTML"
        raise InvalidRequest(f"{', '.join(options.inputs)[:200]} has no {kinds}{others}")
    documents, position, ranges = list(found.values()), 1, parse_pages(page_ranges)
    for number, document in enumerate(documents, 1):
        document.number = number
        try:
            num_pages = document.num_pages = _survey(document, count_pages, journal)
            document.pages = sorted(set(select_pages(ranges, num_pages, sys.maxsize))) if num_pages else [0]
        except ImageError as error:
            document.error = error.message
        except OSError as error:
            document.error = f"cannot read it: {error.strerror}"
    _name([document for document in documents if not document.error], journal)
    inputs = {path.resolve() for path in found}
    for document in documents:
        if not document.error and (output := out / f"{document.name}.{options.to}") in inputs:
            document.error = f"its output would replace the input {output}; choose another --out"
            document.pages = []
        document.positions = range(position, position := position + len(document.pages))
    return documents, skipped


def _is_own(path: Path, out: Path, journal: Journal) -> bool:
    """Whether a conversion into `out` wrote it."""
    if path.parent == out:
        name = path.name.encode(errors="replace").decode()
        return ".journal" in name or journal.get(f"written:{name}") is not None
    return path.parent.parent == out and path.match(_OWN_PICTURE)


def _survey(document: Document, count_pages: Callable[[Path], int], journal: Journal) -> int:
    """Its number of pages. A file that has not changed since the last run is not opened."""
    if not document.path.is_file():  # opening a pipe would wait for ever
        raise ImageError("it is not a file")
    fact, document.stamp = f"file:{document.path.as_uri()}", stamp_of(document.path)
    known = journal.get(fact)
    if not known or known[0] != document.stamp:
        old, known = known, [document.stamp, hash_of(document.path), count_pages(document.path)]
        document.replaced = (old[1], old[2]) if old and old[1] != known[1] else None
        journal.set(fact, known)
    document.content_hash = known[1]
    return int(known[2])


def _name(documents: list[Document], journal: Journal) -> None:
    """A name stays with the file that first took it, in later runs too. Others get NAME-2 and so on."""

    def take(document: Document, name: str) -> bool:
        fact = _name_fact(name)
        path, content_hash = journal.get(fact, (str(document.path), ""))
        has_moved = content_hash == document.content_hash and not stamp_of(Path(path))
        if path != str(document.path) and not has_moved:
            return False
        journal.set(fact, (str(document.path), document.content_hash))
        document.name = name
        return True

    waiting: dict[str, list[Document]] = defaultdict(list)  # by stem
    for document in documents:
        if not take(document, _stem(document)):
            waiting[_name_fact(_stem(document))].append(document)
    for namesakes in waiting.values():
        # One pass over the numbers in use finds the files that had them, even if they have moved.
        stem = _stem(namesakes[0])
        by_path = {str(each.path): each for each in namesakes}
        by_hash: dict[str, list[Document]] = defaultdict(list)
        for document in reversed(namesakes):
            by_hash[document.content_hash].append(document)
        number = 2
        while held := journal.get(_name_fact(f"{stem}-{number}")):
            alike = by_hash[held[1]]
            while alike and alike[-1].name:
                alike.pop()
            owner = by_path.get(held[0]) or (alike[-1] if alike else None)
            if owner and not owner.name:
                take(owner, f"{_stem(owner)}-{number}")
            number += 1
        free = count(number)
        for document in namesakes:
            while not document.name:
                take(document, f"{_stem(document)}-{next(free)}")


def _name_fact(name: str) -> str:
    # Names that differ only in case or accents' encoding are one file on macOS and Windows.
    return "name:" + ascii(unicodedata.normalize("NFC", name).casefold())


def _stem(document: Document) -> str:
    return document.path.stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
