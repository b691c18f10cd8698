"""Draws one small bar chart for each workload that has a target."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.serving.results import Results
from benchmarks.serving.table import figure
from benchmarks.serving.targets import Row, measured_rows

COLUMNS = 3
SUBJECT_COLOUR = "#c2571a"
PEER_COLOUR = "#8a97a6"


def draw_plot(results: Results, path: Path) -> None:
    rows = [row for row in measured_rows(results) if row.lead is not None]
    lines = max(1, math.ceil(len(rows) / COLUMNS))
    canvas = Figure(figsize=(12, 0.5 + lines * (0.9 + 0.3 * len(results.servers))), layout="constrained")
    canvas.suptitle(
        f"{results.model} on {results.machine.cores} cores of {results.machine.cpu}: median and range"
    )
    for index, row in enumerate(rows):
        _draw_row(canvas.add_subplot(lines, COLUMNS, index + 1), results, row)
    canvas.savefig(path, dpi=110)


def _draw_row(axes: Axes, results: Results, row: Row) -> None:
    for position, (name, server) in enumerate(results.servers.items()):
        middle = server.median(row.name)
        samples = server.samples.get(row.name) or [0.0]
        if middle is not None:
            spread = [[middle - min(samples)], [max(samples) - middle]]
            colour = SUBJECT_COLOUR if name == results.subject else PEER_COLOUR
            axes.barh(position, middle, xerr=spread, color=colour, error_kw={"linewidth": 0.8, "capsize": 2})
        label = "no figure" if middle is None else figure(middle)
        axes.annotate(label, (max(samples), position), xytext=(4, 0), textcoords="offset points", va="center")
    better = "higher" if row.higher_is_better else "lower"
    axes.set_title(f"{row.name} ({row.unit}, {better} is better)", loc="left", fontsize=10)
    axes.set_yticks(range(len(results.servers)), list(results.servers))
    axes.set_ylim(len(results.servers) - 0.5, -0.5)
    axes.margins(x=0.18)
    axes.spines[["top", "right"]].set_visible(False)
