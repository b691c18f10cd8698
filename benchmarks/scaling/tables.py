"""The tables of README.md here. The page states the assumptions below."""

from benchmarks.scaling.traffic import INLINE_IMAGE_BYTES, STREAMS
from benchmarks.scaling.upkeep import PHOTO

GPUS = (10, 100, 1000)
# For each GPU.
JOBS_PER_SECOND = 10
EVENTS_PER_SECOND = STREAMS / 0.15
RENEWALS_PER_SECOND = 4
MAX_LOST_CLAIMS_PER_SECOND = 100  # a worker that loses a race pauses for 10 ms on average
MEMBERS = 1.25  # a worker, and a share of the encoders and gateways

EMBEDDING_BYTES = 1000 * 3584 * 2
RESULT_SECONDS = 3600
LINK_GBITS = 25


def traffic_table(job, inline_job, event, event_peak):
    rows = [
        ("A job with an image URL", job, job),
        (f"A job with a {INLINE_IMAGE_BYTES // 1000} kB inline image", inline_job, inline_job),
        ("An event", event, event_peak),
    ]
    heading = ["", "Reached each second", "Redis CPU", "So one Redis core", "Gateway CPU", "So one gateway"]
    return _table(
        heading,
        [
            [name, _number(peak.per_second), *_each(cost.redis_seconds), *_each(cost.gateway_seconds)]
            for name, cost, peak in rows
        ],
    )


def image_table(model, images):
    heading = [f"{PHOTO[0]}x{PHOTO[1]} on {model}", "Tiles", "Rows", "Embeddings, 16-bit", "Redis memory"]
    rows = [
        [f"`{detail}`", pieces, count, f"{_number(size / 1e3)} kB", f"{_number(memory / 1e3)} kB"]
        for detail, (pieces, count, size, memory) in images.items()
    ]
    return _table(heading, rows)


def fleet_table(job, inline_job, event, upkeep):
    def needs(gpus):
        jobs, events, fleet = gpus * JOBS_PER_SECOND, gpus * EVENTS_PER_SECOND, gpus * MEMBERS
        redis = {
            "jobs and events": jobs * inline_job.redis_seconds + events * event.redis_seconds,
            "leases and heartbeats": gpus * RENEWALS_PER_SECOND * upkeep.renewal + fleet * upkeep.heartbeat,
            "lost claims": gpus * min(jobs, MAX_LOST_CLAIMS_PER_SECOND) * upkeep.lost_claim,
            "listing the fleet": gpus * fleet * upkeep.listed_member,
        }
        return {
            "Jobs each second": jobs,
            "Events each second": events,
            "**Gateway cores**": jobs * inline_job.gateway_seconds + events * event.gateway_seconds,
            "**Queue Redis cores**": sum(redis.values()),
            **{f"… for {name}": cores for name, cores in redis.items()},
            "Queue Redis GB, for an hour of results": (jobs * job.redis_bytes + events * event.redis_bytes)
            * RESULT_SECONDS
            / 1e9,
            "**Cache Redis cores**": jobs * EMBEDDING_BYTES / 1e6 * upkeep.embedding_megabyte,
            f"**Cache links** of {LINK_GBITS} Gbit/s": jobs * EMBEDDING_BYTES * 8 / 1e9 / LINK_GBITS,
            "Cache GB, for a minute of images": jobs * EMBEDDING_BYTES * 60 / 1e9,
        }

    columns = [needs(gpus) for gpus in GPUS]
    rows = [[name, *(_number(column[name]) for column in columns)] for name in columns[0]]
    limits = {
        name.split("**")[1]: next(gpus for gpus in range(1, 10**6) if needs(gpus)[name] > 1)
        for name in columns[0]
        if name.startswith("**")
    }
    order = "; ".join(f"{name}, {_number(limits[name])}" for name in sorted(limits, key=limits.get))
    heading = ["Projected", *(f"{gpus:,} GPUs" for gpus in GPUS)]
    return f"{_table(heading, rows)}\n\nGPUs at which one is no longer enough: {order}."


def _each(seconds):
    return f"{_number(seconds * 1e6)} µs", f"{_number(1 / seconds)}/s"


def _number(value):
    """Two significant digits."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:g}"


def _table(heading, rows):
    lines = [" | ".join(map(str, row)) for row in (heading, ["---"] * len(heading), *rows)]
    return "\n".join(f"| {line} |" for line in lines)
