"""How long a stream is silent when its worker is killed and a spare is up, with the default settings.

python -m benchmarks.chaos.resume [--model ID] [--kills 5]
"""

import argparse
import statistics
import time
from itertools import pairwise

from intarsia import Client
from intarsia.jobs.keys import job_key
from intarsia.settings import load_settings
from testbed.image_origin import png
from testbed.stack import Stack

TARGET_SECONDS = 5
KILL_AT_TOKEN = 10
# An answer that cannot end before the kill.
SCHEMA = {"type": "array", "items": {"enum": ["red", "green", "blue"]}, "minItems": 200}


def longest_silence(stack, client, seed: int) -> float:
    job_id = client.submit("List its colours.", [png(seed, (512, 512))], json_schema=SCHEMA, max_tokens=300)
    victim, num_tokens, arrivals = None, 0, []
    with stack.queue.client() as redis:
        for delta in client.stream(job_id):
            arrivals.append(time.monotonic())
            num_tokens += len(delta.token_ids)
            if victim is None and num_tokens >= KILL_AT_TOKEN:
                owner = redis.hget(job_key(job_id), "worker").decode()
                victim = next(worker for worker in stack.workers if owner.endswith(f":{worker.pid}"))
                victim.kill()
        assert redis.hget(job_key(job_id), "crashes") == b"1", "the job ended before the kill"
    victim.restart()
    return max(later - earlier for earlier, later in pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_settings().model)
    parser.add_argument("--kills", type=int, default=5)
    arguments = parser.parse_args()
    with (
        Stack(arguments.model, workers=2, gateways=1, device="auto", threads=None) as stack,
        Client(stack.base_url) as client,
    ):
        silences = [longest_silence(stack, client, seed) for seed in range(arguments.kills)]
    print(
        f"{arguments.kills} kills: median {statistics.median(silences):.2f} s, worst {max(silences):.2f} s "
        f"(target {TARGET_SECONDS} s)"
    )
    raise SystemExit(max(silences) > TARGET_SECONDS)


if __name__ == "__main__":
    main()
