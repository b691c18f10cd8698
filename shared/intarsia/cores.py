"""How many cores this process may use."""

import math
import os
from pathlib import Path


def allowed_cores() -> int:
    """The cores that this process may use, after its affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = cgroup_cores()
    return cores if quota is None else max(1, min(cores, math.ceil(quota)))


def cgroup_cores(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float | None:
    """The tightest CPU quota on this process's control group and its parents, in cores."""
    quotas = []
    for group in control_groups(own):
        version_1 = [
            read_system_file(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        for fields in (read_system_file(root / group / "cpu.max").split(), version_1):
            if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
                quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def control_groups(own: Path) -> set[Path]:
    """This process's groups and their parents."""
    leaves = {Path(line.split(":", 2)[-1].lstrip("/")) for line in read_system_file(own).splitlines()}
    return {Path(), *(folder for leaf in leaves for folder in (leaf, *leaf.parents))}


def read_system_file(path: Path) -> str:
    """A file under /proc or /sys; empty where there is none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
