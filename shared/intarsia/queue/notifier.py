"""Pushes new events to any number of followers over one Redis connection."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis.asyncio import Redis
from redis.asyncio.client import PubSub

from intarsia.transport.connections import KEY_PREFIX, REDIS_ERRORS

log = logging.getLogger(__name__)

MAX_UNREAD_EVENTS = 256
RECONNECT_SECONDS = 0.25
LEAVE_SECONDS = 0.5  # channels that nobody follows any more are left together, this much later
POLL_SECONDS = 5  # a follower that hears nothing reads the log, which also enforces the deadline

# Keeps the connection in subscriber mode while nobody follows a job.
_IDLE_CHANNEL = f"{KEY_PREFIX}idle"


class Inbox:
    """One follower's unread events. They are only a short cut: the log in Redis is the record."""

    def __init__(self) -> None:
        self.events: deque[tuple[int, bytes]] = deque(maxlen=MAX_UNREAD_EVENTS)
        self.missed = True  # events may have been written that were not pushed
        self.was_silent = False  # nothing was pushed for a whole period
        self.changed = asyncio.Event()
        self._has_heard = False
        # One timer for each period, since one for each event would be much of a gateway's work.
        self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll)

    def push(self, number: int, event: bytes) -> None:
        self.events.append((number, event))
        self._has_heard = True
        self.changed.set()

    def mark_missed(self) -> None:
        self.missed = True
        self.changed.set()

    def close(self) -> None:
        self._timer.cancel()

    def _poll(self) -> None:
        if not self._has_heard:
            self.was_silent = True
            self.mark_missed()
        self._has_heard = False
        self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll)


class Notifier:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._inboxes: dict[bytes, set[Inbox]] = {}
        self._changed_channels: set[bytes] = set()
        self._channels_changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @contextmanager
    def inbox(self, channel_name: str) -> Iterator[Inbox]:
        if self._task is None:
            self._task = asyncio.create_task(self._run())
        channel, inbox = channel_name.encode(), Inbox()
        self._inboxes.setdefault(channel, set()).add(inbox)
        self._changed_channels.add(channel)
        self._channels_changed.set()
        try:
            yield inbox
        finally:
            inbox.close()
            self._inboxes[channel].remove(inbox)
            if not self._inboxes[channel]:
                del self._inboxes[channel]
                if not self._changed_channels:
                    asyncio.get_running_loop().call_later(LEAVE_SECONDS, self._channels_changed.set)
                self._changed_channels.add(channel)

    def reconnect(self) -> None:
        """For a follower that found unpushed events: the connection may be dead without being closed."""
        if self._task is not None:
            self._task.cancel()
            self._task = asyncio.create_task(self._run())

    async def close(self) -> None:
        if self._task is not None:
            task, self._task = self._task, None
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task

    async def _run(self) -> None:
        # Not `while True`: a task group can turn a cancellation into its child's connection error.
        while self._task is asyncio.current_task():
            try:
                async with self._redis.pubsub() as pubsub, asyncio.TaskGroup() as tasks:
                    self._changed_channels.clear()
                    await pubsub.subscribe(_IDLE_CHANNEL, *self._inboxes)
                    tasks.create_task(self._update_subscriptions(pubsub))
                    await self._deliver(pubsub)
            except* REDIS_ERRORS as errors:
                log.debug("lost the event connection: %s", errors.exceptions[0])
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _update_subscriptions(self, pubsub: PubSub) -> None:
        while await self._channels_changed.wait():
            self._channels_changed.clear()
            changed, self._changed_channels = self._changed_channels, set()
            wanted = {channel for channel in changed if channel in self._inboxes}
            if wanted:
                await pubsub.subscribe(*wanted)
            if changed - wanted:
                await pubsub.unsubscribe(*changed - wanted)

    async def _deliver(self, pubsub: PubSub) -> None:
        async for message in pubsub.listen():
            for inbox in self._inboxes.get(message["channel"], ()):
                if message["type"] == "message":
                    number, _, event = message["data"].partition(b":")
                    inbox.push(int(number), event)
                elif message["type"] == "subscribe":
                    inbox.mark_missed()
