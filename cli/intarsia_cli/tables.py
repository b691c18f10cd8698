"""Plain columns, which survive a pipe and never read text as markup."""

from collections.abc import Iterable, Sequence

from intarsia.telemetry.logs import one_line


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
