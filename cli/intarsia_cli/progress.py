"""Shows a run's progress on stderr: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from intarsia.errors import Unavailable
from intarsia.telemetry.logs import one_line
from intarsia_pipelines import Progress

LINE_EVERY_SECONDS = 10
REDRAW_SECONDS = 0.2


def say(text: str) -> None:
    """Input may hold a terminal's control codes."""
    print("".join(c if c.isprintable() else "?" for c in one_line(text)), file=sys.stderr)


class Display:
    """A pipeline's `on_progress`."""

    def __init__(self) -> None:
        self.progress = Progress(0)
        self._bar = ExitStack()
        self._draw: Callable[[], None] | None = None
        self._drawn_at = 0.0
        self._period = REDRAW_SECONDS if sys.stderr.isatty() else LINE_EVERY_SECONDS

    def __call__(self, progress: Progress) -> None:
        if progress.resumed and not self.progress.total:
            say(f"Resuming: {progress.resumed:,} of {progress.total:,} {progress.unit} were finished before")
        self.progress, now = progress, time.monotonic()
        if progress.started is None:
            return
        if not self._draw:
            self._draw = self._bar.enter_context(self._drawing())
        if progress.done == progress.total:
            self._bar.close()
        elif now - max(self._drawn_at, progress.started) >= self._period:
            self._drawn_at = now
            self._draw()

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Says how a run that is cut short can go on."""
        try:
            with self._bar:
                yield
        except SystemExit:
            if (last := self.progress).total:
                say(f"Stopped at {last.done:,} of {last.total:,} {last.unit}; the same command resumes")
            raise
        except Unavailable as error:
            hint = ". The same command resumes" if self.progress.done else ""
            raise Unavailable(error.message + hint) from None

    @contextmanager
    def _drawing(self) -> Iterator[Callable[[], None]]:
        if not sys.stderr.isatty():
            yield lambda: say(self._status())
            return
        from rich import console, progress

        columns = progress.BarColumn(20), "{task.description}"
        with progress.Progress(*columns, console=console.Console(stderr=True), auto_refresh=False) as bar:
            task = bar.add_task(self._status(), total=self.progress.total, completed=self.progress.done)

            def draw() -> None:
                bar.update(task, completed=self.progress.done, description=self._status(), refresh=True)

            try:
                yield draw
            finally:
                draw()

    def _status(self) -> str:
        now = self.progress
        rate = (now.done - now.resumed) / max(time.monotonic() - (now.started or 0), 1e-3)
        parts = [f"{now.done:,}/{now.total:,} {now.unit}"]
        if rate:
            parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{rate:.2g} {now.unit}/s ({60 * rate:.1f}/min)")
            parts.append(f"{timedelta(seconds=round((now.total - now.done) / rate))} left")
        if now.pieces:
            parts.append(f"{now.cached_pieces / now.pieces:.0%} cache hits")
        return ", ".join([*parts, f"{now.failed:,} failed"])
