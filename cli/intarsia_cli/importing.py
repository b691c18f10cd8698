"""Importing, which is most of a start."""

import gc
from pkgutil import resolve_name
from typing import Any


def import_for_good(name: str) -> Any:
    """`module:attribute`. What an import makes lives on, so the collector is kept from searching it."""
    gc.disable()
    try:
        return resolve_name(name)
    finally:
        gc.freeze()
        gc.enable()
