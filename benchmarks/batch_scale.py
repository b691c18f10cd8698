"""The batch client's peak memory and time as the rows grow, on a running fleet with a tiny model.

python -m benchmarks.batch_scale [--rows 10000 100000] [--format csv|jsonl|xlsx]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.stack import Stack
from tests.support.vision import picture

NUM_IMAGES = 16
MAX_MEMORY_GROWTH = 1.1
MAX_TIME_GROWTH = 1.2  # for each row


def measure(stack, folder, num_rows, suffix):
    """Seconds, the client's CPU seconds, and its peak MiB."""
    table = folder / f"{num_rows}.csv"
    with table.open("w") as file:
        file.write("id,image\n")
        file.writelines(f"{row},{row % NUM_IMAGES}.png\n" for row in range(num_rows))
    command = [sys.executable, "-m", "intarsia_cli", "batch", table, "--out", f"{table}.{suffix}"]
    command += ["--prompt=Hi", "--detail=low", "--max-tokens=1", "--redis-url", stack.settings.redis_url]
    started, peak, cpu_seconds = time.perf_counter(), 0, 0
    with psutil.Popen(command) as client:
        while client.poll() is None:
            with suppress(psutil.Error):
                peak, cpu_seconds = max(peak, client.memory_info().rss), sum(client.cpu_times()[:2])
            time.sleep(0.05)
    if client.returncode:
        raise subprocess.CalledProcessError(client.returncode, command)
    return time.perf_counter() - started, cpu_seconds, peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--format", choices=["csv", "jsonl", "xlsx"], default="csv")
    arguments = parser.parse_args()
    results = []
    # One thread each, so that the services leave the client a core.
    with tempfile.TemporaryDirectory() as name, Stack(threads=1, log_level="warning") as stack:
        for seed in range(NUM_IMAGES):
            picture(seed, (64, 64)).save(Path(name, f"{seed}.png"))
        print("| Rows | Seconds | ms a row | Client's CPU, ms a row | Client's peak MiB |\n|" + "---|" * 5)
        for rows in arguments.rows:
            seconds, cpu_seconds, peak = measure(stack, Path(name), rows, arguments.format)
            results.append((seconds / rows, peak))
            costs = f"{1000 * seconds / rows:.2f} | {1000 * cpu_seconds / rows:.2f}"
            print(f"| {rows:,} | {seconds:.1f} | {costs} | {peak:.0f} |", flush=True)
    time_growth, memory_growth = (last / first for first, last in zip(results[0], results[-1], strict=True))
    print(f"Time for each row grew {time_growth:.2f}x, and memory {memory_growth:.2f}x")
    return time_growth > MAX_TIME_GROWTH or memory_growth > MAX_MEMORY_GROWTH


if __name__ == "__main__":
    sys.exit(main())
