"""What a supervisor must know of a model before it starts the services. It loads no numerical library."""

import json
import os
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.model_types import WITHOUT_DECODER

_GGUF = "intarsia_runtime.checkpoints.gguf.finding"  # it builds on this module, and few starts need it


def sees_images(config: dict[str, Any]) -> bool:
    return "vision_config" in config or "visual" in config


def has_tower(config: dict[str, Any]) -> bool:
    """For images or for texts: whether a vision service runs some of it."""
    return sees_images(config) or not has_decoder(config)


def has_decoder(config: dict[str, Any]) -> bool:
    return config.get("model_type") not in WITHOUT_DECODER


def listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """The kind and the folder of each of Sentence-Transformers' modules, if the model lists any."""
    path = folder / "modules.json"
    try:
        listed = [
            (each["type"].rpartition(".")[2], Path(each["path"])) for each in json.loads(path.read_bytes())
        ]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if any(place.is_absolute() or ".." in place.parts for _, place in listed):
        raise ConfigError(f"{path} names a folder outside the model's")
    return [(kind, folder / place) for kind, place in listed]


def base_of(adapter_config: dict[str, Any], adapter_folder: Path, settings: ModelSettings) -> ModelSettings:
    """The settings that name an adapter's base. A relative path may start from the adapter's folder."""
    name = str(adapter_config["base_model_name_or_path"])
    if not Path(name).expanduser().is_dir() and (adapter_folder / name).is_dir():
        name = str(adapter_folder / name)
    base = {"model": name, "revision": adapter_config.get("revision"), "subfolder": None}
    return settings.model_copy(update=base)


def names_gguf(model: str) -> bool:
    """Whether it is a file, or has the colon of `OWNER/REPO:QUANT` and of Ollama's `NAME:TAG`.

    A name with neither owner nor tag is Ollama's only if its store has it.
    """
    if (path := Path(model).expanduser()).is_dir():
        return False
    if path.is_file() or path.suffix.lower() == ".gguf" or ":" in model:
        return True
    return "/" not in model and bool(resolve_name("intarsia_runtime.checkpoints.gguf.ollama:locate")(model))


def is_text_only(settings: ModelSettings) -> bool:
    return (config := _config_of(settings)) is not None and not has_tower(config)


def lacks_decoder(settings: ModelSettings) -> bool:
    return (config := _config_of(settings)) is not None and not has_decoder(config)


def _config_of(settings: ModelSettings) -> dict[str, Any] | None:
    """None if the model cannot be read, since the services then say why."""
    try:
        if names_gguf(settings.model):
            return dict(resolve_name(f"{_GGUF}:early_config")(settings))
        path = _find_config(settings)
        if path.name == "adapter_config.json":
            path = _find_config(base_of(json.loads(path.read_bytes()), path.parent, settings))
        return dict(json.loads(path.read_bytes())) if path.name == "config.json" else None
    except Exception:  # the hub's client raises its own errors, its HTTP library's, and OSError
        return None


def is_on_disk(settings: ModelSettings) -> bool:
    """Whether the model is a folder, or its download has at least begun."""
    if names_gguf(settings.model):
        return bool(resolve_name(f"{_GGUF}:is_stored")(settings))
    return Path(settings.model).expanduser().is_dir() or cached_snapshot(settings).is_dir()


def _find_config(settings: ModelSettings) -> Path:
    names = [Path(settings.subfolder or "", f"{kind}config.json").as_posix() for kind in ("", "adapter_")]
    if not (folder := Path(settings.model).expanduser()).is_dir():
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        folder = cached_snapshot(settings)
        if not any((folder / name).exists() for name in names):
            from huggingface_hub import snapshot_download
            from huggingface_hub.utils.tqdm import disable_progress_bars

            disable_progress_bars()
            folder = Path(
                str(snapshot_download(settings.model, revision=settings.revision, allow_patterns=names))
            )
    return folder / names[0] if (folder / names[0]).exists() else folder / names[1]


def cached_snapshot(settings: ModelSettings) -> Path:
    """By the cache's documented layout, since importing the hub's own look-up would delay every encoder."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{settings.model.replace('/', '--')}")
    revision = settings.revision or "main"
    ref = repository / "refs" / revision
    return repository / "snapshots" / (ref.read_text() if ref.is_file() else revision)
