"""From `--model` to GGUF files: a path, a name in Ollama's store, or `OWNER/REPO:QUANT` on the hub."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints.gguf import ollama
from intarsia_runtime.checkpoints.gguf.source import (
    SPLIT,
    Source,
    all_parts,
    by_likeness,
    describe,
    is_projector,
    source_at,
)
from intarsia_runtime.checkpoints.peek import cached_snapshot

_ON_HUB = re.compile(r"(?:hf\.co/|huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*):([\w.-]+)")


def find_gguf(settings: ModelSettings, latest: bool = False) -> Source:
    """Downloads it if need be. `latest` asks the hub even for a model that is cached."""
    if (source := stored_gguf(settings)) and not (latest and repository_of(settings.model)):
        return source
    from intarsia_runtime.checkpoints.hub import downloading, hub_errors

    if not (on_hub := _ON_HUB.fullmatch(settings.model)):
        raise ollama.absent(settings.model)
    with hub_errors(settings.model):
        parts, projectors = published_files(settings)
        with downloading(settings.model_copy(update={"model": on_hub[1]})) as fetch:
            # The projector comes first, so that a whole model in the cache is never without it.
            for names in filter(None, (projectors[:1], parts)):
                folder = fetch(*names)
    return _in_snapshot(settings.model, folder, parts, projectors[:1])


def stored_gguf(settings: ModelSettings) -> Source | None:
    """None if it is not on this machine."""
    name, path = settings.model, Path(settings.model).expanduser()
    if path.is_file():
        return source_at(path, name)
    if path.suffix.lower() == ".gguf" and ":" not in name:
        raise ConfigError(f"the model {name} does not exist")
    if (source := ollama.find(name)) or not (on_hub := _ON_HUB.fullmatch(name)):
        return source
    folder = cached_snapshot(settings.model_copy(update={"model": on_hub[1]})) / (settings.subfolder or "")
    files = [each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_file()]
    parts, projectors = _choose(files, on_hub[2])
    return _in_snapshot(name, folder, parts, projectors) if parts and set(parts) <= set(files) else None


def is_stored(settings: ModelSettings) -> bool:
    try:
        return bool(stored_gguf(settings))
    except ConfigError:
        return False


def early_config(settings: ModelSettings) -> dict[str, Any]:
    """As much of config.json as is known without a download."""
    if source := stored_gguf(settings):
        return dict(json.loads((describe(source, settings.cache_dir) / "config.json").read_bytes()))
    from intarsia_runtime.checkpoints.hub import hub_errors  # it loads NumPy, which delays a start

    with hub_errors(settings.model):
        return {"vision_config": {}} if published_files(settings)[1] else {}


def repository_of(name: str) -> str | None:
    """If it names a GGUF file on the hub, and not on this machine."""
    on_hub = _ON_HUB.fullmatch(name)
    return on_hub[1] if on_hub and not Path(name).exists() and not ollama.find(name) else None


def published_files(settings: ModelSettings) -> tuple[list[str], list[str]]:
    """The model's parts in its repository, and its projectors, the likeliest first."""
    from huggingface_hub import HfApi

    if not (on_hub := _ON_HUB.fullmatch(settings.model)):
        raise ollama.absent(settings.model)
    root = f"{settings.subfolder.strip('/')}/" if settings.subfolder else ""
    listed = HfApi().list_repo_files(on_hub[1], revision=settings.revision)
    files = [file.removeprefix(root) for file in listed if file.startswith(root)]
    parts, projectors = _choose(files, on_hub[2])
    if not parts:
        names = sorted({_stem(file) for file in _model_files(files)})
        has = (
            f"it has {', '.join(names[:30])}"
            if names
            else "it has no GGUF file, so leave out the colon's part"
        )
        raise ConfigError(f"{on_hub[1]} has no GGUF file for {on_hub[2]}; {has}")
    return parts, projectors


def _choose(files: list[str], quant: str) -> tuple[list[str], list[str]]:
    """The shortest name that ends with `quant`, so that Q4_K is not taken for Q4_K_M, nor F16 for BF16."""
    ending = re.compile(rf"(.*[-._/])?{re.escape(_stem(quant))}", re.IGNORECASE)
    fitting = [file for file in _model_files(files) if ending.fullmatch(_stem(file))]
    if not fitting:
        return [], []
    first = PurePosixPath(min(fitting, key=lambda file: (len(_stem(file)), file)))
    projectors = (file for file in files if is_projector(PurePosixPath(file).name))
    return [str(first.with_name(part)) for part in all_parts(first.name)], by_likeness(projectors, first.name)


def _model_files(files: Iterable[str]) -> list[str]:
    return [file for file in files if file.lower().endswith(".gguf") and not is_projector(file)]


def _stem(file: str) -> str:
    return split[1] if (split := SPLIT.fullmatch(file)) else re.sub(r"(?i)\.gguf$", "", file)


def _in_snapshot(name: str, folder: Path, parts: list[str], projectors: list[str]) -> Source:
    return Source(name, tuple(folder / part for part in parts), tuple(folder / each for each in projectors))
