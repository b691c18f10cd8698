"""Ways to make a wrong artifact that passes its checksums, as a bad build or bad memory would."""

from contextlib import contextmanager

import numpy as np

from intarsia_runtime import artifacts
from intarsia_runtime.kernels.memory import create_arrays
from intarsia_worker.runners.native import packing
from testbed.building import building_in_process


def pack_privately(monkeypatch, folder):
    """Decoders are packed into `folder` and in this process, so they see what a test has patched."""
    monkeypatch.setattr(artifacts, "_run_in_subprocess", building_in_process().new)
    monkeypatch.setattr(
        packing, "load_artifact", lambda read, _, *rest: artifacts.load_artifact(read, folder, *rest)
    )


def spoil_packing(monkeypatch, spoil):
    """`spoil` gets the packed arrays by name, just before they are sealed."""

    @contextmanager
    def spoiling(path, layout):
        with create_arrays(path, layout) as arrays:
            yield arrays
            spoil(arrays)

    monkeypatch.setattr(packing, "create_arrays", spoiling)


def reverse_blocks(name):
    def spoil(arrays):
        arrays[name][:] = np.flip(arrays[name]).copy()

    return spoil
