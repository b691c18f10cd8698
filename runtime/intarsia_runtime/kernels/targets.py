"""The instruction sets that the kernels are compiled for."""

import platform
from dataclasses import dataclass, replace

from llvmlite import binding

from intarsia.errors import ConfigError
from intarsia_runtime.cpu import cpu_vendor


@dataclass(frozen=True)
class Target:
    name: str
    machine: str
    cpu: str  # LLVM's name for the baseline
    features: tuple[str, ...]  # that the host must have
    dot: str  # how int8 products are summed: vnni, madd, sdot or portable
    register_bits: int
    # A product keeps `tile_rows` by `tile_vectors` sums in registers.
    tile_rows: int
    tile_vectors: int
    # AMD's cores read memory fastest in long runs, and Intel's several pages side by side (`prefetching`).
    reads_in_order: bool = False

    @property
    def is_cramped(self) -> bool:
        """AVX2 alone: a product takes several instructions, and has 16 registers for all of them."""
        return (self.dot, self.register_bits, self.tile_vectors) == ("madd", 256, 1)

    @property
    def has_short_products(self) -> bool:
        return self.dot == "madd"


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The fastest first.
TARGETS = (
    Target("avx512-vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni"), "vnni", 512, 6, 4),
    Target("avx-vnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni"), "vnni", 256, 6, 1),
    Target("avx512", "x86_64", "x86-64-v4", _AVX512, "madd", 512, 6, 4),
    Target("avx2", "x86_64", "x86-64-v3", _AVX2, "madd", 256, 4, 1),
    Target("arm-dotprod", "aarch64", "generic", ("dotprod",), "sdot", 128, 6, 1),
    Target("arm", "aarch64", "generic", (), "portable", 128, 4, 1),
)


def host_targets() -> list[Target]:
    """Those that this CPU can run, the fastest first."""
    machine = platform.machine().replace("arm64", "aarch64")
    try:
        present = {name for name, has in binding.get_host_cpu_features().items() if has}
    except RuntimeError:  # LLVM cannot ask on every system
        present = set()
    if (platform.system(), machine) == ("Darwin", "aarch64"):
        present.add("dotprod")
    return [target for target in TARGETS if target.machine == machine and present >= set(target.features)]


def best_target() -> Target:
    if not (targets := host_targets()):
        raise ConfigError("the native kernels need an x86-64 CPU with AVX2, or a 64-bit Arm CPU")
    return replace(targets[0], reads_in_order=cpu_vendor() == "AuthenticAMD")
