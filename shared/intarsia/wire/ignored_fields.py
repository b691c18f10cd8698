"""The `x-ignored-fields` header, which names the fields of a request that had no effect.

`Body.parse` notes those that the request's schema does not use, and a job's reply those that its worker
reports. A worker uses a chat completion's names, so a dialect with others gives them to `use_names`.
"""

import re
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any
from urllib.parse import quote

Scope = MutableMapping[str, Any]  # ASGI's, spelt out so that batch files are read without a server

HEADER = "x-ignored-fields"
MAX_HEADER_BYTES = 1024  # proxies keep as little as 4 KiB for all of a reply's headers
MAX_NAME_BYTES = 256

_KEY = "intarsia.ignored_fields"
_NAMES_KEY = "intarsia.field_names"
_INDEX = re.compile(r"\[\d+\]")
_MORE = "..."


def note(scope: Scope, names: Iterable[str]) -> None:
    """Adds to those that the reply will name."""
    scope.setdefault(_KEY, []).extend(names)


def use_names(scope: Scope, names: Mapping[str, str]) -> None:
    """From a chat's paths to the dialect's. The first that fits counts, for the fields within it too."""
    scope[_NAMES_KEY] = names


def note_from_worker(scope: Scope, paths: Iterable[str]) -> None:
    names = scope.get(_NAMES_KEY, {})
    note(scope, (_renamed(path, names) for path in paths))


def _renamed(path: str, names: Mapping[str, str]) -> str:
    for in_chat, own in names.items():
        if f"{path}.".startswith(f"{in_chat}."):
            return own + path.removeprefix(in_chat)
    return path


def header(scope: Scope) -> list[tuple[bytes, bytes]]:
    """As ASGI takes it; empty if nothing was ignored."""
    value = header_value(scope.get(_KEY, ()))
    return [(HEADER.encode(), value.encode())] if value else []


def header_value(names: Iterable[str]) -> str:
    """A field that recurs in a list is named once. Any character that is not plain is percent-encoded."""
    shown: dict[str, str] = {}
    size = len(_MORE)
    for name in names:
        if (kind := _INDEX.sub("[]", name)) not in shown:
            shown[kind] = quote(name, safe="[]$", errors="replace")[:MAX_NAME_BYTES]
            size += len(shown[kind]) + len(", ")
            if size > MAX_HEADER_BYTES:
                shown[kind] = _MORE
                break
    return ", ".join(shown.values())
