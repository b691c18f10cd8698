"""Everything a run measured, as it is stored in results.json."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.serving.config import BenchmarkError


@dataclass
class ServerResult:
    command: str = ""  # as written in the servers file, so it holds no local path
    env: dict[str, str] = field(default_factory=dict)
    version: str = ""
    python: bool = False
    prompt_tokens: int = 0
    error: str = ""  # why the server could not be launched
    samples: dict[str, list[float]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    answers: dict[str, list[str]] = field(default_factory=dict)

    def add(self, row: str, value: float) -> None:
        self.samples.setdefault(row, []).append(value)

    def median(self, row: str) -> float | None:
        return median(self.samples[row]) if self.samples.get(row) else None


@dataclass
class Machine:
    cpu: str
    cores: int
    gemm_gflops: list[float] = field(default_factory=list)  # before and after the workloads
    read_gb_per_s: list[float] = field(default_factory=list)


@dataclass
class Results:
    started: str
    model: str
    seed: int
    subject: str
    cold_gflop: float
    step_mb: float
    question_count: int
    machine: Machine
    servers: dict[str, ServerResult] = field(default_factory=dict)
    elapsed_s: float = 0.0
    ahead: bool = False  # the target of every row is to be ahead of every peer

    # Noise only ever lowers a machine's rate, so the limits use the best reading.
    @property
    def cold_floor_s(self) -> float:
        return self.cold_gflop / max(self.machine.gemm_gflops)

    @property
    def decode_ceiling(self) -> float:
        return max(self.machine.read_gb_per_s) * 1000 / self.step_mb

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1) + "\n", encoding="utf-8")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            fields = json.loads(path.read_text(encoding="utf-8-sig"))
            fields["machine"] = Machine(**fields["machine"])
            fields["servers"] = {name: ServerResult(**server) for name, server in fields["servers"].items()}
            return cls(**fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BenchmarkError(f"cannot read results from {path}: {error!r}") from error
