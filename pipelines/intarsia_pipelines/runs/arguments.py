"""Checks what a caller gave."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from ipaddress import IPv6Address
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import TypeAdapter, ValidationError

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import url_scheme
from intarsia.settings import Settings, load_settings

T = TypeVar("T")


def checked(kind: type[T], inputs: Any, out: Any, flags: dict[str, Any]) -> tuple[T, Settings]:
    names = [os.fspath(each) for each in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    if not names:
        raise InvalidRequest("there are no inputs", "inputs")
    return split_flags(kind, flags | {"inputs": names, "out": Path(out)})


def split_flags(kind: type[T], flags: dict[str, Any]) -> tuple[T, Settings]:
    """The flags that are fields of the dataclass `kind`, and the others as settings. None is a default."""
    own = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    if unknown := flags.keys() - own - Settings.model_fields.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    settings = load_settings(**{name: value for name, value in flags.items() if name not in own})
    given = {name: value for name, value in flags.items() if name in own and value is not None}
    try:
        options = TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        name, problem = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        raise InvalidRequest(f"{name}: {problem}", name) from None
    if "log_level" not in settings.model_fields_set:  # a local stack shares the caller's stderr
        settings = settings.model_copy(update={"log_level": "warning"})
    return options, settings


def schema_text(schema: Any) -> str | None:
    if not isinstance(schema, str | os.PathLike):
        return None if schema is None else json.dumps(schema)
    with Path(schema).open("rb") as file:
        return read_schema(file)


def read_schema(file: IO[bytes]) -> str:
    try:
        return json.dumps(json.loads(file.read()))  # from bytes, it takes UTF-16 and byte order marks too
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{file.name} is not JSON: {error}") from None


def hosts_of(images: Sequence[str]) -> list[str]:
    """The user typed these, so they are allowed even if private. Where they redirect to is not."""
    hosts = []
    for image in images:
        with suppress(ValueError):  # the vision service reports a malformed URL
            if url_scheme(image) in ("http", "https") and (host := urlsplit(image.strip()).hostname):
                hosts += [host] if re.fullmatch(r"[\w.-]+", host) else [str(IPv6Address(host))]
    return hosts
