"""Chooses a back end. The decoder and the encoder each give it their own table of them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pkgutil import resolve_name
from typing import Any, Generic, TypeVar

from intarsia.errors import ConfigError, describe
from intarsia.settings import Settings
from intarsia_runtime.devices import DeviceProfile, PassedOver, Selection, resolve_device
from intarsia_runtime.models.base import Family
from intarsia_runtime.parts import can_install, how_to_add_to_image, need

log = logging.getLogger(__name__)
F = TypeVar("F", bound=Family)
T = TypeVar("T")

_READER_OF_IR = "openvino"
_PART_OF = {"openvino": "openvino", "torch": "torch", "tensorrt": "torch"}


class Unsupported(ConfigError):
    """A back end has no code for this model. Under `auto` that is expected, and gives no warning."""


class Hopeless(ConfigError):
    """A setting is at fault and not the back end, so no other back end is tried."""


@dataclass(frozen=True)
class Backend:
    class_path: str  # "module:Class", imported only when the back end is tried
    # Given the back end's name: what rules it out, as far as can be told without importing it.
    objection: Callable[[str, Settings, DeviceProfile], PassedOver | None]
    automatic: bool = True  # whether `auto` may pick it


@dataclass(frozen=True)
class Chooser(Generic[F, T]):
    role: str  # "decoder" or "encoder", for messages
    setting: str  # the setting, and so the flag, that holds "auto" or a back end's name
    table: Mapping[str, Backend]  # in the order that `auto` tries them
    start: Callable[[Any, F, Settings, DeviceProfile], T]  # given a back end's class, opens it

    def open(self, family: F, settings: Settings) -> tuple[T, dict[str, PassedOver]]:
        """The named back end, or for `auto` the first that opens, and why those before it did not.

        Raises ConfigError if none opens.
        """
        settings = self.settings_for(family, settings)
        profile = resolve_device(settings)
        passed_over: dict[str, PassedOver] = {}
        for name in self._candidates(settings):
            level, problem = logging.INFO, self.table[name].objection(name, settings, profile)
            if problem is None:
                try:
                    return self.open_named(name, family, settings), passed_over
                except Hopeless:
                    raise
                except Exception as error:  # libraries raise all kinds, and the next back end may still work
                    log.debug("the %s's %s back end failed to open", self.role, name, exc_info=True)
                    level = logging.INFO if isinstance(error, Unsupported) else logging.WARNING
                    problem = PassedOver(name, _summary(error))
            passed_over[name] = problem
            if self.is_auto(settings):
                log.log(level, "the %s passed over the %s back end: %s", self.role, name, problem)
        raise self._none_can_run(settings, passed_over)

    def open_named(self, name: str, family: F, settings: Settings) -> T:
        """Opens one back end without asking for its objection. Raises whatever it raises."""
        if name in _PART_OF:
            need(_PART_OF[name])
        backend_class = resolve_name(self.table[name].class_path)
        return self.start(backend_class, family, settings, resolve_device(settings))

    def survey(self, settings: Settings) -> Selection:
        """What `open` would try first, and why not each other. It loads no model and builds nothing.

        Raises ConfigError if every candidate is ruled out.
        """
        profile = resolve_device(settings)
        objections = {name: each.objection(name, settings, profile) for name, each in self.table.items()}
        problems = {name: problem for name, problem in objections.items() if problem}
        candidates = self._candidates(settings)
        chosen = next((name for name in candidates if name not in problems), None)
        if chosen is None:
            raise self._none_can_run(settings, {name: problems[name] for name in candidates})
        others = [
            problems.get(name) or PassedOver(name, f"{chosen} was chosen", f"use --{self.setting} {name}")
            for name in self.table
            if name != chosen
        ]
        return Selection(chosen, others)

    def settings_for(self, family: F, settings: Settings) -> Settings:
        """Only OpenVINO runs a checkpoint of Optimum's IR, so such a checkpoint counts as naming it."""
        if not family.checkpoint.holds_only_ir:
            return settings
        flag, named = f"--{self.setting}", getattr(settings, self.setting)
        if named not in ("auto", _READER_OF_IR):
            raise ConfigError(
                f"{flag} {named}: {settings.model} holds OpenVINO IR; use {flag} {_READER_OF_IR}"
            )
        return settings.model_copy(update={self.setting: _READER_OF_IR})

    def is_auto(self, settings: Settings) -> bool:
        return bool(getattr(settings, self.setting) == "auto")

    def _candidates(self, settings: Settings) -> list[str]:
        if self.is_auto(settings):
            return [name for name, backend in self.table.items() if backend.automatic]
        return [getattr(settings, self.setting)]

    def _none_can_run(self, settings: Settings, problems: Mapping[str, PassedOver]) -> ConfigError:
        name, problem = next(iter(problems.items()))
        if not self.is_auto(settings):
            return ConfigError(f"--{self.setting} {name}: {problem}")
        if len(set(map(str, problems.values()))) == 1:
            return ConfigError(str(problem))
        causes = ". ".join(f"{name}: {problem}" for name, problem in problems.items())
        return ConfigError(f"no back end can run the {self.role}. {causes}")


def not_installed(name: str) -> PassedOver | None:
    """The objection to a back end whose Python package, of the same name, is absent and cannot be had."""
    if can_install() or find_spec(name):
        return None
    return PassedOver(name, f"{name} is not installed", how_to_add_to_image(name) or f"pip install {name}")


def _summary(error: Exception) -> str:
    return error.message if isinstance(error, ConfigError) else f"{type(error).__name__}: {describe(error)}"
