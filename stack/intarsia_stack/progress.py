"""Tells a waiting user which one-time builds this command and its children are waiting for."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from intarsia_runtime.steps import step

LOOK_SECONDS = 0.5
LOOKS_BETWEEN_BUILDS = 6


@contextmanager
def reporting_builds(cache_dir: Path) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_report, args=(cache_dir / "artifacts", done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()  # so that its line ends before the answer begins


def awaited_builds(artifacts: Path) -> dict[str, bool]:
    """The names of the artifacts, each with whether the builder is one of this command's processes."""
    return dict.fromkeys(_marked(artifacts, "wanted"), False) | dict.fromkeys(
        _marked(artifacts, "building"), True
    )


def _report(artifacts: Path, done: threading.Event) -> None:
    """One step for a run of builds, which names those under way."""

    def names() -> str:
        return ", ".join(
            name.rpartition("-")[0] + ("" if is_ours else " by another command")
            for name, is_ours in sorted(awaited_builds(artifacts).items())
        )

    while not done.wait(LOOK_SECONDS):
        if awaited_builds(artifacts):
            with step("Building for this model and machine", names):
                idle_looks = 0
                while idle_looks < LOOKS_BETWEEN_BUILDS and not done.wait(LOOK_SECONDS):
                    idle_looks = 0 if awaited_builds(artifacts) else idle_looks + 1


def _marked(artifacts: Path, mark: str) -> list[str]:
    parts = (path.name.rpartition(f".{mark}-") for path in artifacts.glob(f"*.{mark}-*"))
    return [name for name, _, pid in parts if _is_ours(pid)]


def _is_ours(pid: str) -> bool:
    import psutil

    try:
        return os.getpid() in (int(pid), psutil.Process(int(pid)).ppid())
    except (psutil.Error, ValueError):
        return False
