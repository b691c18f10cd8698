"""Caption images through the job queue, with no HTTP in between.

    INTARSIA_REDIS_URL=... python examples/queue_generate.py a.jpg b.jpg

`intarsia serve` prints its Redis URL.
"""

import sys
from pathlib import Path

from intarsia import Client

with Client() as client:
    # Each job is durable once `submit` returns, and the workers decode them together.
    jobs = {name: client.submit("Describe this image.", [Path(name)], max_tokens=40) for name in sys.argv[1:]}
    for name, job_id in jobs.items():
        print(f"{name}: ", end="")
        for delta in client.stream(job_id):
            print(delta.text, end="", flush=True)
        print()
