"""The model families, and how a model's name becomes one of them."""

import hashlib
from pathlib import Path
from pkgutil import resolve_name

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints.checkpoint import ADAPTER_FILES, Checkpoint, is_adapter
from intarsia_runtime.checkpoints.hub import find_model
from intarsia_runtime.checkpoints.lora import AdaptedCheckpoint, read_adapter_config
from intarsia_runtime.checkpoints.peek import base_of, listed_modules, names_gguf
from intarsia_runtime.checkpoints.quantised import QuantisedCheckpoint, scheme_of
from intarsia_runtime.model_types import FAMILIES, POOLED_FAMILIES
from intarsia_runtime.models.base import DecoderFamily, Family, TowerFamily
from intarsia_runtime.models.embedders import TextTowerFamily


def load_family(settings: ModelSettings, latest: bool = False) -> Family:
    """The model that the settings name, downloaded first if need be. Raises ConfigError."""
    checkpoint = _open_checkpoint(settings, latest)
    checkpoint.template_file = settings.chat_template
    if any(".lora_A." in name for name in checkpoint.weight_map):
        raise ConfigError(f"{settings.model} holds unmerged LoRA weights; merge them first")
    try:
        return _family_class(settings.model, checkpoint)(checkpoint)
    except KeyError as error:
        raise ConfigError(f"the configuration of {settings.model} lacks {error}") from None


def load_with_tower(settings: ModelSettings) -> TowerFamily | TextTowerFamily:
    if not isinstance(family := load_family(settings), TowerFamily | TextTowerFamily):
        raise ConfigError(f"{settings.model} reads only text, so it needs no vision service")
    return family


def load_with_decoder(settings: ModelSettings) -> DecoderFamily:
    if not isinstance(family := load_family(settings), DecoderFamily):
        raise ConfigError(f"{settings.model} has no decoder: it writes no text, so no worker can run it")
    return family


def model_fingerprint(family: Family) -> str:
    """Of the weights, the configuration and the chat template in use."""
    template = family.chat_template() if isinstance(family, DecoderFamily) else ""
    return hashlib.sha256(f"{family.checkpoint.fingerprint} {template}".encode()).hexdigest()


def _open_checkpoint(settings: ModelSettings, latest: bool, may_be_adapter: bool = True) -> Checkpoint:
    if names_gguf(settings.model):
        from intarsia_runtime.checkpoints.gguf.checkpoint import GgufCheckpoint
        from intarsia_runtime.checkpoints.gguf.finding import find_gguf

        return GgufCheckpoint(find_gguf(settings, latest), settings.cache_dir)

    def vet(folder: Path) -> None:
        if may_be_adapter and is_adapter(folder):
            read_adapter_config(folder)
        else:
            _family_class(settings.model, Checkpoint(folder))

    folder, digest_dir = find_model(settings, vet, latest), settings.cache_dir / "digests"
    if not (may_be_adapter and is_adapter(folder)):
        # Publishers put an adapter beside its merged weights. A user may as well put it beside its base.
        is_users_folder = may_be_adapter and Path(settings.model).expanduser().is_dir()
        if is_users_folder and any((folder / name).exists() for name in ADAPTER_FILES):
            raise ConfigError(
                f"{settings.model} holds both whole weights and an adapter; move the adapter's files to a "
                "folder of their own, and name that one unless the weights already include the adapter"
            )
        checkpoint = Checkpoint(folder, digest_dir)
        scheme = scheme_of(checkpoint.config, settings.model)
        return QuantisedCheckpoint(folder, digest_dir, scheme) if scheme else checkpoint
    base_settings = base_of(read_adapter_config(folder), folder, settings)
    try:
        base = _open_checkpoint(base_settings, latest, may_be_adapter=False)
    except ConfigError as error:
        raise ConfigError(
            f"the base of the LoRA adapter {settings.model} (base_model_name_or_path): {error.message}"
        ) from None
    return AdaptedCheckpoint(base, folder, digest_dir)


def _family_class(model: str, checkpoint: Checkpoint) -> type[Family]:
    config = checkpoint.config
    model_type = config.get("model_type")
    text_only_qwen = model_type == "qwen" and "visual" not in config
    if model_type not in FAMILIES or text_only_qwen:
        architecture = (config.get("architectures") or ["unnamed"])[0]
        raise ConfigError(
            f"{model} has the architecture {architecture} (model_type {model_type!r}"
            f"{', with no vision tower' if text_only_qwen else ''}), which is not supported; "
            f"the supported model types are {', '.join(FAMILIES)}"
        )
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise ConfigError(
            f"{model} is in the layout of LLaVA's own code, which leaves the vision tower out; "
            "use a conversion for Transformers, such as llava-hf/llava-1.5-7b-hf"
        )
    scheme_of(config, model)  # refuses one that cannot be read
    pools = any(kind == "Pooling" for kind, _ in listed_modules(checkpoint.folder))
    family: type[Family] = resolve_name((FAMILIES | POOLED_FAMILIES if pools else FAMILIES)[model_type])
    return family
