"""Renders results as Markdown."""

from collections.abc import Sequence

from benchmarks.serving.results import Results, ServerResult
from benchmarks.serving.targets import Check, check_lead, check_limits, measured_rows, prompts_match

_VERDICTS = {True: "met", False: "**missed**", None: "not compared"}


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def render_table(results: Results) -> str:
    sections = [_heading(results), _comparison(results)]
    if not prompts_match(results):
        sections.append(
            "**The servers counted different prompts, so the rows with images are not comparable.**"
        )
    if checks := check_limits(results):
        rows = [[check.row, *_check_cells(check)] for check in checks]
        sections.append(_markdown(["Against the machine", results.subject, "Target", "Result"], rows))
    if notes := _notes(results):
        sections.append("\n".join(notes))
    return "\n\n".join(sections) + "\n"


def _heading(results: Results) -> str:
    machine = results.machine
    gemm = " and ".join(f"{rate:.0f}" for rate in machine.gemm_gflops)
    read = " and ".join(f"{rate:.1f}" for rate in machine.read_gb_per_s)
    return (
        f"{results.model} on {machine.cores} cores of {machine.cpu}, "
        f"{results.started}, seed {results.seed}.\n"
        f"Before and after the run the machine did {gemm} GFLOP/s in fp32 and read {read} GB/s, "
        f"so the cold floor is {results.cold_floor_s:.2f} s "
        f"and the single-stream ceiling {results.decode_ceiling:.0f} tokens/s.\n"
        "Cells give the median (least to greatest, number of samples). "
        f"A lead above 1 means that {results.subject} is better."
    )


def _comparison(results: Results) -> str:
    servers = results.servers.values()
    rows = []
    for row in measured_rows(results):
        unit = f"right of {results.question_count}" if row.name == "accuracy" else row.unit
        cells = [_cell(server, row.name) for server in servers]
        rows.append([f"{row.name} ({unit})", *cells, *_check_cells(check_lead(results, row))])
    rows.append(
        ["prompt tokens", *(str(server.prompt_tokens or "-") for server in servers), *_check_cells(None)]
    )
    rows.append(["version", *(server.version or "-" for server in servers), *_check_cells(None)])
    return _markdown(["Workload", *results.servers, "Lead over the best peer", "Target", "Result"], rows)


def _cell(server: ServerResult, row: str) -> str:
    middle = server.median(row)
    if middle is None:
        return "-"
    samples = server.samples[row]
    if len(samples) == 1:
        return f"{figure(middle)} (n=1)"
    return f"{figure(middle)} ({figure(min(samples))} to {figure(max(samples))}, n={len(samples)})"


def _check_cells(check: Check | None) -> list[str]:
    return [check.measured, check.target, _VERDICTS[check.met]] if check else ["", "", ""]


def _notes(results: Results) -> list[str]:
    notes = []
    for name, server in results.servers.items():
        if server.error:
            notes.append(f"- {name} could not be run: {_one_line(server.error)}.")
        notes += [f"- {name}, {row}: {_one_line(note)}." for row, note in server.notes.items()]
    return notes


def _one_line(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|").replace("<", r"\<")


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_one_line, line)) + " |" for line in lines)
