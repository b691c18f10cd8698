"""The models that Ollama has stored on this machine. Nothing here writes to its store."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.gguf.source import Modelfile, Source

_NAME = re.compile(r"(?:(?:(\w[\w.:-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*):(\w[\w.-]*)")
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # where its installer for Linux keeps them
# Each tree of manifests and its name for Ollama's own registry, in the order in which Ollama reads them.
_TREES = {"manifests-v2": "ollama.com", "manifests": "registry.ollama.ai"}
_LAYER = "application/vnd.ollama.image."
_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
_SAMPLING["repeat_penalty"] = "repetition_penalty"
_UNHEEDED = ("presence_penalty", "frequency_penalty")


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(chosen).expanduser().absolute()]
    return [Path.home() / ".ollama" / "models", _SERVICE_STORE]


def find(name: str) -> Source | None:
    return _read(name, *place) if (place := locate(name)) else None


def locate(name: str) -> tuple[Path, Path] | None:
    """Its store and its manifest. Like Ollama, it ignores case, and a name with no tag means `latest`."""
    wanted = (name if ":" in name else f"{name}:latest").removeprefix("library/").lower()
    return next(
        ((store, manifest) for known, store, manifest in _manifests() if known.lower() == wanted), None
    )


def stored() -> list[Source]:
    """Those that are GGUF files."""
    found: dict[str, Source] = {}
    for name, store, manifest in _manifests():
        with suppress(ConfigError):
            found.setdefault(name, _read(name, store, manifest))
    return list(found.values())


def absent(name: str) -> ConfigError:
    if not _NAME.fullmatch(name):
        return ConfigError(f"the model {name} is neither a folder nor a Hugging Face id")
    known = sorted({known for known, _, _ in _manifests()})
    return ConfigError(
        f"{name} is not in Ollama's store ({' or '.join(map(str, stores()))}; OLLAMA_MODELS names another)"
        f"{', which has ' + ', '.join(known[:20]) if known else ''}. Run `ollama pull {name}`, or pass a "
        "Hugging Face id, a GGUF file, or one on the hub, such as Qwen/Qwen3-VL-2B-Instruct-GGUF:Q4_K_M"
    )


def _manifests() -> Iterator[tuple[str, Path, Path]]:
    """Each model's short name, its store and its manifest."""
    for store in stores():
        for tree, registry in _TREES.items():
            with suppress(OSError):  # it may be another user's
                for manifest in sorted((store / tree).glob("*/*/*/*")):
                    *place, tag = manifest.relative_to(store / tree).parts
                    name = "/".join(place).removeprefix(f"{registry}/").removeprefix("library/")
                    if _NAME.fullmatch(f"{name}:{tag}"):
                        yield f"{name}:{tag}", store, manifest


def _read(name: str, store: Path, manifest: Path) -> Source:
    def blob(entry: dict[str, Any]) -> Path:
        if not (digest := re.fullmatch("sha256[:-]([0-9a-f]{64})", entry["digest"])):
            raise ValueError("a digest is malformed")
        return store / "blobs" / f"sha256-{digest[1]}"

    def layers_of(entry: dict[str, Any]) -> dict[str, list[Path]]:
        """A list of manifests has one for each runner, of which only some may have been pulled."""
        for child in sorted(entry.get("manifests") or (), key=lambda each: each.get("runner") != "llamacpp"):
            with suppress(FileNotFoundError):
                found = layers_of(child if "layers" in child else json.loads(blob(child).read_bytes()))
                if "model" in found and found["model"][0].exists():
                    return found
        layers: dict[str, list[Path]] = {"config": [blob(entry["config"])]} if entry.get("config") else {}
        for layer in entry.get("layers") or ():
            layers.setdefault(layer["mediaType"].removeprefix(_LAYER), []).append(blob(layer))
        return layers

    try:
        layers = layers_of(json.loads(manifest.read_bytes()))
        modelfile = _modelfile(layers)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read {name} in Ollama's store ({manifest}): {error}") from None
    if "model" not in layers:
        raise ConfigError(f"Ollama's {name} is not a GGUF file: it may be in the cloud, or made for MLX")
    if "adapter" in layers:
        raise ConfigError(f"Ollama's {name} has a GGUF adapter, which is not supported; merge it first")
    return Source(name, tuple(layers["model"]), tuple(layers.get("projector", ())), modelfile)


def _modelfile(layers: dict[str, list[Path]]) -> Modelfile:
    def text(kind: str) -> str:
        return layers[kind][0].read_text(encoding="utf-8") if kind in layers else ""

    params, config = (json.loads(text(kind) or "{}") for kind in ("params", "config"))
    return Modelfile(
        {ours: params[theirs] for theirs, ours in _SAMPLING.items() if theirs in params},
        text("system"),
        text("template"),
        config.get("renderer") or "",
        tuple(params.get("stop") or ()),
        (*filter(params.get, _UNHEEDED), *["MESSAGE"] * ("messages" in layers)),
    )
