"""A GGUF model's files, and the folder of small files that describes them. It loads no numerical library."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from intarsia.errors import ConfigError
from intarsia_runtime.artifacts import load_artifact

INDEX_FILE, REFUSAL_FILE, NOTES_FILE = "tensors.json", "refusal.txt", "notes.json"
CHAT_FORMATS = Path(__file__).with_name("chat_formats")
SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)
_PRECISION = re.compile(r"\b(I?Q\d(_[0-9A-Z]{1,3})*|B?FP?(16|32))\b", re.IGNORECASE)


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside a model's file."""

    sampling: dict[str, float] = field(default_factory=dict)  # as in generation_config.json
    system: str = ""  # for a chat that has no system message
    template: str = ""  # in Go
    renderer: str = ""  # names code of Ollama's that takes the template's place
    stops: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # the names of further settings that change answers


@dataclass(frozen=True)
class Source:
    name: str  # as the user gave it
    parts: tuple[Path, ...]  # several, if the file is split
    projectors: tuple[Path, ...] = ()  # the first that fits the model is its own
    modelfile: Modelfile = field(default_factory=Modelfile)


def describe(source: Source, cache_dir: Path) -> Path:
    """The model's config.json, tokenizer and index of tensors. Kept, as making them takes seconds."""
    try:
        statuses = [(path, path.stat()) for path in (*source.parts, *source.projectors)]
    except OSError as error:
        raise ConfigError(
            f"cannot read {error.filename}, a file of {source.name}: {error.strerror}"
        ) from None
    depends_on = {
        "files": [
            (path, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses
        ],
        "settings": asdict(source.modelfile),
        "formats": [path.read_text(encoding="utf-8") for path in sorted(CHAT_FORMATS.iterdir())],
    }
    builder = "intarsia_runtime.checkpoints.gguf.description:build"
    folder, _ = load_artifact(Path, cache_dir, "gguf-description", depends_on, builder, source)
    if (refusal := folder / REFUSAL_FILE).is_file():
        raise ConfigError(f"cannot load {source.name}: {refusal.read_text(encoding='utf-8')}")
    return folder


def source_at(path: Path, name: str) -> Source:
    """A file, the other parts of it, and the projectors beside it or one folder up."""
    if is_projector(path.name):
        raise ConfigError(f"{name} is a projector; name the model's file, and this one is found beside it")
    path = path.absolute()
    beside = [each for each in path.parent.iterdir() if is_projector(each.name)]
    if not beside and _PRECISION.search(path.parent.name) and SPLIT.fullmatch(path.name):
        beside = [each for each in path.parent.parent.iterdir() if is_projector(each.name)]
    ranked = by_likeness((each.name for each in beside), path.name)
    projectors = sorted(beside, key=lambda each: ranked.index(each.name))
    return Source(name, tuple(path.with_name(part) for part in all_parts(path.name)), tuple(projectors))


def is_projector(name: str) -> bool:
    return name.lower().endswith(".gguf") and "mmproj" in name.lower() and not name.startswith("._")


def all_parts(name: str) -> list[str]:
    if not (split := SPLIT.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{part:05}-of-{split[2]}{name[-5:]}" for part in range(1, int(split[2]) + 1)]


def name_words(name: str) -> set[str]:
    """Those of a file's name that tell which model it is of."""
    words = re.findall(r"[a-z0-9]+", _PRECISION.sub("", name).lower())
    return set(words) - {"mmproj", "model", "gguf"}


def by_likeness(projectors: Iterable[str], model: str) -> list[str]:
    """Those whose names have the fewest words that the model's lacks come first, then those in 16 bits."""

    def distance(name: str) -> tuple[int, int, bool, str]:
        own, wanted = name_words(name), name_words(model)
        return len(own - wanted), len(wanted - own), "f16" not in name.lower(), name

    return sorted(projectors, key=distance)
