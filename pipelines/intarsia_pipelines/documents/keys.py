"""Under which of the journal's rows a page is kept."""

import hashlib
import json
from collections.abc import Iterator

from intarsia.settings import Settings
from intarsia_pipelines.documents.documents import Document
from intarsia_pipelines.documents.options import Options
from intarsia_pipelines.runs.journal import Journal, first_key
from intarsia_pipelines.runs.rows import Row


class Keys:
    """A row names a file's content, a page and a way of reading. Its reading says which model took part."""

    def __init__(self, journal: Journal, options: Options, settings: Settings) -> None:
        self._journal, self._options = journal, options
        dpi = options.dpi or settings.pdf_dpi
        shapes = [settings.revision, settings.subfolder, settings.precision, options.prompt, dpi]
        self.model_settings = _digest([settings.model, *shapes])
        # Release 0.2 put the model in the row, and noted its fingerprint.
        noted = journal.get(f"fingerprint:{settings.model}")
        self._old_settings = None if noted is None else _digest([settings.model, noted, *shapes])

    def rows(self, document: Document) -> Iterator[Row]:
        """A page that release 0.2 read stays as it is, until `overwrite` has it read anew."""
        way = "model" if self._options.reads_by_model else "auto"
        for page in document.pages:
            row = Row({"file": document.content_hash, "read": way}, document.name, page)
            old = self.old_row(document.content_hash, document.name, page)
            is_kept = old and not self._options.overwrite and not self._journal.knows(row)
            yield old if old and is_kept and self._journal.knows(old) else row

    def old_row(self, content_hash: str, name: str, page: int) -> Row | None:
        return (
            Row({"file": content_hash, "settings": self._old_settings}, name, page)
            if self._old_settings
            else None
        )

    def forget_replaced(self, document: Document) -> bool:
        """Drops what was read from the file that had its path before, and says whether there was one."""
        if not document.replaced:
            return False
        content_hash, num_pages = document.replaced
        for page in range(num_pages + 1):
            rows = [
                Row({"file": content_hash, "read": way}, document.name, page) for way in ("auto", "model")
            ]
            for row in filter(None, [*rows, self.old_row(content_hash, document.name, page)]):
                self._journal.forget_row(first_key(row))
        return True


def _digest(shapes: list[object]) -> str:
    return hashlib.sha256(json.dumps(shapes).encode()).hexdigest()[:16]
