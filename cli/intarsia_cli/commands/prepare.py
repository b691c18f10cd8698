"""`intarsia prepare`."""

from typing import TYPE_CHECKING

import click

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.settings.hardware import HardwareSettings
from intarsia.settings.model import ModelSettings
from intarsia_cli.flags import SettingsCommand, chosen_models, several_models

if TYPE_CHECKING:
    from intarsia_runtime.models.base import DecoderFamily
    from intarsia_worker.runners.base import Runner


@click.command(
    cls=SettingsCommand, quiet=True, shows=(ModelSettings, HardwareSettings, "draft_model", "log_level")
)
@several_models
def prepare(settings: Settings, models: tuple[str, ...]) -> None:
    """Download and build ahead of time, so that later starts are quick and need no network.

    Give it the settings that you will serve with. --workers 0 or --encoders 0 leaves that half out.
    """
    from intarsia_stack.redis_binary import ensure_redis

    names = chosen_models(settings, models)
    if not settings.redis_url:
        click.echo(f"Redis: {ensure_redis(settings.cache_dir)}")
    for name in names:
        _prepare_model(settings.model_copy(update={"model": name}))


def _prepare_model(settings: Settings) -> None:
    from intarsia_runtime.models import load_family
    from intarsia_runtime.models.base import DecoderFamily
    from intarsia_runtime.models.embedders import TextTowerFamily
    from intarsia_runtime.models.text_tower import towers_of
    from intarsia_runtime.tokenizers.for_embedders import TextReader
    from intarsia_stack.progress import reporting_builds

    family = load_family(settings)
    click.echo(f"Model: {settings.model}")
    with reporting_builds(settings.cache_dir):
        for tower in towers_of(family) if settings.encoders else ():
            from intarsia_vision.encoders import open_encoder

            encoder, _ = open_encoder(tower, settings)
            click.echo(f"Encoder: {encoder.name} on {encoder.device}, {encoder.precision}")
            encoder.close()
            del encoder
        if settings.encoders and isinstance(family, TextTowerFamily):
            TextReader(family, settings.cache_dir)
        # A vLLM server holds its own decoder.
        if settings.workers and settings.backend != "vllm" and isinstance(family, DecoderFamily):
            from intarsia_worker.runners import open_runner

            runner = open_runner(family, settings)
            click.echo(f"Decoder: {runner.name} on {runner.device}, {runner.precision}")
            _prepare_drafter(family, runner, settings)


def _prepare_drafter(family: "DecoderFamily", runner: "Runner", settings: Settings) -> None:
    from intarsia_runtime.models import load_family
    from intarsia_runtime.tokenizers import load_tokenizer
    from intarsia_worker.engine.drafting import choice

    tokenizer = load_tokenizer(family)
    if choice.open_drafter(family, tokenizer, runner, settings):
        return
    if sibling := choice.wanted_sibling(family, tokenizer, runner, settings):
        own = choice.drafter_settings(settings, sibling)
        try:
            choice.open_other_model(load_family(own), family, runner, own)
            click.echo(f"Drafter: {sibling}")
        except ConfigError as error:
            click.echo(f"Drafter: none, as {error.message}")
