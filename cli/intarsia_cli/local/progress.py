"""Tells a waiting user which one-time builds are running, in whichever process they run."""

import sys
import time
from pathlib import Path

import psutil

REPORT_EVERY_SECONDS = 10


class BuildProgress:
    def __init__(self, cache_dir: Path) -> None:
        self._artifacts = cache_dir / "artifacts"
        self._started: dict[str, float] = {}
        self._reports: dict[str, int] = {}

    def report(self) -> None:
        now = time.monotonic()
        for staging in self._artifacts.glob("*.building-*"):
            name, _, builder = staging.name.rpartition(".building-")
            if not (builder.isdigit() and psutil.pid_exists(int(builder))):
                continue
            elapsed = now - self._started.setdefault(name, now)
            if (due := int(elapsed // REPORT_EVERY_SECONDS) + 1) > self._reports.get(name, 0):
                self._reports[name] = due
                state = f"{elapsed:.0f} s" if due > 1 else "once for this model and machine"
                print(f"Building {name.rpartition('-')[0]} ({state})", file=sys.stderr)
