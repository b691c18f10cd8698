"""Run the `gpu` tests, time the accelerator and the CPU's cores, and write one report. Exits 0 if all passed.

It needs no network and no installation: only a Python that has PyTorch, Transformers, llvmlite and the wheels
that `--gather` fetches. Gather them beforehand, on any machine with the same system and kind of processor.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from threading import Event

ROOT = Path(__file__).resolve().parent.parent
PYTHON = "{}.{}".format(*sys.version_info)

# The check may import these, and what they require. A test holds it to that.
EXPECTED = ("llvmlite", "numpy", "torch", "transformers", "triton")
GATHERED = ("ml-dtypes", "pillow", "platformdirs", "protobuf", "psutil", "pydantic", "pydantic-settings")
GATHERED += ("llguidance", "pytest", "threadpoolctl", "xxhash")

GRACE_SECONDS = 5  # for a part that is stopped to say where it was
MOST_OUTPUT = 100_000  # characters of each part, from its end

MACHINE = f"""
import platform, sys
from importlib.metadata import version
print("Python", platform.python_version(), "on", platform.platform())
for name in {(*EXPECTED, *GATHERED)}:
    try:
        print(name, version(name))
    except ImportError:
        print(name, "is missing")
import torch
from intarsia.settings import load_settings
from intarsia_runtime.devices import resolve_device, survey_devices
profile = resolve_device(load_settings())
print(f"CUDA {{torch.version.cuda}}", profile, sep="\\n")
if profile.is_cpu:
    reasons = (f"{{each.name}}: {{each}}" for each in survey_devices(profile).passed_over)
    sys.exit(f"There is no accelerator ({{'. '.join(reasons)}})")
"""


@dataclass
class Part:
    """One process, so that a crash or a broken device context harms no other part."""

    name: str
    arguments: list[str]
    outcome: str = "not run"
    seconds: float = 0
    output: str = ""

    def run(self, environment: dict[str, str], deadline: float, stop: Event) -> None:
        start = time.monotonic()
        if stop.is_set() or start >= deadline - GRACE_SECONDS:
            return
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", *self.arguments],
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while (status := process.poll()) is None and time.monotonic() < deadline - GRACE_SECONDS:
                if stop.wait(0.1):
                    break
            if status is None:
                process.send_signal(signal.SIGINT)  # pytest then prints the failures so far
                with suppress(subprocess.TimeoutExpired):
                    process.wait(GRACE_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot die
                process.wait(1)
            log.seek(0)
            self.output = log.read().decode(errors="replace")[-MOST_OUTPUT:].strip()
        cut_short = "INTERRUPTED" if stop.is_set() else "OUT OF TIME"
        self.outcome = {None: cut_short, 0: "passed"}.get(status, f"FAILED with status {status}")
        self.seconds = time.monotonic() - start
        print(
            f"{self.name}: {self.outcome} in {self.seconds:.0f} s{self.counts and ': '}{self.counts}",
            flush=True,
        )

    @property
    def counts(self) -> str:
        """From pytest's last line."""
        found = re.search(r"^=+ (\d+ \w+.*) in [\d.]+s", self.output, re.M)
        return found[1] if found else ""


def plan(rehearses: bool) -> list[tuple[int, list[Part]]]:
    """Groups of parts that may run side by side, each with its share of the time that is left."""
    module = ["-m", "tests.support.cpu_as_gpu"] if rehearses else ["-m"]
    pytest = [*module, "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"]
    pytest += ["-W", "ignore::pytest.PytestConfigWarning"]  # about the options of absent plugins
    # Collecting the other files would import everything.
    files = [
        path
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if re.search(rb"mark\.gpu\b", path.read_bytes())
    ]

    def benchmark(name: str, flags: str) -> list[Part]:
        return [Part(f"Benchmark, {name}", [*module, "benchmarks.accelerator", *flags.split()])]

    def shapes(name: str, flags: str) -> list[Part]:
        return [Part(f"Benchmark, {name}", [*module, "benchmarks.shapes", *flags.split()])]

    cores = "--device cpu --threads 1 2 4 8 16"
    if rehearses:
        return [
            (2, benchmark("tiny", "--size tiny --streams 1 3 --tokens 2 --repeats 1")),
            (6, [Part("Tests", [*pytest, *map(str, files)])]),
            (1, shapes("other families", "tiny --seconds 0.01")),
            (3, shapes("CPU kernels", f"tiny {cores} --seconds 0.01")),
        ]
    groups = [
        (2, [Part("Machine", ["-c", MACHINE])]),
        (4, benchmark("2B", "--size 2b")),
        (5, benchmark("8B", "--size 8b")),
        (7, [Part(path.name, [*pytest, str(path)]) for path in files]),
        (3, shapes("other families", "qwen3.5-2b qwen3-30b-a3b-cut gemma3-4b-cut siglip-base")),
        (5, shapes("CPU kernels in int8", f"qwen3-vl-2b siglip-base {cores} --precision int8")),
        (5, shapes("CPU kernels in int4", f"qwen3.5-2b qwen3-30b-a3b-cut {cores} --precision int4")),
    ]
    if find_spec("tensorrt"):
        groups.append((4, benchmark("2B with TensorRT", "--size 2b --encoder tensorrt --streams 1")))
    return groups


