"""The time limit on loading a model."""

import math
import time
from collections.abc import Iterable
from contextlib import suppress

from intarsia.errors import ConfigError
from intarsia_stack.processes import Child

_PROGRESS_BYTES = 1 << 20  # more than a log's worth
_LOOK_SECONDS = 1.0


class LoadClock:
    """It starts again when the processes write to the disk, so a slow download or a long build goes on."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._progressed_at, self._looked_at = time.monotonic(), time.monotonic()
        self._written = -math.inf

    def check(self, loading: Iterable[Child]) -> None:
        """Once the time is up, kills them and raises ConfigError."""
        now = time.monotonic()
        if now - self._looked_at < _LOOK_SECONDS or not (
            running := [each for each in loading if each.running]
        ):
            return
        self._looked_at, written = now, sum(map(_bytes_written, running))
        if abs(written - self._written) >= _PROGRESS_BYTES:
            self._written, self._progressed_at = written, now
        elif now - self._progressed_at > self._seconds:
            for child in running:
                child.kill()
            names = " and ".join(child.name for child in running)
            raise ConfigError(f"{names} made no progress in {self._seconds:g} s (--load-timeout-seconds)")


def _bytes_written(child: Child) -> int:
    import psutil

    total = 0
    with suppress(psutil.Error, AttributeError):  # macOS does not count them
        for process in (parent := psutil.Process(child.pid), *parent.children(recursive=True)):
            total += process.io_counters().write_bytes
    return total
