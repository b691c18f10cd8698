"""Finds a model's folder: given, in the Hugging Face cache, or downloaded into it."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints.checkpoint import (
    ADAPTER_FILES,
    IR_PATTERNS,
    WEIGHT_FILES,
    has_whole_ir,
    is_adapter,
    read_json,
)
from intarsia_runtime.checkpoints.peek import has_decoder, listed_modules, sees_images
from intarsia_runtime.model_types import POOLED_FAMILIES
from intarsia_runtime.steps import step, taking_turns

QUIET_SECONDS = 15  # before a hub that is slow to answer is mentioned
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SNAPSHOT = re.compile(r"(.*)/models--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")
_SMALL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "chat_template.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "qwen.tiktoken",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    *(f"{name}.index.json" for name in WEIGHT_FILES),
)


def find_model(settings: ModelSettings, vet: Callable[[Path], None], latest: bool = False) -> Path:
    """`vet` sees the folder before any weights are downloaded, and raises if the model is of no use.

    `latest` asks the hub even for a model that is cached.
    """
    subfolder = settings.subfolder or ""
    folder = Path(settings.model).expanduser()
    if folder.is_dir():
        vet(folder / subfolder)
        return folder / subfolder
    if not is_hub_id(settings.model):
        raise ConfigError(f"the model {settings.model} is neither a folder nor a Hugging Face id")

    def cached() -> Path | None:
        if found := None if latest else cached_model(settings):
            vet(found)
        return found

    with hub_errors(settings.model):
        if found := cached():
            return found
        with _one_download(settings.model):
            return cached() or _download(settings, vet)


def cached_model(settings: ModelSettings) -> Path | None:
    """The folder of a Hugging Face id whose download is complete. The hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "adapter_config.json"):
        path = str(Path(settings.subfolder or "", name))
        config = try_to_load_from_cache(settings.model, path, revision=settings.revision)
        if isinstance(config, str) and _is_complete(Path(config).parent):
            return Path(config).parent
    return None


def is_hub_id(model: str) -> bool:
    """As against a folder, a file, or a name with a colon."""
    return bool(_HUB_ID.fullmatch(model)) and not Path(model).expanduser().exists()


@contextmanager
def hub_errors(model: str) -> Iterator[None]:
    """Around each use of the hub's client, whose errors become a ConfigError."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # it reads this once, on import
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # the client raises its own errors, its HTTP library's, and OSError
        raise ConfigError(f"cannot download the model {model}: {_cause(error)}") from None


@contextmanager
def downloading(settings: ModelSettings) -> Iterator[Callable[..., Path]]:
    """Gives a function that fetches files by name and returns their folder. Progress is shown."""
    fetch, progress = _fetcher(settings)
    with _one_download(settings.model), step(f"Downloading {settings.model}", progress):
        yield fetch


@contextmanager
def _one_download(model: str) -> Iterator[None]:
    """Or the worker and the encoder would each show the same download."""
    from huggingface_hub import constants

    repository = f"models--{model.replace('/', '--')}"
    locks = Path(constants.HF_HUB_CACHE, ".locks", repository)
    locks.mkdir(parents=True, exist_ok=True)
    with taking_turns(locks / "intarsia.lock", f"Waiting for another download of {model}"):
        _remove_killed_downloads(Path(constants.HF_HUB_CACHE, repository, "blobs"), locks)
        yield


def _remove_killed_downloads(blobs: Path, locks: Path) -> None:
    """Each has a name of its own, and is never resumed. One that is still being written is locked."""
    from filelock import FileLock

    for part in blobs.glob("*.*.incomplete"):
        with suppress(OSError), FileLock(locks / f"{part.name.partition('.')[0]}.lock", timeout=0):
            part.unlink()


def unfetched_from(path: Path) -> str | None:
    """The model that publishes this file, if its cached copy lacks it. The hub is not asked."""
    if path.exists() or not (place := _SNAPSHOT.fullmatch(path.as_posix())):
        return None
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    model = place[2].replace("--", "/")
    try:
        files = get_cached_repo_tree(model, revision=place[3], cache_dir=place[1])
    except CachedRepoTreeNotFoundError:  # another program made the copy
        return None
    return model if any(file.path == place[4] for file in files) else None


def _fetcher(settings: ModelSettings) -> tuple[Callable[..., Path], Callable[[], str]]:
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    subfolder = settings.subfolder or ""
    counters: list[Any] = []

    class Counter(tqdm):  # type: ignore[misc]
        """Takes the place of the hub's bars, of which two count bytes: those received and those written."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "bar_format": " "})
            if self.unit == "B":
                counters.append(self)

    def progress() -> str:
        total = min((each.total for each in counters), default=0)
        done = max((each.n for each in counters), default=0)
        return f"{min(done / total, 1):.0%} of {total / 1e6:,.0f} MB" if total else ""

    def fetch(*names: str) -> Path:
        patterns = [Path(subfolder, name).as_posix() for name in names]
        try:
            snapshot = snapshot_download(
                settings.model, revision=settings.revision, allow_patterns=patterns, tqdm_class=Counter
            )
        finally:
            counters.clear()
        return Path(str(snapshot), subfolder)

    return fetch, progress


