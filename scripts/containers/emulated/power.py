"""Jobs are sent until the host cuts the power. It keeps the list of those that were acknowledged."""

from itertools import count
from pathlib import Path

from scripts.containers import require
from scripts.containers.gateway import Gateway, chat

# Notes each job on the queues' disk with no sync, to show that the cut loses what was not synced.
UNSYNCED = Path("/kept/unsynced")
TOKENS = 16


def send_jobs(gateways: dict[str, Gateway]) -> None:
    Path("/proc/sys/vm/dirty_writeback_centisecs").write_text("0")  # so only a sync saves anything
    with UNSYNCED.open("w", buffering=1) as unsynced:
        for number in count():
            for name, gateway in gateways.items():
                job = gateway.submit(chat(f"Count from {number}.", max_tokens=TOKENS))
                print(job, file=unsynced)
                print(f"{name}:{job}", flush=True)


def check_jobs(gateways: dict[str, Gateway], acknowledged: list[str]) -> None:
    noted = UNSYNCED.read_text().count("job_") if UNSYNCED.exists() else 0
    require(
        noted < len(acknowledged), f"the power cut lost unsynced writes ({noted} of {len(acknowledged)} left)"
    )
    for name, gateway in gateways.items():
        gateway.wait_until_ready()
        ids = [each.removeprefix(f"{name}:") for each in acknowledged if each.startswith(f"{name}:")]
        lengths = {gateway.finished(job)["usage"]["completion_tokens"] for job in ids}
        require(
            lengths == {TOKENS}, f"{name} came back by itself, and finished all {len(ids)} acknowledged jobs"
        )
