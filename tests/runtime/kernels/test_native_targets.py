import re

import pytest
from llvmlite import binding

from intarsia.errors import ConfigError
from intarsia_runtime.kernels import targets
from intarsia_runtime.kernels.compiler import optimised_module, usual_kernels

INSTRUCTIONS = {
    "avx512-vnni": r"vpdpbusd\s+%zmm",
    "avx-vnni": r"\{vex\}\s+vpdpbusd\s+%ymm",
    "avx512": r"vpmaddubsw\s+%zmm",
    "avx2": r"vpmaddubsw\s+%ymm",
    "arm-dotprod": r"\bsdot\b",
    "arm": r"\bsm(ull|lal)",
}


@pytest.mark.parametrize(
    "target",
    [target for target in targets.TARGETS if target not in targets.host_targets()],
    ids=lambda t: t.name,
)
def test_a_target_that_cannot_run_here_compiles_to_its_own_instructions(target):
    module, machine = optimised_module(target, usual_kernels(target), with_scheduler=True)
    assembly = machine.emit_assembly(module)
    assert re.search(INSTRUCTIONS[target.name], assembly)
    assert ("zmm" in assembly) == (target.register_bits == 512)
    # The loader cannot link a call by name, such as one to a compiler's run-time library.
    assert not re.findall(r"^\s+(?:callq|bl)\s+\w+", assembly, re.MULTILINE)


@pytest.mark.parametrize(
    ("machine", "features", "expected"),
    [
        ("x86_64", "avx2 fma f16c bmi2", "avx2"),
        ("x86_64", "avx2 fma f16c bmi2 avxvnni", "avx-vnni"),
        ("x86_64", "avx2 fma f16c bmi2 avx512f avx512bw avx512dq avx512vl", "avx512"),
        ("aarch64", "neon dotprod", "arm-dotprod"),
        ("aarch64", "neon", "arm"),
        ("x86_64", "avx", None),
        ("riscv64", "", None),
    ],
)
def test_the_target_follows_the_cpu(monkeypatch, machine, features, expected):
    monkeypatch.setattr(targets.platform, "machine", lambda: machine)
    monkeypatch.setattr(targets.platform, "system", lambda: "Linux")
    present = {"avx512vnni": False} | dict.fromkeys(features.split(), True)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: present)
    if expected:
        assert targets.best_target().name == expected
    else:
        with pytest.raises(ConfigError, match="need an x86-64 CPU with AVX2"):
            targets.best_target()
