"""The queue as a worker uses it: claims, fenced writes and hand-overs."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from redis.asyncio import Redis

from intarsia.jobs.formats import FORMAT_VERSION
from intarsia.jobs.keys import model_shard, ready_key
from intarsia.queue.lua import script
from intarsia.settings import Settings
from intarsia.v1.jobs_pb2 import Event


@dataclass(eq=False)
class Lease:
    """One claim of a job, with its whole log, so that events which Redis lost can be sent again."""

    job_id: str
    token: str
    payload: bytes
    age_seconds: float
    strikes: int  # workers and encoders that died on it since it last made progress
    is_suspect: bool  # it has so many strikes that it may be the cause
    events: list[bytes]
    num_stored: int = field(init=False)
    has_progressed: bool = False  # under this lease, by enough to clear its strikes
    lost_encoder: bool = False  # one died while it had the job's images
    lost_server: bool = False  # vLLM died or hung while it had the job
    ends: bool = False  # the last event is the final one
    lost: bool = False  # cancelled, overdue, or another worker's now

    def __post_init__(self) -> None:
        self.num_stored = len(self.events)

    def append(self, event: Event) -> None:
        event.format_version = FORMAT_VERSION
        self.events.append(event.SerializeToString())
        self.ends = event.HasField("final")

    @property
    def has_unstored_events(self) -> bool:
        return self.num_stored < len(self.events)

    @property
    def is_over(self) -> bool:
        return self.lost or (self.ends and not self.has_unstored_events)


class JobConsumer:
    """Methods raise Redis's own errors, and each is safe to call again."""

    def __init__(self, redis: Redis, settings: Settings, worker_id: str) -> None:
        self._redis = redis
        self._settings = settings
        self._worker_id = worker_id
        self._shard = model_shard(settings.model)
        self._claim, self._write, self._release, self._acquit = (
            script(redis, name) for name in ("claim", "write", "release", "acquit")
        )

    async def claim(
        self, priorities: Sequence[str], *, lapsed: bool = True, suspect: bool = True
    ) -> tuple[list[Lease], float]:
        """A few jobs, and the seconds until a lease may lapse.

        `lapsed` admits jobs that had an owner, and `suspect` those of them that may have caused crashes.
        """
        token, settings = secrets.token_hex(16), self._settings
        arguments: list[Any] = [token, self._worker_id, settings.lease_seconds, settings.max_tries]
        arguments += [int(lapsed), int(suspect), *priorities]
        wait, *jobs = await self._claim([self._shard], arguments)
        leases = [
            Lease(name.decode(errors="replace"), token, job, float(age), strikes, bool(is_suspect), events)
            for name, job, age, strikes, is_suspect, events in jobs
        ]
        return leases, float(wait)

    async def wait_for_jobs(self, priorities: Sequence[str], seconds: float) -> bool:
        """True once a job of these priorities waits, or False after `seconds`."""
        streams: Any = {ready_key(self._settings.model, name): 0 for name in priorities}
        return bool(await self._redis.xread(streams, count=1, block=max(1, round(seconds * 1000))))

    async def write(self, leases: Sequence[Lease]) -> None:
        """Renew the leases and store their new events, in one round trip."""
        arguments: list[Any] = [self._settings.lease_seconds]
        for lease in leases:
            events = lease.events[lease.num_stored :]
            arguments += [
                lease.job_id,
                lease.token,
                lease.num_stored + 1,
                int(lease.ends),
                len(events),
                *events,
            ]
        for lease, length in zip(leases, await self._write([self._shard], arguments), strict=True):
            if length < 0:
                lease.lost = True
            else:
                lease.num_stored = length

    async def release(self, lease: Lease, delay_seconds: float = 0) -> None:
        dead = "vLLM" if lease.lost_server else "an encoder" if lease.lost_encoder else ""
        await self._release([self._shard], [lease.job_id, lease.token, delay_seconds, dead])
        lease.lost = True

    async def acquit(self, lease: Lease) -> None:
        await self._acquit([self._shard], [lease.job_id, lease.token])
        lease.strikes, lease.is_suspect = 0, False
