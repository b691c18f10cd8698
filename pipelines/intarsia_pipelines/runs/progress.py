"""Counts rows, and shows the counts on stderr: a bar on a terminal, and otherwise a line now and then."""

import asyncio
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta

from intarsia.telemetry.logs import one_line
from intarsia_pipelines.runs.journal import Answer

LINE_EVERY_SECONDS = 10
REDRAW_SECONDS = 0.25


@dataclass
class Tally:
    total: int
    unit: str = "rows"
    done: int = 0
    failed: int = 0
    cut: int = 0
    resumed: int = 0  # finished by earlier runs
    pieces: int = 0
    cached_pieces: int = 0
    started: float = field(default_factory=time.monotonic)

    def add_row(self, answers: Iterable[Answer]) -> None:
        outcomes = {"failed" if answer.error else answer.finish_reason for answer in answers}
        self.done += 1
        self.failed += "failed" in outcomes
        self.cut += "length" in outcomes

    def status(self) -> str:
        rate = (self.done - self.resumed) / max(time.monotonic() - self.started, 1e-3)
        parts = [f"{self.done:,}/{self.total:,} {self.unit}"]
        if rate:
            parts.append(f"{rate:,.1f}/s" if rate >= 1 else f"{rate:.2g} {self.unit}/s ({60 * rate:.1f}/min)")
            parts.append(f"{timedelta(seconds=round((self.total - self.done) / rate))} left")
        if self.pieces:
            parts.append(f"{self.cached_pieces / self.pieces:.0%} cache hits")
        return ", ".join([*parts, f"{self.failed:,} failed"])


def say(text: str) -> None:
    """Input may hold a terminal's control codes."""
    print("".join(c if c.isprintable() else "?" for c in one_line(text)), file=sys.stderr)


async def show_progress(tally: Tally) -> None:
    """Until cancelled."""
    tally.started = time.monotonic()
    while not sys.stderr.isatty():
        await asyncio.sleep(LINE_EVERY_SECONDS)
        print(tally.status(), file=sys.stderr)
    from rich.console import Console
    from rich.progress import BarColumn, Progress

    with Progress(
        BarColumn(20), "{task.description}", console=Console(stderr=True), auto_refresh=False
    ) as progress:
        bar = progress.add_task("", total=tally.total)
        try:
            while True:
                progress.update(bar, completed=tally.done, description=tally.status(), refresh=True)
                await asyncio.sleep(REDRAW_SECONDS)
        finally:
            progress.update(bar, completed=tally.done, description=tally.status())
