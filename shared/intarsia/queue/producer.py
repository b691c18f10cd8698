"""The queue as producers and readers use it."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from redis.asyncio import Redis
from redis.exceptions import OutOfMemoryError

from intarsia.errors import Conflict, InvalidRequest, QueueFull, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.jobs.formats import parse_stored
from intarsia.jobs.keys import PRIORITY_NAMES, job_key, job_shard, model_shard, no_such_job, ready_key
from intarsia.queue.durability import QueueDisk
from intarsia.queue.lua import script
from intarsia.queue.notifier import Notifier
from intarsia.queue.script_batches import BatchedScript, BatchedTransaction
from intarsia.settings import Settings
from intarsia.transport.connections import reaching
from intarsia.v1.common_pb2 import PRIORITY_BATCH
from intarsia.v1.jobs_pb2 import Event, Job

EVENTS_PER_READ = 1024
FIRST_CONTACT_SECONDS = 5  # how long a follower waits for a Redis that never answered
OUTAGE_SECONDS = 120  # and for one that did
_REWRITTEN = (
    "the queue lost the end of this job's log, and another run replaced it; read it again from its start"
)


@dataclass(frozen=True)
class JobStatus:
    state: Literal["queued", "running", "finished"]
    created: float  # Unix time
    deadline: float
    strikes: int
    num_events: int


@dataclass(frozen=True)
class GivenUp:
    job_id: str
    cause: str


class JobQueue:
    """Every method raises Unavailable if Redis is down, and NotFound for an unknown job.

    A change is on the disk when its method returns, unless it is not `durable`.
    """

    def __init__(self, redis: Redis, settings: Settings) -> None:
        self._redis = redis
        self._settings = settings
        self.disk = QueueDisk(settings)
        self._notifier = Notifier(redis)
        self._has_reached_redis = False
        self._enqueue = BatchedTransaction(redis, "enqueue", settings.replicas_to_acknowledge)
        self._read = BatchedScript(redis, "read")
        self._cancel = script(redis, "cancel")

    async def submit(
        self, submission: Submission, idempotency_key: str | None = None, durable: bool = True
    ) -> str:
        """The id of the job. A key seen before gives the first job's id, or Conflict."""
        return (await self.submit_group([submission], [idempotency_key], durable))[0]

    async def submit_group(
        self,
        submissions: Sequence[Submission],
        idempotency_keys: Sequence[str | None] | None = None,
        durable: bool = True,
    ) -> list[str]:
        """Jobs that one worker should take together, since they share a prefix.

        After QueueFull some may have been accepted; submitting the same group again adds only the rest.
        """
        group = submissions[0].job.id if len(submissions) > 1 else ""
        keys = idempotency_keys or [None] * len(submissions)
        calls = [self._enqueue_arguments(s, key, group) for s, key in zip(submissions, keys, strict=True)]
        with reaching(self._redis):
            try:
                replies = await self._enqueue(calls)
            except OutOfMemoryError:
                raise QueueFull("the queue's Redis is out of memory; try again later") from None
        self._has_reached_redis = True
        job_ids = [_accepted_id(*reply) for reply in replies]
        if durable:
            await self.disk.sync()
        return job_ids

    async def cancel(self, job_id: str, durable: bool = True) -> bool:
        """False if the job had already finished."""
        with reaching(self._redis):
            outcome: int = await self._cancel([job_shard(job_id)], [job_id])
        if outcome < 0:
            raise no_such_job(job_id)
        if durable:
            await self.disk.sync()
        return outcome == 1

    async def delete(self, job_id: str, durable: bool = True) -> None:
        """Cancels the job, and removes it and its log. An unknown job is no error."""
        with reaching(self._redis):
            await script(self._redis, "delete")([job_shard(job_id)], [job_id])
        if durable:
            await self.disk.sync()

    async def status(self, job_id: str) -> JobStatus:
        return (await self._read_part(job_id, 0, 0))[0]

    async def job(self, job_id: str) -> Job:
        with reaching(self._redis):
            payload: Any = await self._redis.hget(job_key(job_id), "job")
        if payload is None:
            raise no_such_job(job_id)
        return parse_stored(Job, payload)

    async def read_log(self, job_id: str, after: int = 0) -> list[Event]:
        """The events so far. They are numbered from 1, so the first returned is number `after + 1`."""
        events: list[Event] = []
        while True:
            status, part = await self._read_part(job_id, after + len(events), EVENTS_PER_READ)
            events += [parse_stored(Event, data) for data in part]
            if len(part) < EVENTS_PER_READ or after + len(events) >= status.num_events:
                return events

    async def follow(
        self, job_id: str, after: int = 0, durable: bool = False, is_new: bool = False
    ) -> AsyncGenerator[tuple[int, Event]]:
        """Each event past number `after` with its number, once and in order, up to the final one.

        With `durable` it is on the disk first, so a reader that resumes after a power cut finds the same log.
        The log of a job that `is_new` is likely empty, so it is first read once events are being pushed.
        """
        on_disk = 0
        # A failover can cut the log short, and another run can then write other events in their place.
        last_tokens: bytes | None = None
        is_cut_short = False
        with self._notifier.inbox(f"{job_key(job_id)}:events") as inbox:
            inbox.missed = not is_new
            while True:
                inbox.changed.clear()
                if inbox.missed:
                    was_silent, inbox.missed, inbox.was_silent = inbox.was_silent, False, False
                    status, part = await self._read_part_patiently(job_id, after - bool(last_tokens))
                    inbox.missed |= len(part) == EVENTS_PER_READ
                    if last_tokens:
                        is_cut_short = not part and status.state != "finished"
                        if not is_cut_short and part[:1] != [last_tokens]:
                            raise Conflict(_REWRITTEN)
                        part = part[1:]
                    if status.state == "finished" and not part:
                        return
                    if part and was_silent and not inbox.events:
                        self._notifier.reconnect()
                elif inbox.events:
                    number, data = inbox.events.popleft()
                    inbox.missed = number > after + 1 or is_cut_short
                    part = [data] if number == after + 1 and not is_cut_short else []
                else:
                    part = []
                    await inbox.changed.wait()
                if durable and part and after + len(part) > on_disk:
                    on_disk = max(after + len(part), inbox.events[-1][0] if inbox.events else 0)
                    await self.disk.sync()
                for data in part:
                    after += 1
                    event = parse_stored(Event, data)
                    last_tokens = data if event.HasField("tokens") else None
                    yield after, event
                    if event.HasField("final"):
                        return

    async def read_upload(self, job_id: str, handle: str) -> bytes | None:
        """The file that `handle` ("upload:<hash>") names, while its job is unfinished."""
        with reaching(self._redis):
            data: Any = await self._redis.hget(f"{job_key(job_id)}:uploads", handle)
        return None if data is None else bytes(data)

    async def depth(self, model: str) -> dict[str, int]:
        """Jobs that no worker has claimed yet, for "live" and for "batch"."""
        with reaching(self._redis):
            return {name: await self._redis.xlen(ready_key(model, name)) for name in PRIORITY_NAMES.values()}

    async def given_up(self, model: str, limit: int = 20) -> list[GivenUp]:
        """The latest jobs that kept crashing workers, and queue entries that named no job."""
        with reaching(self._redis):
            entries: Any = await self._redis.xrevrange(f"{model_shard(model)}given-up", count=limit)
        return [GivenUp(e[b"job"].decode(errors="replace"), e[b"cause"].decode()) for _, e in entries]

    async def close(self) -> None:
        """Stops following. The Redis client stays open."""
        await self._notifier.close()
        await self._enqueue.close()
        await self._read.close()

    def _enqueue_arguments(self, submission: Submission, key: str | None, group: str) -> list[Any]:
        job, settings = submission.job, self._settings
        is_background = job.priority == PRIORITY_BATCH
        max_bytes = int(settings.max_queue_mb * 2**20) // (2 if is_background else 1)
        payload = job.SerializeToString()
        size = len(payload) + sum(map(len, submission.uploads.values()))
        if size > max_bytes:
            raise InvalidRequest(
                f"the job has {size} bytes, and the queue takes {max_bytes} (--max-queue-mb)"
            )
        return [
            job_shard(job.id),
            job.id,
            payload,
            PRIORITY_NAMES[job.priority],
            group,
            settings.batch_deadline_seconds if is_background else settings.job_deadline_seconds,
            max(1, round(settings.result_ttl_seconds * 1000)),
            settings.max_queued_batch_jobs if is_background else settings.max_queued_jobs,
            max_bytes,
            "" if key is None else hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest(),
            submission.fingerprint(),
            *(item for upload in submission.uploads.items() for item in upload),
        ]

    async def _read_part(self, job_id: str, after: int, limit: int) -> tuple[JobStatus, list[bytes]]:
        with reaching(self._redis):
            [reply] = await self._read([(job_shard(job_id), job_id, min(max(after, 0), 2**53), limit)])
        self._has_reached_redis = True
        if reply is None:
            raise no_such_job(job_id)
        state, created, deadline, strikes, num_events, events = reply
        return JobStatus(state.decode(), float(created), float(deadline), int(strikes), num_events), events

    async def _read_part_patiently(self, job_id: str, after: int) -> tuple[JobStatus, list[bytes]]:
        patience = OUTAGE_SECONDS if self._has_reached_redis else FIRST_CONTACT_SECONDS
        give_up_at = asyncio.get_running_loop().time() + patience
        while True:
            try:
                return await self._read_part(job_id, after, EVENTS_PER_READ)
            except Unavailable:
                if asyncio.get_running_loop().time() > give_up_at:
                    raise
                await asyncio.sleep(0.25)


def _accepted_id(outcome: bytes, value: Any) -> str:
    if outcome == b"conflict":
        raise Conflict("the idempotency key was already used for a different request")
    if outcome == b"too_many":
        raise QueueFull(f"the queue is full, with {value} unfinished jobs; try again later")
    if outcome == b"too_large":
        raise QueueFull(f"the queue is full, with {value} bytes of unfinished jobs; try again later")
    return str(value.decode())
