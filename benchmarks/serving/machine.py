"""The machine's own limits: its fp32 matrix rate and how fast it reads memory."""

import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.serving.results import Machine

GEMM_SIDE = 2048
# Far beyond any cache, so that the reads come from memory.
READ_BYTES = 1 << 30
SECONDS_PER_MEASURE = 1.5


def describe_machine() -> Machine:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return Machine(cpu=name[1] if name else platform.machine(), cores=len(os.sched_getaffinity(0)))


def measure_limits(machine: Machine) -> None:
    with threadpool_limits(machine.cores):
        machine.gemm_gflops.append(_gemm_gflops())
        machine.read_gb_per_s.append(_read_gb_per_s(machine.cores))


def _best_seconds(work: Callable[[], object]) -> float:
    durations: list[float] = []
    while len(durations) < 3 or sum(durations) < SECONDS_PER_MEASURE:
        started_at = time.perf_counter()
        work()
        durations.append(time.perf_counter() - started_at)
    return min(durations)


def _gemm_gflops() -> float:
    left, right, product = np.random.default_rng(0).random((3, GEMM_SIDE, GEMM_SIDE), dtype=np.float32)
    return 2 * GEMM_SIDE**3 / _best_seconds(lambda: np.matmul(left, right, out=product)) / 1e9


def _read_gb_per_s(cores: int) -> float:
    """The better of two readers: BLAS streams several rows at once, and NumPy's reduction only one."""
    matrix = np.ones((READ_BYTES // 4 // 4096, 4096), dtype=np.float32)
    vector = np.ones(4096, dtype=np.float32)
    shares = np.array_split(matrix, cores)
    with ThreadPoolExecutor(cores) as pool:
        reduction_s = _best_seconds(lambda: list(pool.map(np.max, shares)))
    return matrix.nbytes / min(reduction_s, _best_seconds(lambda: matrix @ vector)) / 1e9
