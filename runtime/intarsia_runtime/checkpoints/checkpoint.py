"""A model's files on disk: its configuration, its identity, and its tensors one at a time."""

import contextlib
import hashlib
import json
import math
import os
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia_runtime.parts import need

# In order of preference. Each may instead be a set of shards that "<name>.index.json" lists.
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# A folder that Optimum exported has these instead.
_IR_DECODER = "openvino_language_model.xml"
IR_PATTERNS = ("openvino_*_model.xml", "openvino_*_model.bin")

_LAYER = re.compile(r".*?\.\d+\.")
_CONFIG_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "I64": np.int64}
_LEVELS = {
    "I8": np.int8,
    "I32": np.int32,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}
_REMAP_BYTES = 64 << 20
_MOST_READ_VALUES = 2**30  # a larger tensor is mapped, so that the system can take its memory back


class Rounding(NamedTuple):
    """How a quantised checkpoint stores a matrix."""

    bits: int
    is_even: bool = False  # each 32 inputs of an output lie on levels that are evenly spaced


class Checkpoint:
    """`digest_dir` remembers the hashes of weight files, so that each is read for that only once."""

    reads_levels = False  # if not, a tensor in a type that only quantised checkpoints have is an error

    def __init__(self, folder: Path, digest_dir: Path | None = None) -> None:
        self.folder = folder.absolute()
        self.adapter_folder: Path | None = None
        self.template_file: Path | None = None  # a chat template to use instead of its own
        self._digest_dir = digest_dir
        self.config = self.read_json("config.json")
        if not self.config:
            raise ConfigError(
                f"{folder} is not a model: it has no config.json. For GGUF, name the file or OWNER/REPO:QUANT"
            )

    @property
    def place(self) -> Path:
        """Where its user has it."""
        return self.folder

    @cached_property
    def roundings(self) -> dict[str, Rounding]:
        """Of the tensors that are stored quantised, by name."""
        return {}

    def read_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    def chat_template(self) -> str | None:
        return chat_template_in(self.folder)

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """Each tensor's name, and the file that holds it."""
        for name in WEIGHT_FILES:
            if (path := self.folder / name).is_file():
                return dict.fromkeys(tensor_names(path), name)
            if index := self.read_json(f"{name}.index.json").get("weight_map"):
                for shard in sorted(set(index.values())):
                    if not (self.folder / shard).is_file():
                        raise ConfigError(f"{self.folder} lacks {shard}, which {name}.index.json lists")
                return dict(index)
        if (self.folder / _IR_DECODER).is_file():
            return {}
        raise ConfigError(f"{self.folder} has no weights: expected {' or '.join(WEIGHT_FILES)}, or shards")

    @property
    def holds_only_ir(self) -> bool:
        """Whether Optimum exported it: it has OpenVINO graphs, and no tensors for other back ends to read."""
        return not self.weight_map

    @property
    def weight_files(self) -> list[Path]:
        files = {self.folder / shard for shard in self.weight_map.values()}
        return sorted(files or {path for pattern in IR_PATTERNS for path in self.folder.glob(pattern)})

    def tensor_sizes(self) -> dict[str, int]:
        """Of those in safetensors files."""
        headers = (_read_header(path) for path in self.weight_files if path.suffix == ".safetensors")
        return {name: math.prod(shape) for header in headers for name, (_, shape, _) in header.items()}

    def count_parameters(self) -> int:
        """Exact for safetensors. Other files are taken to hold 16-bit numbers."""
        others = (path.stat().st_size // 2 for path in self.weight_files if path.suffix != ".safetensors")
        return sum(self.tensor_sizes().values()) + sum(others)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights and configuration, whichever machine or folder holds them."""
        weights = [self._digest(path) for path in self.weight_files]
        configs = [self.read_json(name) for name in _CONFIG_FILES]
        return self._fingerprint_of([weights, configs], self.place)

    @property
    def tower_fingerprint(self) -> str:
        """Equal for checkpoints that are known to turn an image into the same embeddings."""
        return self.fingerprint

    def ties_head(self, has_head: bool, text_config_decides: bool = True) -> bool:
        """Whether the embedding table is the output head too. Raises ConfigError if a head is missing."""
        if has_head or self.holds_only_ir:
            return False
        sections = (self.config, self.config.get("text_config") or {})
        flags = [section["tie_word_embeddings"] for section in sections if "tie_word_embeddings" in section]
        if flags and not (any(flags) if text_config_decides else flags[0]):
            raise ConfigError(
                f"{self.folder} has no lm_head.weight, and its config.json says tie_word_embeddings: false; "
                "save the model again with its output head"
            )
        return True

    def find_prefix(self, *candidates: str) -> str:
        """The first candidate that begins a tensor's name. Releases of Transformers differ in these."""
        if self.holds_only_ir:  # it has no tensors, so any prefix will do
            return candidates[0]
        for prefix in candidates:
            if any(name.startswith(prefix) for name in self.weight_map):
                return prefix
        raise ConfigError(f"{self.folder} has no tensors named {candidates[0]}*")

    def tensors(self, prefix: str | tuple[str, ...] = "") -> Iterator[tuple[str, NDArray[Any]]]:
        """Full name and value of each tensor under `prefix`. Nothing else is read or kept in memory.

        A layer's safetensors come together, whichever shards hold them, so a caller may wait for all of them.
        """
        self.require_tensors()
        runs: dict[tuple[str, str], list[str]] = {}
        for name, shard in self.weight_map.items():
            if name.startswith(prefix):
                layer = (
                    _LAYER.match(name) if shard.endswith(".safetensors") else None
                )  # a pickle opens slowly
                runs.setdefault((layer[0] if layer else "", shard), []).append(name)
        for (_, shard), names in sorted(runs.items()):
            try:
                yield from read_tensors(self.folder / shard, names, self.reads_levels)
            except KeyError as error:
                raise ConfigError(f"{self.folder / shard} lacks {error}, which its index lists") from None

    def require_tensors(self) -> None:
        if self.holds_only_ir:
            raise ConfigError(
                f"{self.folder} holds only OpenVINO IR; use --backend openvino and --encoder openvino"
            )

    def _fingerprint_of(self, contents: object, folder: Path) -> str:
        """Also notes the folder, by which `intarsia models` tells whose a built file is."""
        fingerprint = hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
        if self._digest_dir:
            place = bytes(folder.resolve())
            note = self._digest_dir / f"{fingerprint}.{hashlib.sha256(place).hexdigest()[:16]}.folder"
            with contextlib.suppress(OSError):
                if not (note.is_file() and note.read_bytes() == place):
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.write_bytes(place)
        return fingerprint

    def _digest(self, path: Path) -> str:
        path = path.resolve()
        if path.parent.name == "blobs" and re.fullmatch("(sha256-)?[0-9a-f]{64}", path.name):
            return path.name[-64:]  # the hub's cache and Ollama's store name a large file by its SHA-256
        status = path.stat()
        version = repr((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        memo = self._digest_dir and self._digest_dir / hashlib.sha256(version.encode()).hexdigest()
        with contextlib.suppress(OSError):
            if memo and len(digest := memo.read_text()) == 64:
                return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        with contextlib.suppress(OSError):
            if memo:
                memo.parent.mkdir(parents=True, exist_ok=True)
                memo.write_text(digest)
        return digest


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file; empty if there is no such file."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return value


def chat_template_in(folder: Path) -> str | None:
    """Jinja source, from the first of the places where releases of Transformers have kept it."""
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if template:
            return str(template)
    return None


def is_adapter(folder: Path) -> bool:
    """A folder that also has whole weights is taken for a merged model."""
    whole = (folder / f"{name}{suffix}" for name in WEIGHT_FILES for suffix in ("", ".index.json"))
    return (folder / "adapter_config.json").is_file() and not any(path.exists() for path in whole)


def fingerprinted_folders(digest_dir: Path) -> Iterator[tuple[str, Path]]:
    """Each fingerprint that has been taken, with a folder that had it."""
    for note in digest_dir.glob("*.folder"):
        if place := note.read_bytes():
            yield note.name.partition(".")[0], Path(os.fsdecode(place))


def read_tensors(
    path: Path, names: list[str], reads_levels: bool = False
) -> Iterator[tuple[str, NDArray[Any]]]:
    if path.suffix != ".safetensors":
        return _read_pickle(path, names)
    return _read_safetensors(path, names, _DTYPES | _LEVELS if reads_levels else _DTYPES)


def tensor_names(path: Path) -> list[str]:
    return list(_read_header(path) if path.suffix == ".safetensors" else _map_pickle(path))


def has_whole_ir(folder: Path) -> bool:
    """Whether Optimum's decoder is there, and each graph has its weights."""
    graphs = list(folder.glob(IR_PATTERNS[0]))
    return folder / _IR_DECODER in graphs and all(graph.with_suffix(".bin").is_file() for graph in graphs)


def _damaged(path: Path) -> ConfigError:
    return ConfigError(f"{path} is cut short, damaged, or a Git LFS pointer; download it again")


def _read_header(path: Path) -> dict[str, tuple[str, list[int], int]]:
    """Each tensor's dtype, shape and offset in the file."""
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8)) if start <= file_size else None
        except ValueError:
            header = None
    if not isinstance(header, dict):
        raise _damaged(path)
    header.pop("__metadata__", None)
    if any(start + entry["data_offsets"][1] > file_size for entry in header.values()):
        raise _damaged(path)
    return {name: (e["dtype"], e["shape"], start + e["data_offsets"][0]) for name, e in header.items()}


def _read_safetensors(
    path: Path, names: list[str], dtypes: Mapping[str, Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    # Read, not mapped: pages of a mapping stay resident beside whatever the caller converts them to.
    header = _read_header(path)
    for name in sorted(names, key=lambda name: header[name][2]):
        dtype, shape, offset = header[name]
        if dtype not in dtypes:
            raise ConfigError(f"{name} in {path} is {dtype}, which config.json does not provide for")
        if math.prod(shape) > _MOST_READ_VALUES:
            yield name, np.memmap(path, dtypes[dtype], "r", offset, tuple(shape))
        else:
            yield name, np.fromfile(path, dtypes[dtype], math.prod(shape), offset=offset).reshape(shape)


def _map_pickle(path: Path) -> dict[str, Any]:
    need("torch")
    import torch

    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
    except pickle.UnpicklingError:
        raise ConfigError(f"{path} is damaged or holds more than tensors, so it is not loaded") from None
    except (RuntimeError, EOFError, OSError):
        raise _damaged(path) from None


def _read_pickle(path: Path, names: list[str]) -> Iterator[tuple[str, NDArray[Any]]]:
    need("torch")
    import torch

    shard, touched_bytes = _map_pickle(path), 0
    for name in names:
        tensor = shard[name].detach().clone(memory_format=torch.contiguous_format)
        touched_bytes += tensor.nbytes
        if touched_bytes > _REMAP_BYTES and zipfile.is_zipfile(path):
            shard, touched_bytes = _map_pickle(path), 0  # a fresh mapping releases the pages read so far
        if tensor.dtype == torch.bfloat16:
            yield name, tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        else:
            yield name, tensor.numpy()
