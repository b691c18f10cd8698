"""The counters, histograms and gauges that one process records."""

import bisect
import threading
from collections import defaultdict

# Exposed with the prefix "intarsia_", and counters with the suffix "_total".
COUNTERS = {
    "tiles_encoded": "Tower passes: tiles, or whole images where the model does not tile.",
    "tile_cache_hits": "Tiles served from the embedding store.",
    "images_decoded": "Images and pages decoded.",
    "encoder_fallbacks": "Encoders passed over at start or dropped while serving.",
    "jobs_finished": "Jobs that workers finished, by outcome.",
    "prompt_tokens": "Prompt tokens of finished jobs.",
    "prefix_cached_tokens": "Prompt tokens served by the prefix cache.",
    "prefix_loaded_tokens": "Tokens that were loaded into the prefix cache instead of computed.",
    "prefix_saved_bytes": "Bytes of prefixes saved, by store.",
    "prefix_faults": "Damaged prefixes, and their stores' failures, by store and cause.",
    "forecast_tokens": "Tokens of chats' next turns that idle workers computed ahead.",
    "generated_tokens": "Tokens generated.",
    "draft_tokens": "Tokens drafted, by look-up or by a model.",
    "accepted_draft_tokens": "Drafted tokens that were right.",
    "preemptions": "Sequences that gave up their KV blocks.",
    "resumptions": "Jobs taken over from another worker's log.",
    "http_requests": "HTTP requests, by status.",
}
HISTOGRAMS = {
    "queue_wait_seconds": "From a job's acceptance to its claim.",
    "fetch_seconds": "Reading one image's bytes.",
    "encode_seconds": "One batch in the tower.",
    "time_to_first_token_seconds": "From a job's acceptance to its first token.",
    "token_gap_seconds": "Between two steps that give a stream tokens.",
}
GAUGES = {
    "kv_blocks": "Blocks in a worker's KV pool.",
    "kv_blocks_free": "Blocks that no sequence holds; they may still cache a prefix.",
    "worker_jobs": "Jobs that a worker holds.",
    "worker_embedding_bytes": "Memory that a worker has set aside for its jobs' embeddings.",
    "encoder_queued_tiles": "Tiles waiting for an encoder's tower.",
    "open_streams": "Requests that a gateway is answering.",
}
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0)

# Name, label pairs, and for a histogram the bucket's index or "sum".
Series = tuple[str, tuple[tuple[str, str], ...], int | str | None]


class Metrics:
    """One process's recorder. Any thread may record."""

    def __init__(self) -> None:
        self.gauges: dict[str, float] = {}
        self._unsent: defaultdict[Series, float] = defaultdict(float)
        self._lock = threading.Lock()

    def count(self, name: str, amount: float = 1, **labels: str) -> None:
        assert name in COUNTERS, name
        with self._lock:
            self._unsent[name, tuple(sorted(labels.items())), None] += amount

    def observe(self, name: str, seconds: float) -> None:
        assert name in HISTOGRAMS, name
        with self._lock:
            self._unsent[name, (), bisect.bisect_left(BUCKETS, seconds)] += 1
            self._unsent[name, (), "sum"] += seconds

    def gauge(self, name: str, value: float) -> None:
        """Gauges travel with the process's heartbeat, and vanish with it."""
        assert name in GAUGES, name
        self.gauges[name] = value

    def take_unsent(self) -> dict[Series, float]:
        with self._lock:
            unsent, self._unsent = self._unsent, defaultdict(float)
        return unsent

    def put_back(self, unsent: dict[Series, float]) -> None:
        with self._lock:
            for series, amount in unsent.items():
                self._unsent[series] += amount
