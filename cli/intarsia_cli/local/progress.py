"""Tells a waiting user which one-time builds are running, in whichever process they run."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REPORT_EVERY_SECONDS = 10


@contextmanager
def reporting_builds(cache_dir: Path) -> Iterator[None]:
    done = threading.Event()
    threading.Thread(target=_report, args=(cache_dir / "artifacts", done), daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _report(artifacts: Path, done: threading.Event) -> None:
    started: dict[str, float] = {}
    reports: dict[str, int] = {}
    while not done.wait(0.5):
        now = time.monotonic()
        for staging in artifacts.glob("*.building-*"):
            name, _, builder = staging.name.rpartition(".building-")
            if not _is_running(builder):
                continue  # left by a build that was killed
            elapsed = now - started.setdefault(name, now)
            if (due := int(elapsed // REPORT_EVERY_SECONDS) + 1) > reports.get(name, 0):
                reports[name] = due
                state = f"{elapsed:.0f} s" if due > 1 else "once for this model and machine"
                print(f"Building {name.rpartition('-')[0]} ({state})", file=sys.stderr)


def _is_running(pid: str) -> bool:
    try:
        os.kill(int(pid), 0)
    except (OSError, ValueError):
        return False
    return True
