"""The pictures beside an output. They change when it does, and one that a person edited is kept."""

import shutil
from contextlib import suppress
from pathlib import Path

from PIL import Image

from intarsia.errors import ConfigError
from intarsia_pipelines.documents.documents import PICTURES_ENDING
from intarsia_pipelines.runs.files import hash_of
from intarsia_pipelines.runs.journal import Journal

_SHARERS = (".md", ".json")  # the formats whose pictures are files


class Pictures:
    def __init__(self, output: Path, journal: Journal, overwrite: bool) -> None:
        self._output, self._journal, self._overwrite = output, journal, overwrite
        self._folder = output.with_name(output.stem + PICTURES_ENDING)
        self._partial = output.with_name(f".{self._folder.name}.partial")
        self._new: dict[str, str] = {}  # hashes, by name
        self._old = {path: self._written_with(path) for path in map(output.with_suffix, _SHARERS)}
        self.discard()

    def keep(self, picture: Image.Image, name: str) -> Path:
        """Saves it aside, and gives the path that it will have from the output."""
        self._partial.mkdir(exist_ok=True)
        picture.save(self._partial / name, compress_level=3)
        self._new[name] = hash_of(self._partial / name)
        return Path(self._folder.name, name)

    def commit(self) -> None:
        """Raises ConfigError, with nothing changed, if that would replace an edited picture."""
        if self._output not in self._old:
            return
        for name, digest in self._new.items():
            if (path := self._folder / name).exists() and not self._may_go(path) and hash_of(path) != digest:
                raise ConfigError(
                    f"{path} was edited, or not written by this command; move it away, or pass --overwrite"
                )
        used = {
            name
            for path, names in self._old.items()
            if path != self._output and path.exists()
            for name in names
        }
        for name in self._old[self._output].keys() - self._new.keys() - used:
            if (path := self._folder / name).exists() and self._may_go(path):
                path.unlink()
        for name in self._new:
            self._folder.mkdir(exist_ok=True)
            (self._partial / name).replace(self._folder / name)
        self._journal.set(f"pictures:{self._output.name}", self._new)
        with suppress(OSError):
            self._folder.rmdir()  # if it is empty

    def discard(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)

    def _may_go(self, path: Path) -> bool:
        return self._overwrite or hash_of(path) in (names.get(path.name) for names in self._old.values())

    def _written_with(self, output: Path) -> dict[str, str]:
        known: dict[str, str] | None = self._journal.get(f"pictures:{output.name}")
        if known is not None or not (self._journal.get(f"written:{output.name}") and output.exists()):
            return known or {}
        # Release 0.2 noted no pictures, but wrote them before their output.
        found, written = self._folder.glob("page-*-at-*.png"), output.stat().st_mtime
        return {path.name: hash_of(path) for path in found if path.stat().st_mtime <= written}
