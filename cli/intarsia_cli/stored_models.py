"""The models on this machine: their downloads in Hugging Face's cache, and what was built from them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from huggingface_hub import CachedRepoInfo, HFCacheInfo, model_info, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from intarsia.errors import ConfigError
from intarsia_cli.stored_artifacts import StoredArtifact, stored_artifacts
from intarsia_runtime.checkpoints.checkpoint import Checkpoint, fingerprinted_folders, is_adapter, read_json
from intarsia_runtime.checkpoints.gguf import ollama
from intarsia_runtime.checkpoints.gguf.finding import repository_of
from intarsia_runtime.checkpoints.gguf.source import all_parts
from intarsia_runtime.model_types import FAMILIES
from intarsia_stack.models_in_use import models_in_use


@dataclass(frozen=True)
class Download:
    cache: HFCacheInfo
    repo: CachedRepoInfo

    @property
    def size(self) -> int:
        unfinished = (f for f in self.cache.incomplete_files if self.repo.repo_path in f.file_path.parents)
        return self.repo.size_on_disk + sum(file.size_on_disk for file in unfinished)

    def is_outdated(self, revision: str | None) -> bool:
        """Whether a pull would give the name other files."""
        if known := self.repo.refs.get(revision or "main"):
            with suppress(Exception):  # of the client, its HTTP library or the system; the pull reports it
                return model_info(self.repo.repo_id, revision=revision).sha != known.commit_hash
        return False

    def remove(self) -> None:
        if self.repo.repo_path.is_symlink():  # to a folder of the user's
            self.repo.repo_path.unlink()
            return
        # The client finds revisions by their hash alone, which a copy of the repository shares.
        only_this = replace(self.cache, repos=frozenset([self.repo]))
        only_this.delete_revisions(*(revision.commit_hash for revision in self.repo.revisions)).execute()
        if self.repo.repo_path.exists():
            raise ConfigError(f"cannot delete {self.repo.repo_path}")


@dataclass
class StoredModel:
    name: str  # a Hugging Face id, a name in Ollama's store, or an absolute path
    download: Download | None = None
    artifacts: list[StoredArtifact] = field(default_factory=list)
    files: tuple[Path, ...] = ()  # in Ollama's store

    @property
    def path(self) -> Path:
        return (
            self.download.repo.repo_path
            if self.download
            else self.files[0]
            if self.files
            else Path(self.name)
        )

    @property
    def weights_size(self) -> int:
        if self.download:
            return self.download.size
        parts = (self.path.parent / part for part in all_parts(self.path.name))
        files = self.files or (self.path.glob("*") if self.path.is_dir() else parts)
        return sum(path.stat().st_size for path in files if path.is_file())

    @property
    def built_size(self) -> int:
        return sum(artifact.size for artifact in self.artifacts)


def stored_models(cache_dir: Path) -> list[StoredModel]:
    """Downloads that may be of use, Ollama's models, and the other places that something was built from."""
    digest_dir = cache_dir / "digests"
    models = {each.repo.repo_id: StoredModel(each.repo.repo_id, each) for each in _downloads(digest_dir)}
    in_ollama = [StoredModel(each.name, files=each.parts + each.projectors) for each in ollama.stored()]
    models |= {model.name: model for model in in_ollama}
    names: dict[str, set[str]] = defaultdict(set)
    for fingerprint, folder in fingerprinted_folders(digest_dir):
        tags = {model.name for model in in_ollama if model.path.resolve() == folder}
        names[fingerprint] |= tags or {_name_of(folder)}
    for artifact in stored_artifacts(cache_dir):
        for name in {name for source in artifact.sources for name in names.get(source, ())}:
            models.setdefault(name, StoredModel(name)).artifacts.append(artifact)
    return sorted(models.values(), key=lambda model: model.name)


def users_of(artifact: StoredArtifact, models: list[StoredModel]) -> list[str]:
    """Models with the same weights share what is built. Kernels belong to no model."""
    return [model.name for model in models if any(each.path == artifact.path for each in model.artifacts)]


def adapters_of(base: StoredModel, models: list[StoredModel]) -> list[str]:
    return [model.name for model in models if base.name in _bases(model)]


def needed_by_running_commands(cache_dir: Path, models: list[StoredModel]) -> set[str]:
    """Their models' names, and those of their adapters' bases."""
    by_name = {model.name: model for model in models}
    names = {_name_of(Path(name)) for name in models_in_use(cache_dir)}
    names |= {repository for name in names if (repository := repository_of(name))}
    return names | {base for name in names for base in _bases(by_name.get(name, StoredModel(name)))}


def _bases(model: StoredModel) -> Iterator[str]:
    folders = [model.path]
    if model.download:
        files = (file for revision in model.download.repo.revisions for file in revision.files)
        folders = [file.file_path.parent for file in files if file.file_name == "adapter_config.json"]
    for folder in filter(is_adapter, folders):
        with suppress(ConfigError):
            name = str(read_json(folder / "adapter_config.json").get("base_model_name_or_path"))
            yield from (name, _name_of(Path(name)))  # it may be the path of a download


def _downloads(digest_dir: Path) -> Iterator[Download]:
    try:
        cache = scan_cache_dir()
    except CacheNotFound:
        return
    for repo in cache.repos:
        files = [file.file_path for revision in repo.revisions for file in revision.files]
        checkpoints = list(_supported_checkpoints(files, digest_dir))
        for checkpoint in checkpoints:
            with suppress(ConfigError, OSError):  # its download may be unfinished
                _ = checkpoint.fingerprint  # notes its folder, which version 0.1 did not
        has_others = any(file.name == "adapter_config.json" or file.suffix == ".gguf" for file in files)
        if repo.repo_type == "model" and (checkpoints or has_others):
            yield Download(cache, repo)


def _supported_checkpoints(files: list[Path], digest_dir: Path) -> Iterator[Checkpoint]:
    for file in files:
        if file.name == "config.json":
            with suppress(ConfigError):
                checkpoint = Checkpoint(file.parent, digest_dir)
                if str(checkpoint.config.get("model_type")) in FAMILIES:
                    yield checkpoint


def _name_of(folder: Path) -> str:
    """A folder in `models--OWNER--NAME/snapshots` is that model's."""
    for parent in folder.parents:
        if parent.name == "snapshots" and (repo := parent.parent.name).startswith("models--"):
            return repo.removeprefix("models--").replace("--", "/")
    return str(folder)
