"""Takes the servers through the workloads in turns, with only one running at any moment."""

import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from benchmarks.serving.config import BenchmarkError, ServerSpec
from benchmarks.serving.inputs import LabelledQuestion, Pictures
from benchmarks.serving.machine import measure_limits
from benchmarks.serving.pages import SamplePage
from benchmarks.serving.results import Results, ServerResult
from benchmarks.serving.server import Server
from benchmarks.serving.workloads import SMALL_WORKLOADS, WORKLOADS, Trial

REQUEST_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Plan:
    specs: Sequence[ServerSpec]
    workloads: Sequence[str]
    variables: Mapping[str, str]
    end_tokens: Sequence[int]
    pictures: Pictures
    questions: Sequence[LabelledQuestion]
    rounds: int
    budget_s: float
    out: Path
    pages: Sequence[SamplePage] = ()
    text_only: bool = False


class Runner:
    def __init__(self, plan: Plan, results: Results) -> None:
        self._plan = plan
        self._results = results
        self._started_at = time.monotonic()

    async def run(self) -> None:
        # A paused server cannot keep an idle connection alive, so each request opens its own.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(total=REQUEST_TIMEOUT_S)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            with ExitStack() as cleanup:
                trials = [self._prepare(spec, session, cleanup) for spec in self._plan.specs]
                self._measure_machine()
                for trial in trials:
                    await self._launch(trial)
                running = [trial for trial in trials if not trial.result.error]
                for name in WORKLOADS:
                    if self._is_due(name):
                        await self._run_workload(name, running)
        self._measure_machine()

    def _is_due(self, name: str) -> bool:
        if name == "start" and "restart" in self._plan.workloads:
            return False  # each restart has timed a start
        return name in self._plan.workloads

    def _prepare(self, spec: ServerSpec, session: aiohttp.ClientSession, cleanup: ExitStack) -> Trial:
        plan = self._plan
        data_dir = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        log_path = plan.out / f"{spec.name}.log"
        log_path.unlink(missing_ok=True)
        server = Server(spec, session, plan.variables, plan.end_tokens, data_dir, log_path)
        cleanup.callback(server.stop)
        result = ServerResult(command=" ".join(spec.command.split()), env=spec.env, python=spec.python)
        self._results.servers[spec.name] = result
        has_small_images = any(name in SMALL_WORKLOADS for name in plan.workloads)
        inputs = plan.pictures, plan.questions, plan.budget_s, plan.pages
        return Trial(server, result, *inputs, has_small_images, plan.text_only)

    def _measure_machine(self) -> None:
        machine = self._results.machine
        measure_limits(machine)
        self._step(f"machine: {machine.gemm_gflops[-1]:.0f} GFLOP/s, {machine.read_gb_per_s[-1]:.1f} GB/s")

    async def _launch(self, trial: Trial) -> None:
        name = trial.server.spec.name
        self._step(f"{name}: launching")
        try:
            trial.result.version = trial.server.version()
            await trial.server.start()
            await trial.warm_up()
        except BenchmarkError as error:
            trial.result.error = str(error)
            trial.server.stop()
            self._step(f"{name}: left out: {error}")
        else:
            trial.server.pause()
            self._step(f"{name}: ready, {trial.result.prompt_tokens} prompt tokens")

    async def _run_workload(self, name: str, trials: Sequence[Trial]) -> None:
        workload = WORKLOADS[name]
        spent_s = {trial.server.spec.name: 0.0 for trial in trials}
        waiting = list(trials)
        for round_index in range(1 if workload.once else self._plan.rounds):
            for trial in list(waiting):
                server_name = trial.server.spec.name
                known = len(trial.result.samples.get(name, []))
                started_at = time.monotonic()
                try:
                    async with trial.server.turn():
                        await workload.run_round(trial, round_index)
                except BenchmarkError as error:
                    outcome = trial.result.notes[name] = str(error)
                    waiting.remove(trial)
                else:
                    outcome = " ".join(f"{value:.3g}" for value in trial.result.samples[name][known:])
                    spent_s[server_name] += time.monotonic() - started_at
                    if workload.budgeted and spent_s[server_name] > self._plan.budget_s:
                        waiting.remove(trial)
                self._step(f"{name}, round {round_index + 1}, {server_name}: {outcome}")
            waiting = waiting[1:] + waiting[:1]  # nobody always goes first

    def _step(self, message: str) -> None:
        self._results.elapsed_s = time.monotonic() - self._started_at
        self._results.save(self._plan.out / "results.json")
        minutes, seconds = divmod(int(self._results.elapsed_s), 60)
        print(f"[{minutes:2}:{seconds:02}] {message}", file=sys.stderr, flush=True)
