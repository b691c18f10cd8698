"""Folders that hold OpenVINO IR as Optimum exports it, which is used as it is."""

import logging
import math
from collections import Counter
from typing import Any

from intarsia.errors import ConfigError
from intarsia.models.base import Family
from intarsia.settings import Settings

log = logging.getLogger(__name__)

_PRECISIONS = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4"}


def holds_optimum_ir(family: Family) -> bool:
    return (family.checkpoint.folder / "openvino_language_model.xml").is_file()


def read_part(core: Any, family: Family, part: str) -> Any:
    path = family.checkpoint.folder / f"openvino_{part}_model.xml"
    for needed in (path, path.with_suffix(".bin")):
        if not needed.is_file():
            raise ConfigError(f"{path.parent} lacks {needed.name}")
    try:
        return core.read_model(path, path.with_suffix(".bin"))
    except RuntimeError:
        raise ConfigError(f"{path} or its .bin is damaged, or from a newer OpenVINO") from None


def weight_precision(model: Any) -> str:
    """The type that most of a model's weights have, as the `precision` setting spells it."""
    counts: Counter[str] = Counter()
    for node in model.get_ops():
        if node.get_type_name() == "Constant":
            counts[node.get_element_type().get_type_name()] += math.prod(node.get_output_shape(0))
    # 4-bit exports keep some layers in 8 bits, and in a small model those can be the most.
    name = next((name for name in ("u4", "i4") if counts[name]), counts.most_common(1)[0][0])
    return _PRECISIONS.get(name, name)


def warn_of_unused_precision(settings: Settings, actual: str, part: str) -> None:
    if settings.precision not in ("auto", actual):
        log.warning(
            "--precision %s does not apply: the %s is already IR in %s", settings.precision, part, actual
        )
