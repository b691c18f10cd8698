"""Runs the code of targets that this CPU lacks, with their special instructions spelt out in plain ones."""

from dataclasses import replace

import numpy as np
import pytest

from intarsia.settings import Settings
from intarsia_runtime.kernels import compiler
from intarsia_runtime.kernels.language import I32, Code
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.targets import TARGETS, best_target, host_targets
from intarsia_worker.runners.native import NativeRunner
from tests.runtime.kernels.native_reference import RandomDecoder, batch_of, random_prompt

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels"),
]


def pair_sums(values):
    return values.pick(range(0, values.lanes, 2)) + values.pick(range(1, values.lanes, 2))


def unsigned_times_signed(weights, inputs):
    return (weights.to(I32) & 255) * inputs.to(I32)


def vpdpbusd(sums, weights, inputs):
    return sums + pair_sums(pair_sums(unsigned_times_signed(weights, inputs)))


def logits_on(library, monkeypatch):
    """In int8 and int4, for a prompt long enough to split its keys, and then for one more token."""
    if library:
        monkeypatch.setattr("intarsia_worker.runners.native.runner.load_library", lambda *_: library)
    family, found = RandomDecoder(), []
    prompt = random_prompt(family.decoder, 531, 3, range(40))
    for precision in ("int8", "int4"):
        settings = Settings(threads=2, kv_cache_mb=16, precision=precision)
        runner = NativeRunner(family, settings, replace(best_target(), dot="portable", tile_rows=2))
        found += [runner.logits(batch_of((prompt, *ends))).copy() for ends in ((0, 530), (530, 531))]
    return np.concatenate(found)


@pytest.mark.parametrize(
    "target", [t for t in TARGETS if t.dot == "vnni" and t not in host_targets()], ids=lambda t: t.name
)
def test_the_vnni_targets_give_the_portable_codes_bits(target, monkeypatch, tmp_path):
    expected, host, call, modelled = logits_on(None, monkeypatch), best_target(), Code.call, set()

    def call_or_model(code, name, result, *arguments):
        if "vpdpbusd" in name:
            modelled.add(name)
            return vpdpbusd(*arguments)
        if "pmaddw" in name or "pmadd.wd" in name:
            return pair_sums(arguments[0].to(I32) * arguments[1].to(I32))
        return call(code, name, result, *arguments)

    monkeypatch.setattr(Code, "call", call_or_model)
    runs_here = replace(target, machine=host.machine, cpu=host.cpu, features=host.features)
    for half in (0, 1):  # in this process, which has the patch
        compiler.build_half(tmp_path, runs_here, half)
    assert modelled == {f"llvm.x86.avx512.vpdpbusd.{target.register_bits}"}
    np.testing.assert_array_equal(logits_on(Library(tmp_path), monkeypatch), expected)
