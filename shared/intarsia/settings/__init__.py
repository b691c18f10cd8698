"""Settings. Each field is a flag (`--redis-url`) and a variable (`INTARSIA_REDIS_URL`).

A field's description is its help text and its entry in the settings reference.
"""

from typing import Any

from pydantic import ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from intarsia.errors import ConfigError
from intarsia.settings.engine import EngineSettings
from intarsia.settings.gateway import GatewaySettings
from intarsia.settings.hardware import HardwareSettings
from intarsia.settings.images import ImageSettings
from intarsia.settings.model import ModelSettings
from intarsia.settings.queue import QueueSettings
from intarsia.settings.stack import StackSettings
from intarsia.settings.vision import VisionSettings

ENV_PREFIX = "INTARSIA_"


class Settings(
    BaseSettings,
    ModelSettings,
    HardwareSettings,
    EngineSettings,
    VisionSettings,
    ImageSettings,
    QueueSettings,
    GatewaySettings,
    StackSettings,
):
    model_config = SettingsConfigDict(
        env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def load_settings(**values: Any) -> Settings:
    """Settings from `values`, then variables, then --secrets-dir. None stands for a value not given."""
    given = {name: value for name, value in values.items() if value is not None}
    try:
        settings = Settings(**given)
        if settings.secrets_dir is None:
            return settings
        if not settings.secrets_dir.is_dir():
            raise ConfigError(f"--secrets-dir: {settings.secrets_dir} is no folder")
        return Settings(_secrets_dir=settings.secrets_dir, **given)
    except ValidationError as error:
        # The value is left out, since it may be a secret.
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:
            raise ConfigError(reason) from None
        field = str(problem["loc"][0])
        raise ConfigError(f"{flag_name(field)} ({ENV_PREFIX}{field.upper()}): {reason}") from None
