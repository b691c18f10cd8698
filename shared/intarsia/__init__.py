"""Intarsia: a serving stack for vision-language models.

The names here, the classes in `intarsia.errors`, `intarsia.ksana.KsanaPlugin` and the stubs in `intarsia.v1`
are public, as far as the manual describes them. The rest is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from intarsia.client.async_client import AsyncClient, Embedding
    from intarsia.client.sync_client import Client
    from intarsia.client.vectors import Vectors
    from intarsia.errors import IntarsiaError
    from intarsia.jobs.results import Delta, Result

__all__ = ["AsyncClient", "Client", "Delta", "Embedding", "IntarsiaError", "Result", "Vectors"]

_MODULES = {
    "AsyncClient": "client.async_client",
    "Client": "client.sync_client",
    "Delta": "jobs.results",
    "Embedding": "client.async_client",
    "IntarsiaError": "errors",
    "Result": "jobs.results",
    "Vectors": "client.vectors",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `intarsia --help` and the services do not pay for the client's imports.
    if name not in _MODULES:
        raise AttributeError(f"module 'intarsia' has no attribute {name!r}")
    return getattr(import_module(f"intarsia.{_MODULES[name]}"), name)
