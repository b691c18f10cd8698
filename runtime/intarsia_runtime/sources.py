"""Identifies the code that builds something, so that what an older version built is not taken for current."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

# A regular expression, since parsing or importing the modules would slow every start.
_IMPORT = re.compile(r"^ *from (intarsia_[\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_PACKAGES = ("intarsia_runtime", "intarsia_vision", "intarsia_worker")
_TOWERS = "intarsia_runtime.models.tower_layers"
_CHECKPOINT = "intarsia_runtime.checkpoints.checkpoint"
_OTHER_READERS = [
    f"intarsia_runtime.checkpoints.{name}"
    for name in ("lora", "quantised", "gguf.checkpoint", "gguf.description")
]
_LOADER = "intarsia_runtime.artifacts"  # it calls builders, and has a version of its own


def code_digest(modules: Iterable[str]) -> str:
    """A hash of these modules' source, and of all that they import from the packages that compute."""
    return hashlib.sha256("".join(map(_source, imported_by(modules))).encode()).hexdigest()


def imported_by(modules: Iterable[str]) -> list[str]:
    found: set[str] = set()
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module not in found and module != _LOADER and _source(module):
            found.add(module)
            pending += _imports(_source(module))
            if module == _CHECKPOINT:  # its subclasses make the tensors in other ways
                pending += _OTHER_READERS
        if _TOWERS in found:  # it imports a family's description by name
            towers = (name.replace(".facts", ".description") for name in found if name.endswith(".facts"))
            pending += [name for name in towers if name not in found and _source(name)]
    return sorted(found)


def _imports(source: str) -> Iterator[str]:
    for module, names in _IMPORT.findall(source):
        yield module
        yield from (f"{module}.{name}" for name in re.findall(r"\b[a-z]\w*", names))  # some are modules


@cache
def _source(module: str) -> str:
    """Empty for a name that is no module of ours."""
    package, *parts = module.split(".")
    if package not in _PACKAGES or not (spec := find_spec(package)) or not spec.origin:
        return ""
    path = Path(spec.origin).parent.joinpath(*parts)
    files = (file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file())
    return next((file.read_text(encoding="utf-8") for file in files), "")
