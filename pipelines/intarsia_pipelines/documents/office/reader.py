"""Reads office files too, in processes of their own."""

from functools import partial
from pathlib import Path
from typing import Any

from intarsia.settings import Settings
from intarsia_media.file_process import FileProcess
from intarsia_media.page_reader import File, PageReader
from intarsia_media.process_pool import ProcessPool
from intarsia_pipelines.runs.journal import Answer

HTML_SUFFIXES = frozenset({".html", ".htm", ".xhtml"})
OFFICE_SUFFIXES = HTML_SUFFIXES | {".docx", ".docm", ".pptx", ".pptm", ".xlsx", ".xlsm"}
_MAX_PROCESSES = 4


def is_office(path: Path) -> bool:
    return path.suffix.lower() in OFFICE_SUFFIXES


class DocumentReader(PageReader):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._offices = ProcessPool(partial(_OfficeProcess, settings), min(self.width, _MAX_PROCESSES))

    async def count(self, file: File) -> int:
        """Slides and sheets are pages. A DOCX or an HTML file has none."""
        if isinstance(file, Path) and is_office(file):
            return int((await self._offices.run(lambda office: office.about(file, count=True)))["count"])
        return await super().count(file)

    async def read_office(self, path: Path) -> list[Answer]:
        """One for each page, or one for the whole."""
        return await self._offices.run(lambda office: office.read(path))

    def close(self) -> None:
        self._offices.close()
        super().close()


class _OfficeProcess(FileProcess):
    def __init__(self, settings: Settings) -> None:
        super().__init__(f"{__package__}.process")
        self._settings = settings

    def read(self, path: Path) -> list[Answer]:
        return [Answer(text, "stop") for text in self.about(path)["readings"]]

    def about(self, path: Path, **request: object) -> dict[str, Any]:
        memory, seconds = self._settings.pdf_memory_mb * 2**20, self._settings.pdf_timeout
        return self._ask(b"", path=str(path), memory=memory, seconds=seconds, **request)

    def _cause_of_death(self, is_late: bool) -> str:
        if is_late:
            return f"the file took longer than {self._settings.pdf_timeout:g} s a MiB to read (--pdf-timeout)"
        return f"the file is damaged, or needs more than {self._settings.pdf_memory_mb} MiB (--pdf-memory-mb)"