def _download(settings: ModelSettings, vet: Callable[[Path], None]) -> Path:
    fetch, progress = _fetcher(settings)
    with step(f"Waiting for the hub to describe {settings.model}", after=QUIET_SECONDS):
        folder = fetch(*_SMALL_FILES)
    vet(folder)
    with step(f"Downloading {settings.model}", progress):
        return _fetch_weights(folder, fetch)


def _fetch_weights(folder: Path, fetch: Callable[..., Path]) -> Path:
    for name in ("config.json", *WEIGHT_FILES):
        if lacking := [module for module in _incomplete_modules(folder) if not (module / name).is_file()]:
            fetch(*(str(module.relative_to(folder) / name) for module in lacking))
    for name in WEIGHT_FILES:
        folder = fetch(name, *_shards(folder, name))
        if _has_weights(folder):
            return folder
    for name in ADAPTER_FILES if is_adapter(folder) else ():
        if (fetch(name) / name).is_file():
            return folder
    return fetch(*IR_PATTERNS)


def _shards(folder: Path, name: str) -> set[str]:
    try:
        return set(json.loads((folder / f"{name}.index.json").read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError):
        return set()


def _has_weights(folder: Path) -> bool:
    choices = [files for name in WEIGHT_FILES for files in ({name}, _shards(folder, name)) if files]
    return any(all((folder / file).is_file() for file in files) for files in choices)


def _incomplete_modules(folder: Path) -> list[Path]:
    return [
        module
        for kind, module in listed_modules(folder)
        if kind in ("Pooling", "Dense")
        and not ((module / "config.json").is_file() and (kind == "Pooling" or _has_weights(module)))
    ]


def _lacks_module_list(folder: Path, config: dict[str, Any]) -> bool:
    """Transformers does not download modules.json, without which a model would be pooled wrongly."""
    path = folder / "modules.json"
    is_reranker = "ForSequenceClassification" in str(config.get("architectures"))
    if path.exists() or is_reranker or (sees_images(config) and not has_decoder(config)):
        return False
    may_pool = config.get("model_type") in POOLED_FAMILIES  # others skip the hub's file list, which is slow
    return not has_decoder(config) or (may_pool and bool(unfetched_from(path)))


def _is_complete(folder: Path) -> bool:
    """False after an interrupted download, or where another program fetched only some files."""
    names = {path.name for path in folder.iterdir()}
    if is_adapter(folder):
        return not names.isdisjoint(ADAPTER_FILES)
    config = read_json(folder / "config.json")
    if _lacks_module_list(folder, config) or _incomplete_modules(folder):
        return False
    processors = {"preprocessor_config.json", "processor_config.json"}
    has_processor = bool(names & processors) if sees_images(config) else "tokenizer_config.json" in names
    has_small_files = "qwen.tiktoken" in names or ("tokenizer.json" in names and has_processor)
    return has_small_files and (has_whole_ir(folder) or _has_weights(folder))


def _cause(error: BaseException) -> str:
    link: BaseException | None = error
    while link:
        status = getattr(getattr(link, "response", None), "status_code", None)
        if status in (401, 403, 404):
            return (
                f"the hub answered {status}; check the name and --revision, "
                "and set HF_TOKEN if the model is private or gated"
            )
        link = link.__cause__
    return " ".join(str(error).split())[:300] or type(error).__name__
