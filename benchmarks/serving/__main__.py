"""Measure OpenAI-compatible servers against one another; benchmarks/README.md has the method."""

import argparse
import asyncio
import re
import secrets
import signal
import sys
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.serving.config import DEFAULT_SERVERS, BenchmarkError, ServerSpec, load_specs
from benchmarks.serving.inputs import Pictures, load_questions
from benchmarks.serving.machine import describe_machine
from benchmarks.serving.pages import load_pages
from benchmarks.serving.results import Results
from benchmarks.serving.runner import Plan, Runner
from benchmarks.serving.table import render_table
from benchmarks.serving.workloads import (
    PAGE_WORKLOADS,
    PROFILE_WORKLOADS,
    SMALL_WORKLOADS,
    WORKLOADS,
)

# What each profile changes in the options' defaults.
PROFILES: dict[str, dict[str, object]] = {
    "small": {},
    "large": {
        "config": DEFAULT_SERVERS.with_name("large.toml"),
        "workloads": PROFILE_WORKLOADS["large"],
        "end_tokens": [151643, 151645],
        "cold_gflop": 5200,
        "step_mb": 1090,
    },
    "hybrid": {
        "config": DEFAULT_SERVERS.with_name("large.toml"),
        "servers": ["intarsia", "llama.cpp"],
        "workloads": PROFILE_WORKLOADS["hybrid"],
        "end_tokens": [248044, 248046],
        "cold_gflop": 1700,
        "step_mb": 495,
    },
    "experts": {
        "config": DEFAULT_SERVERS.with_name("large.toml"),
        "servers": ["intarsia", "llama.cpp"],
        "workloads": PROFILE_WORKLOADS["experts"],
        "end_tokens": [151643, 151645],
        "cold_gflop": 700,
        "step_mb": 390,
    },
    "gemma": {
        "config": DEFAULT_SERVERS.with_name("gemma.toml"),
        "workloads": PROFILE_WORKLOADS["gemma"],
        "end_tokens": [2, 475, 476],
        "cold_gflop": 1350,
        "step_mb": 1210,
    },
    "gguf": {"config": DEFAULT_SERVERS.with_name("gguf.toml"), "ahead": True},
    "gguf-text": {
        "config": DEFAULT_SERVERS.with_name("gguf.toml"),
        "ahead": True,
        "text_only": True,
        "workloads": ["cold", "start", "decode-1", "decode-8", "decode-32", "memory", "idle"],
        "end_tokens": [0, 2],
        "cold_gflop": 50,
        "step_mb": 1140,
    },
}


def _pair(text: str) -> tuple[str, str]:
    match = re.fullmatch(r"([\w.-]+)=(.*)", text, re.DOTALL)
    if not match:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return match[1], match[2]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("--profile", choices=PROFILES, default="small", help="all but small need --model")
    add("--config", type=Path, default=DEFAULT_SERVERS, help="TOML file of servers")
    add(
        "--servers",
        nargs="+",
        metavar="NAME",
        help="servers from that file (default: all, or none with --url/--launch)",
    )
    add("--url", type=_pair, action="append", default=[], metavar="NAME=URL", help="add a running server")
    add(
        "--launch",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="add a server to launch",
    )
    add(
        "--set",
        type=_pair,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable for the commands",
    )
    add("--subject", default="intarsia", help="the server held to the targets (default: %(default)s)")
    parser.set_defaults(ahead=False, text_only=False)  # only a profile sets these
    add(
        "--workloads",
        nargs="+",
        choices=list(WORKLOADS),
        metavar="NAME",
        help=f"default: {', '.join(WORKLOADS)}",
    )
    add("--rounds", type=int, default=3, help="turns for each server at each workload (default: %(default)s)")
    add(
        "--budget",
        type=float,
        default=15,
        help="seconds at a workload that end a server's turns (default: 15)",
    )
    add("--questions", type=Path, help="JSON lines of labelled questions; adds the accuracy row")
    add("--pages", type=Path, nargs="+", default=[], help="PDFs, or a folder; runs page and pages alone")
    add("--images", type=Path, help="folder of JPEG and PNG files to send instead of drawn images")
    add("--seed", type=int, help="seed of the images (default: a new one, so that no server has seen them)")
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="default: %(default)s")
    add(
        "--end-tokens",
        type=int,
        nargs="+",
        default=[0, 2, 49279],
        metavar="ID",
        help="the model's end tokens",
    )
    add("--cold-gflop", type=float, default=232, help="the model's work for one tile and its prefill")
    add("--step-mb", type=float, default=135, help="the weights that one decode step reads")
    add(
        "--out",
        type=Path,
        default=Path("build/benchmark"),
        help="folder for the output (default: %(default)s)",
    )
    add(
        "--render",
        type=Path,
        metavar="JSON",
        help="measure nothing; write the table and plot beside this file",
    )
    return parser