def write_report(path: Path, title: str, parts: list[Part]) -> None:
    lines = [f"# {title}", "", "| Part | Outcome | Seconds | Tests |", "|---|---|---|---|"]
    lines += [f"| {part.name} | {part.outcome} | {part.seconds:.0f} | {part.counts} |" for part in parts]
    for part in parts:
        if part.output:
            lines += ["", f"## {part.name}", "", "````", part.output, "````"]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def environment_with(wheels: list[Path], folder: Path) -> dict[str, str]:
    """The checkout's packages and the wheels come first, and nothing is installed."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(folder / "site")
    packages = sorted({path.parents[1] for path in ROOT.glob("*/intarsia*/__init__.py")})
    paths = [ROOT, *packages, folder / "site", *filter(None, [os.environ.get("PYTHONPATH")])]
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    own["INTARSIA_CACHE_DIR"] = os.environ.get("INTARSIA_CACHE_DIR") or str(folder / "cache")
    own["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would slow the parts that run side by side
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("INTARSIA_")}
    return inherited | own | {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "200"}


def check(
    groups: list[tuple[int, list[Part]]], wheels: list[Path], report: Path, title: str, seconds: float
) -> bool:
    end, stop = time.monotonic() + seconds, Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stop.set())
    parts = [part for _, group in groups for part in group]
    write_report(report, title, parts)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(-(-(os.cpu_count() or 1) // 4)) as pool:
        environment = environment_with(wheels, Path(folder))
        for index, (share, group) in enumerate(groups):
            now = time.monotonic()
            deadline = now + (end - now) * share / sum(later for later, _ in groups[index:])
            for running in [pool.submit(part.run, environment, deadline, stop) for part in group]:
                running.result()
                write_report(report, title, parts)
            if group[0].name == "Machine" and group[0].outcome.startswith("FAILED"):
                print(group[0].output)  # without a device, every test would skip and pass
                break
    return all(part.outcome == "passed" for part in parts)


def gather(folder: Path, python: str) -> None:
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    bounded = {re.split(r"[^\w-]", need)[0]: need for need in needs}
    for wheel in folder.glob("*.whl"):  # two versions of a package would be mixed
        wheel.unlink()
    flags = ["--quiet", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    wanted = [bounded.get(name, name) for name in GATHERED]
    if subprocess.run([sys.executable, "-m", "pip", "download", *flags, *wanted]).returncode:
        sys.exit("pip could not fetch the wheels")
    for wheel in folder.glob("*.whl"):
        if wheel.name.partition("-")[0] in EXPECTED:  # the machine's own is what its PyTorch works with
            wheel.unlink()
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB, are in {folder}. Copy them with the checkout.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gather", metavar="X.Y", help="only fetch the wheels, for this version of Python")
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=540, help="the most that it takes (default: 540)")
    parser.add_argument("--rehearse", action="store_true", help="run it on the CPU, at a tiny shape")
    options = parser.parse_args()
    if options.gather:
        if not re.fullmatch(r"3\.\d+", options.gather):
            parser.error("--gather takes the GPU machine's version of Python, such as 3.12")
        return gather(ROOT / "gpu-wheels" / options.gather, options.gather)
    if not (wheels := sorted(ROOT.glob(f"gpu-wheels/{PYTHON}/*.whl"))):
        print(f"No wheels were gathered for this Python. If an import fails, use --gather {PYTHON} first.")
    title = "A rehearsal on the CPU, which says nothing of any GPU" if options.rehearse else "GPU check"
    try:
        passed = check(plan(options.rehearse), wheels, options.report, title, options.seconds)
    except (OSError, zipfile.BadZipFile) as error:
        sys.exit(f"FAILED: {error}")
    print(f"{'PASSED' if passed else 'FAILED'}: the report is in {options.report}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
