"""The host's processor: its name, its instructions, and how much of it and of memory this process may use."""

import functools
import platform
from collections.abc import Iterator
from pathlib import Path

from intarsia.cores import allowed_cores as allowed_cores
from intarsia.cores import control_groups
from intarsia.cores import read_system_file as read_system_file


def available_memory(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """Bytes that the system can give without swapping, or what is left of the container's limit."""
    import psutil

    return min([psutil.virtual_memory().available, *(left for _, left in _memory_quotas(root, own))])


def memory_limit(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's bytes of memory, or the container's limit if that is less."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for limit, _ in _memory_quotas(root, own))])


def _memory_quotas(root: Path, own: Path) -> Iterator[tuple[int, int]]:
    """Each control group's limit, and what is left of it. Cached files can be dropped, so they are free."""
    for group in control_groups(own):
        for folder, limit_file, usage_file, prefix in (
            (root / group, "memory.max", "memory.current", ""),
            (root / "memory" / group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := read_system_file(folder / limit_file)).isdigit():
                words = read_system_file(folder / "memory.stat").split()
                stats = dict(zip(words[::2], words[1::2], strict=False))
                files = sum(int(stats.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                held = max(0, int(read_system_file(folder / usage_file) or 0) - files)
                yield int(limit), max(0, int(limit) - held)


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Instruction sets as Linux names them (`avx2`, `avx512_vnni`, `asimddp`); empty elsewhere."""
    return frozenset((_cpuinfo("flags") or _cpuinfo("Features")).split())


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_vendor() -> str:
    return _cpuinfo("vendor_id")


def _cpuinfo(field: str) -> str:
    pairs = (line.partition(":") for line in read_system_file(Path("/proc/cpuinfo")).splitlines())
    return next((value.strip() for name, _, value in pairs if name.strip() == field), "")