def _choose_specs(options: argparse.Namespace) -> list[ServerSpec]:
    known = load_specs(options.config)
    added = [ServerSpec(name, url=url) for name, url in options.url]
    added += [ServerSpec(name, command=command) for name, command in options.launch]
    names = options.servers or ([] if added else list(known))
    if unknown := [name for name in names if name not in known]:
        raise BenchmarkError(f"no server named {', '.join(unknown)}; the file has {', '.join(known)}")
    specs = [known[name] for name in names] + added
    if len({spec.name for spec in specs}) < len(specs):
        raise BenchmarkError("two servers have the same name")
    return specs


def _measure(options: argparse.Namespace) -> Results:
    questions = load_questions(options.questions) if options.questions else []
    usual = [name for name in SMALL_WORKLOADS if questions or name != "accuracy"]
    workloads = options.workloads or (PAGE_WORKLOADS if options.pages else usual)
    if set(workloads) & set(PAGE_WORKLOADS) and not options.pages:
        raise BenchmarkError("the page and pages workloads need --pages")
    if "accuracy" in workloads and not questions:
        raise BenchmarkError("the accuracy workload needs --questions")
    if options.rounds < 1:
        raise BenchmarkError("--rounds must be at least 1")
    seed = secrets.randbelow(10**6) if options.seed is None else abs(options.seed)
    machine = describe_machine()
    variables = {"MODEL": options.model, "CORES": str(machine.cores), "BIN": str(Path(sys.executable).parent)}
    plan = Plan(
        specs=_choose_specs(options),
        workloads=workloads,
        variables=variables | dict(options.set),
        end_tokens=options.end_tokens,
        pictures=Pictures(seed, options.images),
        questions=questions,
        rounds=options.rounds,
        budget_s=options.budget,
        out=options.out,
        pages=load_pages(options.pages) if options.pages else (),
        text_only=options.text_only,
    )
    results = Results(
        started=datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        model=options.model,
        seed=seed,
        subject=options.subject,
        cold_gflop=options.cold_gflop,
        step_mb=options.step_mb,
        question_count=len(questions),
        machine=machine,
        ahead=options.ahead,
    )
    options.out.mkdir(parents=True, exist_ok=True)
    asyncio.run(_run_until_signalled(Runner(plan, results)))
    return results


async def _run_until_signalled(runner: Runner) -> None:
    # Dying at once would leave the servers behind, paused.
    run = asyncio.ensure_future(runner.run())
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, run.cancel)
    await run


def _render(results: Results, folder: Path) -> None:
    from benchmarks.serving.plot import draw_plot  # matplotlib is slow to import

    table = render_table(results)
    print(table)
    (folder / "results.md").write_text(table, encoding="utf-8")
    draw_plot(results, folder / "results.png")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    parser.set_defaults(**PROFILES[parser.parse_args(arguments).profile])
    options = parser.parse_args(arguments)
    try:
        results = Results.load(options.render) if options.render else _measure(options)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except asyncio.CancelledError:
        print(
            f"Interrupted. For the figures so far: --render {options.out / 'results.json'}", file=sys.stderr
        )
        return 130
    _render(results, options.render.parent if options.render else options.out)
    return int(any(server.error for server in results.servers.values()))


if __name__ == "__main__":
    sys.exit(main())
