"""Builds artifacts with the real builders, but with no subprocess, whose imports take most of the time."""

from pkgutil import resolve_name
from unittest.mock import patch


def building_in_process():
    """A context manager."""

    def run(kind, builder, folder, arguments):
        resolve_name(builder)(folder, *arguments)

    return patch("intarsia_runtime.artifacts._run_in_subprocess", run)
