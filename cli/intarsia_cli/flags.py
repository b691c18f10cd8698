"""Flags made from `Settings`, so that a new field needs no code here."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from intarsia.errors import ConfigError
from intarsia.settings import Settings, flag_name, load_settings
from intarsia.telemetry.logs import configure_logging
from intarsia_stack.environment import misspelt_variables

log = logging.getLogger(__name__)

GROUPS: tuple[type[BaseModel], ...] = tuple(
    base for base in Settings.__bases__ if base.__module__.startswith("intarsia.")
)
# How `ask`, `batch` and `convert` reach a running fleet.
FLEET_FLAGS = ("server", "api_key", "redis_url")
_METAVARS = {"int": "N", "float": "X", "Path": "PATH"}
_OVERRIDDEN = "intarsia.overridden_flags"
_FOR_ONE_MODEL = ("revision", "subfolder", "chat_template")

several_models = click.option(
    "--model",
    "models",
    multiple=True,
    help=f"A Hugging Face id, a folder, a GGUF file or an Ollama name. "
    f"Repeatable. Default: {Settings.model_fields['model'].default}.",
)


def chosen_models(settings: Settings, given: Sequence[str]) -> list[str]:
    """The values of `several_models`, or else of the variable, which has commas between them."""
    if not given:
        given = [settings.model] if Path(settings.model).expanduser().exists() else settings.model.split(",")
    if not all(models := list(dict.fromkeys(given))):
        raise ConfigError("--model (INTARSIA_MODEL): a name is empty")
    for name in _FOR_ONE_MODEL:
        if len(models) > 1 and getattr(settings, name, None):
            raise ConfigError(f"{flag_name(name)} is for one model, and {len(models)} are named")
    if len(models) > 1 and settings.named_draft_model:
        raise ConfigError(f"--draft-model is for one model, and {len(models)} are named")
    return models


def is_repeated(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is tuple


def choices_of(field: FieldInfo) -> list[str]:
    annotations = (field.annotation, *get_args(field.annotation))
    return [str(value) for each in annotations if get_origin(each) is Literal for value in get_args(each)]


def default_text(field: FieldInfo) -> str:
    """Empty where the default is not a constant, in which case the description gives it."""
    value = field.default
    if field.default_factory or value is None or value == ():
        return ""
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def _option(name: str, shown: bool) -> click.Option:
    """Values stay text, so that a flag and its variable are parsed by the same code."""
    field = Settings.model_fields[name]
    text = field.description or ""
    if is_repeated(field):
        text += " Repeatable."
    if default := default_text(field):
        text += f" Default: {default}."
    types = [getattr(each, "__name__", "") for each in (field.annotation, *get_args(field.annotation))]
    details: dict[str, Any] = {
        "metavar": next((_METAVARS[each] for each in types if each in _METAVARS), "TEXT")
    }
    if choices := choices_of(field):
        details = {
            "metavar": "|".join(choices),
            "shell_complete": lambda _context, _option, typed: [c for c in choices if c.startswith(typed)],
        }
    elif "bool" in types:
        details = {"metavar": "[true|false]", "is_flag": False, "flag_value": "true"}
    return click.Option(
        [flag_name(name), name], help=text, multiple=is_repeated(field), hidden=not shown, **details
    )


class SettingsCommand(click.Command):
    """A command that takes every setting as a flag, and whose function gets them as `settings`.

    `shows` holds the groups and field names that its help lists. `quiet` lowers the default log level.
    """

    def __init__(
        self, *args: Any, shows: Iterable[type[BaseModel] | str] = GROUPS, quiet: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._quiet = quiet
        shown = {name for each in shows for name in ([each] if isinstance(each, str) else each.model_fields)}
        own = {flag for parameter in self.params for flag in parameter.opts}
        self._flags = {
            name: _option(name, name in shown) for name in Settings.model_fields if flag_name(name) not in own
        }
        self.params.extend(self._flags.values())

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        ctx.meta[_OVERRIDDEN] = [
            option.opts[0]
            for option, times in Counter(given).items()
            if times > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_bool_flag)
        ]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        given = {name: ctx.params.pop(name) for name in self._flags}
        settings = load_settings(**{name: value for name, value in given.items() if value != ()})
        if self._quiet and "log_level" not in settings.model_fields_set:
            settings = settings.model_copy(update={"log_level": "warning"})
        configure_logging(settings, self.name or "intarsia")
        for warning in misspelt_variables():
            log.warning("%s", warning)
        for flag in ctx.meta[_OVERRIDDEN]:
            log.warning("%s takes one value and was given several; only the last is used", flag)
        ctx.params["settings"] = settings
        return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {"Options": [each for each in self.get_params(ctx) if each not in self._flags.values()]}
        for group in GROUPS:
            sections[str(group.__doc__)] = [self._flags[n] for n in group.model_fields if n in self._flags]
        for title, parameters in sections.items():
            options = (each for each in parameters if isinstance(each, click.Option))
            if rows := [row for each in options if (row := each.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)
